"""`segment.stitch`: linking the objects of consecutive sections."""

from collections.abc import Iterator
from typing import Annotated, Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from blockpredict.config import SegmentConfig
from blockpredict.geometry.blocks import slices_of
from blockpredict.tasks.segment.block_input import BlockInput
from blockpredict.tasks.segment.fragments import Fragments, Integers
from blockpredict.tasks.segment.merging import FragmentTables, merge_named
from blockpredict.tasks.segment.method import Method
from blockpredict.tasks.segment.numbering import Objects
from blockpredict.tasks.segment.ranges import Ranges, Rows, first_of_each
from blockpredict.tasks.segment.stages import Pass

# Two objects of consecutive sections, the voxels that they share, and the sum of their areas.
# A row whose `other` is 0 only has a part of one object's area.
_OVERLAP = np.dtype(
    [("object", "i8"), ("other", "i8"), ("shared", "i8"), ("areas", "i8"), ("is_best", "?")]
)


class StitchSettings(SegmentConfig):
    """The keys of a method that can segment each section alone."""

    later_keys = frozenset({"stitch"})

    stitch: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Link the objects of consecutive sections if their IoU is above this."""


OwnSettings = TypeVar("OwnSettings", bound=StitchSettings)


class StitchingMethod(Method[OwnSettings]):
    """A method with `stitch`. It must refuse that key if its objects could span sections."""

    @property
    def stitches(self) -> bool:
        return self.settings.stitch is not None and self.plan.shape[0] > 1

    @property
    def min_size(self) -> int:
        """For its own merge. Objects that will be stitched are judged once they are whole."""
        return 0 if self.stitches else self.settings.min_size

    def merge(self, fragments: FragmentTables) -> Objects:
        return merge_named(fragments, self.min_size)

    def own_passes(self) -> list[Pass]:
        """Return its passes without the stitching."""
        return super().passes()

    def passes(self) -> list[Pass]:
        *first, last = self.own_passes()
        if not self.stitches:
            return [*first, last]
        stitch = Pass("stitch", (1, 0, 0), self._overlaps, "merge", self._link, takes="labels")
        return [*first, last._replace(merge_name="sections"), stitch]

    def _overlaps(self, given: BlockInput) -> Fragments:
        """Make a fragment of each object, and count what it shares with those below it."""
        assert given.earlier is not None
        own = given.earlier[slices_of(given.block, given.read)]
        below = given.earlier[given.block.begin[0] - given.read.begin[0] + 1 :]
        parts = [np.zeros(0, _OVERLAP)]
        for upper, lower in zip(own, below, strict=False):
            both = (upper > 0) & (lower > 0)
            upper, lower = upper[both], lower[both]
            runs = np.flatnonzero(np.diff(upper, prepend=0) | np.diff(lower, prepend=0))
            shared = np.diff(runs, append=len(upper))
            parts.append(_pooled(_rows(upper[runs], lower[runs], shared=shared)))
        fragments = Fragments.of_names(own, given.block, self.plan.shape)
        fragments.tables["overlaps"] = np.concatenate(parts)
        return fragments

    def _link(self, fragments: FragmentTables) -> Objects:
        return merge_named(fragments, self.settings.min_size, self._matches(fragments))

    def _matches(self, fragments: FragmentTables) -> Iterator[Integers]:
        """Yield the pairs to link. The rows are sorted by the upper, lower and upper object."""
        assert self.settings.stitch
        uppers, lowers, chosen = (Ranges(_OVERLAP, "object", fragments.scratch) for _ in range(3))
        for _, tables in fragments.of_each_block():
            uppers.add(tables["overlaps"])
            areas = _rows(tables["names"], 0, areas=tables["measures"]["voxels"])
            uppers.add(areas)
            lowers.add(areas)
        for rows in uppers:
            lowers.add(_swapped(_with_area(rows)))
        for rows in map(_with_area, lowers):
            rows["is_best"][_best(rows)] = True
            chosen.add(_swapped(rows[_iou(rows) > self.settings.stitch]))
        for rows in chosen:
            best = rows[_best(rows)]
            yield np.stack([best["object"], best["other"]], 1)[best["is_best"]]


def _rows(objects: Integers, others: Integers | int, **fields: NDArray[Any]) -> Rows:
    rows = np.zeros(len(objects), _OVERLAP)
    for name, values in {"object": objects, "other": others, **fields}.items():
        rows[name] = values
    return rows


def _swapped(rows: Rows) -> Rows:
    kept = {name: rows[name] for name in ("shared", "areas", "is_best")}
    return _rows(rows["other"], rows["object"], **kept)


def _pooled(rows: Rows) -> Rows:
    """Return one row for each pair, in order."""
    rows = rows[np.lexsort([rows["other"], rows["object"]])]
    firsts = np.union1d(first_of_each(rows["object"]), first_of_each(rows["other"]))
    sums = {name: np.add.reduceat(rows[name], firsts) for name in ("shared", "areas")}
    return _rows(rows["object"][firsts], rows["other"][firsts], **sums)


def _with_area(rows: Rows) -> Rows:
    """Add the area of each `object` to its pairs, and return those."""
    rows = _pooled(rows)
    areas, pairs = rows[rows["other"] == 0], rows[rows["other"] > 0]
    pairs["areas"] += areas["areas"][areas["object"].searchsorted(pairs["object"])]
    return pairs


def _iou(rows: Rows) -> NDArray[np.float64]:
    return np.asarray(rows["shared"] / (rows["areas"] - rows["shared"]))


def _best(rows: Rows) -> NDArray[np.intp]:
    """Return the row of each object's best match. On a tie, that is the first of the others."""
    order = np.lexsort([rows["other"], -_iou(rows), rows["object"]])
    return order[first_of_each(rows["object"][order])]
