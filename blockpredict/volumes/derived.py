"""A volume that is made from the voxels of others, as it is read."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from funlib.geometry import Roi

from blockpredict.geometry.volume_info import VolumeInfo
from blockpredict.volumes.volume import Source, Volume


class DerivedVolume(Volume):
    """The channels of its sources in turn, each put through `convert`. Closing it closes them."""

    def __init__(
        self,
        info: VolumeInfo,
        sources: Sequence[Source],
        convert: Callable[[np.ndarray], np.ndarray] = lambda voxels: voxels,
    ) -> None:
        first = sources[0].volume
        super().__init__(info, first.key, first.time, first.time_count, like=first)
        self._opened, self._sources, self._convert = sources, sources, convert

    def close(self) -> None:
        for source in self._opened:
            source.volume.close()

    def sources(self) -> list[Source]:
        return [replace(each, volume=each.volume.at_time(self.time)) for each in self._sources]

    def with_channels(self, channels: Sequence[int]) -> Self:
        owners = [(each, c) for each in self._sources for c in range(each.volume.info.channels)]
        runs = itertools.groupby((owners[c] for c in channels), key=lambda pair: pair[0])
        other = super().with_channels(channels)
        other._sources = [
            replace(each, volume=each.volume.with_channels([c for _, c in run]))
            for each, run in runs
        ]
        return other

    def _read(self, roi: Roi) -> np.ndarray:
        parts = [self._convert(each.volume.read(each.needed(roi))) for each in self.sources()]
        return np.ascontiguousarray(parts[0] if len(parts) == 1 else np.concatenate(parts))
