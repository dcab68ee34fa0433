"""How two grids of voxels lie to each other, from their places in physical space."""

import math
from fractions import Fraction
from typing import Protocol

from blockpredict.plans.regridding import AxisMap
from blockpredict.volumes.units import convert, exact

_SIZE_ROUNDING = 2e-7  # relative: a voxel size may have been through float32
_OFFSET_ROUNDING = Fraction(1, 1000)  # of a voxel


class Placed(Protocol):
    """Voxels in physical space, such as a `VolumeFacts`. `offset` is the first one's corner."""

    @property
    def shape(self) -> tuple[int, int, int]: ...
    @property
    def voxel_size(self) -> tuple[float, float, float]: ...
    @property
    def offset(self) -> tuple[float, float, float]: ...
    @property
    def units(self) -> str | None: ...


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
