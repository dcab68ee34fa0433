"""`input.replace_sections`: a volume in which some sections are read in place of others."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
from funlib.geometry import Roi

from blockpredict.config import VolumeConfig
from blockpredict.errors import VolumeError
from blockpredict.volumes.derived import DerivedVolume
from blockpredict.volumes.volume import Source, StoredVolume, Volume


class ReplacedVolume(DerivedVolume):
    """Section z is the stored section `replacements[z]`. A replaced one is not read or hashed."""

    def __init__(self, volume: Volume, replacements: Mapping[int, int]) -> None:
        super().__init__(volume.info, [Source(volume, self._needed, self._affected)])
        self._stored_z = np.arange(volume.info.shape[0])
        self._stored_z[list(replacements)] = list(replacements.values())
        self._replacements = replacements

    def levels(self) -> Sequence[str]:
        return self._source.levels()

    def stored_parts(self, roi: Roi) -> list[tuple[StoredVolume, Roi]]:
        runs = self._runs(roi.intersect(self.roi))
        return [part for run in runs for part in self._source.stored_parts(run)]

    def copies_of(self, roi: Roi) -> list[Roi]:
        own = range(0) if roi.empty else range(roi.begin[0], roi.end[0])
        return [_sections(roi, z, 1) for z, stored in self._replacements.items() if stored in own]

    @property
    def chunk_bytes(self) -> int:
        return self._source.chunk_bytes

    @property
    def _source(self) -> Volume:
        return self.sources()[0].volume

    def _runs(self, roi: Roi) -> list[Roi]:
        """Return the stored boxes that make a box, in order."""
        if roi.empty:
            return []
        stored = self._stored_z[roi.begin[0] : roi.end[0]]
        runs = np.split(stored, np.flatnonzero(np.diff(stored) != 1) + 1)
        return [_sections(roi, run[0], len(run)) for run in runs]

    def _needed(self, roi: Roi) -> Roi:
        return functools.reduce(Roi.union, self._runs(roi.intersect(self.roi)) or [roi])

    def _affected(self, roi: Roi) -> Roi:
        return functools.reduce(Roi.union, self.copies_of(roi), roi)

    def _read(self, roi: Roi) -> np.ndarray:
        parts = list(map(self._source.read, self._runs(roi)))
        return parts[0] if len(parts) == 1 else np.concatenate(parts, 1)


def with_replacements(volume: Volume, config: VolumeConfig) -> Volume:
    """Apply an input's `replace_sections`. Closing the result closes the volume."""
    if not (replacements := config.replacements):
        return volume
    depth, last = volume.info.shape[0], max(*replacements, *replacements.values())
    if last >= depth:
        volume.close()
        raise VolumeError(
            f"{volume.key}.replace_sections names section {last}, but {volume.key} has {depth}. "
            "They count from 0, along z."
        )
    return ReplacedVolume(volume, replacements)


def _sections(roi: Roi, first: int, count: int) -> Roi:
    return Roi((first, *roi.begin[1:]), (count, *roi.shape[1:]))
