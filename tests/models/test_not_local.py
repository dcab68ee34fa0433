"""Where one whole-volume pass can't be equalled, the plan says why and the tiles are fixed."""

import json

import numpy as np
import pytest
import tifffile
import torch

import blockpredict
from blockpredict.errors import ModelError
from tests.jobs import noise
from tests.models import zoo
from tests.models.cases import Case, from_zoo, limit_tiles, whole_pass
from tests.models.loaders import exports

CAUSES = {
    "InstanceNorm": "layer `1` (InstanceNorm2d)",
    "GroupNorm": "layer `1` (GroupNorm)",
    "batch statistics": "layer `1` (BatchNorm2d)",
    "squeeze and excite": "layer `1.pool` (AdaptiveAvgPool2d)",
    "pools by its size": "layer `1`",
    "flat mean": "layer `1`",
    "attention": "layer `1.attend` (MultiheadAttention)",
    "align corners": "layer `up` (UpsamplingBilinear2d)",
    "circular": "layer `1.0` (Conv2d)",
    "roll": "layer `1`",
    "cumsum": "layer `1`",
    "Fourier": "layer `1`",
    "coordinates": "layer `1`",
    "divides by its size": "layer `1`",
    "divides by an item": "layer `1`",
    "resizes": "upsample_bilinear2d",
    "skips blanks": "overlapping tiles disagree",
}


def predicted(job, **changes):
    job.settings |= changes
    job.run(overwrite=True)
    return job.stored()


@pytest.mark.parametrize("name", CAUSES)
def test_the_cause_is_named_and_blocks_and_roi_change_nothing(job, monkeypatch, name):
    job.set_raw(noise((3, 30, 41)))
    job.settings["model"] = from_zoo(name)
    refusal = job.cli("run", "--serial")
    assert refusal.code == 2
    assert CAUSES[name] in " ".join(refusal.err.split())
    assert "model.input_shape" in refusal.err

    job.settings["model"]["input_shape"] = [16, 20]
    plan = blockpredict.plan(job.config)
    assert not plan.exact
    assert CAUSES[name] in plan.why_inexact[0]

    whole = predicted(job, blocks={"shape": [3, 30, 41]})
    corner = whole_pass(zoo.build(name), [job.raw[:, :16, :20]], Case(0))
    np.testing.assert_allclose(whole[..., :8, :8], corner[..., :8, :8], rtol=0, atol=1e-5)
    limit_tiles(monkeypatch, 100)
    roi = {"offset": [1, 7, 11], "shape": [2, 23, 25], "units": "voxels"}
    part = predicted(job, blocks={"shape": [1, 13, 17]}, roi=roi)
    np.testing.assert_allclose(part, whole[:, 1:, 7:, 11:36], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "save", [exports.save_exported, exports.save_torchscript, exports.save_onnx]
)
@pytest.mark.parametrize("name", ["InstanceNorm", "GroupNorm", "squeeze and excite"])
def test_a_file_brings_its_own_tile(job, name, save):
    job.set_raw(noise((2, 30, 41)))
    expected = predicted(job, model=from_zoo(name, input_shape=[16, 20]))
    path = save(zoo.build(name), torch.rand(1, 1, 16, 20), job.folder / "model.bin")
    np.testing.assert_allclose(predicted(job, model={"file": str(path)}), expected, atol=1e-5)
    assert not blockpredict.plan(job.config).exact


def test_the_suggested_shape_works_and_run_names_the_layer(job):
    job.settings["model"] = from_zoo("InstanceNorm")
    with pytest.raises(ModelError) as refusal:
        job.run()
    job.settings["model"]["input_shape"] = json.loads(str(refusal.value).split("such as")[1][:-1])
    reply = job.cli("run", "--serial")
    assert reply.code == 0
    assert "InstanceNorm2d" in reply.text


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ({"context": [2, 2]}, "model.context [2, 2] is below the receptive field, [5, 5]"),
        ({"step": [3, 3]}, "model.step [3, 3] is not a multiple of the model's own, [2, 2]"),
    ],
)
def test_an_override_that_loses_exactness_is_named(job, override, cause):
    job.set_raw(noise((1, 50, 61)))
    job.settings["model"] = from_zoo("padded U-Net", input_shape=[20, 20], **override)
    assert blockpredict.plan(job.config).why_inexact == (cause,)
    first, second = (predicted(job, blocks={"shape": [1, n, n]}) for n in (19, 61))
    np.testing.assert_allclose(first, second, rtol=0, atol=1e-6)


