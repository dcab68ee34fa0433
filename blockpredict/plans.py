"""The plan: everything that a worker needs to know, resolved once and stored as JSON."""

import json
import math
from typing import Literal

import numpy as np
from funlib.geometry import Coordinate, Roi
from pydantic import Field

from blockpredict.config import Activation, Config, ModelConfig
from blockpredict.config.credentials import without_credentials
from blockpredict.errors import ResumeError
from blockpredict.geometry.affinities import Offsets
from blockpredict.geometry.blocks import BlockGrid, Triple, triple
from blockpredict.geometry.conditioning import Conditioning, Frame
from blockpredict.geometry.cost import Cost
from blockpredict.geometry.mirroring import Mirroring
from blockpredict.geometry.planes import ORDERS, Planes, in_order
from blockpredict.geometry.receptive_field import AxisGeometry, AxisTiler
from blockpredict.geometry.regridding import AxisMap, source_of
from blockpredict.geometry.volume_info import Normalization, VolumeFacts
from blockpredict.jobs.migrations.versions import RUN_FOLDER_VERSION, migrated
from blockpredict.storage.records import Record

Floats = tuple[float, float, float]
Edge = tuple[int, int]  # the channel of an affinity, and the sign of its offset


class ModelPlan(Record):
    """Which model it is, and what the probe found out about it."""

    digest: str
    kind: str
    members: int
    ndim: int
    axes: tuple[AxisGeometry, ...]
    inexact: tuple[str, ...]  # why the output can't equal one whole-volume pass
    measured: str | None
    cost: Cost
    statistics: dict[str, list[float]] | None = None
    # None if it can be swept. Earlier releases did not look, so there the worker finds out.
    why_no_sweep: str | None = None
    # Whether it changes in place what is a copy in one memory layout, and an alias in another.
    needs_plain_layout: bool = False
    # If set, this many channels are averaged and resampled first, and activated last.
    logits: int | None = None
    voxel_sides: tuple[tuple[float, str], ...] = ()  # that the file names, with their units
    neighborhoods: tuple[Offsets, ...] = ()  # for each output; empty if none has affinities

    def why_tiles(self, settings: ModelConfig) -> str | None:
        """Say why the model runs on tiles with these settings. Return None if it is swept."""
        if not settings.sweep:
            return "model.sweep is false"
        if settings.compile:
            return "model.compile is set"
        if self.inexact or settings.overlap is not None:
            return "the result depends on the tile"
        if any(axis.is_fixed for axis in self.axes):
            return "the model takes only one size"
        return self.why_no_sweep

    def mirroring(self, settings: ModelConfig, input_shape: Triple) -> Mirroring:
        """Return the passes that `model.flips` asks for, on a first input of this shape."""
        flips = tuple("zyx".index(name) for name in settings.flips)
        by_tile = bool(self.inexact) and all(axis.is_fixed for axis in self.axes[-self.ndim :])
        given = settings.vectors or {}
        vectors = given.get("z", ()), given.get("y", ()), given.get("x", ())
        return Mirroring(flips, self.neighborhoods, by_tile, self.axes, input_shape, vectors)

    def planes(self, settings: ModelConfig, input_shape: Triple) -> Planes:
        """Return the orientations that `model.planes` asks for, each with its flips."""
        orders = [ORDERS[name] for name in settings.planes or ["yx"]]
        return Planes(orders, self.mirroring(settings, input_shape), settings.overlap)


class SourcePlan(Record):
    """An input or a mask, with samples that tell whether it has changed."""

    facts: VolumeFacts
    sample: tuple[str | None, ...]  # digests of fixed pieces; None where one was unreadable
    roi_sample: tuple[str | None, ...] = ()  # the same, of the part that the run reads


class InputPlan(SourcePlan):
    """An input, with its normalisation and its place on the first input's grid."""

    normalization: Normalization
    origin: Triple  # where voxel 0 of the first input is in this one
    shortfall: str | None = None  # says where it ends inside the model's context


