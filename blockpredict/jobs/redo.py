"""Which done blocks a resume must do again, since what they were made from was edited.

The user says so with `--redo`. An input that is another job's output says so itself.
"""

import functools
import math
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from funlib.geometry import Coordinate, Roi

from blockpredict.errors import ConfigError
from blockpredict.geometry.blocks import Flags
from blockpredict.geometry.grid import axis_maps
from blockpredict.geometry.regridding import covering
from blockpredict.geometry.volume_info import Box, VolumeFacts
from blockpredict.plans import InputPlan, Plan, TimePoint
from blockpredict.stages import stages_of
from blockpredict.tasks import region
from blockpredict.tasks.time_points import sample_pieces
from blockpredict.volumes.resampled import changed_with_given, changed_with_level
from blockpredict.volumes.sources import Sources

_Sample = tuple[str | None, ...]
_RANGE = re.compile(r"\s*(\d*)\s*:\s*(\d*)\s*")


@dataclass(frozen=True)
class Redo:
    """What the user has edited. `ranges` are in voxels of `path`, or else of the first input."""

    ranges: tuple[tuple[tuple[int, int | None], ...], ...] = ()
    mask: bool = False
    path: str | None = None

    def __bool__(self) -> bool:
        return bool(self.ranges or self.mask)

    @classmethod
    def parse(cls, texts: Sequence[str]) -> "Redo":
        """Read the values of `--redo`."""
        ranges = []
        for text in texts:
            matches = [_RANGE.fullmatch(part) for part in text.strip("[]() ").split(",")]
            if text != "mask" and not (all(matches) and len(matches) in (2, 3)):
                raise ConfigError(
                    f"--redo {text}: give voxels as Z0:Z1,Y0:Y1,X0:X1, such as 120:121,:,: for one "
                    "section, or give `mask`."
                )
            if text != "mask":
                ranges.append(
                    tuple((int(m[1] or 0), int(m[2]) if m[2] else None) for m in matches if m)
                )
        return cls(tuple(ranges), "mask" in texts)


NO_REDO = Redo()


class Edits:
    """The edits of a job's volumes between its stored plan and a fresh draft."""

    def __init__(self, old: Plan, fresh: Plan, redo: Redo) -> None:
        self._old, self._fresh = old, fresh
        if redo.mask and fresh.mask is None and redo.path is None:
            raise ConfigError("--redo mask needs a config with a mask.")
        masks = old.mask and fresh.mask and _newly_redone(old.mask.facts, fresh.mask.facts)
        self.mask = bool(fresh.mask and (redo.mask or masks))
        # In voxels of the first input.
        self.regions = [
            changed_with_level(after.facts, roi) - Coordinate(after.origin)
            for before, after in zip(old.inputs, fresh.inputs, strict=False)
            for roi in _newly_redone(before.facts.as_read, after.facts.as_read)
        ]
        named = [each for each in fresh.inputs if redo.path in (None, each.facts.location)]
        for ranges in redo.ranges if named else ():
            typed = _as_roi(ranges, named[0].facts.as_given)
            self.regions.append(_changed(named[0], typed, named))

    def accepted(self, sources: Sources) -> Plan:
        """Return the stored plan with fresh samples where the edits are, and only there."""
        old, fresh = self._old, self._fresh
        update: dict[str, object] = {}
        if self.regions and len(old.inputs) == len(fresh.inputs):
            update["inputs"] = tuple(
                self._resampled(*each, sources, index)
                for index, each in enumerate(zip(old.inputs, fresh.inputs, strict=True))
            )
            if len(old.time_points) == len(fresh.time_points):
                points = range(len(old.time_points))
                update["time_points"] = tuple(self._resampled_point(n, sources) for n in points)
        if self.mask and old.mask and fresh.mask:
            update["mask"] = old.mask.model_copy(update={"sample": fresh.mask.sample})
        return old.model_copy(update=update)

    def blocks(self, plan: Plan) -> Flags:
        """Return the blocks of the first stage, at any one time point, that see an edit."""
        stage = stages_of(plan)[0]
        seeing = [stage.blocks_seeing(roi) for roi in self.regions]
        return functools.reduce(np.logical_or, seeing, np.zeros(len(stage.grid), bool))

    def _resampled(
        self, old: InputPlan, fresh: InputPlan, sources: Sources, index: int
    ) -> InputPlan:
        volume, origin = sources.inputs[index], Coordinate(fresh.origin)
        in_roi = volume.region_pieces(region.seen_by(self._fresh) + origin)
        return old.model_copy(
            update={
                "sample": self._merged(old.sample, fresh.sample, volume.sample_pieces(), fresh),
                "roi_sample": self._merged(old.roi_sample, fresh.roi_sample, in_roi, fresh),
            }
        )

    def _resampled_point(self, number: int, sources: Sources) -> TimePoint:
        old, fresh = self._old.time_points[number], self._fresh.time_points[number]
        rows = zip(old.samples, fresh.samples, sources.inputs, self._fresh.inputs, strict=True)
        samples = tuple(
            self._merged(was, now, sample_pieces(volume, number, self._old.time_count), source)
            for was, now, volume, source in rows
        )
        return old.model_copy(update={"samples": samples})

    def _merged(self, old: _Sample, new: _Sample, pieces: list[Roi], source: InputPlan) -> _Sample:
        places = [changed_with_level(source.facts, p) - Coordinate(source.origin) for p in pieces]
        edited = [any(place.intersects(roi) for roi in self.regions) for place in places]
        return tuple(
            b if is_edited else a for is_edited, a, b in zip(edited, old, new, strict=False)
        )


