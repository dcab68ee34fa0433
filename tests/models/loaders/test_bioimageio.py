"""Packages against bioimageio.core, the reference for what their steps mean."""

import shutil
import socket
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from ruamel.yaml import YAML
from torch import nn
from torch.testing import assert_close

from blockpredict.config import ModelConfig
from blockpredict.errors import ModelError
from blockpredict.geometry.distribution import Distribution
from blockpredict.models.loaders import load_model
from tests.models.loaders import nets
from tests.models.loaders.exports import save_bioimageio, save_torchscript
from tests.models.loaders.nets import noise, trained

NET = trained(channels=2)
RAW = (noise(1, 2, 16, 20) * torch.tensor([100, 250]).view(2, 1, 1)).round()


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    attempts = []

    def refuse(*args, **kwargs):
        attempts.append(args)
        raise OSError("the tests are offline")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not attempts


def step(name, **kwargs):
    return {"id": name, "kwargs": kwargs} if kwargs else {"id": name}


def load(path):
    return load_model(ModelConfig(file=path))


def predict(path, *inputs):
    model = load(path)
    if model.preprocessing:
        samples = [list(map(Distribution.of, x[0].numpy())) for x in inputs]
        model.preprocessing.calibrate(model.preprocessing.measure(samples))
    return model.members[0](*inputs)


def reference(path):
    """What bioimageio.core makes of the package's test input."""
    from bioimageio.core import create_prediction_pipeline
    from bioimageio.core.digest_spec import get_test_input_sample
    from bioimageio.spec import ValidationContext, load_model_description

    with ValidationContext(perform_io_checks=False), warnings.catch_warnings(action="ignore"):
        package = load_model_description(path)
        result = create_prediction_pipeline(package).predict_sample_without_blocking(
            get_test_input_sample(package), skip_input_padding=True, skip_output_cropping=True
        )
    (tensor,) = result.members.values()
    return torch.tensor(np.asarray(tensor.data), dtype=torch.float32)


def unpacked(path, edit=lambda content: None):
    folder = path.with_name("unpacked")
    with zipfile.ZipFile(path) as archive:
        archive.extractall(folder)
    for file in folder.glob("*.yaml"):
        content = YAML(typ="safe").load(file)
        edit(content)
        YAML(typ="safe").dump(content, file)
    return folder


SPACE = ["y", "x"]
STEPS = {
    "none": ([], []),
    "z-score": ([step("zero_mean_unit_variance", eps=0.1)], [step("sigmoid")]),
    "z-score per channel": ([step("zero_mean_unit_variance", axes=SPACE)], []),
    "z-score per dataset": ([step("zero_mean_unit_variance", axes=["batch", *SPACE])], []),
    "fixed": ([step("fixed_zero_mean_unit_variance", mean=90, std=40)], []),
    "fixed per channel": (
        [step("fixed_zero_mean_unit_variance", mean=[50, 120], std=[30, 70], axis="channel")],
        [step("softmax", axis="channel")],
    ),
    "percentiles": (
        [step("scale_range", axes=SPACE, min_percentile=2, max_percentile=99.8, eps=0.1)],
        [step("scale_linear", gain=[2, 3], offset=1, axis="channel")],
    ),
    "clip": (
        [step("clip", min=20, max=200), step("scale_linear", gain=0.01, offset=-1)],
        [step("binarize", threshold=0.1)],
    ),
    "clip by percentiles": (
        [step("clip", min_percentile=5, max_percentile=80, axes=SPACE), step("scale_range")],
        [],
    ),
    "statistics after a step": (
        [step("scale_linear", gain=2), step("zero_mean_unit_variance")],
        [],
    ),
    "output by the input's range": (
        [step("scale_range")],
        [step("scale_range", reference_tensor="raw", axes=SPACE)],
    ),
    "integer output": (
        [step("scale_range")],
        [step("scale_linear", gain=10, offset=50), step("ensure_dtype", dtype="uint8")],
    ),
}


