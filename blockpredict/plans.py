"""The plan: everything that a worker needs to know, resolved once and stored as JSON."""

import json
import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from funlib.geometry import Coordinate, Roi
from pydantic import Field

from blockpredict.config import Config
from blockpredict.config.credentials import without_credentials
from blockpredict.geometry.affinities import Offsets
from blockpredict.geometry.blocks import BlockGrid, Triple, slabs_of, triple
from blockpredict.geometry.volume_info import Normalization, VolumeInfo
from blockpredict.storage.records import Record

RUN_FOLDER_VERSION = 3
Floats = tuple[float, float, float]


class SourcePlan(Record):
    """An input or a mask."""

    info: Annotated[VolumeInfo, Field(alias="facts")]
    # Hashes of a few boxes, by which a worker knows that its host sees the same volume.
    sample: tuple[str | None, ...] = ()
    recipe: str | None = None  # if it is a job's output, that job's


class InputPlan(SourcePlan):
    """An input, with its normalisation and its place on the first input's grid."""

    normalization: Normalization
    origin: Triple  # where voxel 0 of the first input is in this one
    shortfall: str | None = None  # says where it ends inside the model's context


class OutputPlan(Record):
    """One output: what its values are, and how they are stored."""

    path: str
    format: str  # a row of `tables.FORMATS`
    blocks_path: str  # what workers write: the path itself, or the zarr that it is exported from
    values: Literal["real", "classes", "objects"]
    channels: tuple[int, ...] = ()  # of the task's result
    channel_names: tuple[str, ...] = ()
    dtype: str
    range: tuple[float, float] | None = None  # what an integer type's range stands for
    chunks: Triple
    compression: str
    zarr_format: Literal[2, 3]
    shard: bool
    layout: Literal["array", "ome"]
    levels: int
    has_blocks: bool = Field(default=True, exclude=True)  # False: deleted after the export

    @property
    def is_exported(self) -> bool:
        """Whether it is made from blocks in zarr, and not written directly."""
        return self.blocks_path != self.path

    @property
    def is_labels(self) -> bool:
        return self.values != "real"

    @property
    def bounds(self) -> tuple[float, float] | None:
        """The least and the greatest value that the task can give, if they are known."""
        return None

    @property
    def stored_channels(self) -> tuple[int, ...]:
        """The shape in front of the spatial axes."""
        return () if self.is_labels else (len(self.channels),)

    @property
    def voxel_bytes(self) -> int:
        return math.prod(self.stored_channels) * np.dtype(self.dtype).itemsize

    def array_path(self, level: int = 0) -> str:
        return f"{self.blocks_path}/s{level}" if self.layout == "ome" else self.blocks_path


class TimePoint(Record):
    """What differs between the time points of a job. Each tuple has an entry for each input."""

    times: tuple[int, ...]
    normalizations: tuple[Normalization, ...]


class CensusPlan(Record):
    """A pass over the whole of one input, in blocks of a grid that may be turned against it."""

    input: int
    kind: Literal["values", "box"]  # all values; or the box of non-zero voxels, and their moments
    shape: Triple
    block_shape: Triple
    order: Triple = (0, 1, 2)  # the input's axis that each of the grid's is
    mirror: tuple[int, ...] = ()  # the input's axes that are reversed


class Level(Record):
    """One resolution of the outputs."""

    shape: Triple
    voxel_size: Floats
    factors: Triple  # from the level before


class Code(Record):
    """The files of a job's model, and a hash of their sizes and times."""

    files: tuple[str, ...] = ()
    signature: str | None = None  # None: the files prove nothing


