"""What is known of a volume, as a plan stores it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """The base of all that is stored as JSON: immutable, and with no unknown fields."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Box(Record):
    """A region of an output that was computed again, in voxels of its finest level."""

    id: str
    begin: tuple[int, int, int]
    end: tuple[int, int, int]
    within: tuple[int, int, int]  # the shape of that level


class VolumeFacts(Record):
    """A volume's shape, dtype and place in the world.

    Triples are always z, y, x: a 2D image has one section, of thickness 1, at z = 0.
    """

    location: str
    format: str
    ndim: int  # spatial axes in the file: 2 or 3
    shape: tuple[int, int, int]
    channels: int  # after `channels` of the config
    dtype: str
    chunk_shape: tuple[int, int, int]  # the smallest piece that can be read alone
    voxel_size: tuple[float, float, float]
    offset: tuple[float, float, float]  # of the first voxel's corner, in `units`
    units: str | None  # one for all axes, as a symbol: nm, um, mm
    origins: dict[str, str]  # where axes, voxel_size, offset and units each came from
    warnings: tuple[str, ...] = ()
    run_id: str | None = None  # set if it is the output of a run
    redone: tuple[Box, ...] = ()  # what that run has done again since it was first complete
    resampled: "Resampling | None" = None  # if set, the fields above are what the model is fed

    @property
    def as_given(self) -> "VolumeFacts":
        """The volume that the config names, before any resampling."""
        return self.resampled.given if self.resampled else self

    @property
    def as_read(self) -> "VolumeFacts":
        """The stored array that is read: that volume, or a coarser level of its pyramid."""
        return self.resampled.level if self.resampled else self

    @property
    def identity(self) -> dict[str, object]:
        """What tells this volume from another at the same path, its voxels aside."""
        own = self.model_dump(
            include={"shape", "channels", "dtype", "voxel_size", "offset", "units", "run_id"}
        )
        return own | {"resampled_from": self.as_read.identity} if self.resampled else own


class Resampling(Record):
    """How an input is brought to the model's voxel size."""

    given: VolumeFacts
    level: VolumeFacts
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
    is_measured: bool = False  # from the volume, because the model's folder asks for that
