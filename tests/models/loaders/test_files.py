""".pt2, TorchScript and ONNX files, each against the module that it was made from."""

import sys
import zipfile
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from blockpredict.config import ModelConfig
from blockpredict.errors import MissingExtraError, ModelError
from blockpredict.models.loaders import load_model
from tests.models.loaders import nets
from tests.models.loaders.exports import save_exported, save_onnx, save_torchscript
from tests.models.loaders.nets import noise, trained

pytestmark = pytest.mark.filterwarnings("error")

X = noise(2, 1, 8, 12)
OTHER_SHAPES = [(1, 1, 16, 8), (7, 1, 8, 20)]
SAVERS = {"pt2": save_exported, "traced": save_torchscript, "onnx": save_onnx}


def load(path, device="cpu"):
    return load_model(ModelConfig(file=path), device)


# How it is saved, what the file says (ndim, input_shape, batch_size), and other shapes that work.
FILES = {
    "static pt2": (save_exported, X, {}, (2, (8, 12), 2), []),
    "3D pt2": (save_exported, noise(1, 1, 4, 6, 8), {}, (3, (4, 6, 8), 1), []),
    "dynamic pt2": (save_exported, X, {"dynamic": True}, (2, (8, 12), None), OTHER_SHAPES),
    "bounded batch": (
        save_exported,
        X,
        {
            "dynamic": {
                0: Dim("batch", min=2, max=3),
                2: 2 * Dim("y", min=2),
                3: 2 * Dim("x", min=2),
            }
        },
        (2, (8, 12), None),
        OTHER_SHAPES,
    ),
    "least batch": (
        save_exported,
        noise(4, 1, 8, 8),
        {"dynamic": {0: Dim("batch", min=3)}},
        (2, (8, 8), 4),
        [],
    ),
    "traced": (save_torchscript, X, {}, (2, (8, 12), None), OTHER_SHAPES),
    "frozen": (save_torchscript, X, {"freeze": True}, (None, None, None), OTHER_SHAPES),
    "scripted": (
        lambda net, _, path: save_torchscript(net.train(), None, path),
        X,
        {},
        (None, None, None),
        OTHER_SHAPES,
    ),
    "static onnx": (save_onnx, X, {}, (2, (8, 12), 2), []),
    "3D onnx": (save_onnx, noise(1, 1, 4, 6, 8), {}, (3, (4, 6, 8), 1), []),
    "dynamic onnx": (save_onnx, X, {"dynamic": True}, (2, None, None), OTHER_SHAPES),
}


@pytest.mark.parametrize("case", FILES)
def test_file_gives_the_values_of_its_module(case, tmp_path, capfd):
    save, example, options, info, shapes = FILES[case]
    net = trained(ndim=example.ndim - 2)
    path = save(net, example, tmp_path / "model", **options)
    capfd.readouterr()
    model = load(path)
    assert (model.ndim, model.input_shape, model.batch_size) == info
    assert Path(path) in model.files
    assert ("cast" in model.abilities) == (case != "frozen")
    assert not any(layer.training for layer in model.members[0].modules())
    for shape in [example.shape, *shapes]:
        x = noise(*shape, seed=1)
        assert_close(model.members[0](x), net.eval()(x))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("kind", SAVERS)
def test_several_inputs_and_outputs(kind, tmp_path):
    net, inputs = trained(nets.TwoByTwo), (X, noise(*X.shape, seed=1))
    options = {"outputs": ["z", "a"]} if kind == "onnx" else {}
    results = load(SAVERS[kind](net, inputs, tmp_path / "m", **options)).members[0](*inputs)
    if kind == "onnx":
        assert list(results) == ["z", "a"]
        results = tuple(results.values())
    assert_close(results, net(*inputs))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
