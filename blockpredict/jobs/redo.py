"""What `--redo` asks to be done again."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from funlib.geometry import Coordinate, Roi

from blockpredict.errors import ConfigError
from blockpredict.geometry.grid import axis_maps
from blockpredict.geometry.regridding import covering
from blockpredict.geometry.volume_info import VolumeInfo
from blockpredict.plans import InputPlan, Plan
from blockpredict.volumes.resampled import changed_with_given

_RANGE = re.compile(r"\s*(\d*)\s*:\s*(\d*)\s*")
_WORDS = ("changed", "mask")


@dataclass(frozen=True)
class Redo:
    """What the user has edited. `ranges` are in voxels of `path`, or else of the first input."""

    ranges: tuple[tuple[tuple[int, int | None], ...], ...] = ()
    changed: bool = False  # whatever the search finds
    mask: bool = False
    path: str | None = None
    boxes: tuple[Roi, ...] = ()  # left of an earlier command, in voxels of the first input

    def __bool__(self) -> bool:
        return bool(self.ranges or self.boxes or self.changed or self.mask)

    @classmethod
    def parse(cls, texts: Sequence[str]) -> "Redo":
        """Read the values of `--redo`."""
        ranges = []
        for text in (text for text in texts if text not in _WORDS):
            matches = [_RANGE.fullmatch(part) for part in text.strip("[]() ").split(",")]
            if not (all(matches) and len(matches) in (2, 3)):
                raise ConfigError(
                    f"--redo {text}: give `changed`, `mask`, or voxels as Z0:Z1,Y0:Y1,X0:X1, such "
                    "as 120:121,:,: for one section."
                )
            ranges.append(
                tuple((int(m[1] or 0), int(m[2]) if m[2] else None) for m in matches if m)
            )
        return cls(tuple(ranges), "changed" in texts, "mask" in texts)

    def regions(self, plan: Plan) -> list[Roi]:
        """Return the first input's voxels that the ranges may reach."""
        named = [each for each in plan.inputs if self.path in (None, each.info.location)]
        typed = (_as_roi(each, named[0].info.as_given) for each in self.ranges if named)
        return [*self.boxes, *(_changed(named[0], roi, named) for roi in typed)]


NO_REDO = Redo()


def _changed(counted: InputPlan, roi: Roi, edited: Sequence[InputPlan]) -> Roi:
    """Return the first input's voxels that an edit may reach. `roi` is in voxels of `counted`."""
    if not any(each.info.resampled for each in edited):
        return roi - Coordinate(counted.origin)
    reached = []
    for each in edited:
        own = covering(axis_maps(counted.info.as_given, each.info.as_given), roi)
        reached.append(changed_with_given(each.info, own) - Coordinate(each.origin))
    return functools.reduce(Roi.union, reached)


def _as_roi(ranges: tuple[tuple[int, int | None], ...], info: VolumeInfo) -> Roi:
    shape = info.shape[-info.ndim :]
    whole = [(b, n if e is None else e) for (b, e), n in zip(ranges, shape, strict=False)]
    inside = all(b < e <= n for (b, e), n in zip(whole, shape, strict=False))
    if len(ranges) != info.ndim or not inside:
        typed = ",".join(f"{b}:{'' if e is None else e}" for b, e in ranges)
        raise ConfigError(
            f"--redo {typed} is not a region of {info.location}, whose shape is {list(shape)}. "
            "Give a range of its voxels for each axis; the end is not included."
        )
    begin, end = (Coordinate(side) for side in zip(*[(0, 1), *whole][-3:], strict=True))
    return Roi(begin, end - begin)