@pytest.mark.parametrize("case", STEPS)
def test_steps_equal_those_of_bioimageio_core(case, tmp_path):
    before, after = STEPS[case]
    path = save_bioimageio(NET, RAW, tmp_path / "m.zip", preprocessing=before, postprocessing=after)
    assert_close(predict(path, RAW), reference(path), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("weights", ["torchscript", "pytorch_state_dict", "onnx"])
def test_package_gives_its_own_test_output_in_every_form(weights, tmp_path):
    expected = NET((RAW - RAW.mean()) / RAW.std(correction=0)).sigmoid()
    path = save_bioimageio(
        NET,
        RAW,
        tmp_path / "m.zip",
        weights=weights,
        architecture=(nets.__file__, "UNet", {"channels": 2}),
        preprocessing=[step("zero_mean_unit_variance")],
        postprocessing=[step("sigmoid")],
        halo=4,
        expected=expected.numpy(),
    )
    folder = unpacked(path)
    forms = [path, folder, next(folder.glob("*.yaml"))]
    for form in forms:
        assert_close(predict(form, RAW), torch.from_numpy(np.load(folder / "output.npy")))
    assert len({load(form).digest for form in forms}) == 1
    model = load(path)
    assert Path(path) in model.files
    assert all(file.exists() for file in model.files)
    assert {forms[2], *folder.glob("weights*")} < load(folder).files
    assert (model.ndim, model.input_shape, model.recipe.context) == (2, (16, 20), (4, 4))
    assert (model.normalizes, "cast" in model.abilities) == (True, True)
    assert (model.shape_proxy or model.members[0])(RAW).shape == expected.shape


class InLayout(nn.Module):
    """Wraps a net so that it takes and returns its axes in another order."""

    def __init__(self, net, axes):
        super().__init__()
        self.net, self.axes = net, axes

    def forward(self, x):
        y = self.net(torch.einsum(f"{self.axes}->bczyx", x))
        return torch.einsum(f"bczyx->{self.axes}", y)


@pytest.mark.parametrize("axes", ["bzyxc", "bxyzc", "cbyxz"])
def test_axes_are_put_in_our_order(axes, tmp_path):
    net, x = trained(ndim=3, channels=2), noise(1, 2, 4, 6, 8)
    example = torch.einsum(f"bczyx->{axes}", x)
    gain = step("scale_linear", gain=[2, 3], axis="channel")
    path = save_bioimageio(
        InLayout(net, axes).eval(), example, tmp_path / "m.zip", axes=axes, preprocessing=[gain]
    )
    assert load(path).input_shape == (4, 6, 8)
    assert_close(predict(path, x), net(x * torch.tensor([2, 3]).view(2, 1, 1, 1)))


def test_without_torchscript_the_other_weights_are_used(tmp_path, monkeypatch):
    architecture = (nets.__file__, "UNet", {"channels": 2})
    path = save_bioimageio(
        NET, RAW, tmp_path / "m.zip", weights="pytorch_state_dict", architecture=architecture
    )
    entry = {"source": "net.ts", "pytorch_version": "2.6", "parent": "pytorch_state_dict"}
    folder = unpacked(path, lambda content: content["weights"].update(torchscript=entry))
    save_torchscript(NET, RAW, folder / "net.ts")
    assert "TorchScript" in load(folder).kind
    for name in ("load", "ScriptModule"):
        monkeypatch.delattr(torch.jit, name)
    assert_close(predict(folder, RAW), NET(RAW))
    with pytest.raises(ModelError, match="can no longer load"):
        load(folder / "net.ts")


def test_package_with_no_batch_and_no_channel_axis(tmp_path):
    path = save_bioimageio(nn.Tanh(), noise(6, 8), tmp_path / "m.zip", axes="yx")
    assert load(path).batch_size == 1
    assert_close(predict(path, noise(1, 1, 6, 8)), noise(1, 1, 6, 8).tanh())


def test_context_is_the_halo_and_what_the_net_crops(tmp_path):
    net = trained(lambda: nn.Conv2d(2, 1, (3, 5)))
    assert load(save_bioimageio(net, RAW, tmp_path / "m.zip", halo=2, step=8)).recipe.context == (
        3,
        4,
    )


def test_steps_stay_in_float32_when_the_net_is_cast(tmp_path):
    raw, offset = 30_000 + RAW / 100, step("scale_linear", offset=-30_000)
    (member,) = load(save_bioimageio(NET, raw, tmp_path / "m.zip", preprocessing=[offset])).members
    assert_close(member.bfloat16()(raw), NET(raw - 30_000), atol=0.05, rtol=0)


def old_package(folder, net, inputs, outputs, weights=None):
    """Format 0.4."""
    save_torchscript(net, (RAW[:, :1],) * 2 if len(inputs) > 1 else RAW, folder / "weights.pt")
    np.save(folder / "input.npy", RAW.numpy())
    (folder / "README.md").write_text("A test.")
    shape = {"min": [1, 2 // len(inputs), 8, 8], "step": [0, 0, 4, 4]}
    implicit = {"reference_tensor": "raw", "scale": [1] * 4, "offset": [0] * 4}
    common = {"axes": "bcyx", "data_type": "float32"}
    content = {
        "type": "model",
        "format_version": "0.4.10",
        "name": "A test: 0.4",
        "description": "Made by a test.",
        "authors": [{"name": "blockpredict"}],
        "license": "MIT",
        "documentation": "README.md",
        "timestamp": "2024-01-01T00:00:00",
        "test_inputs": ["input.npy"] * len(inputs),
        "test_outputs": ["input.npy"] * len(outputs),
        "inputs": [common | {"name": "raw", "shape": shape} | tensor for tensor in inputs],
        "outputs": [common | {"name": "out", "shape": implicit} | tensor for tensor in outputs],
        "weights": weights or {"torchscript": {"source": "weights.pt"}},
    }
    YAML(typ="safe").dump(content, folder / "rdf.yaml")
    return folder


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("zero_mean_unit_variance", {"mode": "per_sample", "axes": "cyx"}),
        ("zero_mean_unit_variance", {"mode": "per_dataset", "axes": "xy"}),
        (
            "zero_mean_unit_variance",
            {"mode": "fixed", "axes": "yx", "mean": [9, 5], "std": [70, 50]},
        ),
        ("scale_range", {"mode": "per_sample", "axes": "yx", "max_percentile": 99}),
        ("scale_linear", {"gain": 0.01, "offset": -1}),
    ],
)
def test_format_0_4_equals_bioimageio_core(name, kwargs, tmp_path):
    before = {"preprocessing": [{"name": name, "kwargs": kwargs}]}
    after = {"postprocessing": [{"name": "sigmoid"}], "halo": [0, 0, 2, 3]}
    path = old_package(tmp_path, NET, [before], [after])
    assert_close(predict(path, RAW), reference(path), atol=2e-5, rtol=1e-5)
    model = load(path)
    assert (model.input_shape, model.recipe.context, model.batch_size) == ((16, 20), (2, 3), 1)


def test_format_0_4_counts_the_halo_in_output_voxels(tmp_path):
    shape = {"reference_tensor": "raw", "scale": [1, 1, 2, 2], "offset": [0, 0, -2, 0]}
    output = {"shape": shape, "halo": [0, 0, 2, 3]}
    assert load(old_package(tmp_path, NET, [{}], [output])).recipe.context == (2, 2)


@pytest.mark.parametrize("architecture", ["net.py:UNet", "tests.models.loaders.nets.UNet"])
def test_format_0_4_with_a_state_dict(architecture, tmp_path):
    shutil.copy(nets.__file__, tmp_path / "net.py")
    torch.save(NET.state_dict(), tmp_path / "state.pt")
    entry = {"source": "state.pt", "architecture": architecture, "kwargs": {"channels": 2}}
    if ":" in architecture:
        entry["architecture_sha256"] = "0" * 64
    path = old_package(tmp_path, NET, [{}], [{}], {"pytorch_state_dict": entry})
    assert_close(predict(path, RAW), NET(RAW))


def test_several_inputs_and_outputs(tmp_path):
    net, (raw, other) = trained(nets.TwoByTwo), RAW.split(1, 1)
    scaled = [{"name": "scale_range", "kwargs": {"mode": "per_sample", "axes": "yx"}}]
    inputs = [{}, {"name": "other", "preprocessing": scaled}]
    path = old_package(tmp_path, net, inputs, [{"name": "z"}, {"name": "a"}])
    results = predict(path, raw, other)
    assert list(results) == ["z", "a"]
    assert_close(tuple(results.values()), net(raw, (other - other.min()) / np.ptp(other.numpy())))


def with_step(side, processing, *args, **kwargs):
    return lambda content: content[side][0].update({processing: [step(*args, **kwargs)]})


def with_weights(**changes):
    return lambda content: content["weights"]["torchscript"].update(changes)


KERAS = {"keras_hdf5": {"source": "weights.pt", "tensorflow_version": "2.0"}}
REFUSED = {
    "statistics of the output": (
        with_step("outputs", "postprocessing", "zero_mean_unit_variance"),
        "`zero_mean_unit_variance` on `prediction` that needs statistics of the whole output",
    ),
    "matched statistics": (
        with_step("outputs", "postprocessing", "scale_mean_variance", reference_tensor="raw"),
        "`scale_mean_variance`",
    ),
    "per section": (
        with_step("inputs", "preprocessing", "scale_range", axes=["x"]),
        "`scale_range` on `raw` that takes statistics per section along y",
    ),
    "gain along space": (
        with_step("inputs", "preprocessing", "scale_linear", gain=[1, 2], axis="x"),
        "for each position along x",
    ),
    "softmax along space": (
        with_step("outputs", "postprocessing", "softmax", axis="x"),
        "runs along x",
    ),
    "remote weights": (with_weights(source="https://localhost/w.pt"), "nothing is downloaded"),
    "absent weights": (with_weights(source="other.pt"), "needs other.pt"),
    "changed weights": (with_weights(sha256="0" * 64), "another sha256"),
    "unusable weights": (
        with_weights(source="input.npy", sha256=None),
        "torchscript weights that can't be used: input.npy",
    ),
    "keras": (lambda content: content.update(weights=KERAS), "weights only for keras_hdf5"),
    "invalid": (lambda content: content.pop("outputs"), "not a valid .*\n  outputs: "),
}


@pytest.fixture(scope="module")
def plain_package(tmp_path_factory):
    return save_bioimageio(NET, RAW, tmp_path_factory.mktemp("package") / "m.zip")


@pytest.mark.parametrize("case", REFUSED)
def test_package_that_cannot_run_is_refused_by_name(case, plain_package):
    edit, message = REFUSED[case]
    with pytest.raises(ModelError, match=f"model.file: .*{message}"):
        load(unpacked(plain_package, edit))


def test_digest_covers_the_steps(plain_package):
    edits = [with_step("inputs", "preprocessing", "scale_linear", gain=gain) for gain in (2, 3)]
    assert len({load(unpacked(plain_package, edit)).digest for edit in edits}) == 2


def test_link_to_another_model_is_not_followed(plain_package):
    folder = unpacked(plain_package, lambda content: content["inputs"][0].update(output_of="other"))
    assert_close(predict(folder, RAW), NET(RAW))