@pytest.mark.parametrize("kind", SAVERS)
def test_file_of_another_precision_takes_float32(kind, dtype, tmp_path):
    def build():
        return (
            nets.BakedIn() if kind == "pt2" else nn.MaxPool2d(2) if kind == "onnx" else nets.UNet()
        )

    path = SAVERS[kind](trained(build).to(dtype), X.to(dtype), tmp_path / "m")
    assert_close(load(path).members[0](X), trained(build)(X), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("kind", "factory"),
    [("pt2", nets.BakedIn), ("pt2", nets.WithConstant), ("traced", nets.BakedIn)],
)
def test_member_can_be_moved_to_another_device(kind, factory, tmp_path):
    path = SAVERS[kind](trained(factory), X, tmp_path / "m")
    (member,) = load(path).members
    for name, tensor in [*member.named_parameters(), *member.named_buffers()]:
        owner, _, leaf = name.rpartition(".")
        owner = dict(member.named_modules())[owner]
        setattr(owner, leaf, nn.Parameter(tensor.to("meta"), requires_grad=False))
    result = member(X.to("meta"))
    assert (result.device.type, result.shape) == ("meta", (2, 2, 6, 10))
    assert load(path, "meta" if kind == "pt2" else "cpu").digest == load(path).digest


@pytest.mark.parametrize(
    ("kind", "factory"),
    [("pt2", nets.BakedIn), ("pt2", nets.WithConstant), ("traced", nets.UNet)],
)
def test_member_can_be_cast(kind, factory, tmp_path):
    net = trained(factory)
    (member,) = load(SAVERS[kind](net, X, tmp_path / "m")).members
    member.to("cpu", torch.bfloat16, memory_format=torch.channels_last)
    assert_close(member(X.bfloat16()), net(X).bfloat16(), atol=0.05, rtol=0)


def test_pt2_from_a_gpu_loads_without_one(tmp_path):
    net = trained(nets.BakedIn)
    on_cpu, on_gpu = b'{"type": "cpu", "index": null}', b'{"type": "cuda", "index": 1}'
    with (
        zipfile.ZipFile(save_exported(net, X, tmp_path / "cpu.pt2")) as source,
        zipfile.ZipFile(tmp_path / "gpu.pt2", "w") as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(on_cpu, on_gpu))
    assert on_gpu in (tmp_path / "gpu.pt2").read_bytes()
    assert_close(load(tmp_path / "gpu.pt2").members[0](X), net(X))


def test_pt2_keeps_its_other_arguments(tmp_path):
    class Scaled(nn.Module):
        """A net that takes a factor as a further argument."""

        def forward(self, factor, *, image):
            return {"scaled": image * factor}

    torch.export.save(torch.export.export(Scaled(), (3,), {"image": X}), tmp_path / "m.pt2")
    assert_close(load(tmp_path / "m.pt2").members[0](X), {"scaled": 3 * X})


def test_pt2_refuses_a_size_off_its_step(tmp_path):
    path = save_exported(nn.MaxPool2d(2), X, tmp_path / "m", {2: 2 * Dim("y", min=2)})
    with pytest.raises(ValueError, match=r"\[2, 1, 2n, 12\], not \[2, 1, 9, 12\]"):
        load(path).members[0](noise(2, 1, 9, 12))


@pytest.mark.parametrize("kind", ["pt2", "traced"])
@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.Dropout(), "drops values at random"),
        (nn.Dropout2d(), "drops values at random"),
        (nn.BatchNorm2d(1), "statistics of each batch"),
        (nn.Dropout(0.0), None),
        (nn.InstanceNorm2d(1), None),
    ],
    ids=["dropout", "dropout2d", "batch norm", "no dropout", "instance norm"],
)
def test_training_mode_is_refused_where_it_matters(kind, layer, message, tmp_path):
    path = SAVERS[kind](layer.train(), X, tmp_path / "m")
    if message:
        with pytest.raises(ModelError, match=f"training mode.*{message}"):
            load(path)
    else:
        assert_close(load(path).members[0](X), layer(X))


