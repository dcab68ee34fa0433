"""The interface for running a model on a region.

A runner decides which forward passes cover a region, reads their input, and produces the model's
activated float32 values part by part. It knows nothing of output dtypes or of storage, so one
runner can wrap another. Regions are in output voxels from the corner of the first input.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray
from torch import Tensor

from blockpredict.geometry.blocks import slices_of

# Takes a partial result: its place, and a (channel, z, y, x) tensor for each output.
# It must not keep the tensors, since the next pass needs their memory.
TakePartial = Callable[[Roi, Sequence[Tensor]], None]
# Called before each pass with the number of passes that will follow it. It may raise.
BeforePass = Callable[[int], None]
# Computes one region, on the computing thread, and hands it over in parts that do not overlap.
# They cover every wanted voxel. An unwanted voxel in a part may be anything, even NaN.
Passes = Callable[[TakePartial, BeforePass], None]

_BAND_VALUES = 1 << 24


@dataclass(frozen=True)
class Region:
    """A box of output voxels, and which of them are wanted."""

    roi: Roi
    wanted: NDArray[np.bool_] | None = None  # None means all
    carry: object = None  # what it shares with the slabs around it. A wrapper hands it on.

    def slabs(self) -> Iterator["Region"]:
        """Yield the slabs that it is made of, each with only the voxels that it wants itself."""
        yield self

    def wants_any(self, part: Roi) -> bool:
        return self.wanted is None or bool(self.wanted[slices_of(part, self.roi)].any())

    def part(self, roi: Roi) -> "Region":
        return Region(roi, None if self.wanted is None else self.wanted[slices_of(roi, self.roi)])


class Runner(Protocol):
    """A way of covering regions with forward passes of one model, on one job's inputs."""

    @property
    def streams(self) -> bool:
        """Whether it takes a region of many slabs, in memory that does not grow with its length.

        Such a runner reads its input as it goes, and hands parts over in order along the
        `slab_axis`. If it goes column by column, slabs are held until the last column. Any other
        runner is asked for one slab at a time. This may turn false, as when a runner falls back
        to tiles: it is read again before each region is run.
        """

    def prepare(self, region: Region) -> Passes:
        """Choose the passes for a region and read their input. Any thread may call this."""


def bands(roi: Roi, channels: int) -> Iterator[Roi]:
    """Cut a region along its longest axis, so that no step needs a copy of all its floats."""
    shape, begin = list(roi.shape), list(roi.begin)
    axis = shape.index(max(shape))
    shape[axis] = max(1, _BAND_VALUES * shape[axis] // (channels * roi.size))
    for first in range(roi.begin[axis], roi.end[axis], shape[axis]):
        begin[axis] = first
        yield Roi(begin, shape).intersect(roi)


def counting_on(before_pass: BeforePass, runs_after: float) -> BeforePass:
    """Wrap `before_pass` to count the passes of later runs too, judging by this one."""
    most = 0

    def counting(following: int) -> None:
        nonlocal most
        most = max(most, following + 1)
        before_pass(following + math.ceil(most * runs_after))

    return counting
