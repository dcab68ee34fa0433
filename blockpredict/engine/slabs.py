"""The slabs of a block: what the mask wants of each, and filling them with encoded parts."""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray
from torch import Tensor

from blockpredict.engine.encoding import denormalized, encode
from blockpredict.engine.inference import Inference
from blockpredict.engine.runners.interface import Region
from blockpredict.engine.transfer import Transfer
from blockpredict.geometry.blocks import slices_of
from blockpredict.volumes.mask import Mask

# Parts that come in order leave at most two slabs unfinished.
OPEN_IN_ORDER = 2
_MOST_OPEN_BYTES = 1e9


@dataclass(frozen=True)
class Slab:
    """One slab of a block, with its part of the mask."""

    number: int  # within its block
    roi: Roi  # in output voxels from the corner of the first input
    wanted_voxels: int
    box: Roi  # around the wanted voxels
    packed_mask: bytes | None = None  # None if it wants all voxels, or none

    @classmethod
    def read(cls, number: int, roi: Roi, mask: Mask | None) -> "Slab":
        inside = mask.read(roi) if mask else None
        count = roi.size if inside is None else int(np.count_nonzero(inside))
        if inside is None or count in (0, roi.size):
            return cls(number, roi, count, roi)
        # Compressed, since the masks of all slabs are held until the block is done.
        packed = zlib.compress(np.packbits(inside).data, 1)
        return cls(number, roi, count, _bounding_box(inside) + roi.offset, packed)

    def inside(self) -> NDArray[np.bool_] | None:
        """Return the mask, if it cuts through the slab."""
        if self.packed_mask is None:
            return None
        bits = np.frombuffer(zlib.decompress(self.packed_mask), np.uint8)
        return np.unpackbits(bits, count=self.roi.size).view(bool).reshape(self.roi.shape)


@dataclass(frozen=True)
class _SlabsRegion(Region):
    """The region of several slabs."""

    parts: Sequence[Slab] = ()

    def slabs(self) -> Iterator[Region]:
        return (region_of([slab], 0) for slab in self.parts)


def region_of(slabs: Sequence[Slab], axis: int) -> Region:
    """Return the region for consecutive slabs, each of which wants some voxels.

    In several slabs, a voxel counts as wanted if any voxel in line with it along `axis` is. That
    takes the memory of one row.
    """
    box = functools.reduce(Roi.union, (slab.box for slab in slabs))
    wanted: NDArray[np.bool_] = np.zeros((), bool)
    for slab in slabs:
        if (inside := slab.inside()) is None:
            return _SlabsRegion(box, parts=slabs) if len(slabs) > 1 else Region(box)
        inside = inside[slices_of(box.intersect(slab.roi), slab.roi)]
        wanted = inside if len(slabs) == 1 else wanted | inside.any(axis, keepdims=True)
    if len(slabs) == 1:
        return Region(box, wanted)
    return _SlabsRegion(box, np.broadcast_to(wanted, box.shape), parts=slabs)


@dataclass(frozen=True)
class Computed:
    """A slab's encoded values, still on the device. Each list has an entry for each output."""

    number: int  # of the slab within its block
    blocks: list[Tensor]
    clipped: list[int]  # the number of values that were outside the output's range


@dataclass
class _OpenSlab:
    """A slab that has received some of its parts."""

    computed: Computed
    inside: Tensor | None
    missing_voxels: int
    parts: NDArray[np.int64] = field(default_factory=lambda: np.empty((0, 2, 3), np.int64))

    def add_part(self, part: Roi) -> None:
        """Record a part's place. One that overlaps another would end the slab with a gap."""
        begins, ends = self.parts[:, 0], self.parts[:, 1]
        if ((begins < part.end) & (ends > part.begin)).all(1).any():
            raise RuntimeError(f"the passes covered a part of {part} twice")
        self.parts = np.concatenate([self.parts, [[part.begin, part.end]]])


class SlabFiller:
    """Encodes parts into the slabs of one block, and hands each slab over once it is full.

    `store` gets every slab but the one that is finished last, which is kept as `last`.
    """

    last: Computed

    def __init__(
        self,
        inference: Inference,
        slabs: Sequence[Slab],
        transfer: Transfer,
        store: Callable[[Computed], None],
    ) -> None:
        self._inference, self._transfer, self._store = inference, transfer, store
        self._open: dict[int, _OpenSlab] = {}
        self._most_open = max(OPEN_IN_ORDER + 1, _MOST_OPEN_BYTES // inference.slab_bytes)
        self.unfinished = list(slabs)
        self.is_storing = False  # stays true after an error in `store`

    def open(self, slab: Slab, inside: Tensor | None) -> None:
        """Allocate a slab. `inside` is its mask on the device."""
        if len(self._open) >= self._most_open:
            raise MemoryError("too many slabs are unfinished")
        blocks = [
            self._transfer.allocate((o.channels, *slab.roi.shape), o.dtype)
            for o in self._inference.outputs
        ]
        if slab.wanted_voxels < slab.roi.size:
            for block in blocks:
                block.zero_()
        computed = Computed(slab.number, blocks, [0] * len(blocks))
        self._open[slab.number] = _OpenSlab(computed, inside, slab.wanted_voxels)

    def take(self, roi: Roi, values: Sequence[Tensor]) -> None:
        """Encode a part, which may reach over several slabs."""
        axis = self._inference.slab_axis
        begin, end = roi.begin[axis], roi.end[axis]
        for slab in list(self.unfinished):
            if slab.roi.begin[axis] >= end:
                break
            if slab.roi.end[axis] > begin:
                part = roi.intersect(slab.roi)
                self._encode(slab, part, [each[:, *slices_of(part, roi)] for each in values])

    def finish_empty(self, slab: Slab) -> None:
        """Hand over a slab that lies outside the mask, as zeros."""
        self.open(slab, None)
        self._finish(slab)

    def drop_open(self) -> int:
        """Forget the parts of all unfinished slabs. Return how many slabs were open."""
        count = len(self._open)
        self._open.clear()
        return count

    def _encode(self, slab: Slab, part: Roi, values: Sequence[Tensor]) -> None:
        if slab.number not in self._open:
            self.open(slab, uploaded_mask(slab, self._transfer))
        opened, place = self._open[slab.number], slices_of(part, slab.roi)
        opened.add_part(part)
        inside = None if opened.inside is None else opened.inside[place]
        for index, output in enumerate(self._inference.outputs):
            target = opened.computed.blocks[index][:, *place]
            own = values[index]
            if output.denormalize:
                own = denormalized(own, output, self._inference.inputs[0].normalization)
            opened.computed.clipped[index] += encode(own, inside, output, target)
        opened.missing_voxels -= part.size if inside is None else int(inside.count_nonzero())
        if opened.missing_voxels == 0:
            self._finish(slab)

    def _finish(self, slab: Slab) -> None:
        self._transfer.finish_computing()
        computed = self._open.pop(slab.number).computed
        if len(self.unfinished) == 1:
            self.last = computed
        else:
            self.is_storing = True
            self._store(computed)
            self.is_storing = False
        self.unfinished.remove(slab)


def uploaded_mask(slab: Slab, transfer: Transfer) -> Tensor | None:
    inside = slab.inside()
    return None if inside is None else transfer.upload(inside)


def _bounding_box(inside: NDArray[np.bool_]) -> Roi:
    others = reversed(list(itertools.combinations(range(3), 2)))
    ends = [np.flatnonzero(inside.any(axes))[[0, -1]] for axes in others]
    return Roi([first for first, _ in ends], [last + 1 - first for first, last in ends])
