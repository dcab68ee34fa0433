"""What an nnU-Net's job takes from a pass over its whole input, as a plan stores it."""

from dataclasses import dataclass
from fractions import Fraction

from funlib.geometry import Roi

from blockpredict.geometry.blocks import Triple
from blockpredict.geometry.mirroring import Mirror, mirrored
from blockpredict.geometry.planes import in_order, inverse, transposed
from blockpredict.geometry.regridding import AxisMap
from blockpredict.geometry.volume_info import Resampling, VolumeInfo
from blockpredict.storage.records import Record


class Holes(Record):
    """Which zeros are enclosed by other voxels, in a volume that is cut into pieces of one shape.

    `pieces` has the number of each piece with enclosed zeros, and the labels of its other regions
    of zeros, as `zero_labels` gives them.
    """

    piece_shape: Triple
    pieces: dict[int, tuple[int, ...]]


class Conditioning(Record):
    """How the input is turned, cropped and resampled for the net, in that order.

    `mirror` counts the stored axes, and all else the turned ones.
    """

    mirror: Mirror
    order: Triple  # the stored axis that each turned one is
    begin: Triple  # of the box around the voxels that are not 0
    shape: Triple
    fed_shape: Triple  # of that box at the net's spacing
    orders: Triple  # as in `Resampling`
    orders_back: Triple
    section_axis: int | None  # set if its sections are resampled one by one
    # Where a spline's overshoot is cut: by channel, for each of those sections or once for all.
    # Empty if none overshoots, or in a run that began by cutting at the limits of the dtype.
    extremes: tuple[tuple[tuple[float, float], ...], ...]
    holes: Holes | None
    has_background: bool  # whether the net's first channel is the background, and not a region

    @property
    def turns(self) -> bool:
        return bool(self.mirror) or self.order != (0, 1, 2)

    def fed(self, whole: VolumeInfo) -> VolumeInfo:
        """Return the info of the box, given that of the whole input at the net's spacing."""
        given = whole.as_given
        sizes = [given.voxel_size[axis] for axis in self.order]
        box = given.model_copy(
            update={
                "shape": self.shape,
                "voxel_size": tuple(sizes),
                "chunk_shape": in_order(given.chunk_shape, self.order),
            }
        )
        rows = zip(sizes, self.shape, self.fed_shape, strict=True)
        resampled = Resampling(
            given=box, level=box, method="spline", orders=self.orders, orders_back=self.orders_back
        )
        return whole.model_copy(
            update={
                "shape": self.fed_shape,
                "voxel_size": tuple(size * n / m for size, n, m in rows),
                "chunk_shape": in_order(whole.chunk_shape, self.order),
                "resampled": resampled,
            }
        )


@dataclass(frozen=True)
class Frame:
    """Where the box that a net sees lies among the output voxels. Its own axes are turned."""

    how: Conditioning
    input_shape: Triple  # as it is given
    output_shape: Triple  # of an output that covers the whole input

    @property
    def box(self) -> Roi:
        """The output voxels that are predicted."""
        return self.to_output(Roi((0, 0, 0), self._turned_box.shape))

    @property
    def maps(self) -> tuple[AxisMap, ...]:
        """Where the frame's voxels lie among those that the net is fed."""
        how, maps = self.how, []
        for axis, (size, first) in enumerate(zip(self._sizes, self._turned_box.begin, strict=True)):
            factor = Fraction(how.fed_shape[axis], how.shape[axis])
            start = (first * size - how.begin[axis]) * factor
            order = how.orders_back[axis] if size == 1 else 1
            maps.append(AxisMap(size * factor, start, how.fed_shape[axis], order))
        return tuple(maps)

    def from_output(self, roi: Roi) -> Roi:
        turned = transposed(mirrored(roi, self.how.mirror, self.output_shape), self.how.order)
        return turned - self._turned_box.begin

    def to_output(self, roi: Roi) -> Roi:
        back = transposed(roi + self._turned_box.begin, inverse(self.how.order))
        return mirrored(back, self.how.mirror, self.output_shape)

    @property
    def _sizes(self) -> list[Fraction]:
        """The sides of an output voxel, in input voxels."""
        return [Fraction(self.input_shape[i], self.output_shape[i]) for i in self.how.order]

    @property
    def _turned_box(self) -> Roi:
        begin, shape = [], []
        for size, first, length in zip(self._sizes, self.how.begin, self.how.shape, strict=True):
            end = max(round((first + length) / size), 1)
            begin.append(min(round(first / size), end - 1))
            shape.append(end - begin[-1])
        return Roi(begin, shape)
