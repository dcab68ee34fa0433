"""Feeding a model a view of the volume: mirrored, with its axes in another order, or both."""

from collections.abc import Sequence

from torch import Tensor

from blockpredict.engine.feeding import Feeder, RawInput
from blockpredict.engine.mirror_mean import flipped
from blockpredict.geometry.blocks import Triple
from blockpredict.geometry.mirroring import mirrored
from blockpredict.geometry.planes import View, inverse
from blockpredict.geometry.receptive_field import Tile


class ViewFeeder(Feeder):
    """Cuts the tiles of one view from `held`, the one read that all views of a region share."""

    def __init__(self, feeder: Feeder, view: View, lengths: Triple) -> None:
        self._plain, self._view, self._lengths = feeder, view, lengths
        self.held: RawInput | None = None  # belongs to the computing thread

    def read(self, tiles: Sequence[Tile]) -> RawInput:
        """Read nothing: `tiles` finds its own input."""
        return RawInput(tiles[0].read, [])

    def tiles(self, raw: RawInput, tiles: Sequence[Tile]) -> list[Tensor]:
        stored, (order, mirror) = self.as_stored(tiles), self._view
        source = self.held
        if not (source and all(source.roi.contains(tile.read) for tile in stored)):
            source = self._plain.read(stored)  # a self-check may look beyond the region
        batches = self._plain.tiles(source, stored)
        batches = [flipped(batch, mirror) for batch in batches] if mirror else batches
        return [batch.permute(0, 1, *(2 + axis for axis in order)) for batch in batches]

    def as_stored(self, tiles: Sequence[Tile]) -> list[Tile]:
        """Return tiles that read the same voxels from the volume as it is stored."""
        moved, back = [], inverse(self._view.order)
        for tile in tiles:
            spans = tuple(tile.spans[axis] for axis in back)
            begin = mirrored(Tile(spans).read, self._view.mirror, self._lengths).begin
            starts = zip(spans, begin, strict=True)
            moved.append(Tile(tuple(span._replace(start=start) for span, start in starts)))
        return moved
