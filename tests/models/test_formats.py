"""A net gives the same whole-volume pass from every kind of file."""

import numpy as np
import pytest
import torch

import blockpredict
from blockpredict.errors import ConfigError
from tests.jobs import noise
from tests.models import zoo
from tests.models.cases import LOCAL, Case, assert_planned, limit_tiles, prepare, valid, whole_pass
from tests.models.loaders import exports, nets


def channels_last(net, example, path):
    moved = tuple(x.movedim(1, -1) for x in example)
    dynamic = list(range(example[0].ndim - 1))
    return exports.save_onnx(nets.ChannelsLast(net).eval(), moved, path, dynamic)


SAVERS = {
    "static .pt2": lambda net, x, path: exports.save_exported(net, x, path),
    "dynamic .pt2": lambda net, x, path: exports.save_exported(net, x, path, dynamic=True),
    "traced": exports.save_torchscript,
    "frozen trace": lambda net, x, path: exports.save_torchscript(net, x, path, freeze=True),
    "scripted": lambda net, _, path: exports.save_torchscript(net, None, path),
    "static ONNX": exports.save_onnx,
    "dynamic ONNX": lambda net, x, path: exports.save_onnx(net, x, path, dynamic=True),
    "channels-last ONNX": channels_last,
}
SCRIPTABLE = {
    "padded": (lambda: nets.trained(nets.UNet), Case(4, 2)),
    "cropping": (lambda: nets.trained(nets.Cropping), valid(2, 2)),
}
CROSSED = [
    *((name, saver) for name in SCRIPTABLE for saver in SAVERS),
    *(("upsampling", saver) for saver in SAVERS if saver != "channels-last ONNX"),
    *(("valid U-Net", saver) for saver in ("static .pt2", "traced", "static ONNX")),
    *(
        (name, saver)
        for name in ("downsampling", "reflect", "ConvNeXt", "attention gate", "two inputs")
        for saver in ("static .pt2", "traced", "dynamic ONNX")
    ),
]


def save(job, name, saver):
    build, case = SCRIPTABLE.get(name) or (lambda: zoo.build(name), LOCAL[name])
    net, raws = build(), prepare(job, case)
    example = tuple(torch.rand(1, 1, *(8, 24, 26)[-case.ndim :]) for _ in raws)
    job.settings["model"] = {"file": str(SAVERS[saver](net, example, job.folder / "model.bin"))}
    if saver == "channels-last ONNX":
        return case, whole_pass(lambda x: torch.nn.functional.elu(net(x)), raws, case)
    return case, whole_pass(net, raws, case)


@pytest.mark.parametrize(("name", "saver"), CROSSED)
def test_each_format_equals_a_whole_volume_pass(job, monkeypatch, name, saver):
    case, expected = save(job, name, saver)
    limit_tiles(monkeypatch, 600 if case.ndim == 2 else 2500)
    assert assert_planned(job, case).why_tiles is None
    job.run()
    np.testing.assert_allclose(job.stored(), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "saver", ["static .pt2", "dynamic .pt2", "traced", "scripted", "static ONNX"]
)
def test_bfloat16_from_a_file(job, saver):
    _, expected = save(job, "padded", saver)
    job.settings["model"]["precision"] = "bfloat16"
    job.run()
    assert 1e-4 < np.abs(job.stored() - expected).max() < 0.03


def test_bfloat16_is_refused_where_torch_can_not_cast(job):
    save(job, "padded", "frozen trace")
    job.settings["model"]["precision"] = "bfloat16"
    with pytest.raises(ConfigError, match=r"model\.precision"):
        job.run()


@pytest.mark.parametrize("saver", ["traced", "frozen trace", "dynamic ONNX"])
def test_a_final_crop_that_a_trace_froze_keeps_the_net_at_its_traced_size(job, saver):
    def crop(_, x):
        rows, columns = (int(n) for n in x.shape[2:])
        return x[:, :, 5 : rows - 5, 5 : columns - 5]

    net, case = zoo.chain(zoo.build("padded U-Net"), zoo.Net(crop)).eval(), valid(5, 2)
    raws = prepare(job, case)
    path = SAVERS[saver](net, (torch.rand(1, 1, 24, 28),), job.folder / "model.bin")
    job.settings["model"] = {"file": str(path)}
    assert_planned(job, case)
    assert blockpredict.plan(job.config).tile_shape[1:] == (24, 28)
    job.run()
    np.testing.assert_allclose(job.stored(), whole_pass(net, raws, case), rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["torchscript", "pytorch_state_dict", "onnx"])
def test_a_bioimageio_package_gives_its_own_test_output(job, monkeypatch, weights):
    net, raw = nets.trained(nets.UNet), noise((1, 40, 52))
    example = torch.from_numpy(raw)[None].float()
    path = exports.save_bioimageio(
        net,
        example,
        job.folder / "package.zip",
        weights=weights,
        architecture=(nets.__file__, "UNet", {}),
        preprocessing=[{"id": "zero_mean_unit_variance"}],
        postprocessing=[{"id": "sigmoid"}],
        halo=4,
        expected=net((example - example.mean()) / example.std(correction=0)).sigmoid().numpy(),
    )
    job.set_raw(raw)
    job.settings["model"] = {"file": str(path)}
    limit_tiles(monkeypatch, 300)
    assert_planned(job, Case(4, 2))
    job.run()
    own = np.load(job.folder / "package/output.npy")
    np.testing.assert_allclose(job.stored()[:, 0], own[0], rtol=0, atol=1e-5)
