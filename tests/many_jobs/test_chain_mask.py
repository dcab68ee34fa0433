"""A `mask` at the top of a chain: inside it, the result is that of the chain with no mask."""

import numpy as np
import pytest
import torch
from funlib.geometry import Roi
from scipy import ndimage

import blockpredict
from blockpredict.config import MaskConfig
from blockpredict.jobs.chain import config_of
from blockpredict.jobs.expanding import load_jobs
from blockpredict.volumes import mask as masks
from blockpredict.volumes.grown_mask import GrownMask
from blockpredict.volumes.opening import open_volume
from tests.jobs import noise, write_volume

SHAPE = (8, 60, 64)
PLACE = {"offset": [80, 8, 12], "units": ["nm"] * 3}
WHOLE = "covers the whole volume"


class Box(torch.nn.Module):
    """A lopsided sum, in which every voxel of the context weighs much."""

    def __init__(self, side=3, outputs=1, pools=False):
        super().__init__()
        self.pools, self.conv = pools, torch.nn.Conv3d(1, outputs, (1, side, side), bias=False)
        weights = torch.linspace(1, 2, self.conv.weight.numel()).view_as(self.conv.weight)
        self.conv.weight.data = weights * outputs / weights.sum()

    def forward(self, x, other=None):
        x = x if other is None else x + other
        if not self.pools:
            return self.conv(x)
        x = self.conv(torch.nn.functional.avg_pool3d(x, (1, 4, 4)))
        return torch.nn.functional.interpolate(x, scale_factor=(1, 4, 4))


def box(**args):
    return {"factory": f"{__file__}:Box", "args": args}


def write_mask(job, inside):
    sizes = [size * n / own for size, n, own in zip((40, 4, 4), SHAPE, inside.shape, strict=True)]
    write_volume(job.folder / "mask.zarr", inside.astype(np.uint8), resolution=sizes, **PLACE)


def thin_mask():
    inside = np.zeros(SHAPE, bool)
    inside[2:6, 21, 9:20] = inside[3, 0, 0] = inside[4, 22:26, 18] = True
    return inside


def set_chain(job, readers, early=None):
    job.set_raw(noise(SHAPE))
    write_mask(job, thin_mask())
    steps = {"early": {"model": box(), "input": str(job.input)} | (early or {})}
    steps |= {name: {"input": "out.zarr/early"} | step for name, step in readers.items()}
    for name, step in steps.items():
        step["output"] = {"path": f"out.zarr/{name}", **step.get("output", {})}
    job.settings = {
        "workers": job.settings["workers"],
        "blocks": {"shape": [8, 24, 24]},
        "mask": "mask.zarr",
        "steps": steps,
    }


def masks_of(job):
    jobs = load_jobs(job.config)
    return {each.values["step"]: config_of(jobs, each).mask for each in jobs.selected}


def assert_equals_unmasked_chain(job, last):
    """The reference masks only the last steps."""
    job.run()
    found = {name: job.stored(job.folder / f"out.zarr/{name}") for name in ("early", *last)}
    mask = job.settings.pop("mask")
    for name in last:
        job.settings["steps"][name].setdefault("mask", mask)
    job.run(overwrite=True)
    for name in last:
        expected = job.stored(job.folder / f"out.zarr/{name}")
        assert expected.any()
        np.testing.assert_allclose(found[name], expected, rtol=0, atol=1e-5)
    return WHOLE if found["early"].all() else None


AFFINITIES = {"neighborhood": [[0, -1, 0], [0, 0, -5]], "flips": ["y", "x"]}
READERS = {
    "valid": ({"model": box(side=7)}, None),
    "pooling": (
        {"model": box(pools=True), "input": {"path": "out.zarr/early", "pad": "reflect"}},
        None,
    ),
    "mirrored affinities": ({"model": box(outputs=2) | AFFINITIES}, None),
    "blended": ({"model": box() | {"input_shape": [2, 10, 10], "overlap": 0.25}}, None),
    "coarser": ({"model": box() | {"voxel_size": [40, 10, 10]}}, None),
    "finer, and back": (
        {"model": box() | {"voxel_size": [40, 3, 3]}, "output": {"grid": "input"}},
        None,
    ),
    "segment": ({"segment": {"method": "agglomerate", "boundaries": True, "smooth": 1}}, None),
    "zscore": ({"model": box(), "input": {"path": "out.zarr/early", "normalize": "zscore"}}, WHOLE),
    "moved": ({"model": box(), "input": {"path": "out.zarr/early", "offset": [80, 48, 12]}}, WHOLE),
    "no mask": ({"model": box(), "mask": None}, WHOLE),
}


@pytest.mark.parametrize("kind", READERS)
def test_inside_the_mask_a_reader_sees_what_it_would_see_without(job, kind):
    reader, extent = READERS[kind]
    set_chain(job, {"late": reader})
    assert assert_equals_unmasked_chain(job, ["late"]) == extent


def test_margins_add_up_along_a_chain_and_serve_every_reader(job):
    both = {"model": box(side=5), "input": [str(job.input), "out.zarr/middle"]}
    set_chain(job, {"middle": {"model": box()}, "late": both, "other": {"model": box(side=5)}})
    margins = {name: mask.margin for name, mask in masks_of(job).items()}
    assert margins == {"early": (0, 3, 3), "middle": (0, 2, 2), "late": None, "other": None}
    assert_equals_unmasked_chain(job, ["late", "other"])


