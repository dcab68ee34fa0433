"""What the tracer knows about a tensor's axes, and how windows and pads change it."""

from dataclasses import dataclass, replace
from fractions import Fraction

from blockpredict.geometry.blocks import ceil_div


@dataclass(frozen=True)
class Axis:
    """One spatial axis of the model's input, as it appears in a tensor."""

    dim: int
    stride: Fraction = Fraction(1)  # input voxels from one element to the next
    border: tuple[int, int] = (0, 0)  # elements at each end that depend on padding
    padding: int = 0  # elements just added by a pad, or lost by a dense pool, at both ends together
    shortfall: int = 0  # elements by which a transposed convolution just fell short of its stride


@dataclass(frozen=True)
class AxisMapping:
    """Where the input's spatial axes are in a tensor that depends on the input.

    An axis is None if it was pooled away, or if the tracer could not follow it.
    """

    axes: tuple[Axis | None, ...]
    not_local: str | None = None  # the first operator on the way here that is not local
    unknown: str | None = None  # the first one that has no rule
    is_stack: bool = False  # along a new first dimension, which a sweep puts behind the batch
    # Where all but the channels became the rows of a matrix: the shape and mapping before that.
    unfolded: "tuple[tuple[int, ...], AxisMapping] | None" = None

    @property
    def dependence(self) -> object:
        return self.axes, self.not_local, self.unknown

    @property
    def dims(self) -> set[int]:
        return {axis.dim for axis in self.axes if axis}

    @property
    def is_standard(self) -> bool:
        """Whether the axes follow the batch and the channels, in the input's order."""
        return all(axis and axis.dim == dim for dim, axis in enumerate(self.axes, 2))


@dataclass(frozen=True)
class Window:
    """A convolution or pooling along one axis."""

    extent: int
    stride: int = 1
    padding: int = 0  # at each end

    def output_size(self, size: int) -> int:
        return (size + 2 * self.padding - self.extent) // self.stride + 1

    def drops_remainder(self, axis: Axis, size: int) -> bool:
        """Whether the stride leaves voxels unused at this size.

        A window that is padded to keep the size needs a multiple of the stride. Any other must fit
        exactly.
        """
        if 2 * self.padding + axis.padding >= self.extent - self.stride:
            return (size - axis.padding) % self.stride != 0
        return not self.fits(size)

    def fits(self, size: int) -> bool:
        return (size + 2 * self.padding - self.extent) % self.stride == 0

    def slide(self, axis: Axis, size: int, output_size: int) -> Axis:
        """Return the axis after a convolution or pooling with this window."""
        before, after = axis.border
        first_in_border = ceil_div(size - after + self.padding - self.extent + 1, self.stride)
        border = ceil_div(before + self.padding, self.stride), max(0, output_size - first_in_border)
        return Axis(axis.dim, axis.stride * self.stride, border)

    def spread(self, axis: Axis, size: int, output_size: int) -> Axis:
        """Return the axis after a transposed convolution with this window."""
        before, after = axis.border
        front = (before - 1) * self.stride - self.padding + self.extent
        back = output_size - ((size - after) * self.stride - self.padding)
        border, shortfall = (max(0, front), max(0, back)), size * self.stride - output_size
        return Axis(axis.dim, axis.stride / self.stride, border, shortfall=shortfall)


def padded(axis: Axis, before: int, after: int) -> Axis:
    """Return the axis after padding. Negative amounts crop."""
    border = max(0, axis.border[0] + before), max(0, axis.border[1] + after)
    return replace(axis, border=border, padding=max(0, before) + max(0, after), shortfall=0)


def reflected(axis: Axis, before: int, after: int) -> Axis:
    """Return the axis after reflection padding.

    At a face of the volume, the wider pad mirrors voxels that may lie in the opposite border.
    """
    border = (
        axis.border[0] and axis.border[0] + max(0, after - before),
        axis.border[1] and axis.border[1] + max(0, before - after),
    )
    return padded(replace(axis, border=border), before, after)


def upsampled(axis: Axis, factor: int, taps: int = 1) -> Axis:
    """Return the axis after upsampling that interpolates between `taps` elements.

    Interpolation clamps at the edge, so the elements near it join the border.
    """
    before, after = (factor * border + factor * (taps - 1) // 2 for border in axis.border)
    return Axis(axis.dim, axis.stride / factor, (before, after))
