"""Telling a volume's enclosed zeros from those outside, block by block.

The result is that of scipy's `binary_fill_holes` on the whole volume: a zero is outside if a path
of zeros leads from it, face to face, to one of the volume's own faces.
"""

import functools
import itertools
import zlib
from dataclasses import dataclass

import numpy as np
from funlib.geometry import Coordinate, Roi

from blockpredict.geometry.blocks import BlockGrid, slices_of, triple
from blockpredict.geometry.conditioning import Holes
from blockpredict.volumes.volume import Volume

_CACHED_BLOCKS = 64


def zero_labels(is_nonzero: np.ndarray) -> np.ndarray:
    """Number the connected regions of zeros from 1, in the order of their first voxels."""
    from scipy import ndimage  # slow to import

    return np.asarray(ndimage.label(~is_nonzero)[0], np.int32)


@dataclass(frozen=True)
class ZeroRegions:
    """The zeros of one block. Only the regions that touch its faces can lead outside."""

    labels: np.ndarray  # of those regions, rising
    faces: tuple[bytes, ...]  # compressed labels: the first and last section along z, y and x
    sizes: np.ndarray  # rows: index into `labels`, section, voxels there
    enclosed: np.ndarray  # the voxels of all other regions, by section

    @classmethod
    def of(cls, is_nonzero: np.ndarray, section_axis: int) -> "ZeroRegions":
        every = zero_labels(is_nonzero)
        faces = [every.take(end, axis) for axis in range(3) for end in (0, -1)]
        labels = np.setdiff1d(np.concatenate([face.ravel() for face in faces]), [0])
        sizes, enclosed = [], []
        for number, section in enumerate(np.moveaxis(every, section_axis, 0)):
            found, counts = np.unique(section[section > 0], return_counts=True)
            touches = np.isin(found, labels)
            indices = np.searchsorted(labels, found[touches])
            sizes.append([indices, np.full_like(indices, number), counts[touches]])
            enclosed.append(counts[~touches].sum())
        packed = tuple(zlib.compress(face.tobytes(), 1) for face in faces)
        return cls(labels, packed, np.concatenate(sizes, 1), np.array(enclosed))


class HoleFinder:
    """Joins the `ZeroRegions` of a grid's blocks, in any order.

    It keeps a few numbers for each region that touches a face, and a face until its neighbour's.
    """

    def __init__(self, grid: BlockGrid, section_axis: int) -> None:
        self._grid, self._axis = grid, section_axis
        self._count = 1  # of the nodes: 0 is the outside, and each other one a region
        self._edges = [np.zeros((2, 0), int)]
        self._open: dict[tuple[int, ...], tuple[bytes, np.ndarray, int]] = {}
        self._blocks: list[tuple[int, int, np.ndarray, np.ndarray, bool]] = []
        self._enclosed = np.zeros(grid.shape[section_axis], int)

    def add(self, number: int, regions: ZeroRegions) -> None:
        box, first = self._grid.roi(number), self._count
        self._count += len(regions.labels)
        self._enclosed[box.to_slices()[self._axis]] += regions.enclosed
        if len(regions.labels) or regions.enclosed.any():
            has_holes = bool(regions.enclosed.any())
            self._blocks.append((number, first, regions.labels, regions.sizes, has_holes))
        for (axis, end), face in zip(np.ndindex(3, 2), regions.faces, strict=True):
            corner = list(box.begin)
            corner[axis] += end * box.shape[axis]
            own, key = (face, regions.labels, first), (axis, *corner)
            if corner[axis] in (0, self._grid.shape[axis]):
                nodes = np.unique(_nodes(*own))
                self._edges.append(np.stack([nodes, np.zeros_like(nodes)]))
            elif key in self._open:
                pairs = np.stack([_nodes(*own), _nodes(*self._open.pop(key))])
                keys = np.unique([self._count, 1] @ pairs[:, pairs.all(0)])
                self._edges.append(np.stack(np.divmod(keys, self._count)))
            else:
                self._open[key] = own

    def finish(self) -> tuple[Holes | None, np.ndarray]:
        """Return the holes, if there are any, and their voxels in each section."""
        from scipy import sparse  # slow to import

        edges = np.concatenate(self._edges, 1)
        graph = sparse.coo_array((np.ones(edges.shape[1]), tuple(edges)), (self._count,) * 2)
        groups = sparse.csgraph.connected_components(graph, directed=False)[1]
        blocks, enclosed = {}, self._enclosed.copy()
        for number, first, labels, sizes, has_holes in self._blocks:
            is_outside = groups[first : first + len(labels)] == groups[0]
            _, sections, counts = sizes[:, ~is_outside[sizes[0]]]
            np.add.at(enclosed, sections + self._grid.roi(number).begin[self._axis], counts)
            if has_holes or not is_outside.all():
                blocks[number] = tuple(labels[is_outside].tolist())
        holes = Holes(piece_shape=self._grid.block_shape, pieces=blocks) if blocks else None
        return holes, enclosed


def _nodes(face: bytes, labels: np.ndarray, first: int) -> np.ndarray:
    """Return the node of each voxel of a face, or 0 if it is not a zero."""
    found = np.frombuffer(zlib.decompress(face), np.int32)
    return np.where(found > 0, first + np.searchsorted(labels, found), 0)


class Outside:
    """Says which zeros of a volume are outside, given the holes that were found in it."""

    def __init__(self, volume: Volume, holes: Holes) -> None:
        self._volume, self._blocks = volume, holes.pieces
        self.box_shape = Coordinate(holes.piece_shape)
        self._grid = BlockGrid(volume.info.shape, holes.piece_shape)
        self._packed = functools.lru_cache(_CACHED_BLOCKS)(self._pack)

    def among(self, is_zero: np.ndarray, roi: Roi) -> np.ndarray:
        """Return the flags of a region's zeros, less those of its holes."""
        is_outside = is_zero.copy()
        rows = zip(roi.begin, roi.end, self._grid.block_shape, strict=True)
        for cell in itertools.product(*(range(a // n, (b - 1) // n + 1) for a, b, n in rows)):
            number = int(np.ravel_multi_index(cell, self._grid.counts))
            if number not in self._blocks:
                continue
            block = self._grid.roi(number)
            part = block.intersect(roi)
            flags = is_outside[slices_of(part, roi)]
            if self._blocks[number] and flags.any():
                whole = np.unpackbits(self._packed(number), count=block.size).view(bool)
                flags[:] = whole.reshape(triple(block.shape))[slices_of(part, block)]
            else:
                flags[:] = False
        return is_outside

    def _pack(self, number: int) -> np.ndarray:
        is_nonzero = np.asarray(self._volume.read(self._grid.roi(number)).any(0))
        return np.packbits(np.isin(zero_labels(is_nonzero), self._blocks[number]))
