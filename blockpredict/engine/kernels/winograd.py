"""Winograd's F(4x4, 3x3) convolution on a CPU: 36 products for 144 (Lavin and Gray, 2016).

It is applied along y and x, and any taps along z are summed directly. A thread takes a few patches
of a few planes at a time, and transforms, multiplies and transforms them back within its cache.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from blockpredict.engine.kernels.direct import Convolution
from blockpredict.engine.kernels.machine_code import (
    LANES,
    REGISTERS,
    Array,
    Code,
    Value,
    Variable,
    compiled,
    readable,
)
from blockpredict.engine.torch_flags import rounding_as
from blockpredict.geometry.blocks import ceil_div, round_up

_PATCH, _STEP = 6, 4  # the side of a patch's input, and of its output
_PRODUCTS = _PATCH**2
_ROW = (_PRODUCTS + 1) * LANES  # an odd length spreads the rows over the cache
# The points of interpolation are 0, ±_A, ±_B and infinity. They round less than the usual ±1, ±2.
_A, _B = 5 / 8, 3 / 2
# Beside a larger value, such as a marker for no data, the rounding would drown its patch.
_LARGEST = int(torch.tensor(1e3, dtype=torch.float32, device="cpu").view(torch.int32))
_SUMS = REGISTERS * 3 // 4  # vectors that are summed at once: some rows, of at most `_WIDEST` each
_WIDEST = 4 if REGISTERS > 16 else 3
_INPUTS, _OUTPUTS = 128, 192  # channels that a thread takes at once
_ROWS, _PLANES = 96, 8  # patches that it takes at once, and of how many planes


def _from_kernel() -> Tensor:
    """Return the matrix that turns a 3x3 kernel into the weights of the products."""
    points = torch.tensor([0, _A, -_A, _B, -_B], dtype=torch.float64, device="cpu")
    scales = (points[:, None] - points).fill_diagonal_(1).prod(1, keepdim=True)
    along = pad(torch.linalg.vander(points, N=3) / scales, (0, 0, 0, 1))
    along[-1, -1] = 1
    return torch.kron(along, along).float()


def _from_input(d: Sequence[Value]) -> list[Value]:
    found = []
    for point, other in ((_A, _B), (_B, _A)):
        even, odd = d[2].times_plus(-(other**2), d[4]), d[1].times_plus(-(other**2), d[3])
        found += [odd.times_plus(point, even), odd.times_plus(-point, even)]
    first, last = (
        d[n].times_plus((_A * _B) ** 2, d[n + 2].times_plus(-(_A**2) - _B**2, d[n + 4]))
        for n in (0, 1)
    )
    return [first, *found, last]


def _to_output(m: Sequence[Value]) -> list[Value]:
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even_a + even_b,
        odd_a.times_plus(_A, odd_b * _B),
        even_a.times_plus(_A**2, even_b * _B**2),
        odd_a.times_plus(_A**3, odd_b.times_plus(_B**3, m[5])),
    ]


class Winograd:
    """A convolution with stride 1 and 3x3 taps along y and x, computed in float32.

    Its weights take four times the memory.
    """

    def __init__(self, layer: Convolution) -> None:
        self._layer = layer
        weight = layer.weight.detach().float()
        weight = weight if weight.ndim == 5 else weight.unsqueeze(2)
        outputs, _, self._taps = weight.shape[:3]
        missing = -outputs % LANES
        vectors = pad(weight.movedim(0, -1), (0, missing)).unflatten(-1, (-1, LANES))
        with rounding_as("float32"):  # (product, output vector, input channel, tap, lane)
            self._weights = _from_kernel() @ vectors.permute(2, 3, 4, 0, 1, 5).reshape(9, -1)
        bias = weight.new_zeros(outputs) if layer.bias is None else layer.bias.detach().float()
        self._bias = pad(bias, (0, missing))

    def __call__(self, x: Tensor) -> Tensor | None:
        """Convolve a batch. Return None if a value is NaN or beyond ±1,000."""
        layer, shape = self._layer, self._layer.output_shape(x)
        if min(shape) < 1 or x.shape[1] != layer.weight.shape[1]:
            return None  # for the direct algorithm to refuse
        voxels = readable(x.movedim(1, -1))
        voxels = voxels if voxels.stride(-1) == 1 else voxels.contiguous()
        result = voxels.new_empty(len(x), *shape, len(layer.weight))
        # The sections of a 2D batch are the planes of one volume.
        volumes = zip(voxels, result, strict=True) if x.ndim == 5 else [(voxels, result)]
        if not all(self._convolve(*volume) for volume in volumes):
            return None
        return result.to(x.dtype).movedim(-1, 1)

    def _convolve(self, x: Tensor, result: Tensor) -> bool:
        """Fill `result`, if the input is safe. Both tensors are (z, y, x, channel)."""
        (*sides, outputs), inputs, threads = result.shape, x.shape[3], torch.get_num_threads()
        in_plane = ceil_div(sides[1], _STEP) * ceil_div(sides[2], _STEP)
        work = sides[0] * in_plane * ceil_div(outputs, _OUTPUTS)
        rows = max(_SUMS, min(_ROWS, work // (2 * threads)))
        planes = _even_share(sides[0], max(_PLANES if self._taps > 1 else 1, rows // in_plane))
        patches = _even_share(in_plane, rows // planes)
        room = round_up(planes * patches, _SUMS) + (self._taps - 1) * patches
        vectors = [ceil_div(n, LANES) for n in (min(inputs, _INPUTS), min(outputs, _OUTPUTS))]
        spread, sums = self._weights.new_empty(threads, sum(vectors), room * _ROW).split(vectors, 1)
        is_unsafe = torch.zeros((), dtype=torch.int64, device="cpu")
        compiled(_write, self._taps, x.dtype == torch.bfloat16)(
            x=x,
            shape=x.shape,
            strides=x.stride(),
            padding=[0, *self._layer.padding][-3:],
            weights=self._weights,
            bias=self._bias,
            slope=float(self._layer.slope),
            unit=(planes, patches),
            spread=spread,
            sums=sums,
            scratch_strides=sums.stride(),
            result=result,
            sides=result.shape,
            is_unsafe=is_unsafe,
        )
        return not is_unsafe


def _even_share(count: int, most: int) -> int:
    return ceil_div(count, ceil_div(count, most))


def _masks(first: Value, count: int, size: Value, channels: Value) -> list[Value]:
    """Return a mask of the channels for some places along an axis, which is empty beyond it."""
    within = ((first + n).is_within(size) for n in range(count))
    return [first.code.first_lanes(channels.where(is_within, 0)) for is_within in within]


def _write(code: Code, taps: int, is_half: bool) -> None:
    _Writer(code, taps, is_half).write()


class _Writer:
    """Writes the kernel. A row is one patch of one plane.

    A thread's transformed inputs and its sums are both (channel vector, row, product, lane).
    """

    def __init__(self, code: Code, taps: int, is_half: bool) -> None:
        self.code, self.taps = code, taps
        *self.shape, self.inputs = code.integers("shape", 4)
        *self.sides, self.outputs = code.integers("sides", 4)
        self.strides, self.padding = code.integers("strides", 3), code.integers("padding", 3)
        kind, self.slope = "i16" if is_half else "float", code.real("slope")
        self.x, self.result = code.array("x", kind), code.array("result", kind)
        self.weights, self.bias = code.array("weights"), code.array("bias")
        each, self.vector = code.integers("scratch_strides", 2)  # of a thread and a channel vector
        self.spread, self.sums = (code.array(n) + code.thread * each for n in ("spread", "sums"))
        self.is_unsafe = code.array("is_unsafe", "i64")
        self.vectors = self.outputs.ceil_div(LANES)
        self.per_vector = self.inputs * (taps * LANES)  # weights, in one product
        self.across = self.sides[2].ceil_div(_STEP)

    def write(self) -> None:
        code, in_plane = self.code, self.sides[1].ceil_div(_STEP) * self.across
        planes, patches = code.integers("unit", 2)
        runs, layers = in_plane.ceil_div(patches), self.sides[0].ceil_div(planes)
        for unit in code.shared_range(runs * layers * self.outputs.ceil_div(_OUTPUTS)):
            is_wanted = self.is_unsafe.number().equals(0)
            self.patch, self.plane = unit % runs * patches, unit // runs % layers * planes
            self.patches = patches.apply("smin", in_plane - self.patch)
            self.rows = planes.apply("smin", self.sides[0] - self.plane) * self.patches
            self.rows = self.rows.where(is_wanted, 0)
            output = unit // runs // layers * _OUTPUTS
            outputs = (self.outputs - output).apply("smin", _OUTPUTS)
            for first in code.range(self.inputs.where(is_wanted, 0), _INPUTS):
                inputs = (self.inputs - first).apply("smin", _INPUTS)
                self._transform_input(first, inputs)
                self._multiply(first, inputs, output // LANES, outputs.ceil_div(LANES))
            self._transform_back(output, outputs)

    def _corner(self, row: Value) -> list[Value]:
        """Return the z, y and x of a row's first output."""
        patch = self.patch + row % self.patches
        z = self.plane + row // self.patches
        return [z, patch // self.across * _STEP, patch % self.across * _STEP]

    def _ahead(self, per_plane: Value, per_voxel: Value | int) -> Value:
        """Return the distance to a patch that comes soon, which is worth fetching now."""
        return per_plane if self.taps > 1 else self.code.constant(4 * _STEP) * per_voxel

    def _transform_input(self, first: Value, count: Value) -> None:
        code, (dz, dy, dx), halo = self.code, self.strides, self.patches * (self.taps - 1)
        largest = Variable(code.constant(0, "i32", LANES))
        # Further rows are zeros, since stray bits can be slow to multiply.
        for row in code.range(self.rows.ceil_div(_SUMS) * _SUMS + halo):
            z, y, x = (n - pad for n, pad in zip(self._corner(row), self.padding, strict=True))
            is_real = (row < self.rows + halo) & z.is_within(self.shape[0])
            for channel in code.range(count, LANES):
                source = self.x + (z * dz + y * dy + x * dx + first + channel)
                left = (count - channel).where(is_real, 0)
                in_lines = _masks(y, _PATCH, self.shape[1], left)
                in_columns = _masks(x, _PATCH, self.shape[2], left)
                lines = []
                for in_line in in_lines:
                    line = []
                    for m, in_column in enumerate(in_columns):
                        line.append((source + dx * m).floats(in_line & in_column))
                        # As integers, NaN is larger than all else.
                        size = line[-1].cast("bitcast", "i32") & 2**31 - 1
                        largest.set(largest.get().apply("smax", size))
                        if m < _STEP:
                            (source + dx * m + self._ahead(dz, dx)).prefetch()
                    lines.append(_from_input(line))
                    source += dy
                target = self.spread + (channel // LANES * self.vector + row * _ROW)
                for m, column in enumerate(zip(*lines, strict=True)):
                    for n, value in enumerate(_from_input(column)):
                        (target + (n * _PATCH + m) * LANES).store(value)
        for _ in code.if_((largest.get() > _LARGEST).bits() > 0):
            self.is_unsafe.store(code.constant(1))

    def _multiply(self, first: Value, count: Value, first_vector: Value, vectors: Value) -> None:
        code, per_vector = self.code, self.per_vector
        for product in code.range(code.constant(_PRODUCTS)):
            start = product * self.vectors + first_vector
            weights = self.weights + (start * per_vector + first * (self.taps * LANES))
            spread = self.spread + product * LANES
            for vector in code.range(vectors, _WIDEST):
                sums = self.sums + (product * LANES + vector * self.vector)
                for width in range(1, _WIDEST + 1):
                    for _ in code.if_((vectors - vector).apply("smin", _WIDEST).equals(width)):
                        panel = [weights + (vector + n) * per_vector for n in range(width)]
                        self._multiply_panel(spread, panel, sums, count, first > 0)

    def _multiply_panel(
        self, spread: Array, weights: Sequence[Array], sums: Array, count: Value, adds: Value
    ) -> None:
        """Sum over `count` channels and their taps, for all rows and a few output vectors."""
        code, height = self.code, _SUMS // len(weights)
        for top in code.range(self.rows, height):
            starts = [sums + (self.vector * n + top * _ROW) for n in range(len(weights))]
            places = [[start + row * _ROW for start in starts] for row in range(height)]
            totals = [[Variable(code.constant(0, "float", LANES)) for _ in row] for row in places]
            pairs = list(zip(itertools.chain(*places), itertools.chain(*totals), strict=True))
            for _ in code.if_(adds):
                for place, total in pairs:
                    total.set(place.vector())
            # Each turn of this loop fetches a part of what the next product needs.
            turn = top // height
            part = (turn // len(weights)).apply("smin", self.taps - 1) * count * LANES
            later = weights[0] + ((self.vectors + turn % len(weights)) * self.per_vector + part)
            for channel in code.range(count):
                lane = spread + (channel // LANES * self.vector + top * _ROW + channel % LANES)
                (later + channel * LANES).prefetch()
                (lane + channel % LANES * _ROW + LANES).prefetch()
                for tap in range(self.taps):
                    at = (channel * self.taps + tap) * LANES
                    factors = [(own + at).vector() for own in weights]
                    for row, own in enumerate(totals):
                        value = (lane + row * _ROW).number()
                        for factor, total in zip(factors, own, strict=True):
                            total.set(factor.times_plus(value, total.get()))
                    lane += self.patches * _ROW
            for place, total in pairs:
                place.store(total.get())

    def _transform_back(self, first: Value, count: Value) -> None:
        code, (_, height, width) = self.code, self.sides
        for row in code.range(self.rows):
            z, y, x = self._corner(row)
            for channel in code.range(count, LANES):
                source = self.sums + (channel // LANES * self.vector + row * _ROW)
                sums = [(source + n * LANES).vector() for n in range(_PRODUCTS)]
                columns = [_to_output(sums[m::_PATCH]) for m in range(_PATCH)]
                bias = (self.bias + (first + channel)).vector()
                target = self.result + (((z * height + y) * width + x) * self.outputs)
                masks = _masks(x, _STEP, width, count - channel)
                for n, line in enumerate(zip(*columns, strict=True)):
                    for _ in code.if_(y + n < height):
                        for m, value in enumerate(_to_output(line)):
                            place = target + ((width * n + m) * self.outputs + first + channel)
                            place.store_floats((value + bias).rectified(self.slope), masks[m])
                            (place + self._ahead(height * width, 1) * self.outputs).prefetch()
