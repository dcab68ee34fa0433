"""How two grids of voxels lie to each other, from their places in physical space."""

import math
from fractions import Fraction
from typing import Protocol

from blockpredict.geometry.regridding import AxisMap
from blockpredict.geometry.volume_info import VolumeFacts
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


def maps_to_model(fed: VolumeFacts) -> list[AxisMap]:
    """Return where the voxels that a model is fed lie in the level that is read."""
    orders = fed.resampled and fed.resampled.orders
    return _stretched(fed.as_read, fed, orders) if orders else axis_maps(fed.as_read, fed)


def maps_to_given(fed: VolumeFacts) -> list[AxisMap]:
    """Return where the voxels of an input, as it is given, lie in those that a model is fed."""
    orders = fed.resampled and fed.resampled.orders_back
    return _stretched(fed, fed.as_given, orders) if orders else axis_maps(fed, fed.as_given)


def _stretched(old: Placed, new: Placed, orders: tuple[int, int, int]) -> list[AxisMap]:
    """Relate two grids that have the same extent."""
    rows = zip(old.shape, new.shape, orders, strict=True)
    return [AxisMap(Fraction(n, m), Fraction(0), n, order) for n, m, order in rows]