class OutputPlan(Record):
    """One output: which of the model's values it holds, and how they are stored."""

    path: str
    select: int | str | None
    activation: Activation
    channels: tuple[int, ...]  # of the model's result
    channel_names: tuple[str, ...] = ()
    argmax: bool
    # The label that each logit paints where it is positive. `channels` are then a score for each
    # label, of which the painted one is highest.
    regions: tuple[int, ...] = ()
    denormalize: bool = False
    dtype: str
    range: tuple[float, float] | None  # what an integer type's range stands for
    chunks: Triple
    compression: str
    zarr_format: Literal[2, 3]
    shard: bool
    layout: Literal["array", "ome"]
    levels: int

    @property
    def stored_channels(self) -> tuple[int, ...]:
        """The shape in front of the spatial axes."""
        return () if self.argmax else (len(self.channels),)

    @property
    def voxel_bytes(self) -> int:
        return math.prod(self.stored_channels) * np.dtype(self.dtype).itemsize

    def array_path(self, level: int = 0) -> str:
        return f"{self.path}/s{level}" if self.layout == "ome" else self.path


class TimePoint(Record):
    """What differs between the time points of a job. Each tuple has an entry for each input."""

    times: tuple[int, ...]
    normalizations: tuple[Normalization, ...]
    statistics: dict[str, list[float]] | None
    samples: tuple[tuple[str | None, ...], ...]
    conditioning: Conditioning | None = None


class Level(Record):
    """One resolution of the outputs."""

    shape: Triple
    voxel_size: Floats
    factors: Triple  # from the level before


