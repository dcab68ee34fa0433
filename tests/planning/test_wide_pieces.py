"""An input that is stored by section has each piece decoded about once."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
import tifffile
import torch
import zarr
from PIL import Image
from torch import nn

import blockpredict
from blockpredict.geometry import wide_pieces
from blockpredict.tasks.predict.processor import PredictProcessor
from blockpredict.volumes.presence import WatchedArray
from blockpredict.worker import pipeline
from tests.jobs import noise, write_volume

RAW = noise((12, 70, 1100))


def next_section():
    """Copies the section after each one, so blocks have context along z."""
    net = nn.Conv3d(1, 1, (3, 1, 1), bias=False)
    net.weight.data = torch.tensor([0.0, 0, 1]).reshape(1, 1, 3, 1, 1)
    return net


def as_zarr(folder):
    return write_volume(folder / "sections.zarr", RAW, chunks=(1, *RAW.shape[1:]))


def as_strips(folder):
    tifffile.imwrite(folder / "raw.tif", RAW, compression="zlib", rowsperstrip=8)
    return str(folder / "raw.tif")


def as_png(folder):
    (folder / "sections").mkdir()
    for z, section in enumerate(RAW):
        Image.fromarray(section).save(folder / f"sections/{z:02}.png", compress_level=1)
    return str(folder / "sections")


@pytest.fixture
def decodes(monkeypatch):
    """Counts each piece that blocks ask a reader for, as if no format had a cache of its own."""
    counts, read, open_stage = Counter(), WatchedArray.read, PredictProcessor.__init__

    def counting(self, slices):
        sides = zip(slices, self._stored.chunks, strict=True)
        counts.update(itertools.product(*(range(s.start // n, -(-s.stop // n)) for s, n in sides)))
        return read(self, slices)

    def opening(*arguments):
        open_stage(*arguments)
        counts.clear()  # of the samples that identify the input

    # A thread that is held up on a loaded machine would find its pieces gone from the cache.
    monkeypatch.setattr(pipeline, "io_thread_count", lambda block_bytes: 1)
    monkeypatch.setattr(WatchedArray, "read", counting)
    monkeypatch.setattr(PredictProcessor, "__init__", opening)
    return counts


def run_on(job, path):
    job.settings["model"] = {"factory": f"{__name__}:next_section"}
    job.settings["input"] = {"path": path, "normalize": "none", "pad": "edge"}
    job.settings["blocks"]["shape"] = [6, 35, 300]
    job.run()
    expected = np.concatenate([RAW[1:], RAW[-1:]])
    assert np.array_equal(zarr.open_array(job.output)[0], expected)


@pytest.mark.parametrize("write", [as_zarr, as_strips, as_png])
def test_blocks_that_share_a_piece_decode_it_once(job, decodes, write):
    run_on(job, write(job.folder))
    assert len(decodes) >= len(RAW)
    assert set(decodes.values()) == {1}


def test_pieces_that_do_not_fit_the_cache_are_decoded_for_each_block(job, decodes, monkeypatch):
    monkeypatch.setattr(wide_pieces, "MOST_CACHE_BYTES", 1000)
    run_on(job, as_zarr(job.folder))
    assert min(decodes.values()) >= 8


def free_plan(job, shape, chunks, workers):
    zarr.create_array(job.input, shape=shape, chunks=chunks, dtype="u1", overwrite=True)
    job.settings["model"] = {"factory": "torch.nn:Identity"}
    job.settings["output"]["dtype"] = "uint8"
    job.settings["blocks"] = {}
    job.settings["workers"] = {"launcher": "slurm", "gpus": 0, "count": workers}
    return blockpredict.plan(job.config)


@pytest.mark.parametrize("chunks", [(1, 4096, 4096), (1, 16, 4096)])
def test_many_workers_get_blocks_as_wide_as_a_piece(job, chunks):
    plan = free_plan(job, (960, 4096, 4096), chunks, workers=20)
    assert plan.block_shape[2] >= 4096
    assert plan.block_shape[1] >= chunks[1]
    assert plan.blocks >= 20


def test_one_worker_gets_blocks_whose_sections_fit_its_cache(job):
    plan = free_plan(job, (96, 4096, 4096), (1, 4096, 4096), workers=1)
    assert 8 <= plan.block_shape[0] < wide_pieces.MOST_CACHE_BYTES / 1.5 / 4096**2
    assert 2.5e6 <= math.prod(plan.output.chunks) <= 8e6
