"""`model.flips` gives the mean of passes over the mirrored volume, or over each mirrored tile."""

import itertools

import numpy as np
import pytest
import torch
from funlib.geometry import Roi

from blockpredict.config.loading import load_config
from blockpredict.engine import memory
from blockpredict.engine.feeding import Feeder
from blockpredict.engine.mirror_mean import MirrorMean
from blockpredict.engine.runners.sweeps import SweepRunner
from blockpredict.engine.sweep.check import SweepCheck
from blockpredict.engine.sweep.model import SweptModel
from blockpredict.errors import ConfigError
from tests import nets
from tests.jobs import blocks_seeing, draft_of, noise, write_volume
from tests.many_jobs.test_running import chain, reader
from tests.reference import whole_pass

OFFSETS = [(-1, 0, 0), (0, -3, 0), (0, 1, 1), (0, 1, -1)]
POOLING, KERNEL, STEP, CONTEXT = [(1, 2, 3)], (3, 3, 1), (1, 2, 3), (4, 6, 0)


def mean_of_mirrors(predict, raw, flips, offsets=()):
    """Pools what each pass says of each pair of voxels, whichever of the two it is stored at."""
    axes, said = ["zyx".index(name) for name in flips], {}
    for choice in itertools.product([False, True], repeat=len(axes)):
        mirror = list(itertools.compress(axes, choice))
        result = np.flip(predict(np.flip(raw, mirror).copy()), [axis + 1 for axis in mirror])
        signs = [-1 if axis in mirror else 1 for axis in range(3)]
        for place in np.ndindex(result.shape):
            said.setdefault(_subject(place, offsets, signs), []).append(result[place])
    mean = np.empty(result.shape)
    for place in np.ndindex(mean.shape):
        values = said[_subject(place, offsets, (1, 1, 1))]
        mean[place] = sum(values) / len(values)
    return mean


def _subject(place, offsets, signs):
    channel, voxel = place[0], place[1:]
    if channel >= len(offsets):
        return place
    other = tuple(v + o * s for v, o, s in zip(voxel, offsets[channel], signs, strict=True))
    return frozenset([voxel, other])


def collect_sweep_failures(monkeypatch):
    """A wrong sweep falls back to tiles, which would hide it."""
    reasons, init = [], SweepRunner.__init__
    monkeypatch.setattr(SweepRunner, "__init__", lambda *given: init(*given[:-1], reasons.append))
    return reasons


def local_job(job, shape, flips, offsets=OFFSETS, padded=False, pad="zeros", seed=0):
    """Set the job up, and return a function that gives its expected output."""
    args = {"pooling": POOLING, "kernel": KERNEL, "padded": padded, "outputs": 5}
    job.set_raw(noise(shape, seed))
    job.settings["model"] |= {"args": args, "flips": list(flips), "neighborhood": offsets}
    job.settings["model"]["activation"] = "sigmoid"
    job.settings["input"]["pad"] = pad
    net, context = nets.unet(**args), (0, 0, 0) if padded else CONTEXT

    def predict(raw):
        return whole_pass(lambda x: torch.sigmoid(net(x)), raw, context, STEP, pad)

    return lambda: mean_of_mirrors(predict, job.raw, flips, offsets)


