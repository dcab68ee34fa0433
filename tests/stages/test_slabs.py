"""Blocks of several slabs: on tiles, on a runner that streams, and through storage."""

import threading
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch
import xxhash
import zarr
from funlib.geometry import Roi

import blockpredict
from blockpredict.config.loading import load_config
from blockpredict.engine import slabs
from blockpredict.errors import StopRunError
from blockpredict.jobs.drafts import Drafts
from blockpredict.outputs.arrays import Outputs
from blockpredict.outputs.chunks import checksum
from blockpredict.stages.output_stage import WritesBehind
from blockpredict.tasks.predict import planning as drafting
from blockpredict.tasks.predict.inference import inference_of
from blockpredict.tasks.predict.plan import PredictPlan
from blockpredict.tasks.task import sources_of
from tests.engines import predictor_of
from tests.jobs import Job, write_volume

SHAPE = (12, 30, 40)
WHOLE = Roi((0, 0, 0), SHAPE)
NUMBERS = np.arange(1, WHOLE.size + 1, dtype=np.float32).reshape(1, *SHAPE)


def in_slabs(job, monkeypatch, axis=0, rows=2, **output):
    """Make the job's plan have two blocks, cut into slabs."""
    job.settings["blocks"]["shape"] = [12, 32, 24]
    job.settings["output"] |= {"chunks": [2, 8, 8], **output}
    cut = {"slab_axis": axis, "slab_rows": rows}
    monkeypatch.setattr(drafting, "PredictPlan", lambda **fields: PredictPlan(**fields | cut))


def gappy_mask():
    """It has slabs along z that are empty, partly inside and all inside."""
    mask = np.zeros(SHAPE, np.uint8)
    mask[2:4, 3:9, 4:30] = mask[5, 20:, 1:5] = mask[8:10] = 1
    return mask


def use_mask(job, mask):
    placed = {"resolution": [40, 4, 4], "offset": [80, 8, 12]}
    job.settings["mask"] = write_volume(job.folder / "mask.zarr", mask, **placed)


def watch_writes(monkeypatch, fails=lambda index, slab: None):
    written, write = [], Outputs.write

    def watched(self, roi, values):
        plan, (array, *_) = self._plan, self.arrays
        index, _ = array.chunks.place(roi, 0)
        slab = roi.begin[plan.slab_axis] % plan.block_shape[plan.slab_axis] // plan.slab_rows
        fails(index, slab)
        checksums = write(self, roi, values)
        written.append((index, slab))
        return checksums

    monkeypatch.setattr(Outputs, "write", watched)
    return written


@pytest.mark.parametrize(("axis", "rows", "count"), [(0, 4, 6), (1, 8, 8), (2, 16, 3)])
def test_a_block_in_slabs_equals_one_pass(job, monkeypatch, axis, rows, count):
    in_slabs(job, monkeypatch, axis, rows)
    use_mask(job, gappy_mask())
    written = watch_writes(monkeypatch)
    job.run()
    assert len(written) == len(set(written)) == count
    np.testing.assert_allclose(job.stored(), job.expected() * gappy_mask(), rtol=0, atol=1e-5)
    assert job.cli("verify").code == 0


def test_each_level_of_a_pyramid_is_made_in_slabs_that_are_shards(job, monkeypatch):
    in_slabs(job, monkeypatch, 1, 8, layout="ome", levels=2, zarr_format=3, shard=True)
    written = watch_writes(monkeypatch)
    job.run()
    finest, coarse = (zarr.open_array(str(job.output / name)) for name in ("s0", "s1"))
    assert finest.shards[1:] == (12, 8, 24)
    assert len(written) == 8 + 2
    means = job.expected().reshape(-1, 12, 15, 2, 20, 2).mean((3, 5))
    np.testing.assert_allclose(coarse[:], means, rtol=0, atol=1e-5)
    assert job.cli("verify").code == 0


def test_a_block_that_was_cut_off_is_not_taken_for_whole_when_marks_are_lost(job, monkeypatch):
    def stop(index, slab):
        if (index, slab) == (1, 1):
            raise StopRunError("stopped")

    in_slabs(job, monkeypatch, rows=4)
    with monkeypatch.context() as stopping:
        written = watch_writes(stopping, stop)
        with pytest.raises(blockpredict.IncompleteError):
            job.run()
    assert {(0, 0), (0, 1), (0, 2), (1, 0)} <= set(written)
    (marks,) = job.run_folder.rglob("s0.done")
    marks.unlink()
    written = watch_writes(monkeypatch)
    job.run()
    assert sorted(written) == [(1, 0), (1, 1), (1, 2)]
    job.assert_exact()


def test_verify_finds_slabs_that_have_changed_places(job, monkeypatch):
    in_slabs(job, monkeypatch, rows=4)
    job.run()
    array = zarr.open_array(str(job.output))
    array[:, 4:8], array[:, 8:] = array[:, 8:], array[:, 4:8]
    reply = job.cli("verify")
    assert reply.code != 0
    assert "altered" in reply.text


def test_a_write_that_runs_out_of_memory_fails_its_block_and_is_done_again(job, monkeypatch):
    errors = [MemoryError()]

    def fail_once(index, slab):
        if slab == 0 and errors:
            raise errors.pop()

    in_slabs(job, monkeypatch)
    watch_writes(monkeypatch, fail_once)
    job.run()
    assert not errors
    job.assert_exact()


