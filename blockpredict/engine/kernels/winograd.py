"""Winograd's F(4, 3) convolution on a CPU: 6 products for 12 (Lavin and Gray, 2016).

It is applied along y, which halves the arithmetic, or along y and x, which quarters it. What is
left of the kernel is a smaller convolution, which oneDNN computes. The transforms are weighted sums
of rows, for which `embedding_bag` is several times as fast as a matrix product.
"""

import functools
import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from blockpredict.engine.kernels.direct import Convolution, Convolve, direct
from blockpredict.geometry.blocks import ceil_div

_PATCH, _STEP = 6, 4  # the length of a patch's input, and of its output
# With infinity, the points of interpolation. They round less than the usual 0, 1, -1, 2, -2.
_POINTS = (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)
# A band stays in the cache, but has enough voxels to repay reading the weights.
_BAND_VALUES, _LEAST_VOXELS, _PLANES = 2**20, 2**12, 16
_KEPT_SHAPES = 4


def _powers(count: int) -> Tensor:
    """Return the matrix that evaluates a polynomial of `count` terms at each point."""
    rows = [[point**n for n in range(count)] for point in _POINTS] + [[0] * (count - 1) + [1]]
    return torch.tensor(rows, dtype=torch.float64, device="cpu")


_FROM_INPUT = _powers(_PATCH).inverse().T.round(decimals=12).float()  # its zeros must be exact
_FROM_KERNEL, _TO_OUTPUT = _powers(3).float(), _powers(_STEP).T.float()
# Each product's share of the bias, so that each output gets all of it.
_FROM_BIAS = _powers(_STEP).T.pinverse().sum(1).float()


class _Sums(NamedTuple):
    """Weighted sums of a table's rows."""

    rows: Tensor
    starts: Tensor
    weights: Tensor

    @classmethod
    def of(cls, rows: Tensor, weights: Tensor) -> "_Sums":
        """Return a sum over the last axis of each. A negative row stands for zeros."""
        rows, weights = torch.broadcast_tensors(rows, weights)
        counts = (used := (rows >= 0) & (weights != 0)).sum(-1).flatten()
        return cls(rows[used].int(), pad(counts.cumsum(0), (1, 0)).int(), weights[used])

    def __call__(self, table: Tensor) -> Tensor:
        return torch.embedding_bag(
            table, self.rows, self.starts, False, 0, False, self.weights, True
        )[0]


def _patches(rows: Tensor, length: int) -> Tensor:
    """Cut the last axis into the patches for `length` outputs."""
    return pad(rows, (0, -length % _STEP), value=-1).unfold(-1, _PATCH, _STEP)