class Plan(Record):
    """A job with every choice made. Shapes are z, y, x, also for a 2D image."""

    version: int = RUN_FOLDER_VERSION
    first_version: int = RUN_FOLDER_VERSION  # the one in which the run began
    run_id: str
    created: str
    config: Config
    model: ModelPlan
    inputs: tuple[InputPlan, ...]
    mask: SourcePlan | None
    begin: Triple  # of the ROI, in output voxels from the corner of the first input
    offset: Floats  # of the ROI's corner, in world units
    levels: tuple[Level, ...]
    block_shape: Triple
    outputs: tuple[OutputPlan, ...]
    time_points: tuple[TimePoint, ...] = ()  # if set, the outputs have a time axis
    point: int = 0  # which of them the other fields describe
    # A block is read and written in slabs of `slab_rows` output voxels along this axis. A slab is
    # a whole number of the files of every output. None: a block is one slab.
    slab_axis: int = Field(0, ge=0, le=2)
    slab_rows: int | None = Field(None, gt=0)
    # Set if the model's result is resampled. The output voxels of this plan are then those of the
    # first input as it is given, and this is where they lie among the model's.
    regridding: tuple[AxisMap, ...] | None = None
    conditioning: Conditioning | None = None  # of an nnU-Net's input, once that is written
    edges: tuple[Edge | None, ...] = ()  # for `agglomerate`, along z, y and x
    firm_edges: bool = True  # false if an earlier release made the fragments of `agglomerate`

    @property
    def smooth(self) -> int:
        """`segment.smooth`, or its default in the release that made the fragments."""
        given = self.config.segment.smooth if self.config.segment else None
        return int(bool(self.edges) and self.firm_edges) if given is None else given

    @property
    def piece_context(self) -> int:
        """How many voxels around a block the first pieces of a segmentation depend on."""
        return 3 + self.smooth if self.edges else 0

    @property
    def time_count(self) -> int:
        return len(self.time_points) or 1

    def at(self, point: int) -> "Plan":
        """Return the plan of one time point, whose blocks go to that part of the outputs."""
        if not self.time_points:
            return self
        now = self.time_points[point]
        settings = (
            s.model_copy(update={"time": t})
            for s, t in zip(self.config.input, now.times, strict=True)
        )
        inputs = (
            source.model_copy(update={"normalization": normalization, "sample": ()})
            for source, normalization in zip(self.inputs, now.normalizations, strict=True)
        )
        return self.model_copy(
            update={
                "config": self.config.model_copy(update={"input": tuple(settings)}),
                "inputs": tuple(inputs),
                "model": self.model.model_copy(update={"statistics": now.statistics}),
                "conditioning": now.conditioning,
                "point": point,
            }
        )

    @property
    def frame(self) -> Frame | None:
        """Where the box that an nnU-Net sees lies, unless it is the whole input as it is stored."""
        how, given = self.conditioning, self.inputs[0].facts.as_given
        if how is None or (how.shape == given.shape and not how.turns):
            return None
        return Frame(how, given.shape, self.base.shape)

    @property
    def framed(self) -> "Plan":
        """The plan whose input is the frame's box, and whose ROI is what ours has of that."""
        if not (frame := self.frame):
            return self
        first, order, maps = self.inputs[0], frame.how.order, frame.maps
        inside = Roi(self.begin, self.shape).intersect(frame.box)
        roi = Roi((0, 0, 0), (1, 1, 1)) if inside.empty else frame.from_output(inside)
        facts = frame.how.fed(first.facts)
        return self.model_copy(
            update={
                "conditioning": None,
                "inputs": (first.model_copy(update={"facts": facts}),),
                "regridding": None if all(m.copies and not m.start for m in maps) else maps,
                "begin": triple(roi.begin),
                "levels": (self.levels[0].model_copy(update={"shape": triple(roi.shape)}),),
                "block_shape": in_order(self.block_shape, order),
                "slab_axis": order.index(self.slab_axis),
            }
        )

    @property
    def on_model_grid(self) -> "Plan":
        """The plan of the model's own result, for runners. Its ROI, block and slab cover ours."""
        if self.frame:
            return self.framed.on_model_grid
        if not self.regridding:
            return self
        maps, first, rows = self.regridding, self.inputs[0].facts, self.slab_rows
        roi = self.computed_for(Roi(self.begin, self.shape))
        size = np.divide(first.voxel_size, [float(axis.scale) for axis in self.model.axes])
        level = Level(shape=triple(roi.shape), voxel_size=size.tolist(), factors=(1, 1, 1))
        return self.model_copy(
            update={
                "regridding": None,
                "begin": triple(roi.begin),
                "offset": tuple((first.offset + size * roi.begin).tolist()),
                "levels": (level,),
                "block_shape": triple(list(map(AxisMap.most_sources, maps, self.block_shape))),
                "slab_rows": rows and maps[self.slab_axis].most_sources(rows),
            }
        )

    def computed_for(self, roi: Roi) -> Roi:
        """Return the model's voxels that make a region. Both count from the input's corner."""
        return source_of(self.regridding, roi) if self.regridding else roi

    @property
    def base(self) -> VolumeFacts:
        """The form of the first input from whose corner the output voxels count."""
        first = self.inputs[0].facts
        return first.as_given if self.regridding else first

    @property
    def corner(self) -> Coordinate:
        """The ROI's corner. Add it to a region of the output to count from the input's corner."""
        return Coordinate(self.begin)

    @property
    def why_inexact(self) -> tuple[str, ...]:
        """Why the output can't equal one whole-volume pass, for the model or for an input."""
        return (*self.model.inexact, *(i.shortfall for i in self.inputs if i.shortfall))

    @property
    def sweeps(self) -> bool:
        """Whether workers try a sweep. They may still fall back to tiles."""
        return self.model.why_tiles(self.config.model) is None

    @property
    def mirroring(self) -> Mirroring:
        return self.model.mirroring(self.config.model, self.inputs[0].facts.shape)

    @property
    def planes(self) -> Planes:
        return self.model.planes(self.config.model, self.inputs[0].facts.shape)

    @property
    def ndim(self) -> int:
        return self.inputs[0].facts.ndim

    @property
    def units(self) -> str | None:
        return self.inputs[0].facts.units

    @property
    def shape(self) -> Triple:
        return self.levels[0].shape

    @property
    def voxel_size(self) -> Floats:
        return self.levels[0].voxel_size

    @property
    def slab_shape(self) -> Triple:
        """The shape of the largest slab, which is the most of a block that is handled at once."""
        shape = list(self.grid().roi(0).shape)
        if self.slab_rows:
            shape[self.slab_axis] = min(shape[self.slab_axis], self.slab_rows)
        return triple(shape)

    @property
    def block_bytes(self) -> int:
        """The size of one slab of a block, in all outputs."""
        return math.prod(self.slab_shape) * sum(output.voxel_bytes for output in self.outputs)

    @property
    def block_input_bytes(self) -> int:
        """The size of the input of one slab of a block."""
        axes = zip(self.planes.block_axes, self.on_model_grid.slab_shape, strict=True)
        voxels = math.prod(math.ceil(n / axis.scale) + sum(axis.context) for axis, n in axes)
        each = (i.facts.channels * np.dtype(i.facts.dtype).itemsize for i in self.inputs)
        return int(voxels * sum(each))

    @property
    def bytes_beside_tiles(self) -> int:
        """The GPU memory for the slab being computed, the one before it and the one after."""
        channels = 1 + (self.model.logits or sum(len(output.channels) for output in self.outputs))
        voxels = math.prod(self.on_model_grid.slab_shape)
        copies = (self.config.model.overlap is not None) + self.planes.averages
        sums = 4 * channels * voxels * (copies + bool(self.regridding or self.frame))
        return 2 * (self.block_bytes + self.block_input_bytes) + sums

    @property
    def holds_credentials(self) -> bool:
        settings = self.config.model_dump(mode="json", exclude={"workers"})
        return bool(without_credentials(settings) != settings)

    def grid(self, level: int = 0) -> BlockGrid:
        return BlockGrid(self.levels[level].shape, self.block_shape)

    def slabs(self, block: Roi) -> list[Roi]:
        """Cut a block of any level into its slabs, in order. Only the last may be thinner."""
        axis, rows = self.slab_axis, self.slab_rows
        if rows is None:
            return [block]
        slabs = []
        for first in range(block.begin[axis], block.end[axis], rows):
            offset, shape = list(block.offset), list(block.shape)
            offset[axis], shape[axis] = first, min(rows, block.end[axis] - first)
            slabs.append(Roi(offset, shape))
        return slabs

    def tilers(self) -> list[AxisTiler]:
        lengths, overlap = self.inputs[0].facts.shape, self.config.model.overlap
        return [AxisTiler(a, n, overlap) for a, n in zip(self.model.axes, lengths, strict=True)]

    def neighborhood_of(self, output: OutputPlan) -> Offsets:
        each = self.model.neighborhoods
        return each[self.outputs.index(output)] if each else ()

    def outputs_at(self, level: int) -> list[OutputPlan]:
        return [output for output in self.outputs if level < output.levels]

    def describe_block(self, index: int) -> str:
        """Name a block of the finest level and its place, for messages."""
        return f"block {index} ({self.describe_region(self.grid().roi(index))})"

    def describe_region(self, roi: Roi) -> str:
        ranges = zip("zyx", roi.begin, roi.end, strict=True)
        return ", ".join([f"{name} {begin}:{end}" for name, begin, end in ranges][-self.ndim :])

    def to_json(self) -> str:
        return json.dumps(self.model_dump(), indent=1, default=str)


def parse_plan(text: bytes, source: str) -> Plan:
    try:
        stored = json.loads(text)
        if stored["version"] > RUN_FOLDER_VERSION:
            raise ResumeError(
                f"{source} has version {stored['version']}, from a newer blockpredict; this one "
                f"reads up to {RUN_FOLDER_VERSION}. Upgrade blockpredict."
            )
        return Plan.model_validate(migrated(stored))
    except (ValueError, KeyError, TypeError) as error:
        raise ResumeError(
            f"{source} is damaged ({str(error).splitlines()[0]}). Restore it, or delete it and "
            "start again with --overwrite."
        ) from error
