"""`Inference`, which says what the engine is to compute. This module does not import torch."""

import math
from dataclasses import dataclass, replace

import numpy as np
from funlib.geometry import Roi

from blockpredict.config import Activation, ModelConfig, Padding, Precision, WorkersConfig
from blockpredict.engine.calibration import Calibration
from blockpredict.geometry.blocks import BlockGrid, Triple, slabs_of, triple
from blockpredict.geometry.conditioning import Conditioning, Frame
from blockpredict.geometry.mirroring import Mirroring
from blockpredict.geometry.model_info import ModelInfo
from blockpredict.geometry.planes import AS_STORED, Planes, View, carry_axis, in_order
from blockpredict.geometry.receptive_field import AxisTiler
from blockpredict.geometry.regridding import AxisMap, source_of
from blockpredict.geometry.volume_info import Normalization, VolumeInfo


@dataclass(frozen=True)
class InputFeed:
    """How one input volume is fed to the model."""

    info: VolumeInfo
    normalization: Normalization
    origin: Triple  # where voxel 0 of the first input is in this one
    pad: Padding


@dataclass(frozen=True)
class Head:
    """What one output takes from the model's result."""

    select: int | str | None  # which tensor, if the model returns several
    activation: Activation
    channels: tuple[int, ...]


@dataclass(frozen=True)
class Encoding:
    """One output: its head, and how that head's values become voxels."""

    head: Head
    regions: tuple[int, ...] = ()  # the label that each logit paints where it is positive
    denormalize: bool = False
    argmax: bool = False
    dtype: str = "float32"
    range: tuple[float, float] | None = None  # what an integer type's range stands for

    @property
    def channels(self) -> int:
        """The number of encoded values for each voxel."""
        return 1 if self.argmax else len(self.head.channels)


@dataclass(frozen=True)
class NetworkSpec:
    """All that a `Network` needs of an `Inference`. It has no shapes of volumes or output dtypes.

    Jobs that load the same model and have equal specs can share a network. A model that
    normalises by the statistics of its volume has those in `model`, so its specs differ.
    """

    model: ModelInfo
    precision: Precision
    compile: bool
    input_channels: tuple[int, ...]
    heads: tuple[Head, ...]
    calibration: Calibration | None = None


