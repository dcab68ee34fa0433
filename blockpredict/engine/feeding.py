"""Reading the input volumes, and making normalised tiles of them on the device."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from funlib.geometry import Coordinate, Roi
from torch import Tensor

from blockpredict.engine.inference import Inference
from blockpredict.engine.transfer import Transfer
from blockpredict.geometry.blocks import slices_of, triple
from blockpredict.geometry.receptive_field import Tile
from blockpredict.geometry.wide_pieces import WidePieces
from blockpredict.volumes.conditioned import ConditionedVolume
from blockpredict.volumes.volume import Volume


@dataclass(frozen=True)
class RawInput:
    """The input of some tiles, on the device: a tensor for each volume, in its own dtype."""

    roi: Roi
    tensors: list[Tensor]


def as_fed(inference: Inference, volumes: Sequence[Volume]) -> Sequence[Volume]:
    """Return a job's inputs as the volumes that `inference.on_model_grid` reads."""
    if isinstance(first := volumes[0], ConditionedVolume):
        fed = inference.framed.inputs[0]
        return [first.as_planned(fed.info, inference.conditioning, fed.normalization)]
    return volumes


class Feeder:
    """Reads a job's input volumes and cuts them into batches for the model."""

    def __init__(self, inference: Inference, volumes: Sequence[Volume], transfer: Transfer) -> None:
        self._inference, self._transfer = inference, transfer
        for volume, source in zip(volumes, inference.inputs, strict=True):
            pieces = WidePieces(
                source.info, inference.planes.block_axes, triple(inference.roi.shape)
            )
            volume.cache_pieces(pieces.cache_bytes(inference.block_shape))
        self._volumes = volumes
        self._linear = []
        for source in inference.inputs:
            # float32 can't hold every value of a wider type.
            dtype = np.result_type(source.info.dtype, np.float32)
            pair = np.array([source.normalization.scale, source.normalization.shift], dtype)
            self._linear.append(transfer.upload(pair.reshape(2, -1, 1, 1, 1)))
        axes = inference.model.axes
        # An nnU-Net keeps its padding where fixed statistics have replaced its windows.
        has_windows = inference.settings.overlap is not None or axes[-1].spreads
        self._pads_last = has_windows and not any(axis.shrink for axis in axes)

    def read(self, tiles: Sequence[Tile]) -> RawInput:
        """Read the box around the tiles, padded beyond the volume, and copy it to the device."""
        roi = functools.reduce(Roi.union, (tile.read for tile in tiles))
        feeds = zip(self._volumes, self._inference.inputs, strict=True)
        arrays = [v.read_padded(roi + Coordinate(feed.origin), feed.pad) for v, feed in feeds]
        return RawInput(roi, [self._transfer.upload(array) for array in arrays])

    def tiles(self, raw: RawInput, tiles: Sequence[Tile]) -> list[Tensor]:
        """Return a normalised batch for each input: float32, (tile, channel, z, y, x)."""
        return [self._normalised(index, raw, tiles) for index in range(len(raw.tensors))]

    def _normalised(self, index: int, raw: RawInput, tiles: Sequence[Tile]) -> Tensor:
        source, (scale, shift) = raw.tensors[index], self._linear[index]
        channels_last = (len(tiles), *tiles[0].read.shape, len(source))
        batch: Tensor = scale.new_empty(channels_last).movedim(-1, 1)
        for place, tile in zip(batch, tiles, strict=True):
            place.copy_(source[:, *slices_of(tile.read, raw.roi)])
        if clip := self._inference.inputs[index].normalization.clip:
            batch.clamp_(*clip)
        batch.mul_(scale)
        if any(self._inference.inputs[index].normalization.shift):
            batch.add_(shift)
        if self._pads_last and self._inference.inputs[index].pad == "zeros":
            self._zero_outside(batch, tiles)
        return batch.float()

    def _zero_outside(self, batch: Tensor, tiles: Sequence[Tile]) -> None:
        """Zero what is outside the volume. MONAI pads a small volume after normalising it."""
        volume = Roi((0, 0, 0), self._inference.input_shape)
        for place, tile in zip(batch, tiles, strict=True):
            if not volume.contains(tile.read):
                inside = slices_of(volume.intersect(tile.read), tile.read)
                kept = place[:, *inside].clone()
                place.zero_()[:, *inside] = kept
