"""The hashes of a few boxes of each volume, by which old releases noticed an edit.

They stand in for the hashes of old blocks, until `run` has taken those from the present voxels.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, Self

import numpy as np
from funlib.geometry import Coordinate, Roi

from blockpredict.geometry.blocks import Triple, triple
from blockpredict.jobs.migrations.stored_plans import is_old
from blockpredict.plans import Plan
from blockpredict.runfolder.block_record import MASK_PART
from blockpredict.runfolder.folder import state_folder
from blockpredict.runfolder.stored_plan import PlanFields
from blockpredict.stages.job_record import JobRecord
from blockpredict.stages.stage import Stage
from blockpredict.storage.records import Record, read_record
from blockpredict.tasks import region
from blockpredict.tasks.predict.inference import inference_of
from blockpredict.tasks.predict.plan import PredictPlan
from blockpredict.volumes.mask import EMPTY, UNREAD
from blockpredict.volumes.resampled import changed_with_level
from blockpredict.volumes.volume import Volume

SAMPLES_FILE, MASK_FILE = "old-samples.json", "old-mask.npy"
_TIME_LAPSE_BYTES = 256 << 20  # of one input, over all its time points
_Hashes = tuple[str | None, ...]  # None where a box could not be read


class _Source(Protocol):
    """A `BlockSource`, whose module needs this one."""

    name: str
    part: int
    volume: Volume

    def region(self, stage: Stage[Plan], block: Roi, time: int) -> Roi: ...

    def digest(self, stage: Stage[Plan], index: int, is_skipped: bool = False) -> int: ...


class Sample(Record):
    """The hashes of one volume: of all of it, of the part that is read, and of each time point."""

    whole: _Hashes
    part: _Hashes = ()
    part_box: tuple[Triple, Triple] = ((0, 0, 0), (0, 0, 0))  # its begin and shape
    time_points: tuple[tuple[int, _Hashes], ...] = ()

    def edits(self, volume: Volume) -> Iterator[Roi]:
        """Yield the boxes that have other voxels now."""
        boxes = volume.sample_pieces()
        yield from _differing(volume, boxes, self.whole)
        if self.part:
            yield from _differing(volume, volume.region_pieces(Roi(*self.part_box)), self.part)
        stride = _stride(volume, len(self.time_points))
        for number, (time, hashes) in enumerate(self.time_points):
            yield from _differing(volume.at_time(time), boxes[number % stride :: stride], hashes)


class Samples(Record):
    """The samples of a job."""

    inputs: tuple[Sample, ...]
    mask: Sample | None

    @classmethod
    def in_plan(cls, plan: PlanFields) -> Self:
        """Take them from the JSON of an old plan."""
        points = plan.get("time_points", ())
        inputs = (
            Sample(
                whole=source["sample"],
                part=source.get("roi_sample", ()),
                time_points=tuple((p["times"][index], p["samples"][index]) for p in points),
            )
            for index, source in enumerate(plan["inputs"])
        )
        return cls(inputs=tuple(inputs), mask=plan["mask"] and Sample(whole=plan["mask"]["sample"]))

    @classmethod
    def of(cls, plan: Plan) -> Self | None:
        """Return None for a run that is not old, or has lost them."""
        return read_record(state_folder(plan) / SAMPLES_FILE, cls)

    def with_boxes_of(self, plan: Plan) -> Self:
        """Add which part of each input was read, which the old plan only implied."""
        inputs = []
        for sample, source in zip(self.inputs, plan.inputs, strict=True):
            if sample.part:
                box = _part_read(plan) + Coordinate(source.origin)
                sample = sample.model_copy(
                    update={"part_box": (triple(box.begin), triple(box.shape))}
                )
            inputs.append(sample)
        return self.model_copy(update={"inputs": tuple(inputs)})


def sampled_edits(
    record: JobRecord, source: _Source, is_asked: bool, is_over: Callable[[], bool]
) -> list[Roi]:
    """Return where a volume differs from what an old release knew of it.

    `is_asked` is for `--redo`. `is_over` says when to stop reading.
    """
    samples = Samples.of(record.plan)
    if samples is None:
        return []
    if source.part != MASK_PART:
        return list(samples.inputs[int(source.name.removeprefix("input"))].edits(source.volume))
    assert samples.mask
    return [*samples.mask.edits(source.volume), *_mask_edits(record, source, is_asked, is_over)]


def limits_of_sample(plan: Plan, volume: Volume) -> list[str]:
    """Tell who asks for `--redo changed` if an edit under an old block may have been missed."""
    if not is_old(plan) or (_is_all_sampled(volume) and _stride(volume, plan.time_count) == 1):
        return []
    return [
        f"The blocks of an earlier release have no hashes, so only a sample of {volume.key} was "
        "compared for them. If you have edited it, name the region: --redo Z0:Z1,Y0:Y1,X0:X1."
    ]


def _is_all_sampled(volume: Volume) -> bool:
    return bool(
        sum(box.size for box in volume.sample_pieces()) >= math.prod(volume.info.as_read.shape)
    )


def _stride(volume: Volume, time_count: int) -> int:
    """Return how many time points share the boxes of one sample between them."""
    boxes = volume.sample_pieces()
    total = time_count * sum(box.size for box in boxes) * volume.voxel_bytes
    return min(math.ceil(total / _TIME_LAPSE_BYTES), len(boxes))


def _mask_edits(
    record: JobRecord, mask: _Source, is_asked: bool, is_over: Callable[[], bool]
) -> Iterator[Roi]:
    """Compare the mask within each block. Version 1 has no hashes, but did no empty block."""
    stage, volume, file = record.main, mask.volume, record.folder / MASK_FILE
    done, has_hashes = record.done(stage.name).reshape(stage.blocks.times, -1).any(0), file.exists()
    known = np.load(file) if has_hashes else np.full(stage.blocks.per_time, UNREAD, np.uint64)
    if is_asked and not _is_all_sampled(volume) and (done & (known == UNREAD)).any():
        yield volume.roi
        return
    for index in np.flatnonzero(known != UNREAD if has_hashes else done).tolist():
        now = mask.digest(stage, index, is_skipped=True)
        if now != known[index] if has_hashes else now == EMPTY:
            yield mask.region(stage, stage.blocks.roi(index), 0)
        if is_over():
            return


def _differing(volume: Volume, boxes: Sequence[Roi], hashes: _Hashes) -> list[Roi]:
    """A box that could not be read is skipped, so that fixing it allows a resume."""
    rows = zip(boxes, hashes, volume.digests(boxes), strict=False)
    differing = (box for box, old, new in rows if old and new and old != new)
    return [changed_with_level(volume.info, box) for box in differing]


def _part_read(plan: Plan) -> Roi:
    """Return the first input's voxels on which the output depends, as version 2 counted them."""
    roi = Roi(plan.begin, plan.shape)
    if not isinstance(plan, PredictPlan):
        return roi
    inference, first, axes = inference_of(plan), plan.inputs[0].info, plan.model.axes
    computed = inference.computed_for(roi)
    needed = region.under_output(triple(computed.begin), triple(computed.shape), axes, first)
    return region.with_context(needed, axes, first, inference.planes)