class Plan(Record):
    """A job with every choice made. Each task adds its own fields. Shapes are always z, y, x."""

    version: int = RUN_FOLDER_VERSION
    first_version: int = RUN_FOLDER_VERSION  # the one in which the run began, for `migrations`
    task: str  # a row of `tables.TASKS`
    run_id: str
    created: str
    generation: int = 0  # raised by each resume, so that a block's newest record can be told
    config: Config
    inputs: tuple[InputPlan, ...]
    mask: SourcePlan | None
    begin: Triple  # of the ROI, in output voxels from the corner of the first input
    offset: Floats  # of the ROI's corner, in world units
    levels: tuple[Level, ...]
    block_shape: Triple
    outputs: tuple[OutputPlan, ...]
    time_points: tuple[TimePoint, ...] = ()  # if set, the outputs have a time axis
    only_counts_time: bool = False  # True: that axis is 0, 1, 2, ..., whatever the input's says
    # A block is read and written in slabs of `slab_rows` output voxels along this axis. A slab is
    # a whole number of the files of every output. None: a block is one slab.
    slab_axis: int = Field(default=0, ge=0, le=2)
    slab_rows: int | None = Field(default=None, gt=0)
    recipe: str | None = None  # a hash of all settings that decide the voxels
    # While these two hold, the settings are unchanged, and the model need not be loaded to see it.
    config_hash: str | None = None
    code: Code = Code()
    # The passes that workers make for its statistics. Until they end, those are provisional.
    censuses: tuple[CensusPlan, ...] = ()
    # For each time point, a hash of the statistics that the input had when it was last accepted.
    statistics_seen: tuple[str, ...] = ()
    # Hashes of sample tiles that differ from the calibration's, but were accepted by `--redo`.
    samples_seen: tuple[str, ...] = ()
    # Where a run folder of an earlier version is read from until a run upgrades it.
    state_view: str | None = Field(default=None, exclude=True)

    def fingerprint(self) -> dict[str, Any]:
        """Return what the task has resolved and must not change, by the names in a refusal."""
        return {}

    def provenance(self) -> dict[str, Any]:
        """Return what the task adds to the outputs' `blockpredict` attribute."""
        return {}

    def neighborhood_of(self, output: OutputPlan) -> Offsets:
        """Return the offsets of the result's first channels, if those are affinities."""
        return ()

    def diameter(self) -> float | None:
        """Return the output voxels across a usual object, if the task knows."""
        return None

    def statistics(self, time: int) -> object:
        """Return what was measured on the input of a time point, or None if nothing was."""
        rows = zip(self.config.input, self.normalizations(time), strict=True)
        return [(n.scale, n.shift) for i, n in rows if i.is_measured or n.is_measured] or None

    @property
    def crops_by_statistics(self) -> bool:
        """Whether they say which voxels are read, so that stale ones could hide an edit."""
        return False

    @property
    def stores_voxels(self) -> bool:
        """False if the output's voxels are read from the input. Its array is then empty."""
        return True

    def point(self, time: int) -> TimePoint:
        """Return the statistics of a time point, also in a job that has no time axis."""
        if self.time_points:
            return self.time_points[time]
        return TimePoint(times=(), normalizations=self.normalizations(0))

    def with_points(self, points: Sequence[TimePoint]) -> Self:
        """Return the plan with other statistics, as `point` gives them."""
        inputs = tuple(
            source.model_copy(update={"normalization": linear})
            for source, linear in zip(self.inputs, points[0].normalizations, strict=True)
        )
        own = tuple(points) if self.time_points else ()
        return self.model_copy(update={"inputs": inputs, "time_points": own})

    def normalizations(self, time: int) -> tuple[Normalization, ...]:
        if self.time_points:
            return self.time_points[time].normalizations
        return tuple(source.normalization for source in self.inputs)

    @property
    def time_count(self) -> int:
        return len(self.time_points) or 1

    @property
    def base(self) -> VolumeInfo:
        """The form of the first input from whose corner the output voxels count."""
        return self.inputs[0].info

    @property
    def corner(self) -> Coordinate:
        """The ROI's corner. Add it to a region of the output to count from the input's corner."""
        return Coordinate(self.begin)

    @property
    def why_inexact(self) -> tuple[str, ...]:
        """Why the output can't equal one pass over the whole volume."""
        return tuple(source.shortfall for source in self.inputs if source.shortfall)

    @property
    def ndim(self) -> int:
        return self.inputs[0].info.ndim

    @property
    def units(self) -> str | None:
        return self.inputs[0].info.units

    @property
    def shape(self) -> Triple:
        return self.levels[0].shape

    @property
    def voxel_size(self) -> Floats:
        return self.levels[0].voxel_size

    @property
    def slab_shape(self) -> Triple:
        """The shape of the largest slab, which is the most of a block that is handled at once."""
        return triple(self.slabs(self.grid().roi(0))[0].shape)

    @property
    def block_bytes(self) -> int:
        """The size of one slab of a block, in all outputs."""
        return math.prod(self.slab_shape) * sum(output.voxel_bytes for output in self.outputs)

    @property
    def holds_credentials(self) -> bool:
        settings = self.config.model_dump(mode="json", exclude={"workers"})
        return bool(without_credentials(settings) != settings)

    def grid(self, level: int = 0) -> BlockGrid:
        """Return the blocks of one time point."""
        return BlockGrid(self.levels[level].shape, self.block_shape)

    def blocks(self, level: int = 0) -> BlockGrid:
        """Return the blocks of all time points."""
        return BlockGrid(self.levels[level].shape, self.block_shape, self.time_count)

    def slabs(self, block: Roi) -> list[Roi]:
        """Cut a block of any level into its slabs."""
        return slabs_of(block, self.slab_axis, self.slab_rows)

    def outputs_at(self, level: int) -> list[OutputPlan]:
        return [output for output in self.outputs if level < output.levels]

    def describe_region(self, roi: Roi) -> str:
        ranges = zip("zyx", roi.begin, roi.end, strict=True)
        return ", ".join([f"{name} {begin}:{end}" for name, begin, end in ranges][-self.ndim :])

    def to_json(self) -> str:
        return json.dumps(self.model_dump(), indent=1, default=str)
