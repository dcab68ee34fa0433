"""`model.statistics: fixed`, and the calibration that it rests on."""

import copy
import itertools

import numpy as np
import pytest
import torch
import zarr

import blockpredict
from blockpredict.engine import sample_tiles
from blockpredict.tasks.predict import tune
from tests import nets
from tests.jobs import noise, write_volume
from tests.models.loaders.nnunet_folders import Folder
from tests.tasks.predict import normed_nets
from tests.tasks.predict.normed_nets import normed, with_statistics_of

TILE = (8, 16, 16)
PLACEMENT = {"resolution": [40, 4, 4], "offset": [80, 8, 12], "units": ["nm"] * 3}


def textured(shape=(16, 32, 32), seed=0):
    """Noise whose contrast rises along x, so that tiles differ in their statistics."""
    return (noise(shape, seed) * np.linspace(0.2, 1, shape[-1])).astype(np.uint8)


def tiles_of(raw, shape=TILE):
    corners = itertools.product(*map(range, [0] * 3, raw.shape, shape))
    return [raw[tuple(map(slice, corner, np.add(corner, shape)))] for corner in corners]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-5)


@pytest.fixture
def fixed(job):
    job.set_raw(textured())
    factory = f"{normed_nets.__file__}:normed"
    job.settings["model"] = {"factory": factory, "input_shape": TILE, "statistics": "fixed"}
    job.settings["blocks"]["shape"] = [16, 16, 16]
    return job


def test_the_result_is_one_pass_with_the_mean_statistics_of_the_tiles(fixed):
    planned = fixed.cli("plan").out
    assert "exact: equal to one pass" in planned
    assert "Sweep" in planned
    fixed.run()
    assert_close(fixed.stored(), with_statistics_of(normed(), tiles_of(fixed.raw), fixed.raw))
    assert fixed.cli("verify").code == 0


@pytest.mark.parametrize("part", ["blank", "mask", "roi"])
def test_tiles_are_inside_the_roi_and_the_mask_and_not_blank(fixed, part):
    raw, inside = fixed.raw, np.zeros(fixed.raw.shape, np.uint8)
    inside[..., 13:] = 1  # too little of the tiles on the left
    if part == "blank":
        fixed.set_raw(raw := np.where(inside, raw, 7))
    elif part == "mask":
        fixed.settings["mask"] = write_volume(fixed.folder / "mask.zarr", inside, **PLACEMENT)
    else:
        fixed.settings["roi"] = {"offset": [0, 0, 16], "shape": [16, 32, 16], "units": "voxels"}
    fixed.run()
    expected = with_statistics_of(normed(), tiles_of(raw[..., 16:]), raw)
    assert_close(fixed.stored()[..., -16:], expected[..., 16:])


def test_a_blank_input_is_calibrated_on_itself_but_a_search_that_gives_up_stops(fixed, monkeypatch):
    fixed.set_raw(np.full((16, 32, 32), 9, np.uint8))
    with monkeypatch.context() as patch:
        patch.setattr(sample_tiles, "_MOST_TRIES", 3)
        assert "Set a roi, or a coarse mask" in fixed.cli("run", "--serial").err
    fixed.run()
    expected = with_statistics_of(normed(), tiles_of(fixed.raw)[:1], fixed.raw)
    np.testing.assert_allclose(fixed.stored(), expected, atol=1e-3)


