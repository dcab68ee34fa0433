"""One pass over a whole volume: the box of its non-zero voxels, their statistics, and its holes.

A voxel is zero if it is 0 in every channel. Values that are not finite are left out of the
statistics.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import astuple, dataclass

import numpy as np
from funlib.geometry import Roi

from blockpredict.errors import VolumeError, describe
from blockpredict.geometry.blocks import BlockGrid, triple
from blockpredict.geometry.conditioning import Holes
from blockpredict.volumes.holes import HoleFinder, ZeroRegions
from blockpredict.volumes.sampling import grown
from blockpredict.volumes.volume import Volume

_BLOCK_VOXELS = 1 << 21
_MOST_BLOCK_VOXELS = 1 << 24  # a chunk of up to this size is decoded only once
_BY_SECTION = ("voxels", "lowest", "highest")


@dataclass(frozen=True)
class Request:
    """What a pass is to find, and in which blocks."""

    grid: BlockGrid
    section_axis: int  # extremes and counts are kept for each section across it
    clip: tuple[float, float]  # of the values, before their statistics are taken
    finds_holes: bool


@dataclass(frozen=True)
class Moments:
    """Each channel's number of values, their mean, and their summed squared distance from it."""

    count: np.ndarray
    mean: np.ndarray
    squares: np.ndarray

    def __add__(self, other: "Moments") -> "Moments":
        count, apart = self.count + other.count, other.mean - self.mean
        share = other.count / np.maximum(count, 1)
        squares = self.squares + other.squares + apart**2 * self.count * share
        return Moments(count, self.mean + apart * share, squares)

    @property
    def std(self) -> np.ndarray:
        return np.asarray(np.sqrt(self.squares / np.maximum(self.count, 1)))


@dataclass(frozen=True)
class Tally:
    """The non-zero voxels of a block, or of the volume. The last axis of an array is sections."""

    box: Roi | None  # around them, in the volume
    moments: Moments
    voxels: np.ndarray
    lowest: np.ndarray  # by channel; infinite where a section has none
    highest: np.ndarray


@dataclass(frozen=True)
class BlockCount:
    """The partial result for one block."""

    number: int
    nonzero: Tally
    zeros: ZeroRegions | None


@dataclass(frozen=True)
class Census:
    """The result for a volume."""

    request: Request
    nonzero: Tally
    holes: Holes | None
    enclosed: np.ndarray  # the voxels of the holes, by section


def blocks_of(volume: Volume) -> BlockGrid:
    """Cut a volume into blocks of whole chunks, as far as those fit in memory."""
    shape, chunk = volume.info.shape, volume.info.chunk_shape
    voxels = max(_BLOCK_VOXELS, min(math.prod(chunk), _MOST_BLOCK_VOXELS))
    return BlockGrid(shape, triple(grown(chunk, shape, voxels)))


def count_block(volume: Volume, request: Request, number: int) -> BlockCount:
    block = request.grid.roi(number)
    try:
        raw = volume.read(block)
    except Exception as error:  # each library has its own
        raise VolumeError(
            f"{volume.key}: the voxels {block} can't be read: {describe(error)}\nRepair them: an "
            "nnU-Net needs the statistics of the whole input."
        ) from error
    is_nonzero = np.asarray(raw.any(0))
    across = tuple(axis for axis in range(3) if axis != request.section_axis)
    moments, lowest, highest = [], [], []
    for channel in raw:
        counts = is_nonzero & np.isfinite(channel)
        values = channel.astype(np.result_type(channel, np.float32)).clip(*request.clip)
        lowest.append(values.min(across, where=counts, initial=np.inf))
        highest.append(values.max(across, where=counts, initial=-np.inf))
        values = values[counts].astype(np.float64)
        values -= (mean := values.sum() / max(values.size, 1))
        moments.append((values.size, mean, np.square(values, out=values).sum()))
    box = None
    if is_nonzero.any():
        along = [np.flatnonzero(is_nonzero.any(others)) for others in ((1, 2), (0, 2), (0, 1))]
        box = Roi([i[0] for i in along], [i[-1] + 1 - i[0] for i in along]) + block.offset
    voxels = is_nonzero.sum(across)
    tally = Tally(box, Moments(*np.transpose(moments)), voxels, np.array(lowest), np.array(highest))
    zeros = ZeroRegions.of(is_nonzero, request.section_axis) if request.finds_holes else None
    return BlockCount(number, tally, zeros)


def join(counts: Iterable[BlockCount], request: Request, channels: int) -> Census:
    """Join the results for all blocks, which may come in any order and are not kept."""
    length = request.grid.shape[request.section_axis]
    box, moments, voxels = None, Moments(*np.zeros((3, channels))), np.zeros(length, int)
    lowest, highest = (np.full((channels, length), end) for end in (np.inf, -np.inf))
    finder = HoleFinder(request.grid, request.section_axis)
    for each in counts:
        own, sections = each.nonzero, request.grid.roi(each.number).to_slices()
        place = sections[request.section_axis]
        if own.box is not None:
            box = own.box if box is None else own.box.union(box)
        moments += own.moments
        voxels[place] += own.voxels
        lowest[:, place] = np.minimum(lowest[:, place], own.lowest)
        highest[:, place] = np.maximum(highest[:, place], own.highest)
        if each.zeros:
            finder.add(each.number, each.zeros)
    holes = finder.finish() if request.finds_holes else (None, np.zeros(length, int))
    return Census(request, Tally(box, moments, voxels, lowest, highest), *holes)


class BoxCensus:
    """The pass as a `tasks.measuring.Census`, whose counts are plain arrays."""

    def __init__(self, volume: Volume, request: Request) -> None:
        self._volume, self._request, self.grid = volume, request, request.grid

    def count(self, block: Roi) -> dict[str, np.ndarray]:
        cell = np.floor_divide(block.begin, self.grid.block_shape)
        number = int(np.ravel_multi_index(tuple(cell), self.grid.counts))
        found = count_block(self._volume, self._request, number)
        tally, zeros = found.nonzero, found.zeros
        arrays = {
            "box": np.array([tally.box.begin, tally.box.shape] if tally.box else []),
            "moments": np.array(astuple(tally.moments)),
            **{name: getattr(tally, name) for name in _BY_SECTION},
        }
        if zeros:
            arrays |= {name: getattr(zeros, name) for name in ("labels", "sizes", "enclosed")}
            arrays |= {
                f"face{n}": np.frombuffer(face, np.uint8) for n, face in enumerate(zeros.faces)
            }
        return arrays

    def join(self, counts: Iterable[dict[str, np.ndarray]]) -> Census:
        blocks = itertools.starmap(_unpacked, enumerate(counts))
        return join(blocks, self._request, self._volume.info.channels)


def _unpacked(number: int, arrays: dict[str, np.ndarray]) -> BlockCount:
    box, zeros = Roi(*arrays["box"]) if len(arrays["box"]) else None, None
    if "labels" in arrays:
        faces = tuple(arrays[f"face{n}"].tobytes() for n in range(6))
        zeros = ZeroRegions(arrays["labels"], faces, arrays["sizes"], arrays["enclosed"])
    tally = Tally(box, Moments(*arrays["moments"]), *(arrays[name] for name in _BY_SECTION))
    return BlockCount(number, tally, zeros)