def test_a_block_of_one_slab_has_the_checksum_of_its_bytes():
    assert checksum([NUMBERS]) == xxhash.xxh3_64_intdigest(NUMBERS.tobytes())


def test_computing_waits_when_storage_falls_behind():
    writes, free, added = WritesBehind(), threading.Event(), threading.Event()
    writes.add(free.wait)
    writes.add(free.wait)
    threading.Thread(target=lambda: writes.add(free.wait) or added.set(), daemon=True).start()
    held_up = not added.wait(0.1)
    free.set()
    assert held_up
    assert added.wait(30)


@dataclass
class Numbering:
    """A runner that streams `NUMBERS` in pieces of three rows, one column after the other."""

    columns: int = 1
    fails_at: int | None = None  # it runs out of memory at this row, once
    streams_after: bool = True
    rows: list[int] | None = None  # in place of the right ones
    streams: bool = True
    regions: list[Roi] = field(default_factory=list)
    reached: int = 0

    def prepare(self, region):
        self.regions.append(region.roi)
        return NumberingPasses(self, region)


@dataclass
class NumberingPasses:
    runner: Numbering
    region: object

    def __call__(self, take, before_pass):
        roi, width = self.region.roi, SHAPE[2] // self.runner.columns
        for x in range(0, SHAPE[2], width):
            for z in self.runner.rows or range(roi.begin[0], roi.end[0], 3):
                if z == self.runner.fails_at:
                    self.runner.fails_at, self.runner.streams = None, self.runner.streams_after
                    raise MemoryError
                piece = Roi((z, 0, x), (3, SHAPE[1], width)).intersect(roi)
                if not piece.empty and self.region.wants_any(piece):
                    self.runner.reached = piece.end[0]
                    take(piece, [torch.from_numpy(NUMBERS[:, *piece.to_slices()])])


@pytest.fixture(scope="module")
def masked_plan(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("slabs"), None)
    job.settings["output"] |= {"channels": [0], "chunks": [2, 8, 8]}
    use_mask(job, gappy_mask())
    config = load_config(job.config)
    sources = sources_of(config)
    plan = Drafts(sources).for_new_run()
    plan = plan.model_copy(update={"block_shape": SHAPE, "slab_axis": 0, "slab_rows": 2})
    return plan, sources.mask_on(plan)


def streamed(plan, runner, mask=None):
    """Return the block's values, and the row that the runner had reached as each slab came."""
    predictor = predictor_of(inference_of(plan), mask, runner)
    values, reached = {}, []

    def store(slab):
        assert slab.number not in values
        (values[slab.number],) = predictor.fetch(slab)
        reached.append(runner.reached)

    store(predictor.compute(predictor.read(*plan.slabs(WHOLE)), store=store))
    return np.concatenate([values[number] for number in sorted(values)], 1), reached


def rows_of(runner):
    return [(roi.begin[0], roi.end[0]) for roi in runner.regions]


def test_a_slab_is_handed_over_as_soon_as_it_is_full(masked_plan):
    values, reached = streamed(masked_plan[0], runner := Numbering())
    np.testing.assert_array_equal(values, NUMBERS)
    assert (rows_of(runner), reached) == ([(0, 12)], [3, 6, 6, 9, 12, 12])


@pytest.mark.parametrize("columns", [1, 4])
def test_slabs_outside_the_mask_are_not_computed(masked_plan, columns):
    plan, mask = masked_plan
    values, _ = streamed(plan, runner := Numbering(columns), mask)
    np.testing.assert_array_equal(values, NUMBERS * gappy_mask())
    assert rows_of(runner) == [(2, 6), (8, 10)]


@pytest.mark.parametrize(
    ("streams_after", "rest"), [(True, [(8, 12)]), (False, [(8, 10), (10, 12)])]
)
def test_after_a_lack_of_memory_only_unfinished_slabs_are_computed(
    masked_plan, streams_after, rest
):
    runner = Numbering(fails_at=9, streams_after=streams_after)
    np.testing.assert_array_equal(streamed(masked_plan[0], runner)[0], NUMBERS)
    assert rows_of(runner) == [(0, 12), *rest]


def test_columns_get_shorter_if_their_slabs_take_too_much_memory(masked_plan, monkeypatch):
    monkeypatch.setattr(slabs, "_MOST_OPEN_BYTES", 4 * inference_of(masked_plan[0]).slab_bytes)
    values, _ = streamed(masked_plan[0], runner := Numbering(columns=2))
    np.testing.assert_array_equal(values, NUMBERS)
    assert rows_of(runner) == [(0, 12), (0, 6), (6, 12)]


@pytest.mark.parametrize(
    ("rows", "text"), [([0, 6, 9], "not cover all of z 2:4"), ([0, 0], "twice")]
)
def test_pieces_with_a_gap_or_an_overlap_are_refused(masked_plan, rows, text):
    with pytest.raises(RuntimeError, match=text):
        streamed(masked_plan[0], Numbering(rows=rows))


def test_slabs_that_cut_through_chunks_are_refused(masked_plan):
    with pytest.raises(StopRunError, match="cut through the chunks"):
        Outputs(masked_plan[0].model_copy(update={"slab_rows": 3}))


def test_memory_figures_do_not_grow_with_the_length_of_a_block(masked_plan):
    long = inference_of(masked_plan[0])
    short = replace(long, block_shape=(2, 30, 40), slab_rows=None)
    assert long.slab_bytes == short.slab_bytes == 2 * 30 * 40 * 4
    assert long.bytes_beside_tiles == short.bytes_beside_tiles
