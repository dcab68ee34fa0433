"""Averaging the results of mirrored passes, with affinities shifted and vectors turned back."""

from collections.abc import Sequence

import torch
from funlib.geometry import Coordinate, Roi
from torch import Tensor

from blockpredict.engine.inference import Head
from blockpredict.geometry.blocks import slices_of
from blockpredict.geometry.mirroring import NO_SHIFT, ChannelSource, Mirror, Mirroring


def flipped(values: Tensor, mirror: Mirror) -> Tensor:
    """Return a mirrored copy of a tensor whose last axes are z, y, x."""
    return values.flip([axis - 3 for axis in mirror])


def negated(
    values: Sequence[Tensor],
    heads: Sequence[Head],
    vectors: Sequence[Sequence[int]],
    mirror: Mirror,
) -> list[Tensor]:
    """Negate the channels that point along a mirrored axis of the model."""
    reversed_channels = {channel for axis in mirror for channel in vectors[axis]}
    results = []
    for own, head in zip(values, heads, strict=True):
        result = own.clone() if reversed_channels.intersection(head.channels) else own
        for part, channel in zip(result.unbind(-4), head.channels, strict=True):
            if channel in reversed_channels:
                # The sigmoid of -v is 1 minus that of v.
                part.neg_().add_(int(head.activation == "sigmoid"))
        results.append(result)
    return results


class MirrorMean:
    """Sums the passes over one region. Tensors are (..., channel, z, y, x), one for each output."""

    def __init__(
        self, mirroring: Mirroring, channels: Sequence[Sequence[int]], roi: Roi, bounds: Roi
    ) -> None:
        """`channels` are the model's, for each output. `bounds` is all that a pass can cover."""
        self._mirroring, self._channels = mirroring, channels
        self._roi, self._bounds = roi, bounds
        self._sums: list[Tensor] = []

    def add(self, mirror: Mirror, roi: Roi, values: Sequence[Tensor]) -> None:
        """Add a part of a pass. `roi` is where it belongs, and `values` are still mirrored."""
        if not self._sums:
            self._sums = [v.new_zeros((*v.shape[:-3], *self._roi.shape)) for v in values]
        rows = zip(self._sums, values, self._channels, strict=True)
        for output, (total, own, channels) in enumerate(rows):
            back = flipped(own, mirror) if mirror else own
            sources = [self._source(output, channel, mirror) for channel in channels]
            if sources == [(channel, NO_SHIFT) for channel in channels]:
                self._add(total, back, roi)
                continue
            for target, (channel, shift) in zip(total.unbind(-4), sources, strict=True):
                self._add(target, back.select(-4, channels.index(channel)), roi - Coordinate(shift))

    def finish(self) -> list[Tensor]:
        """Return the means. An affinity that leaves the bounds is in the unshifted passes only."""
        mirrors = self._mirroring.mirrors
        for output, (total, channels) in enumerate(zip(self._sums, self._channels, strict=True)):
            for target, channel in zip(total.unbind(-4), channels, strict=True):
                unshifted = sum(self._source(output, channel, m).shift == NO_SHIFT for m in mirrors)
                if unshifted == len(mirrors):
                    target.div_(unshifted)
                    continue
                shape, device = tuple(self._roi.shape), total.device
                counts = torch.full(shape, unshifted, dtype=torch.uint8, device=device)
                offset = Coordinate(self._mirroring.offsets(output)[channel])
                if not (inside := self._roi.intersect(self._bounds - offset)).empty:
                    counts[slices_of(inside, self._roi)] = len(mirrors)
                target.div_(counts)
        return self._sums

    def _source(self, output: int, channel: int, mirror: Mirror) -> ChannelSource:
        source = self._mirroring.source(output, channel, mirror)
        assert source, "planning refuses an affinity that a pass lacks"
        return source

    def _add(self, total: Tensor, values: Tensor, roi: Roi) -> None:
        if not (part := roi.intersect(self._roi)).empty:
            whole = (slice(None),) * (total.ndim - 3)
            total[whole + slices_of(part, self._roi)].add_(values[whole + slices_of(part, roi)])
