"""Finding out whether tiles are faster than the sweep on this device."""

import math
from collections import Counter
from collections.abc import Hashable

# Tiles are nearly always slower, so they are tried only where that is a small part of the job.
_REGIONS_BEFORE_TRIAL = 30
_TRIALS = 2  # the first also pays for choosing kernels
_CLEAR_GAIN = 0.9


class Race:
    """Times both forms on regions of one shape."""

    def __init__(self) -> None:
        self._swept: Counter[Hashable] = Counter()
        self._best_seconds: dict[Hashable, float] = {}
        self._trials_left = _TRIALS

    def record_sweep(self, shape: Hashable, seconds: float) -> None:
        self._swept[shape] += 1
        self._best_seconds[shape] = min(seconds, self._best_seconds.get(shape, math.inf))

    def wants_tiles(self, shape: Hashable) -> bool:
        """Whether the next region of this shape should be a trial of tiles."""
        return self._trials_left > 0 and self._swept[shape] >= _REGIONS_BEFORE_TRIAL

    def tiles_won(self, shape: Hashable, seconds: float) -> bool:
        """Record a trial, and return whether it was clearly faster than the best sweep."""
        self._trials_left -= 1
        return seconds < _CLEAR_GAIN * self._best_seconds[shape]