def _outputs(products: Tensor, length: int) -> _Sums:
    """Return the sums for `length` outputs, from the rows of (..., patch, product)."""
    place = torch.arange(length)
    return _Sums.of(products[..., place // _STEP, :], _TO_OUTPUT[place % _STEP])


def _along(axis: int, layer: Convolution, products: Tensor) -> Convolution:
    """Return the layer that computes some of the products along an axis of 3 taps, as groups."""
    shape = [*(weight := layer.weight.movedim(1, -1).contiguous()).shape]
    taps = torch.arange(math.prod(shape[: axis + 1]) * 3).view(-1, 3)
    weight = _Sums.of(taps, _FROM_KERNEL[products, None])(weight.view(taps.numel(), -1))
    shape[0], shape[axis + 1] = -1, 1
    bias = None if layer.bias is None else torch.outer(_FROM_BIAS[products], layer.bias).flatten()
    padding = [0] * (axis + 1) + layer.padding[axis + 1 :]
    weight = weight.view(shape).movedim(-1, 1)
    return replace(layer, weight=weight, bias=bias, padding=padding, groups=len(products))


class Winograd:
    """A convolution with stride 1 and 3 taps along y, computed in float32 and in bands.

    Its weights take twice the memory, or with `along_x` four times.
    """

    def __init__(self, layer: Convolution, along_x: bool) -> None:
        self._is_flat = layer.weight.ndim == 4
        weight = layer.weight.unsqueeze(2) if self._is_flat else layer.weight
        padding = [0, *layer.padding][-3:]
        self._layer = Convolution(weight, layer.bias, [1] * 3, padding, [1] * 3, 1)
        exact = self._layer.to(torch.float32)
        exact = replace(exact, weight=exact.weight.contiguous(memory_format=exact.layout))
        inner = _AlongX if along_x else direct
        self._inner: list[Convolve] = [
            inner(_along(1, exact, n)) for n in torch.arange(_PATCH).split(1)
        ]
        self._bands = functools.lru_cache(_KEPT_SHAPES)(
            functools.partial(_bands, weight.shape, padding)
        )

    def __call__(self, x: Tensor) -> Tensor:
        # The sections of a 2D batch are the planes of one volume.
        x = x.transpose(0, 1)[None] if self._is_flat else x
        result = x.new_empty(len(x), *self._layer.output_shape(x), len(self._layer.weight))
        for sample, target in zip(x.movedim(1, -1), result, strict=True):
            self._convolve(sample.float().contiguous(), target)
        return result[0].movedim(-1, 1) if self._is_flat else result.movedim(-1, 1)

    def _convolve(self, x: Tensor, result: Tensor) -> None:
        """Fill `result`. Both tensors are (z, y, x, channel)."""
        lines = x.view(x.shape[0] * x.shape[1], -1)
        for box, from_input, to_output in self._bands(x.shape):
            band = result[box]
            patches = ceil_div(band.shape[1], _STEP)
            spread = from_input(lines).view(_PATCH, 1, -1, patches, *x.shape[2:]).movedim(-1, 2)
            products = x.new_empty(_PATCH, 1, len(band), patches, *band.shape[2:])
            for convolve, part, product in zip(self._inner, spread, products, strict=True):
                product.copy_(convolve(part).movedim(1, -1))
            band.copy_(to_output(products.flatten(0, 3).flatten(1)).view(band.shape))


def _bands(
    weight: torch.Size, padding: list[int], shape: torch.Size
) -> list[tuple[tuple[slice, slice], _Sums, _Sums]]:
    """Cut the output for a (z, y, x, channel) input into bands. Return each one's transforms."""
    lines = torch.arange(shape[0] * shape[1]).view(shape[:2])
    lines = pad(lines, (padding[1], padding[1], padding[0], padding[0]), value=-1)
    reach = weight[2] - 1
    planes, height = len(lines) - reach, lines.shape[1] - 2
    wanted = ceil_div(max(_LEAST_VOXELS, _BAND_VALUES // max(weight[:2])), shape[2])  # lines
    depth = ceil_div(planes, ceil_div(planes, max(_PLANES if reach else 1, wanted // height)))
    patches = ceil_div(height, _STEP)
    rows = _STEP * ceil_div(patches, max(1, height * depth // wanted))
    bands = []
    for z, y in itertools.product(range(0, planes, depth), range(0, height, rows)):
        own = lines[z : z + depth + reach, y : y + rows + 2]
        length = own.shape[1] - 2
        from_input = _Sums.of(_patches(own, length), _FROM_INPUT[:, None, None])
        products = torch.arange(_PATCH * (len(own) - reach) * ceil_div(length, _STEP))
        to_output = _outputs(products.view(_PATCH, len(own) - reach, -1).movedim(0, -1), length)
        bands.append(((slice(z, z + depth), slice(y, y + rows)), from_input, to_output))
    return bands


class _AlongX:
    """A 3D convolution with 3 taps along x. Its products are the groups of one convolution."""

    def __init__(self, layer: Convolution) -> None:
        self._padding, self._reach = layer.padding[2], layer.weight.shape[2] - 1
        self._convolve = direct(_along(2, layer, torch.arange(_PATCH)))

    def __call__(self, x: Tensor) -> Tensor:
        _, channels, planes, height, width = x.shape
        from_input, to_output = _along_x(planes, height, width, self._padding, self._reach)
        spread = from_input(x.movedim(1, -1).reshape(-1, channels))
        products = self._convolve(spread.view(1, planes, 1, -1, _PATCH * channels).movedim(-1, 1))
        outputs = products.shape[1] // _PATCH
        result = to_output(products.movedim(1, -1).reshape(-1, outputs))
        return result.view(1, planes - self._reach, height, -1, outputs).movedim(-1, 1)


@functools.lru_cache(64)
def _along_x(planes: int, height: int, width: int, padding: int, reach: int) -> tuple[_Sums, _Sums]:
    voxels = pad(torch.arange(planes * height * width).view(-1, width), (padding,) * 2, value=-1)
    length, lines = voxels.shape[1] - 2, (planes - reach) * height
    products = torch.arange(lines * ceil_div(length, _STEP) * _PATCH).view(lines, -1, _PATCH)
    return _Sums.of(_patches(voxels, length).unsqueeze(-2), _FROM_INPUT), _outputs(products, length)