def boxes_of(plan: Plan, flags: Flags, most: int = 16) -> list[Box]:
    """Return boxes of output voxels that cover these blocks: one for each, or one around all."""
    grid = plan.grid()
    # Any edit can give every object another number.
    cells = np.argwhere(flags.reshape(-1, *grid.counts).any(0) | bool(plan.config.segment))
    ends = (
        [(cell, cell) for cell in cells] if len(cells) <= most else [(cells.min(0), cells.max(0))]
    )
    return [
        Box.model_validate(
            {
                "id": uuid.uuid4().hex[:12],
                "begin": (first * grid.block_shape).tolist(),
                "end": np.minimum((last + 1) * grid.block_shape, grid.shape).tolist(),
                "within": grid.shape,
            }
        )
        for first, last in ends
    ]


def _changed(counted: InputPlan, roi: Roi, edited: Sequence[InputPlan]) -> Roi:
    """Return the first input's voxels that an edit may reach. `roi` is in voxels of `counted`."""
    if not any(each.facts.resampled for each in edited):
        return roi - Coordinate(counted.origin)
    reached = []
    for each in edited:
        own = covering(axis_maps(counted.facts.as_given, each.facts.as_given), roi)
        reached.append(changed_with_given(each.facts, own) - Coordinate(each.origin))
    return functools.reduce(Roi.union, reached)


def _newly_redone(before: VolumeFacts, after: VolumeFacts) -> list[Roi]:
    """Return where the job that wrote a volume has redone it since, in the volume's voxels."""
    if before.run_id != after.run_id:
        return []
    regions = []
    for box in set(after.redone) - set(before.redone):
        ratio = np.divide(after.shape, box.within)  # below 1 for a lower level
        begin = Coordinate(
            math.floor(b * r) - int(r < 1) for b, r in zip(box.begin, ratio, strict=True)
        )
        end = Coordinate(math.ceil(e * r) + int(r < 1) for e, r in zip(box.end, ratio, strict=True))
        regions.append(Roi(begin, end - begin))
    return regions


def _as_roi(ranges: tuple[tuple[int, int | None], ...], facts: VolumeFacts) -> Roi:
    shape = facts.shape[-facts.ndim :]
    whole = [(b, n if e is None else e) for (b, e), n in zip(ranges, shape, strict=False)]
    inside = all(b < e <= n for (b, e), n in zip(whole, shape, strict=False))
    if len(ranges) != facts.ndim or not inside:
        typed = ",".join(f"{b}:{'' if e is None else e}" for b, e in ranges)
        raise ConfigError(
            f"--redo {typed} is not a region of {facts.location}, whose shape is {list(shape)}. "
            "Give a range of its voxels for each axis; the end is not included."
        )
    begin, end = (Coordinate(side) for side in zip(*[(0, 1), *whole][-3:], strict=True))
    return Roi(begin, end - begin)
