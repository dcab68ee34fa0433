"""Which of a mask's values are inside it, and the labels that a mask or a truth stands for."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockpredict.config.credentials import without_credentials
from blockpredict.errors import VolumeError
from blockpredict.volumes.volume import Volume

_ROUNDING = 1e-3  # relative: a NIfTI's slope can make 1 into 1.00000006
# Bytes with more values than this, in which this share of neighbours differ, are no labels.
_MOST_LABELS, _SHARE_OF_EDGES = 16, 0.3


def as_labels(volume: Volume) -> Volume:
    """Return a mask or truth with the values that its writer meant: IMOD stores them 128 lower."""
    if not volume.attributes.get("bytes_are_128_lower"):
        return volume
    facts = volume.facts.model_copy(update={"dtype": "uint8"})
    return volume.derived(facts, lambda signed: signed.view(np.uint8) ^ 128)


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
        pieces = _sample(self.volume)
        has_outside = [not self.inside(piece).all() for piece in pieces]
        if _are_grey_values(pieces):
            raise self._needs_threshold("grey values from 0 to 255", 127)
        if pieces and not any(has_outside):
            low, high = min(p.min() for p in pieces), max(p.max() for p in pieces)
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
        key, location = self.volume.key, without_credentials(self.volume.facts.location)
        return VolumeError(
            f"{key}: {location} holds {holds}, so it is unclear what is inside. Set "
            f"{key}.threshold to the value above which it is, such as {example:g}."
        )


def lacks_background(volume: Volume) -> bool:
    """Whether a sample of the volume has several values, and no 0."""
    pieces = _sample(volume)
    ends = {end for piece in pieces for end in (piece.min(), piece.max())}
    return len(ends) > 1 and all(piece.all() for piece in pieces)


def _sample(volume: Volume) -> list[NDArray[Any]]:
    pieces = []
    for roi in volume.sample_pieces():
        try:
            pieces.append(volume.read(roi))
        except Exception:  # Each library has its own errors. The block's read will report it.
            continue
    return pieces


def _are_grey_values(pieces: list[NDArray[Any]]) -> bool:
    if not pieces or pieces[0].dtype != np.uint8:
        return False
    is_seen, pairs, edges = np.zeros(256, bool), 0, 0
    for piece in pieces:
        is_seen[piece] = True
        left, right = piece[..., :-1], piece[..., 1:]
        both = (left > 0) & (right > 0)
        pairs += int(np.count_nonzero(both))
        edges += int(np.count_nonzero(both & (left != right)))
    return bool(is_seen.sum() > _MOST_LABELS and edges > _SHARE_OF_EDGES * pairs)