@pytest.mark.parametrize("seed", range(12))
def test_any_volume_roi_mask_block_and_tile_gives_the_mean_of_whole_passes(job, monkeypatch, seed):
    random = np.random.default_rng(seed)
    shape = random.integers([1, 9, 5], [5, 34, 14])
    flips = ["y", "x", "yx", "zyx"][seed % 4]
    pad = ["zeros", "reflect", "edge"][seed % 3]
    expected = local_job(job, shape, flips, OFFSETS if seed % 5 else [], seed > 5, pad, seed)()
    begin = random.integers(0, shape // 2 + 1) * random.integers(2)
    end = random.integers(begin + 1, shape + 1) if random.integers(2) else shape
    size = (end - begin).tolist()
    job.settings["roi"] = {"offset": begin.tolist(), "shape": size, "units": "voxels"}
    job.settings["blocks"]["shape"] = random.integers([2, 7, 5], [5, 30, 14]).tolist()
    if seed % 2:
        mask = random.random(shape) < 0.03
        mask[*begin] = True
        place = {"resolution": [40, 4, 4], "offset": [80, 8, 12], "units": ["nm"] * 3}
        job.settings["mask"] = write_volume(job.folder / "mask.zarr", mask.astype("u1"), **place)
        expected *= mask
    job.settings["model"]["sweep"] = bool(random.integers(2))
    limit = int(10 ** random.uniform(3, 4.5))
    monkeypatch.setattr(memory, "most_tile_voxels", lambda *_: limit)

    notes = collect_sweep_failures(monkeypatch)
    job.run()

    np.testing.assert_allclose(job.stored(), expected[:, *map(slice, begin, end)], atol=1e-5)
    assert not notes


@pytest.mark.parametrize("sweep", [False, True])
def test_the_input_of_a_block_is_read_once(job, monkeypatch, sweep):
    local_job(job, (2, 21, 8), "yx")
    job.settings["model"] |= {"sweep": sweep, "vectors": {}}  # so that planning reads no tile
    job.settings["blocks"]["shape"] = [2, 11, 8]
    reads, read = [], Feeder.read
    monkeypatch.setattr(Feeder, "read", lambda *given: reads.append(given) or read(*given))
    monkeypatch.setattr("blockpredict.engine.checks.check_tile_of", lambda *_: None)
    sweeps, sweep_column = [], SweptModel.sweep
    monkeypatch.setattr(SweptModel, "sweep", lambda *g: sweeps.append(g) or sweep_column(*g))
    monkeypatch.setattr(SweepCheck, "checked", lambda *given: given[-1])
    job.run()
    assert (len(reads), len(sweeps)) == (2, 2 * 4 * sweep)


def test_each_fixed_tile_is_mirrored(job):
    args = {"pooling": POOLING, "kernel": KERNEL, "padded": True, "outputs": 5}
    job.set_raw(noise((2, 12, 12)))
    job.settings["model"] |= {"args": args, "flips": ["y", "x"], "neighborhood": OFFSETS}
    job.settings["model"] |= {"input_shape": [2, 6, 6], "overlap": 0}
    job.settings["blocks"]["shape"] = [2, 5, 12]
    job.run()
    net, stored = nets.unet(**args), job.stored()
    for y, x in itertools.product([slice(0, 6), slice(6, 12)], repeat=2):
        expected = mean_of_mirrors(
            lambda raw: whole_pass(net, raw, (0, 0, 0), STEP), job.raw[:, y, x], "yx", OFFSETS
        )
        np.testing.assert_allclose(stored[:, :, y, x], expected, atol=1e-5)


def test_redo_and_chains_know_every_voxel_that_a_block_depends_on(job):
    expected = local_job(job, (1, 41, 3), "y", [(0, -7, 0)])
    job.settings["blocks"]["shape"] = [1, 4, 3]
    job.settings["roi"] = {"offset": [0, 20, 0], "shape": [1, 4, 3], "units": "voxels"}
    config = load_config(job.config)
    plan = draft_of(config)
    before, raw, influential = expected()[:, :, 20:24], job.raw, []
    for y in range(41):
        job.raw = raw.copy()
        job.raw[:, y] ^= 128
        if not np.array_equal(expected()[:, :, 20:24], before):
            influential.append(Roi((0, y, 0), (1, 1, 3)))
    assert influential[0].begin[1] < 20 - CONTEXT[1] - STEP[1]
    assert all(blocks_seeing(plan, roi).all() for roi in influential)


@pytest.mark.parametrize(
    ("offsets", "channels", "message"),
    [(OFFSETS[:3], None, "not its mirror image along y"), (OFFSETS, [2], "Add 3 to output")],
)
def test_an_affinity_that_a_mirrored_pass_lacks_is_refused(job, offsets, channels, message):
    local_job(job, (2, 9, 6), "y", offsets)
    job.settings["output"]["channels"] = channels
    with pytest.raises(ConfigError, match=message):
        job.run()


def halving():
    return nets.seeded(lambda: torch.nn.Conv2d(1, 2, 4, 2))


def test_an_odd_length_is_mirrored_about_whole_output_voxels(job):
    job.set_raw(noise((2, 9, 7)))
    job.settings["model"] = {"factory": f"{__file__}:halving", "flips": "yx"}
    job.settings["blocks"]["shape"] = [2, 3, 3]
    job.run()

    @torch.no_grad()
    def predict(raw):
        padded = torch.from_numpy(np.pad(raw, [(0, 0), (1, 1), (1, 1)]) / 255).float()
        return halving()(padded[:, None]).movedim(0, 1).numpy()

    expected = mean_of_mirrors(predict, np.pad(job.raw, [(0, 0), (0, 1), (0, 1)]), "yx")
    np.testing.assert_allclose(job.stored(), expected, atol=1e-5)
    job.settings["model"]["flips"] = ["z"]
    with pytest.raises(ConfigError, match="the model is 2D"):
        job.run(overwrite=True)


def test_running_out_of_memory_changes_nothing_and_verify_agrees(job, monkeypatch):
    expected = local_job(job, (2, 21, 8), "yx")()
    job.settings["blocks"]["shape"] = [2, 21, 8]
    calls, add = itertools.count(), MirrorMean.add

    def add_or_fail(*given):
        if next(calls) == 2:
            raise MemoryError
        add(*given)

    monkeypatch.setattr(MirrorMean, "add", add_or_fail)
    job.run()
    assert next(calls) > 3 + 4
    np.testing.assert_allclose(job.stored(), expected, atol=1e-5)
    assert job.cli("verify", "--sample", 1).code == 0


def test_a_chain_on_a_roi_equals_the_chain_on_the_whole_volume(job):
    second = reader(pooling=[[1, 3, 3]]) | {"flips": "yx", "neighborhood": [[0, -4, 0], [0, 0, 5]]}
    chain(job, second, {"offset": [6, 29, 35], "shape": [3, 7, 9], "units": "voxels"})
    part = job.run()[1][0].array[:]
    del job.settings["roi"]
    whole = job.run(overwrite=True)[1][0].array[:]
    np.testing.assert_allclose(part, whole[:, 6:9, 29:36, 35:44], atol=1e-5)
