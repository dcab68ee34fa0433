"""Blended windows: each is computed once in a block, and no cut changes a bit of the result."""

import functools
import gc
from dataclasses import replace

import numpy as np
import pytest
import torch
from funlib.geometry import Roi
from torch import nn

from blockpredict.engine.runners import blending
from blockpredict.engine.runners.blending import Blender
from tests.engines import Engine
from tests.jobs import Job, noise, write_volume
from tests.models.loaders.test_nnunet import OTHER, SPACING, set_up
from tests.models.loaders.test_nnunet_inputs import use_nifti

SHAPE = (22, 19, 21)


class Contrast(nn.Module):
    """Depends on all of its window, and rounds alike in any batch."""

    def __init__(self, ndim=3, crop=0):
        super().__init__()
        self.axes, self.inner = list(range(2, 2 + ndim)), [slice(crop, -crop or None)] * ndim

    def forward(self, x):
        both = torch.cat([x / (0.1 + x.amax(self.axes, True)), x - x.amin(self.axes, True)], 1)
        return both[:, :, *self.inner]


def blended(job, shape=(8, 8, 8), overlap=0.5, crop=0, **model):
    job.set_raw(noise(SHAPE), resolution=[4, 4, 4])
    job.settings["model"] = {
        "factory": f"{__name__}:Contrast",
        "args": {"ndim": len(shape), "crop": crop},
        "input_shape": shape,
        "overlap": overlap,
        **model,
    }


def resampled(job):
    blended(job, (8, 12, 10), voxel_size=[5, 3, 4.5])
    job.settings["output"]["grid"] = "input"


def turned(codes, spacing):
    def use(job):
        set_up(job, reader="NibabelIOWithReorient", shape=(14, 15, 16), patch=(8, 12, 12))
        job.settings["output"] |= {"activation": "none"}
        use_nifti(job, np.pad(job.raw[0], [(5, 1), (0, 3), (2, 6)]), spacing, codes)

    return use


CASES = {
    "plain": blended,
    "cropping": lambda job: blended(job, (10, 9, 9), 0.25, crop=1),
    "flips": lambda job: blended(job, (12, 16, 16), 0.6, flips=["z"], vectors={}),
    "2d": lambda job: blended(job, (10, 12)),
    "planes": lambda job: blended(job, (12, 14), planes=["yx", "zx", "zy"], vectors={}),
    "resampled": resampled,
    "nnU-Net, backward": turned("LPI", SPACING),
    "nnU-Net, turned and resampled": turned("SLP", OTHER),
}


MASK = np.zeros(SHAPE, np.uint8)
for z in [*range(12), 16, 20, 21]:  # a slanting line, and then gaps
    MASK[z, z * 7 // 9, 20 - z * 4 // 5] = 1


@pytest.fixture(scope="module")
def engine_of(tmp_path_factory):
    """Returns a case's engine and model, which are made once."""

    @functools.cache
    def made(case):
        job = Job(tmp_path_factory.mktemp("windows"), None)
        CASES[case](job)
        if "nnU-Net" not in case:
            placed = {"resolution": [4, 4, 4], "offset": [80, 8, 12]}
            job.settings["mask"] = write_volume(job.folder / "mask.zarr", MASK, **placed)
        engine = Engine.of(job.config)
        model = engine.model()
        model.network._batch_size = 1  # a convolution may round by the size of its batch
        return engine, model

    return lambda case, masks=False: (
        made(case)[0] if masks else replace(made(case)[0], mask=None),
        made(case)[1],
    )


@pytest.fixture
def windows(monkeypatch):
    """Lists the input of each window or section that is blended."""
    added, add = [], Blender.add

    def watched(self, tile, kept):
        z, *others = tile.spans
        is_sections = z.size == len(self._weights) and (self._weights == self._weights[0]).all()
        starts = range(z.keep_from, z.keep_to) if is_sections else [z.start]
        added.extend((start, *(span.start for span in others)) for start in starts)
        add(self, tile, kept)

    monkeypatch.setattr(Blender, "add", watched)
    return added


def predicted(engine, model, block=None, axis=0, rows=None):
    shape = tuple(engine.inference.roi.shape)
    inference = replace(
        engine.inference, block_shape=block or shape, slab_axis=axis, slab_rows=rows
    )
    predictor = replace(engine, inference=inference).predictor(model=model)
    values = np.full((inference.outputs[0].channels, *shape), np.nan, np.float32)
    for index in range(len(inference.blocks)):
        slabs = inference.slabs(inference.blocks.roi(index))

        def store(slab, slabs=slabs):
            (values[:, *slabs[slab.number].to_slices()],) = predictor.fetch(slab)

        store(predictor.compute(predictor.read(*slabs), store=store))
    return values


@pytest.mark.parametrize("case", CASES)
def test_slabs_repeat_no_window_and_no_cut_changes_a_bit(engine_of, windows, case):
    engine, model = engine_of(case)
    whole, once = predicted(engine, model), len(windows)
    assert np.isfinite(whole).all()
    for axis in range(1 + (case == "2d")):
        windows.clear()
        np.testing.assert_array_equal(predicted(engine, model, None, axis, 3), whole)
        assert len(windows) == once
    for axis in (0, 2):
        np.testing.assert_array_equal(predicted(engine, model, (13, 30, 12), axis, 7), whole)


@pytest.mark.parametrize("case", ["plain", "2d", "planes", "resampled"])
def test_a_mask_skips_each_window_that_it_does_not_meet_and_changes_no_bit(
    engine_of, windows, case
):
    engine, model = engine_of(case, masks=True)
    whole = predicted(replace(engine, mask=None), model)
    everywhere = len(windows)
    windows.clear()
    np.testing.assert_array_equal(predicted(engine, model, rows=3), whole * MASK)
    assert len(windows) < everywhere
    if case == "plain":
        assert all(MASK[Roi(corner, (8, 8, 8)).to_slices()].any() for corner in windows)


@pytest.mark.parametrize("case", ["plain", "planes", "resampled", "nnU-Net, backward"])
def test_the_sums_stay_within_the_estimate_however_long_the_block(engine_of, monkeypatch, case):
    (engine, model), held, blenders, add = engine_of(case), [], set(), Blender.add

    def watched(self, tile, kept):
        add(self, tile, kept)
        blenders.add(self)
        layers = [layer for blender in blenders for layer in blender._layers.values()]
        held.append(sum(4 * layer.roi.size * (1 + len(layer.sums[0])) for layer in layers))

    monkeypatch.setattr(Blender, "add", watched)
    predicted(engine, model, rows=2)
    whole = replace(engine.inference, block_shape=tuple(engine.inference.roi.shape), slab_rows=2)
    assert whole.sum_bytes / 2 < max(held) <= whole.sum_bytes


def test_after_a_lack_of_memory_the_sums_are_freed_and_made_again(engine_of, monkeypatch):
    (engine, model), calls, add = engine_of("plain"), iter(range(10**6)), Blender.add
    whole = predicted(engine, model)

    def failing(self, tile, kept):
        if (call := next(calls)) == 45:
            raise MemoryError
        if call == 46:
            assert sum(type(each) is blending.Blender for each in gc.get_objects()) == 1
        add(self, tile, kept)

    monkeypatch.setattr(Blender, "add", failing)
    gc.collect()
    np.testing.assert_array_equal(predicted(engine, model, rows=3), whole)
    assert next(calls) > 46