@dataclass(frozen=True)
class Inference:
    """One model on the inputs of one time point. Shapes are z, y, x, also for a 2D image."""

    model: ModelInfo
    settings: ModelConfig
    workers: WorkersConfig  # for the device and its memory
    inputs: tuple[InputFeed, ...]
    outputs: tuple[Encoding, ...]
    roi: Roi  # in output voxels from the corner of the first input
    block_shape: Triple
    # A block is handed over in slabs of `slab_rows` along this axis. None: a block is one slab.
    slab_axis: int = 0
    slab_rows: int | None = None
    regridding: tuple[AxisMap, ...] | None = None  # where the output voxels lie among the model's
    conditioning: Conditioning | None = None  # how the first input is turned and cropped
    calibration: Calibration | None = None  # a model that `is_calibrated` can't run without it
    view: View = AS_STORED  # how the stored volumes have been turned to give `inputs`

    @property
    def frame(self) -> Frame | None:
        """Where the box that the model sees lies, unless it is the whole input as it is stored."""
        how, first = self.conditioning, self.inputs[0].info
        given = first.as_given
        if how is None or (how.shape == given.shape and not how.turns):
            return None
        return Frame(how, given.shape, (given if self.regridding else first).shape)

    @property
    def framed(self) -> "Inference":
        """The inference whose input is the frame's box, and whose ROI is what ours has of that."""
        if not (frame := self.frame):
            return self
        first, order, maps = self.inputs[0], frame.how.order, frame.maps
        inside = self.roi.intersect(frame.box)
        return replace(
            self,
            conditioning=None,
            inputs=(replace(first, info=frame.how.fed(first.info)),),
            regridding=None if all(m.copies and not m.start for m in maps) else maps,
            roi=Roi((0, 0, 0), (1, 1, 1)) if inside.empty else frame.from_output(inside),
            block_shape=in_order(self.block_shape, order),
            slab_axis=order.index(self.slab_axis),
            view=View(order, frame.how.mirror),
        )

    @property
    def on_model_grid(self) -> "Inference":
        """The inference of the model's own voxels. Its ROI, block and slab cover ours."""
        if self.frame:
            return self.framed.on_model_grid
        if not (maps := self.regridding):
            return self
        return replace(
            self,
            regridding=None,
            roi=self.computed_for(self.roi),
            block_shape=triple(list(map(AxisMap.most_sources, maps, self.block_shape))),
            slab_rows=self.slab_rows and maps[self.slab_axis].most_sources(self.slab_rows),
        )

    @property
    def in_float32(self) -> "Inference":
        """The same values with no argmax and no quantising."""
        plain = (Encoding(o.head, o.regions, o.denormalize) for o in self.outputs)
        return replace(self, outputs=tuple(plain))

    def with_settings(self, **settings: object) -> "Inference":
        """Return the same with other values for some of the `model` section's keys."""
        return replace(self, settings=self.settings.model_copy(update=settings))

    def transposed(self, order: Triple) -> "Inference":
        """Return the inference on the inputs with their axes in this order, a slab at a time."""

        def turned(feed: InputFeed) -> InputFeed:
            shape = in_order(feed.info.shape, order)
            return replace(feed, info=feed.info.model_copy(update={"shape": shape}))

        return replace(
            self,
            inputs=tuple(map(turned, self.inputs)),
            roi=Roi(in_order(self.roi.begin, order), in_order(self.roi.shape, order)),
            block_shape=in_order(self.slab_shape, order),
            slab_rows=None,
            view=self.view._replace(order=in_order(self.view.order, order)),
        )

    def computed_for(self, roi: Roi) -> Roi:
        """Return the model's voxels that make a region. Both count from the input's corner."""
        return source_of(self.regridding, roi) if self.regridding else roi

    @property
    def network_spec(self) -> NetworkSpec:
        heads = tuple(output.head for output in self.outputs)
        if self.model.logits:
            heads = (Head(None, "none", tuple(range(self.model.logits))),)
        channels = tuple(feed.info.channels for feed in self.inputs)
        settings = self.settings
        return NetworkSpec(
            self.model, settings.precision, settings.compile, channels, heads, self.calibration
        )

    @property
    def sweeps(self) -> bool:
        """Whether the engine tries a sweep. It may still fall back to tiles."""
        return self.model.why_tiles(self.settings) is None

    @property
    def ndim(self) -> int:
        return self.inputs[0].info.ndim

    @property
    def input_shape(self) -> Triple:
        return self.inputs[0].info.shape

    @property
    def mirroring(self) -> Mirroring:
        return self.model.mirroring(self.settings, self.input_shape)

    @property
    def planes(self) -> Planes:
        return self.model.planes(self.settings, self.input_shape)

    @property
    def carry_axis(self) -> int:
        """The stored axis along which the sums of blended windows go from slab to slab."""
        turned = self.framed.view.order
        return carry_axis(self.model.axes, [in_order(turned, own) for own in self.planes.orders])

    @property
    def carries_sums(self) -> bool:
        """Whether windows are blended, and a block computes each once for all its slabs."""
        stored_axis = self.view.order[self.slab_axis]
        return self.settings.overlap is not None and stored_axis <= self.carry_axis

    def tilers(self) -> list[AxisTiler]:
        axes = zip(self.model.axes, self.input_shape, strict=True)
        return [AxisTiler(axis, length, self.settings.overlap) for axis, length in axes]

    @property
    def blocks(self) -> BlockGrid:
        """The blocks, whose regions count from the ROI's corner."""
        return BlockGrid(triple(self.roi.shape), self.block_shape)

    def slabs(self, block: Roi) -> list[Roi]:
        return slabs_of(block, self.slab_axis, self.slab_rows)

    @property
    def slab_shape(self) -> Triple:
        """The shape of the largest slab, which is the most of a block that is handled at once."""
        shape = list(self.blocks.roi(0).shape)
        if self.slab_rows:
            shape[self.slab_axis] = min(shape[self.slab_axis], self.slab_rows)
        return triple(shape)

    @property
    def slab_bytes(self) -> int:
        """The size of one slab, in all outputs."""
        each = (output.channels * np.dtype(output.dtype).itemsize for output in self.outputs)
        return math.prod(self.slab_shape) * sum(each)

    @property
    def input_voxel_bytes(self) -> int:
        return sum(i.info.channels * np.dtype(i.info.dtype).itemsize for i in self.inputs)

    @property
    def slab_input_bytes(self) -> int:
        """The size of the input of one slab."""
        axes = zip(self.planes.block_axes, self.on_model_grid.slab_shape, strict=True)
        sides = [math.ceil(n / axis.scale) + sum(axis.context) for axis, n in axes]
        if self.settings.overlap is not None:  # whole windows, as far as the volume has them
            rows = zip(sides, self.planes.block_axes, self.input_shape, strict=True)
            sides = [max(n, min(n + 2 * (a.min_size - 1), whole)) for n, a, whole in rows]
        return int(math.prod(sides) * self.input_voxel_bytes)

    @property
    def sum_bytes(self) -> int:
        """The size of the float32 sums: of blended windows, of views, and before resampling."""
        own = self.on_model_grid
        slab, axis = own.slab_shape, own.slab_axis
        rows = slab[axis] * (self.planes.averages + bool(self.regridding or self.frame))
        if self.settings.overlap is not None and not self.carries_sums:
            rows += slab[axis]
        elif self.settings.overlap is not None:  # each plane holds one window, or else one slab
            length = own.blocks.roi(0).shape[axis]
            for along in own.planes.geometries(axis):
                window = along.output_size(along.min_size)
                rows += min(window, length) if along.is_fixed else slab[axis]
        channels = 1 + sum(len(head.channels) for head in self.network_spec.heads)
        return 4 * channels * rows * math.prod(slab) // slab[axis]

    @property
    def bytes_beside_tiles(self) -> int:
        """The GPU memory for the slab being computed, the one before it and the one after."""
        return 2 * (self.slab_bytes + self.slab_input_bytes) + self.sum_bytes

    def describe(self, roi: Roi) -> str:
        """Name a region for messages, in voxels from the ROI's corner."""
        ranges = zip("zyx", roi.begin - self.roi.begin, roi.end - self.roi.begin, strict=True)
        return ", ".join([f"{name} {begin}:{end}" for name, begin, end in ranges][-self.ndim :])
