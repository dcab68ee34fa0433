"""Which of a mask's values are inside it, and the labels that a mask or a truth stands for."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockpredict.config.credentials import without_credentials
from blockpredict.errors import VolumeError
from blockpredict.volumes.derived import DerivedVolume
from blockpredict.volumes.volume import Source, Volume

_ROUNDING = 1e-3  # relative: a NIfTI's slope can make 1 into 1.00000006
# Bytes with more values than this, in which this share of neighbours differ, are no labels.
_MOST_LABELS, _SHARE_OF_EDGES = 16, 0.3


def as_labels(volume: Volume) -> Volume:
    """Return a mask or truth with the values that its writer meant: IMOD stores them 128 lower."""
    if not volume.attributes.get("bytes_are_128_lower"):
        return volume
    info = volume.info.model_copy(update={"dtype": "uint8"})
    return DerivedVolume(info, [Source(volume)], lambda signed: signed.view(np.uint8) ^ 128)


@dataclass(frozen=True)
class MaskValues:
    """Tells inside from outside: by `threshold`, or else as nonzero where that is clear."""

    volume: Volume
    threshold: float | None

    def inside(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        if self.threshold is None:
            if self._has_probabilities(values):
                raise self._needs_threshold("probabilities or other fractions", 0.5)
            return np.asarray(np.abs(values) > 0 if values.dtype.kind == "f" else values != 0)
        if not (ends := self.volume.value_range):
            return values > self.threshold
        low, high = ends
        stored = round((self.threshold - low) / (high - low) * np.iinfo(values.dtype).max, 9)
        return values > stored if high > low else values < stored

    def check(self) -> None:
        """Refuse a mask that needs a threshold, going by a sample of it."""
        is_raw = self.volume.dtype.kind in "ui" and not self.volume.value_range
        # On integers with no range, a fraction was probably meant as a share of their maximum.
        if self.threshold is not None and not (is_raw and 0 < self.threshold < 1):
            return
        samples = _sample(self.volume)
        has_outside = [not self.inside(sample).all() for sample in samples]
        if _are_grey_values(samples):
            raise self._needs_threshold("grey values from 0 to 255", 127)
        if samples and not any(has_outside):
            low, high = min(p.min() for p in samples), max(p.max() for p in samples)
            if low < high:
                middle = (float(low) + float(high)) / 2
                raise self._needs_threshold(f"values from {low} to {high}, and no 0", middle)

    def _has_probabilities(self, values: NDArray[Any]) -> bool:
        if self.volume.value_range:
            top = np.iinfo(values.dtype).max
            if self.volume.value_range != (0, top):  # else they are stored as they are
                return bool(((values > 0) & (values < top)).any())
        if values.dtype.kind != "f":
            return False
        finite = values[np.isfinite(values)]
        return bool((abs(finite - np.rint(finite)) > _ROUNDING * abs(finite)).any())

    def _needs_threshold(self, holds: str, example: float) -> VolumeError:
        key, location = self.volume.key, without_credentials(self.volume.info.location)
        return VolumeError(
            f"{key}: {location} holds {holds}, so it is unclear what is inside. Set "
            f"{key}.threshold to the value above which it is, such as {example:g}."
        )


def lacks_background(volume: Volume) -> bool:
    """Whether a sample of the volume has several values, and no 0."""
    samples = _sample(volume)
    ends = {end for sample in samples for end in (sample.min(), sample.max())}
    return len(ends) > 1 and all(sample.all() for sample in samples)


def _sample(volume: Volume) -> list[NDArray[Any]]:
    samples = []
    for roi in volume.sample_pieces():
        try:
            samples.append(volume.read(roi))
        except Exception:  # Each library has its own errors. The block's read will report it.
            continue
    return samples


def _are_grey_values(samples: list[NDArray[Any]]) -> bool:
    if not samples or samples[0].dtype != np.uint8:
        return False
    is_seen, pairs, edges = np.zeros(256, bool), 0, 0
    for sample in samples:
        is_seen[sample] = True
        left, right = sample[..., :-1], sample[..., 1:]
        both = (left > 0) & (right > 0)
        pairs += int(np.count_nonzero(both))
        edges += int(np.count_nonzero(both & (left != right)))
    return bool(is_seen.sum() > _MOST_LABELS and edges > _SHARE_OF_EDGES * pairs)
