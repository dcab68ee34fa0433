"""A volume of any grid that is measured under the objects, at the centres of their voxels."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.config import InputConfig, MeasuredConfig
from blockpredict.config.credentials import without_credentials
from blockpredict.errors import StopRunError, VolumeError
from blockpredict.geometry.blocks import slices_of
from blockpredict.volumes.mask_values import as_labels
from blockpredict.volumes.sampling import capped
from blockpredict.volumes.volume import Volume

_PIECE_BYTES = 128 << 20  # of a finer volume, at once
_ROUNDING = 1e-3  # a NIfTI's slope can make 1 into 1.00000006
_NOTHING = Roi((0, 0, 0), (0, 0, 0))


class Sampled(NamedTuple):
    """A volume's values on a block of another grid."""

    values: NDArray[Any]  # c, z, y, x; 0 where it is not covered
    is_covered: NDArray[np.bool_] | None  # None: everywhere


class MeasuredVolume:
    """A volume that is aligned with the first input. Regions are in that input's voxels."""

    def __init__(
        self, volume: Volume, setting: MeasuredConfig, first: Volume, of_first: InputConfig
    ) -> None:
        self._grid, self._holds_labels = first.info.as_given, setting.holds_labels
        self.volume = as_labels(volume) if self._holds_labels else volume
        self._name = f"{volume.key}: {without_credentials(volume.info.location)}"
        if first.info.ndim == 2 and volume.info.shape[0] > 1:
            raise VolumeError(f"{self._name} has sections, but the input is 2D. Give a 2D image.")
        self.times = self._times(setting.time, _listed(of_first.time, first), first.time_count)

    def _times(self, asked: Any, wanted: Sequence[int], in_first: int) -> Sequence[int]:
        """Return its time point for each of the job's, which are `wanted` of the first input's."""
        count = self.volume.time_count
        if count == 1 or isinstance(asked, int):
            return [self.volume.time] * len(wanted)
        if asked is None and count == in_first:
            return wanted
        if asked is None or len(own := _listed(asked, self.volume)) != len(wanted):
            raise VolumeError(
                f"{self._name} has {count} time points, and the input {in_first}. Set "
                f"{self.volume.key}.time to one of them, or to a list of {len(wanted)}."
            )
        return own

    def _lookup(self, roi: Roi) -> tuple[Roi, list[NDArray[np.int64]]]:
        """Return the part of a region that the volume covers, and its voxels there on each axis."""
        info, begin, indices = self.volume.info, [], []
        for axis, length in enumerate(info.shape):
            own = info.nearest(self._grid, axis, np.arange(roi.begin[axis], roi.end[axis]))
            begin.append(roi.begin[axis] + np.count_nonzero(own < 0))
            indices.append(own[(own >= 0) & (own < length)])
        return Roi(begin, list(map(len, indices))), indices

    def voxels_under(self, roi: Roi) -> Roi:
        covered, indices = self._lookup(roi)
        if covered.empty:
            return _NOTHING
        return Roi([each[0] for each in indices], [each[-1] + 1 - each[0] for each in indices])

    def digest(self, roi: Roi, time: int) -> int:
        """Hash the voxels under a region, and where they lie in it."""
        covered, indices = self._lookup(roi)
        voxels = self.volume.at_time(self.times[time]).digest(self.voxels_under(roi))
        kind = self.volume.info.channels, self.volume.dtype.name
        state = xxhash.xxh3_64(f"{voxels} {covered} {kind}".encode())
        state.update(np.concatenate(indices).data)
        return state.intdigest() or 1

    def sample(self, roi: Roi, time: int) -> Sampled:
        volume, covered = self.volume.at_time(self.times[time]), self._lookup(roi)[0]
        count = math.ceil(self.voxels_under(roi).size * volume.voxel_bytes / _PIECE_BYTES)
        if covered == roi and count == 1:
            return Sampled(self._read(volume, roi), None)
        values = np.zeros((volume.info.channels, *roi.shape), volume.dtype)
        is_covered = np.zeros(roi.shape, bool)
        if count:
            side = capped(covered.shape, covered.size // count)
            for corner in itertools.product(*map(range, covered.begin, covered.end, side)):
                piece = Roi(corner, side).intersect(covered)
                values[:, *slices_of(piece, roi)] = self._read(volume, piece)
            is_covered[slices_of(covered, roi)] = True
        return Sampled(values, is_covered)

    def _read(self, volume: Volume, roi: Roi) -> NDArray[Any]:
        values = volume.read(self.voxels_under(roi))
        for axis, indices in reversed(list(enumerate(self._lookup(roi)[1], 1))):
            if (np.diff(indices) != 1).any():
                values = values.take(indices - indices[0], axis)
        return values

    def labels(self, roi: Roi, time: int) -> NDArray[Any]:
        """Return z, y, x of an atlas, with 0 where it ends or is NaN."""
        values: NDArray[Any] = self.sample(roi, time).values[0]
        if values.dtype.kind == "f":
            values = np.nan_to_num(values)
            if (abs(values - np.rint(values)) > _ROUNDING).any():
                raise StopRunError(f"{self._name} has fractions. Give a volume of labels.")
            values = np.rint(values)
        return values

    def check(self, roi: Roi) -> list[str]:
        """Refuse it if it can't be measured in a region. Else return what the user should know."""
        info, covered, holds_labels = self.volume.info, self._lookup(roi)[0], self._holds_labels
        if holds_labels and info.channels > 1:
            raise VolumeError(
                f"{self._name} has {info.channels} channels. Set {self.volume.key}.channels to the "
                "one that holds the labels, such as [0]."
            )
        if covered.empty:
            raise VolumeError(
                f"{self._name} does not overlap the output.\n  it:    {info.describe()}\n"
                f"  input: {self._grid.describe()}\nSet its offset, voxel_size or units."
            )
        notes, key = list(info.warnings), self.volume.key
        if (units := self._grid.units) and not info.units:
            notes += [f"{key} has no units, and is taken to be in {units}. If not, set its units."]
        if (share := math.floor(1000 * covered.size / roi.size) / 1000) < 1:
            rest = "counts as 0" if holds_labels else "is left out of its columns"
            notes += [f"{self._name} covers {share:.1%} of the output. The rest {rest}."]
        return notes


def _listed(time: Any, volume: Volume) -> Sequence[int]:
    if time == "all":
        return range(volume.time_count)
    return time if isinstance(time, tuple) else [time or 0]