def test_each_time_point_and_each_member_has_its_own(fixed):
    raws, members = [textured(), textured(seed=1) // 3], [normed(seed=1), normed(seed=2)]
    write_volume(fixed.input, np.stack(raws))
    fixed.settings["input"] |= {"axes": "tzyx", "time": "all"}
    fixed.settings["model"]["weights"] = [str(fixed.folder / f"{n}.pt") for n in range(2)]
    for net, path in zip(members, fixed.settings["model"]["weights"], strict=True):
        torch.save(net.state_dict(), path)
    fixed.run()
    for raw, stored in zip(raws, fixed.stored(), strict=True):
        assert_close(
            stored, np.mean([with_statistics_of(n, tiles_of(raw), raw) for n in members], 0)
        )


def test_the_tiles_of_all_planes_give_one_set_of_statistics(fixed):
    fixed.set_raw(raw := textured((16, 16, 16)), resolution=[4, 4, 4])
    fixed.settings["model"] |= {
        "args": {"ndim": 2},
        "input_shape": [16, 16],
        "planes": ["yx", "zy"],
    }
    fixed.run()
    planes = [raw, raw.transpose(2, 0, 1)]
    flat, upright = (
        np.stack([with_statistics_of(normed(2), np.concatenate(planes), s) for s in plane[:1]], 1)
        for plane in planes
    )
    assert_close(fixed.stored()[:, 0, :, 0], (flat[:, 0, :, 0] + upright[:, 0, 0]) / 2)


@pytest.mark.parametrize("kind", ["exported", "decomposed", "onnx", "scripted", "traced"])
@pytest.mark.filterwarnings("ignore")
def test_the_norms_of_a_file_are_found(fixed, kind):
    net, example = normed(), (torch.rand(1, 1, *TILE),)
    path = fixed.folder / ("net.onnx" if kind == "onnx" else "net.pt2")
    if kind == "onnx":
        torch.onnx.export(net, example, path, dynamo=False)
    elif kind in ("scripted", "traced"):
        (torch.jit.script(net) if kind == "scripted" else torch.jit.trace(net, example)).save(path)
    else:
        program = torch.export.export(net, example)
        torch.export.save(program.run_decompositions() if kind == "decomposed" else program, path)
    fixed.settings["model"] = {"file": str(path), "input_shape": TILE, "statistics": "fixed"}
    assert "Sweep" in fixed.cli("plan").out
    fixed.run()
    assert_close(fixed.stored(), with_statistics_of(net, tiles_of(fixed.raw), fixed.raw))


def test_the_python_api_in_16_bits_leaves_the_module_alone(tmp_path):
    net, raw, tile = normed(), textured(), torch.rand(1, 1, *TILE)
    before = net(tile)
    keys = {"statistics": "fixed", "input_shape": TILE, "precision": "bfloat16", "device": "cpu"}
    blockpredict.predict(net, raw, str(path := tmp_path / "out.zarr/a"), **keys)
    expected = with_statistics_of(net, tiles_of(raw), raw)
    assert np.abs(zarr.open_array(path)[:] - expected).mean() < 0.01 * expected.std()
    assert torch.equal(net(tile), before)


class TestEdits:
    """Of 8 tiles in a row, 2 are the sample."""

    @pytest.fixture(autouse=True)
    def _finished(self, fixed, monkeypatch):
        monkeypatch.setattr(sample_tiles, "_MOST_TILES", 2)
        fixed.set_raw(textured((8, 16, 128)))
        fixed.settings["blocks"]["shape"] = [8, 16, 64]
        fixed.run()

    def edit(self, job, x):
        job.raw[..., x] = 250
        zarr.open_array(job.input)[..., x] = 250

    def fresh(self, job):
        """The sample is the fifth tile and the first."""
        return with_statistics_of(normed(), tiles_of(job.raw)[:5:4], job.raw)

    def test_one_beside_the_sample_is_local(self, fixed):
        self.edit(fixed, 120)
        assert fixed.run(redo="changed").computed == 1
        assert_close(fixed.stored(), self.fresh(fixed))

    def test_a_lost_calibration_counts_once_a_block_needs_it(self, fixed):
        next(fixed.run_folder.glob("*/calibration/0.npz")).unlink()
        assert fixed.run().computed == 0
        self.edit(fixed, 3)
        fixed.run(redo="changed")
        assert_close(fixed.stored(), self.fresh(fixed))

    def test_one_under_it_is_refused_and_then_changes_every_block(self, fixed):
        self.edit(fixed, 3)
        assert "sample tiles have changed" in fixed.cli("run", "--serial").err
        assert fixed.cli("verify").code != 0
        fixed.run(redo="changed")
        assert_close(fixed.stored(), self.fresh(fixed))

    def test_a_named_region_keeps_the_statistics_until_changed_is_asked_for(self, fixed):
        tiles = copy.deepcopy(tiles_of(fixed.raw)[:5:4])
        self.edit(fixed, 3)
        fixed.run(redo=":,:,3:4")
        fixed.set_raw(fixed.raw)
        fixed.run()
        assert_close(fixed.stored(), with_statistics_of(normed(), tiles, fixed.raw))
        fixed.run(redo="changed")
        assert_close(fixed.stored(), self.fresh(fixed))


def test_an_edit_of_the_mask_chooses_the_sample_again(fixed):
    inside = np.ones(fixed.raw.shape, np.uint8)
    fixed.settings["mask"] = write_volume(fixed.folder / "mask.zarr", inside, **PLACEMENT)
    fixed.run()
    zarr.open_array(fixed.settings["mask"])[..., :16] = 0
    fixed.run(redo="mask")
    expected = with_statistics_of(normed(), tiles_of(fixed.raw[..., 16:]), fixed.raw)
    assert_close(fixed.stored()[..., 16:], expected[..., 16:])


def test_it_follows_statistics_that_workers_measure(fixed, monkeypatch):
    monkeypatch.setattr("blockpredict.tasks.measuring._MOST_BYTES_WHILE_PLANNING", 0)
    Folder(trained := fixed.folder / "trained", patch=TILE)
    fixed.set_raw(fixed.raw, resolution=[2, 1, 1], units=["um"] * 3)
    fixed.settings["model"] = {"file": str(trained), "statistics": "fixed"}
    fixed.settings["output"]["activation"] = "none"
    fixed.run()
    zarr.open_array(fixed.input)[:, :, :5] = 0
    fixed.run(redo="changed")
    redone = fixed.stored()
    fixed.run(overwrite=True)
    assert_close(redone, fixed.stored())


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_an_nnunet_of_one_patch_keeps_its_result_in_each_fold(fixed, order):
    """The box around its voxels is one patch at the net's spacing."""
    keys = {"patch": (8, 12, 16), "spacing": (2.0, 1.0, 1.0), "order": order, "folds": (0, 1)}
    folder = Folder(fixed.folder / "trained", **keys)
    back = np.argsort(order)
    raw = np.pad(noise(np.take([8, 12, 32], back)) + 1, 3)
    voxel_size = np.take([2, 1, 0.5], back).tolist()
    fixed.set_raw(raw, resolution=voxel_size, units=["um"] * 3)
    fixed.settings["model"] = {"file": str(folder.path), "statistics": "fixed"}
    fixed.settings["output"]["activation"] = "none"
    assert "exact: equal to one pass" in fixed.cli("plan").out
    fixed.run()
    assert_close(fixed.stored(), folder.logits(raw[None], voxel_size))


def test_a_later_step_sees_the_sample_that_it_would_without_the_roi_and_mask_before_it(fixed):
    inside = np.zeros(fixed.raw.shape, np.uint8)
    inside[6:9, 14:17, 14:17] = 1
    second = {"model": fixed.settings.pop("model"), "input": str(fixed.folder / "out.zarr/copy")}
    second["model"]["input_shape"] = [16, 32, 32]
    first = {"model": {"factory": "torch.nn:Identity"}, "input": fixed.settings.pop("input")}
    fixed.settings |= {
        "steps": {
            "first": first | {"output": second["input"]},
            "second": second | {"output": fixed.settings.pop("output")},
        },
        "roi": {"offset": [6, 14, 14], "shape": [4, 4, 4], "units": "voxels"},
        "mask": write_volume(fixed.folder / "mask.zarr", inside, **PLACEMENT),
    }
    assert fixed.cli("plan").code == 0
    fixed.run()
    expected = with_statistics_of(normed(), [fixed.raw], fixed.raw) * inside
    assert_close(fixed.stored(), expected[:, 6:10, 14:18, 14:18])


def test_what_plan_says_of_nets_that_it_helps_or_does_not(fixed):
    def said(**model):
        fixed.settings["model"] = model
        return " ".join(fixed.cli("plan").text.split())

    helped, gated = (f"{normed_nets.__file__}:{name}" for name in ("normed", "gated"))
    assert "would make this model local" in said(factory=helped, input_shape=TILE, overlap=0.5)
    assert "would make" not in said(factory=gated, input_shape=TILE)
    assert "still not local" in said(factory=gated, input_shape=TILE, statistics="fixed")
    assert "Set model.input_shape" in said(factory=helped, statistics="fixed")
    assert "no InstanceNorm" in said(factory=f"{nets.__file__}:unet", statistics="fixed")


def test_tune_and_preview_show_how_many_labels_change(fixed, monkeypatch):
    monkeypatch.setattr(tune, "_LEAST_SECONDS", 0.001)
    monkeypatch.setattr(tune, "_SETTINGS", [("float32", False)])
    monkeypatch.setattr("blockpredict.cli.commands.set_up_for_tiles", lambda: None)
    fixed.settings["blocks"]["shape"] = fixed.raw.shape
    shown = fixed.cli("preview", "-o", fixed.folder / "preview.png").out
    tuned, labels = [], []
    for statistics in ("fixed", "tile"):
        fixed.settings["model"]["statistics"] = statistics
        tuned.append(" ".join(fixed.cli("tune", "--no-compile").out.split()))
        fixed.run(overwrite=True)
        labels.append(fixed.stored() > 0)
    changed = np.not_equal(*labels)
    assert all(f"changes {changed.mean():.2%} of the labels" in text for text in tuned)
    sections = np.concatenate([changed[:, 8].ravel(), changed[:, 7:10, 16].ravel()])
    assert f"{sections.mean():.2%} of the labels of output differ" in " ".join(shown.split())