@pytest.mark.parametrize("override", [{"context": [9, 8]}, {"step": [6, 4]}])
def test_a_larger_context_or_step_stays_exact(job, monkeypatch, override):
    job.set_raw(noise((1, 50, 61)))
    limit_tiles(monkeypatch, 900)
    job.settings["model"] = from_zoo("padded U-Net", **override)
    assert blockpredict.plan(job.config).exact
    expected = whole_pass(zoo.build("padded U-Net"), [job.raw], Case(5, 2))
    np.testing.assert_allclose(predicted(job), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "shape", "window", "overlap"),
    [
        ("InstanceNorm in 3D", (13, 30, 41), (8, 12, 16), 0.25),
        ("InstanceNorm in 3D", (5, 9, 41), (8, 12, 16), 0.5),
        ("InstanceNorm in 3D", (8, 24, 17), (8, 12, 16), 0),
        ("GroupNorm", (2, 30, 41), (15, 16), 0.6),
        ("GroupNorm", (30, 41), (16, 16), 0.25),
        ("padded U-Net", (7, 10), (16, 16), 0.25),
        ("pixel shuffle", (30, 41), (16, 16), 0.25),
        ("downsampling, padded", (32, 44), (16, 16), 0.25),
    ],
)
def test_overlap_equals_monai(job, name, shape, window, overlap):
    from monai.inferers import sliding_window_inference

    raw = noise(shape)
    tifffile.imwrite(job.folder / "raw.tif", raw, photometric="minisblack")
    stored = predicted(
        job,
        input={"path": "raw.tif", "normalize": {"mean": 100, "std": 50}},
        model=from_zoo(name, input_shape=window, overlap=overlap),
        blocks={"shape": [7, 19, 23][-len(shape) :]},
    )
    volume = ((torch.from_numpy(raw).float() - 100) / 50).reshape(-1, 1, *shape[-len(window) :])
    with torch.no_grad():
        expected = sliding_window_inference(volume, window, 1, zoo.build(name), overlap, "gaussian")
    expected = expected.transpose(0, 1) if len(shape) > len(window) else expected[0]
    np.testing.assert_allclose(stored, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("no size", {}, ["wrong size", "model.input_shape", "model.context", "model.step"]),
        ("classifier", {}, ["returns shape [1, 2]", "(batch, channel, y, x)"]),
        ("channels last", {}, ["(batch, channel, y, x)"]),
        ("overhangs", {}, ["overhangs", "Crop it"]),
        ("three channels", {}, ["takes 3 channel(s), but gets 1", "input.channels"]),
        ("tuple", {}, ["output.select", "0, 1, 2"]),
        ("dropout", {}, ["layer `1`", "random"]),
        ("square only", {}, ["depend on the others", "model.input_shape"]),
        ("resizes to one size", {}, ["[24, 24]", "model.input_shape"]),
        ("valid U-Net", {"input_shape": [21, 21]}, ["Use [22, 22]"]),
        ("valid U-Net", {"context": [1, 1]}, ["crops [4, 4]"]),
        ("valid", {"step": [1, 1, 1]}, ["Give 2 numbers"]),
        ("valid", {"overlap": 0.5}, ["model.input_shape"]),
    ],
)
def test_a_refusal_names_the_cause_and_the_key(job, name, settings, words):
    job.settings["model"] = from_zoo(name, **settings)
    reply = job.cli("run", "--serial")
    assert reply.code == 2
    assert [word for word in words if word not in " ".join(reply.err.split())] == []
    assert not job.output.exists()
