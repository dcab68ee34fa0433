"""The geometry of `model.planes`: how a 2D model's axes lie in the volume, for each plane."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from funlib.geometry import Roi

from blockpredict.geometry.blocks import Triple, triple
from blockpredict.geometry.mirroring import Mirror, Mirroring
from blockpredict.geometry.receptive_field import AxisGeometry, AxisTiler

# For each plane: the volume's axes that the model takes as its z, y and x.
ORDERS: dict[str, Triple] = {"yx": (0, 1, 2), "zx": (1, 0, 2), "zy": (2, 0, 1)}


def in_order(values: Sequence[int], order: Triple) -> Triple:
    return triple([values[axis] for axis in order])


def transposed(roi: Roi, order: Triple) -> Roi:
    return Roi(in_order(roi.offset, order), in_order(roi.shape, order))


def inverse(order: Triple) -> Triple:
    return triple([order.index(axis) for axis in range(3)])


def widest(axes: Sequence[AxisGeometry]) -> AxisGeometry:
    return max(axes, key=lambda axis: (sum(axis.context), axis.min_size))


class View(NamedTuple):
    """The volume as one pass sees it: mirrored, and then transposed."""

    order: Triple
    mirror: Mirror


AS_STORED = View(ORDERS["yx"], ())


def carry_axis(axes: Sequence[AxisGeometry], orders: Sequence[Triple]) -> int:
    """Return the first axis of the volume along which blended windows overlap on any plane.

    Windows are summed in the order of the volume's axes, so that blocks change no bit. So their
    sums can be carried from slab to slab along this axis, and along no later one.
    """
    overlapping = [index for index, axis in enumerate(axes) if axis.min_size > 1]
    return min((order[index] for order in orders for index in overlapping), default=2)


@dataclass(frozen=True)
class Planes:
    """The orientations in which one job runs its model. Usually there is only the volume's own."""

    orders: Sequence[Triple]
    mirroring: Mirroring  # of the volume as it is stored
    overlap: float | None

    @property
    def transposes(self) -> bool:
        return list(self.orders) != [ORDERS["yx"]]

    @property
    def turns_vectors(self) -> bool:
        """Whether vectors go to the volume's axes. One plane keeps its own, unless z is named."""
        vectors = self.mirroring.vectors
        return self.transposes and any(vectors) and (len(self.orders) > 1 or bool(vectors[0]))

    @property
    def passes(self) -> int:
        """How many times each voxel is predicted."""
        return len(self.orders) * len(self.mirroring.mirrors)

    @property
    def averages(self) -> bool:
        """Whether a region is summed from views of the volume. Mirrored tiles are no views."""
        return self.transposes or self.mirroring.of_volume

    @property
    def volume_mirroring(self) -> Mirroring:
        return self.mirroring if self.mirroring.of_volume else replace(self.mirroring, flips=())

    @property
    def views(self) -> list[View]:
        """Each plane with each mirror image. The flips name the model's axes."""
        mirrors = self.volume_mirroring.mirrors
        return [View(o, tuple(o[axis] for axis in m)) for o in self.orders for m in mirrors]

    @property
    def block_axes(self) -> tuple[AxisGeometry, ...]:
        """For each axis of the volume, the geometry with the most context that lies along it."""
        return tuple(widest(self.geometries(axis)) for axis in range(3))

    def containing(self, axis: int) -> list[Triple]:
        """Return the orders of the planes that contain an axis of the volume."""
        return [order for order in self.orders if order[0] != axis]

    def geometries(self, axis: int) -> list[AxisGeometry]:
        """Return the model's axes that come to lie along one axis of the volume."""
        return [self.mirroring.axes[order.index(axis)] for order in self.orders]

    def window(self, axis: int, begin: int, end: int) -> tuple[int, int]:
        """Return the input voxels that any pass reads for these output voxels, along one axis."""
        windows, shape = [], self.mirroring.input_shape
        for order, geometry in zip(self.orders, self.geometries(axis), strict=True):
            mirroring = replace(self.mirroring, input_shape=in_order(shape, order))
            tiler = AxisTiler(geometry, shape[axis], self.overlap)
            windows.append(mirroring.window(order.index(axis), tiler, begin, end))
        return min(first for first, _ in windows), max(last for _, last in windows)
