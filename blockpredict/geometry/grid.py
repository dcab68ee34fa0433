"""Voxels in physical space, and how two grids of them lie to each other."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from blockpredict.config.quantities import format_list
from blockpredict.geometry.regridding import AxisMap
from blockpredict.geometry.units import convert, exact
from blockpredict.storage.records import Record

T = TypeVar("T")
# Whether an offset is `stated`, only `assumed` for want of one, `disputed` between programs, or
# part of an affine that the config has `overridden`, and that other files may still share.
Anchor = Literal["stated", "assumed", "disputed", "overridden"]

_SIZE_ROUNDING = 2e-7  # relative: a voxel size may have been through float32
_OFFSET_ROUNDING = Fraction(1, 1000)  # of a voxel
# In voxels. A centre on an edge belongs to the later voxel, whichever way floats round.
_EDGE = 1e-6


class Placed(Protocol):
    """A `Grid`, or a plan, which places its outputs by the same names."""

    @property
    def shape(self) -> tuple[int, int, int]: ...
    @property
    def voxel_size(self) -> tuple[float, float, float]: ...
    @property
    def offset(self) -> tuple[float, float, float]: ...
    @property
    def units(self) -> str | None: ...


class Grid(Record):
    """Voxels in physical space, along their own axes.

    Triples are always z, y, x: a 2D image has one section, of thickness 1, at z = 0.
    """

    shape: tuple[int, int, int]
    voxel_size: tuple[float, float, float]
    offset: tuple[float, float, float]  # of the first voxel's corner
    units: str | None = None  # one for all axes, as a symbol: nm, um, mm
    ndim: int = 3  # spatial axes: 2 or 3
    anchor: Anchor = "assumed"

    def shown(self, values: Sequence[T]) -> list[T]:
        """Return a triple without the z of a 2D image."""
        return list(values[-self.ndim :])

    def describe(self) -> str:
        shape, size, offset = (
            format_list(self.shown(values)) for values in (self.shape, self.voxel_size, self.offset)
        )
        return f"shape {shape}, voxel size {size}, offset {offset} {self.units or ''}".strip()

    def in_units(self, units: str | None) -> Self:
        """Return the same voxels in other units. If either is None, the numbers stay."""
        size, offset = (
            (*values[: -self.ndim], *(convert(v, self.units, units) for v in self.shown(values)))
            for values in (self.voxel_size, self.offset)
        )
        update = {"voxel_size": size, "offset": offset, "units": units or self.units}
        return self.model_copy(update=update)

    def nearest(self, other: "Grid", axis: int, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the voxels under the centres of those of `other`. They may lie outside the grid.

        A 2D image lies under every section. Stored hashes of masks depend on this arithmetic.
        """
        if axis < 3 - min(self.ndim, other.ndim):
            return np.zeros_like(indices)
        size = convert(self.voxel_size[axis], self.units, other.units)
        corner = convert(self.offset[axis], self.units, other.units)
        ratio, start = other.voxel_size[axis] / size, (other.offset[axis] - corner) / size
        return np.floor((indices + 0.5) * ratio + start + _EDGE).astype(np.int64)


def axis_maps(old: Placed, new: Placed) -> list[AxisMap]:
    """Relate two grids. What differs from a simple relation only by rounding is taken for it."""
    maps = []
    for axis, length in enumerate(old.shape):
        size, corner = (
            exact(convert(values[axis], old.units, new.units))
            for values in (old.voxel_size, old.offset)
        )
        ratio = exact(new.voxel_size[axis]) / size
        if math.isclose(simple := ratio.limit_denominator(1000), ratio, rel_tol=_SIZE_ROUNDING):
            ratio = simple
        start = (exact(new.offset[axis]) - corner) / size
        # Corners that meet: of the old grid and of some new voxel, or the other way round.
        for step in (ratio, Fraction(1)):
            if abs(round(start / step) * step - start) <= _OFFSET_ROUNDING * min(
                ratio, Fraction(1)
            ):
                start = round(start / step) * step
                break
        maps.append(AxisMap(ratio, start, length))
    return maps
