"""What a block of any shape would cost a job, in arithmetic, memory and decoding."""

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from funlib.geometry import Roi

from blockpredict.geometry.blocks import Triple, ceil_div, triple
from blockpredict.geometry.cost import Cost
from blockpredict.geometry.planes import ORDERS, carry_axis, in_order, widest
from blockpredict.geometry.receptive_field import AxisGeometry, AxisTiler
from blockpredict.geometry.regridding import AxisMap
from blockpredict.geometry.tiling import cheapest_tiling
from blockpredict.geometry.wide_pieces import WidePieces
from blockpredict.machine.devices import most_tile_voxels
from blockpredict.tasks.predict.block_time import TILE_BYTES
from blockpredict.tasks.predict.sweep_cost import SweepCost

# A worker holds about three slabs, with their input.
_SLAB_BYTES = 1e9
# Half of a small device, as the estimate is for a sweep's thinnest steps, which are its slowest.
_COLUMN_BYTES = {"cpu": 2e9, "gpu": 9e9}
THINNEST_SLAB = 16  # thinner ones would make very flat chunks
# With n blocks for each worker, this over n is what start, end and an interruption cost.
_UNEVENNESS = 0.4
# A lone worker waits for no other, and a sweep reads and writes while it computes.
_LONE_SWEEP_UNEVENNESS = 0.05
_MOST_STRIDES_PER_UNIT = 4  # for blocks to end both on given chunks and on the grid of windows
_LEAST_FLOPS = 1e9  # what handing out, reading and writing a block is worth
_LONGEST_TILED = 2**13  # the cost of a longer side is extrapolated: tiling it takes long
# What a device computes while its worker decodes one byte.
_FLOPS_PER_DECODED_BYTE = {"cpu": 300, "gpu": 2e4}