@pytest.mark.parametrize("kind", ["pt2", "onnx"])
@pytest.mark.parametrize(
    ("example", "message"), [(X[0], r"\[3\] axes"), (X.to(torch.uint8), "uint8")]
)
def test_input_that_is_no_float_image_is_refused(kind, example, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        load(SAVERS[kind](nn.Flatten(), example, tmp_path / "m"))


@pytest.mark.parametrize("kind", SAVERS)
def test_truncated_file_is_refused(kind, tmp_path):
    path = SAVERS[kind](trained(nets.BakedIn), X, tmp_path / "m")
    path.write_bytes(path.read_bytes()[:-90])
    with pytest.raises(ModelError, match="truncated"):
        load(path)


def test_torchscript_shows_the_same_operators_on_every_call(tmp_path):
    class Recorder(TorchDispatchMode):
        """Records the operators that a pass calls."""

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls[-1].append(str(operator))
            return operator(*args, **kwargs or {})

    (member,) = load(save_torchscript(trained(), X, tmp_path / "m")).members
    calls = []
    for _ in range(4):
        calls.append([])
        with torch.no_grad(), Recorder():
            member(X)
    assert "aten.tanh.default" in calls[0]
    assert calls == calls[:1] * 4


@pytest.mark.parametrize(
    ("shape", "reshape", "dynamic"),
    [
        ((1, 8, 12, 3), False, None),
        ((1, 4, 4, 6), False, None),
        ((1, 4, 6, 8, 2), False, [0, 1, 2, 3]),
        ((1, 8, 12, 1), True, None),
        ((1, 8, 12, 1), True, [0, 1, 2]),
    ],
)
def test_channels_last_graph_gets_our_layout(shape, reshape, dynamic, tmp_path):
    inner = trained(ndim=len(shape) - 2, channels=shape[-1])
    net, x = nets.ChannelsLast(inner, reshape).eval(), noise(*shape)
    model = load(save_onnx(net, x, tmp_path / "m.onnx", dynamic))
    assert model.input_shape == (None if dynamic else shape[1:-1])
    assert_close(model.members[0](x.movedim(-1, 1)), net(x).movedim(-1, 1))
    assert_close(model.original.load().members[0](x.movedim(-1, 1)), net(x).movedim(-1, 1))


def test_external_data_counts_in_the_digest(tmp_path):
    net = trained(lambda: nn.Conv2d(1, 700, 5, bias=False))
    path, data = save_onnx(net, X, tmp_path / "m.onnx"), tmp_path / "weights.data"
    onnx.save(onnx.load(path), path, save_as_external_data=True, location=data.name)
    model = load(path)
    assert_close(model.members[0](X), net(X))
    size = data.stat().st_size
    data.unlink()
    with pytest.raises(ModelError, match=r"keeps its weights in .*weights\.data"):
        load(path)
    data.write_bytes(bytes(size))
    assert load(path).digest != model.digest


@pytest.mark.parametrize("listed", [[], ["CUDAExecutionProvider"]], ids=["absent", "broken"])
def test_onnx_never_falls_from_cuda_to_the_cpu(listed, tmp_path, monkeypatch):
    path = save_onnx(nn.ReLU(), X, tmp_path / "m.onnx")
    on_cpu = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: listed)
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *args, **options: on_cpu)
    with pytest.raises(ModelError, match="can't start its CUDAExecutionProvider"):
        load(path, "cuda").original.load()


def test_onnx_threads_follow_torch(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    (member,) = load(save_onnx(nn.ReLU(), X, tmp_path / "m.onnx")).original.load().members
    assert member.run.session.get_session_options().intra_op_num_threads == 3


def test_missing_extra_is_named(tmp_path, monkeypatch):
    path = save_onnx(nn.ReLU(), X, tmp_path / "m.onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(MissingExtraError, match="`onnx` extra"):
        load(path).original.load()