def test_a_thin_mask_is_not_lost_on_the_coarse_grid_of_an_earlier_step(job):
    late = {"model": box(side=1) | {"voxel_size": [40, 4, 4]}}
    set_chain(job, {"late": late}, {"model": box() | {"voxel_size": [80, 16, 16]}})
    assert_equals_unmasked_chain(job, ["late"])


def test_a_reader_of_a_pyramid_and_a_roi_go_with_the_mask(job):
    late = {"model": box() | {"voxel_size": [40, 16, 16]}}
    set_chain(job, {"late": late}, {"output": {"layout": "ome", "levels": 3}})
    write_mask(job, ndimage.binary_dilation(thin_mask(), iterations=2))
    masked = job.run()[1][0].array[:]
    job.settings["steps"]["late"]["mask"] = job.settings.pop("mask")
    np.testing.assert_allclose(masked, job.run(overwrite=True)[1][0].array[:], rtol=0, atol=1e-5)
    assert masked.any()

    set_chain(job, {"late": {"model": box(pools=True)}})
    job.settings["roi"] = {"offset": [2, 20, 12], "shape": [3, 8, 8], "units": "voxels"}
    job.settings["steps"]["early"]["output"] = "out.zarr/early"
    job.run(overwrite=True)
    assert_equals_unmasked_chain(job, ["late"])


def test_who_keeps_the_mask_as_it_is(job):
    set_chain(job, {"late": {"model": box(side=1)}})
    assert masks_of(job)["early"].margin is None
    set_chain(job, {"late": {"model": box()}}, {"mask": "mask.zarr"})
    assert masks_of(job)["early"].margin is None
    set_chain(job, {"late": {"model": box(), "input": str(job.input), "mask": "out.zarr/early"}})
    job.settings["steps"]["late"]["mask"] = {"path": "out.zarr/early", "threshold": 0.5}
    assert masks_of(job)["early"].margin is None


def test_objects_that_a_later_step_reads_are_those_of_the_whole_volume(job):
    late = {"model": box(), "input": {"path": "out.zarr/early", "normalize": "none"}}
    set_chain(job, {"late": late})
    job.settings["steps"]["early"].pop("model")
    job.settings["steps"]["early"]["segment"] = {"method": "components"}
    assert masks_of(job)["early"] is None


def test_an_edit_of_the_mask_reaches_the_blocks_in_its_margin(job):
    set_chain(job, {"late": {"model": box(side=7)}})
    plans = blockpredict.plan(job.config)
    assert [result.computed for result in job.run()] == [2, 2]
    assert [plan.values["step"] for plan in plans] == ["early", "late"]
    inside = thin_mask()
    inside[3, 46, 46] = True  # in one block, and within 3 voxels of three more
    write_mask(job, inside)
    assert job.cli("run", "--serial").code == 2
    assert job.run(redo="changed")[0].computed == 4
    assert_equals_unmasked_chain(job, ["late"])


@pytest.mark.parametrize("factor", [1, 2, 0.5])
def test_a_grown_mask_is_a_dilation_however_it_is_read(tmp_path, monkeypatch, factor):
    monkeypatch.setattr(masks, "_PIECE_BYTES", 500)  # so that it is read in several boxes
    shape, margin = (6, 20, 22), (1, 2, 3)
    own = np.random.default_rng(0).random([int(n * factor) for n in shape]) < 0.004 / factor**3
    path = write_volume(
        tmp_path / "m.zarr", own.astype(np.uint8), (3, 5, 4), resolution=[1 / factor] * 3
    )
    mask = GrownMask(
        open_volume(MaskConfig(path=path), "mask"), (1, 1, 1), (0, 0, 0), None, margin=margin
    )
    if factor == 2:  # the centre of voxel i is in voxel 2i + 1
        expected = ndimage.maximum_filter(own, [4 * n + 1 for n in margin])[1::2, 1::2, 1::2]
    else:
        voxels = np.kron(own, np.ones((int(1 / factor),) * 3, bool))
        expected = ndimage.maximum_filter(voxels, [2 * n + 1 for n in margin])
    whole, side = Roi((0, 0, 0), shape), (3, 5, 11)
    assert 0 < expected.mean() < 1
    np.testing.assert_array_equal(mask.read(whole), expected)
    digests = mask.block_digests(whole, side)
    for cell in np.ndindex(digests.shape):
        block = Roi(np.multiply(cell, side), side)
        assert mask.block_digests(block, side).item() == digests[cell]
        assert (digests[cell] != masks.EMPTY) == expected[block.to_slices()].any()


def test_a_step_with_no_mask_measures_an_earlier_one_everywhere(job):
    inside = np.zeros(job.raw.shape, np.uint8)
    inside[:4, :8, :8] = 1
    place = {"resolution": [40, 4, 4], "offset": [80, 8, 12], "units": ["nm"] * 3}
    job.settings["mask"] = write_volume(job.folder / "mask.zarr", inside, **place)
    table = {"path": "spots.csv", "intensity": {"net": str(job.output)}}
    job.settings["steps"] = {
        "net": {key: job.settings.pop(key) for key in ("model", "output")},
        "spots": {"segment": {"method": "peaks"}, "mask": None, "output": {"table": table}},
    }
    job.run()
    job.assert_exact()