@dataclass(frozen=True)
class Workload:
    """What a job asks of its workers, as far as that bears on the shape of blocks."""

    shape: Triple
    axes: Sequence[AxisGeometry]
    overlap: float | None
    cost: Cost
    input_bytes: float  # per output voxel
    output_bytes: Sequence[float]  # per voxel, of each output
    sum_bytes: float  # per voxel of a slab, while views are averaged or the result is resampled
    window_bytes: float  # per voxel, of one plane's blended windows
    most_sum_bytes: float  # of both
    workers: int
    job_seconds: float  # a cluster job's time limit, or infinity
    on_cpu: bool
    precision: str
    pieces: Sequence[WidePieces]  # of each input
    sweeps: bool
    masked: bool
    begin: Triple = (0, 0, 0)  # of the output, in the volume
    given_sides: Triple = (1, 1, 1)  # the least block that holds whole chunks of all given shapes
    regridding: Sequence[AxisMap] | None = None  # as in `Plan`; costs need `on_model_grid`
    orders: Sequence[Triple] = (ORDERS["yx"],)  # as in `Planes`. FLOPs are the mean over them.
    averages: bool = False  # as in `Planes`
    sweep_costs: Sequence[SweepCost] = ()  # for each of `orders`, if the model is swept

    @property
    def blends(self) -> bool:
        return self.overlap is not None

    def streams(self, block: Sequence[int]) -> bool:
        """Whether a block of many slabs is done in one go, with no context between its slabs."""
        if self.blends:
            return self._carries(self.slab_axis(block))
        return self.sweeps and not self.regridding and not self.averages

    def _carries(self, index: int) -> bool:
        """Whether the sums of blended windows are carried from slab to slab along an axis."""
        return self.blends and index == carry_axis(self.axes, self.orders)

    def along(self, index: int) -> AxisGeometry:
        """Return the model's axis with the most context that lies along an axis of the volume."""
        return widest([self.axes[order.index(index)] for order in self.orders])

    def on_model_grid(self, maps: Sequence[AxisMap]) -> "Workload":
        """Return the same work counted in the model's voxels, from which `maps` make the output."""
        voxels = float(math.prod(each.ratio for each in maps))  # for each of the output
        shape = triple(list(map(AxisMap.most_sources, maps, self.shape)))
        return replace(
            self,
            shape=shape,
            input_bytes=self.input_bytes / voxels,
            output_bytes=[size / voxels for size in self.output_bytes],
            sum_bytes=self.sum_bytes / voxels,
            window_bytes=self.window_bytes / voxels,
            given_sides=triple(list(map(AxisMap.most_sources, maps, self.given_sides))),
            regridding=[AxisMap(Fraction(1), Fraction(0), n) for n in shape],  # still no streaming
        )

    @property
    def voxel_bytes(self) -> float:
        return self.input_bytes + sum(self.output_bytes)

    def is_large(self, block: Sequence[int]) -> bool:
        """Whether a worker can't afford a block as one slab."""
        axis = self.slab_axis(block) if self.blends else 0
        return self.most_rows(block, axis) < block[axis]

    @property
    def device(self) -> str:
        return "cpu" if self.on_cpu else "gpu"

    @property
    def narrow_axes(self) -> list[int]:
        """The axes along which no input has wide pieces."""
        return [i for i in range(3) if not any(i in p.wide_axes for p in self.pieces)]

    def most_rows(self, block: Sequence[int], axis: int) -> int:
        """Return the thickness of the largest slab of a block that a worker can afford."""
        area = math.prod(block) / block[axis]
        room, per_row = self.most_sum_bytes / area, self.sum_bytes + self.window_bytes
        if self._carries(axis):  # a plane that lies along it holds one window's rows, not a slab's
            planes = sum(self.axes[order.index(axis)].min_size > 1 for order in self.orders)
            room -= planes * self.window_bytes * min(self.overlap_rows(axis), block[axis])
            per_row -= self.window_bytes * (planes == len(self.orders))
        return int(min(_SLAB_BYTES / self.voxel_bytes / area, max(0, room) / max(per_row, 1e-9)))

    def overlap_rows(self, index: int) -> int:
        """Return the output rows that tiles compute again at each cut across an axis."""
        axis = self.along(index)
        rows = axis.output_size(axis.min_size) if axis.is_fixed else sum(axis.context) * axis.scale
        return math.ceil(rows / self.regridding[index].ratio if self.regridding else rows)

    def slab_axis(self, block: Sequence[int]) -> int:
        """Choose the axis along which a block is swept, read and written.

        Along the one with the least context for its length, a sweep keeps least in memory and
        tiles repeat least. Windows whose sums are carried repeat none. Slabs that cut across wide
        pieces would decode them again.
        """
        return min(
            range(3),
            key=lambda i: (
                block[i] == 1,
                i not in self.narrow_axes,
                -min(self.most_rows(block, i) / max(THINNEST_SLAB, self.given_sides[i]), 1),
                (1 if self._carries(i) else self.overlap_rows(i) + self.unit(i)) / block[i],
            ),
        )

    def is_one_column(self, block: Sequence[int]) -> bool:
        """Whether a small device sweeps a block whole. Columns make a worker hold all its slabs."""
        room = most_tile_voxels(self.cost, self.precision, _COLUMN_BYTES[self.device])
        return all(sweep.fits(shape, axis, room) for sweep, shape, axis in self._swept(block))

    def _swept(self, block: Sequence[int]) -> list[tuple[SweepCost, Triple, int]]:
        """Return each plane's sweep, with the block's shape and its slab axis there."""
        axis, planes = self.slab_axis(block), zip(self.sweep_costs, self.orders, strict=False)
        return [(sweep, in_order(block, order), order.index(axis)) for sweep, order in planes]

    def rereading_flops(self, block: Sequence[int]) -> float:
        """Return a block's share of repeated decoding, as the FLOPs that take as long."""
        repeated = sum(p.repeated_bytes(block, self.workers) for p in self.pieces if p.wide_axes)
        return repeated * _FLOPS_PER_DECODED_BYTE[self.device]

    def flops(self, block: Sequence[int]) -> float:
        """Return the FLOPs of a block inside the volume, if it fits the device in one tile."""
        if (shape := tuple(block)) not in self._known_flops:
            each = [sweep.flops(own, axis) for sweep, own, axis in self._swept(shape)]
            each = each or [self._flops_on_plane(shape, order) for order in self.orders]
            self._known_flops[shape] = statistics.fmean(each)
        return self._known_flops[shape]

    @functools.cached_property
    def _known_flops(self) -> dict[tuple[int, ...], float]:
        return {}

    def _on_planes(self, block: Sequence[int]) -> list[Triple]:
        return [in_order(block, order) for order in self.orders]

    def _flops_on_plane(self, block: Sequence[int], order: Triple) -> float:
        sizes, count = [], 1.0
        for axis, index in zip(self.axes, order, strict=True):
            length = block[index]
            size = min(axis.size_for(length + sum(axis.border)), axis.max_size)
            sizes.append(size)
            if self.overlap is not None and axis.is_fixed:
                count *= self._windows(axis, index, length)
            elif size == axis.max_size:
                count *= ceil_div(length, axis.advance(size))
        return float(self.cost.flops(sizes)) * count

    def _windows(self, axis: AxisGeometry, index: int, length: int) -> float:
        """Return the mean number of windows along an axis, in blocks of this length."""
        size, stride = axis.output_size(axis.min_size), self._stride(axis)
        in_one_pass = 1 + ceil_div(max(0, self.shape[index] - size), stride)
        is_on_grid = self._has_grid(axis, index) and length % stride == 0
        across_a_cut = ceil_div(size, stride) - 1 if is_on_grid else size / stride
        blocks = ceil_div(self.shape[index], length)
        return (in_one_pass + (blocks - 1) * min(across_a_cut, in_one_pass)) / blocks

    def is_on_grid(self, block: Sequence[int], index: int) -> bool:
        """Whether blocks are cut along an axis, and only where windows begin."""
        axis, is_cut = self.along(index), block[index] < self.shape[index]
        has_grid = self.blends and axis.is_fixed and self._has_grid(axis, index)
        return is_cut and has_grid and block[index] % self._stride(axis) == 0

    def _stride(self, axis: AxisGeometry) -> int:
        return int(axis.period(self.overlap) * axis.scale)

    def _has_grid(self, axis: AxisGeometry, index: int) -> bool:
        """Whether blocks can begin where windows do. nnU-Net's are no whole voxels apart."""
        stride, is_resampled = self._stride(axis), self.regridding is not None
        return (
            not (axis.spreads or is_resampled or (self.begin[index] + axis.skip) % stride)
            and math.lcm(stride, self.given_sides[index]) <= _MOST_STRIDES_PER_UNIT * stride
        )

    def tiled_flops(self, block: Sequence[int]) -> float:
        """Return a block's FLOPs in tiles or columns: the mean for a small and a large device."""
        if any(axis.is_fixed for axis in self.axes):
            return self.flops(block)
        rooms = [most_tile_voxels(self.cost, self.precision, n) for n in TILE_BYTES[self.device]]
        if planes := self._swept(block):
            return statistics.fmean(
                sweep.flops_in_columns(own, axis, room)
                for sweep, own, axis in planes
                for room in rooms
            )
        return statistics.fmean(self._tiled_on_plane(own, rooms) for own in self._on_planes(block))

    def _tiled_on_plane(self, whole: Triple, rooms: Sequence[int]) -> float:
        tilers = [AxisTiler(axis, 2**40) for axis in self.axes]
        part = [min(length, _LONGEST_TILED) for length in whole]
        roi = Roi([2**20 * axis.output_step for axis in self.axes], part)
        flops = statistics.fmean(cheapest_tiling(tilers, self.cost, roi, n).flops for n in rooms)
        return flops * (math.prod(whole) / math.prod(part))

    def useful_share(self, block: Sequence[int]) -> float:
        """Return the share of a block's FLOPs that is not spent on context or repeated windows."""
        if self.blends:
            blocks = math.prod(map(ceil_div, self.shape, block))
            return self.flops(self.shape) / (blocks * self.flops(block))
        scale = float(math.prod(axis.scale for axis in self.axes))
        return self.cost.flops_per_voxel * math.prod(block) / scale / self.flops(block)

    def efficiency(self, block: Sequence[int]) -> float:
        """Return the share of a block's time that goes neither to context nor to rereading."""
        return self.useful_share(block) / (1 + self.rereading_flops(block) / self.flops(block))

    def run_cost(self, block: Sequence[int], flops: float) -> float:
        """Score blocks of so many FLOPs by the run's duration, weighted by its device time."""
        blocks = math.prod(map(ceil_div, self.shape, block))
        each = flops + self.rereading_flops(block) + _LEAST_FLOPS
        if any(pieces.wide_axes for pieces in self.pieces):  # the first decode then matters too
            each += math.prod(block) * self.input_bytes * _FLOPS_PER_DECODED_BYTE[self.device]
        is_lone_sweep = self.sweeps and self.workers == 1 and not self.masked
        unevenness = _LONE_SWEEP_UNEVENNESS if is_lone_sweep else _UNEVENNESS
        return each * (ceil_div(blocks, self.workers) + unevenness) * math.sqrt(each * blocks)

    def unit(self, index: int) -> int:
        """Return the step of the model's grid on an axis. Multiples of it waste no arithmetic."""
        if self.regridding and not self.regridding[index].copies:
            return 1
        axis = self.along(index)
        if self.blends and axis.is_fixed and self._has_grid(axis, index):
            return math.lcm(self._stride(axis), self.given_sides[index])
        on_grid = axis.is_fixed and self.overlap is None
        return axis.advance(axis.min_size) if on_grid else axis.output_step
