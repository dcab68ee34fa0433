"""Winograd's F(4x4, 3x3) convolution on a CPU: 36 products for 144 (Lavin and Gray, 2016)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from blockpredict.geometry.blocks import ceil_div

_PATCH, _STEP = 6, 4  # the side of a patch's input, and of its output
_PRODUCTS = _PATCH**2
# With infinity, the points of interpolation. They round less than the usual 0, 1, -1, 2, -2.
_POINTS = (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)
# A band of patches stays in the cache, but has enough of them to repay reading the weights.
_BAND_VALUES, _LEAST_PATCHES = 2**19, 256
# Transforming the weights takes about as long as computing so many patches.
_PATCHES_FOR_WEIGHTS = 256


def _powers(count: int) -> Tensor:
    """Return the matrix that evaluates a polynomial of `count` terms at each point."""
    rows = [[point**n for n in range(count)] for point in _POINTS] + [[0] * (count - 1) + [1]]
    return torch.tensor(rows, dtype=torch.float64, device="cpu")


_FROM_INPUT, _FROM_KERNEL, _TO_OUTPUT = (
    torch.kron(matrix.contiguous(), matrix.contiguous()).float()
    for matrix in (_powers(_PATCH).inverse().T, _powers(3), _powers(_STEP).T)
)


class Winograd:
    """A float32 convolution with stride 1, whose kernel has 3 taps along two axes or more.

    Patches of 4 x 4 outputs cover two axes. The third, along which the planes lie, is convolved
    directly, so a thin slab wastes nothing. The transformed weights take four times the memory.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, padding: Sequence[int]) -> None:
        self._flat = weight.ndim == 4
        self._weight = weight.unsqueeze(2) if self._flat else weight
        self._bias, self._padding = bias, [n for n in reversed(padding) for _ in range(2)]
        self._wasted = dict.fromkeys(plane_axes(self._weight.shape[2:]), 0)  # patches, by axis
        self._axis: int | None = None
        self._kernels: list[Tensor] = []

    def __call__(self, x: Tensor) -> Tensor:
        if any(self._padding):
            x = torch.nn.functional.pad(x, self._padding)
        # The sections of a 2D batch are the planes of one volume.
        x = (x.transpose(0, 1)[None] if self._flat else x).movedim(1, -1)
        shape = [n - k + 1 for n, k in zip(x.shape[1:4], self._weight.shape[2:], strict=True)]
        axis = self._choose_axis(shape)
        result = x.new_empty(len(x), *shape, len(self._weight))
        for sample, target in zip(x, result, strict=True):
            self._convolve(sample.movedim(axis, 0), target.movedim(axis, 0))
        return result[0].movedim(-1, 1) if self._flat else result.movedim(-1, 1)

    def _choose_axis(self, shape: Sequence[int]) -> int:
        """Return the axis of the planes. It changes once that would have paid for new weights."""
        patches = {
            axis: math.prod(n if i == axis else ceil_div(n, _STEP) for i, n in enumerate(shape))
            for axis in self._wasted
        }
        best = min(patches, key=lambda axis: (patches[axis], -shape[axis]))
        if self._axis is not None:
            self._wasted[best] += patches[self._axis] - patches[best]
            if self._wasted[best] <= _PATCHES_FOR_WEIGHTS:
                return self._axis
        self._axis, self._kernels = None, []
        self._kernels = self._transformed(best)
        self._axis, self._wasted = best, dict.fromkeys(self._wasted, 0)
        return best

    def _transformed(self, axis: int) -> list[Tensor]:
        """Return, for each tap between planes, the (input, output) matrix of each product."""
        weight = self._weight.movedim(2 + axis, 2).flatten(3)
        return [torch.tensordot(_FROM_KERNEL, tap, 1) for tap in weight.permute(2, 3, 1, 0)]

    def _convolve(self, x: Tensor, result: Tensor) -> None:
        """Fill `result` band by band. Both tensors are (plane, row, column, channel)."""
        planes, height, width, _ = result.shape
        reach, columns = len(x) - planes, ceil_div(width, _STEP)
        patches = max(_LEAST_PATCHES, _BAND_VALUES // (_PRODUCTS * x.shape[-1]))
        depth = ceil_div(planes, ceil_div(planes, max(8 * reach, patches // columns, 1)))
        rows = ceil_div(height, _STEP)
        rows = _STEP * ceil_div(rows, max(1, rows * depth * columns // patches))
        for plane in range(0, planes, depth):
            for row in range(0, height, rows):
                self._convolve_band(
                    x[plane : plane + depth + reach, row : row + rows + 2],
                    result[plane : plane + depth, row : row + rows],
                )

    def _convolve_band(self, x: Tensor, result: Tensor) -> None:
        planes, height, width, outputs = result.shape
        rows, columns = ceil_div(height, _STEP), ceil_div(width, _STEP)
        below, beside = -height % _STEP, -width % _STEP
        if below or beside:
            x = torch.nn.functional.pad(x, (0, 0, 0, beside, 0, below))
        patches = x.unfold(1, _PATCH, _STEP).unfold(2, _PATCH, _STEP).permute(4, 5, 0, 1, 2, 3)
        spread = _FROM_INPUT @ patches.reshape(_PRODUCTS, -1)
        products = self._multiply(spread.view(_PRODUCTS, len(x), rows * columns, -1), planes)
        values = (_TO_OUTPUT @ products.view(_PRODUCTS, -1)).view(-1, outputs)
        if self._bias is not None:
            values += self._bias
        values = values.view(_STEP, _STEP, planes, rows, columns, outputs).permute(2, 3, 0, 4, 1, 5)
        if below or beside:
            result.copy_(values.reshape(planes, height + below, -1, outputs)[:, :height, :width])
        else:
            result.view(values.shape).copy_(values)

    def _multiply(self, spread: Tensor, planes: int) -> Tensor:
        """Sum over the channels and the taps between planes, for each product of each patch."""
        products = torch.bmm(spread[:, :planes].flatten(1, 2), self._kernels[0])
        for tap, kernel in enumerate(self._kernels[1:], start=1):
            products.baddbmm_(spread[:, tap : tap + planes].flatten(1, 2), kernel)
        return products


def plane_axes(kernel: Sequence[int]) -> list[int]:
    """Return the axes of a 3D kernel that leave 3 x 3 taps on the other two."""
    return [a for a in range(3) if all(n == 3 for i, n in enumerate(kernel) if i != a)]
