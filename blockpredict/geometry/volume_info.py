"""What is known of a volume, as a plan stores it."""

from fractions import Fraction
from typing import Any, Literal

from blockpredict.geometry.grid import Grid, axis_maps
from blockpredict.geometry.regridding import AxisMap
from blockpredict.storage.records import Record

_Floats = tuple[float, float, float]
# A unit vector for each of z, y and x. Its components are in the same order, so in NIfTI's world
# they are superior, anterior and right.
Direction = tuple[_Floats, _Floats, _Floats]
_PLACEMENT = ("voxel_size", "offset", "units", "direction")


class Box(Record):
    """A region of an output that was computed again, in voxels of its finest level."""

    id: str
    begin: tuple[int, int, int]
    end: tuple[int, int, int]
    within: tuple[int, int, int]  # the shape of that level


class TimeAxis(Record):
    """When time points were taken: in even steps from `start`, or else at `times`."""

    start: float = 0.0
    step: float = 1.0
    times: tuple[float, ...] = ()
    units: str | None = None  # as a symbol: ms, s, min


class Header(Record):
    """The fields that place a file of raw data, for outputs in the same format to repeat."""

    format: str
    fields: dict[str, Any]  # by the format's own names
    grid: Grid  # what they come to


class VolumeInfo(Grid):
    """A volume's grid, its dtype and its direction, and where those are known from."""

    location: str
    format: str
    channels: int  # after `channels` of the config
    dtype: str
    chunk_shape: tuple[int, int, int]  # the smallest piece that can be read alone
    origins: dict[str, str]  # where axes, voxel_size, offset and units each came from
    direction: Direction | None = None  # if the metadata says where the axes point
    size_doubt: str | None = None  # why a part of the voxel size is a guess
    raw_grid: Grid | None = None  # of an output: that of the raw data from which it stems
    header: Header | None = None  # of that raw data, unless a config has overridden it
    time_axis: TimeAxis | None = None  # if the metadata has one
    axes_as_guessed: bool = True  # False if the config's `axes` change the voxels' order
    warnings: tuple[str, ...] = ()
    run_id: str | None = None  # set if it is the output of a run
    redone: tuple[Box, ...] = ()  # what that run has done again since it was first complete
    resampled: "Resampling | None" = None  # if set, the fields above are what the model is fed

    @property
    def grid(self) -> Grid:
        return Grid(**{name: getattr(self, name) for name in Grid.model_fields})

    def placed_as(self, other: "VolumeInfo") -> "VolumeInfo":
        """Return this info with the place in the world that `other` has."""
        update = {name: getattr(other, name) for name in (*_PLACEMENT, "anchor", "raw_grid")}
        update["origins"] = other.origins
        if self.resampled:
            given, level = self.as_given.placed_as(other.as_given), self.as_read
            update["resampled"] = self.resampled.model_copy(
                update={"given": given, "level": level.placed_as(other.as_read)}
            )
        return self.model_copy(update=update)

    @property
    def as_given(self) -> "VolumeInfo":
        """The volume that the config names, before any resampling."""
        return self.resampled.given if self.resampled else self

    @property
    def as_read(self) -> "VolumeInfo":
        """The stored array that is read: that volume, or a coarser level of its pyramid."""
        return self.resampled.level if self.resampled else self

    @property
    def identity(self) -> dict[str, object]:
        """What tells this volume from another at the same path, its voxels aside."""
        own = self.model_dump(include={"shape", "channels", "dtype", "run_id", *_PLACEMENT})
        return own | {"resampled_from": self.as_read.identity} if self.resampled else own


class Resampling(Record):
    """How an input is brought to the model's voxel size."""

    given: VolumeInfo
    level: VolumeInfo
    method: Literal["linear", "nearest", "spline"]
    # Of the splines along each axis: for the input, and for a result on its way back.
    orders: tuple[int, int, int] | None = None
    orders_back: tuple[int, int, int] | None = None


class Normalization(Record):
    """How raw values become the model's input: raw * scale + shift, for each channel."""

    scale: tuple[float, ...]
    shift: tuple[float, ...]
    description: str
    clip: tuple[float, float] | None = None  # of raw values, so it comes first
    is_provisional: bool = False  # from a sample that won't do: the whole volume must be read
    is_measured: bool = False  # from the volume, because the model's folder asks for that


def maps_to_model(fed: VolumeInfo) -> list[AxisMap]:
    """Return where the voxels that a model is fed lie in the level that is read."""
    orders = fed.resampled and fed.resampled.orders
    return _stretched(fed.as_read, fed, orders) if orders else axis_maps(fed.as_read, fed)


def maps_to_given(fed: VolumeInfo) -> list[AxisMap]:
    """Return where the voxels of an input, as it is given, lie in those that a model is fed."""
    orders = fed.resampled and fed.resampled.orders_back
    return _stretched(fed, fed.as_given, orders) if orders else axis_maps(fed, fed.as_given)


def _stretched(old: Grid, new: Grid, orders: tuple[int, int, int]) -> list[AxisMap]:
    """Relate two grids that have the same extent."""
    rows = zip(old.shape, new.shape, orders, strict=True)
    return [AxisMap(Fraction(n, m), Fraction(0), n, order) for n, m, order in rows]
