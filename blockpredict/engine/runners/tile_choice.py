"""Choosing each block's tiles, within the memory of the device."""

import math
from collections import Counter, defaultdict

from funlib.geometry import Roi

from blockpredict.engine.inference import Inference
from blockpredict.geometry.blocks import Triple
from blockpredict.geometry.tiling import (
    MODEST_FOOTPRINT,
    Tiling,
    cheapest_tiling,
    modest_tiling,
    tiling_of_shape,
)

# A smaller tile is tried only if it costs at most this much more arithmetic.
_WORTH_TRYING = 1.15
# Each tile size that is tried has this many times less footprint than the one before.
_SIZE_RATIO = 3
_MOST_SIZES = 4
# cuDNN's search for kernels, on each new shape, costs about so many passes.
_PASSES_FOR_A_SHAPE = 4


class TileChooser:
    """Chooses the tiles of each region, within `room`: the footprint that memory allows.

    A GPU takes tiles as large as that, in few shapes. On a CPU smaller ones may suit the caches
    better, so each block is a measurement: sizes are tried downward for as long as they gain.
    """

    def __init__(self, inference: Inference, on_cpu: bool) -> None:
        self._tilers, self._cost, self._on_cpu = inference.tilers(), inference.model.cost, on_cpu
        self._reuses_shapes = inference.settings.compile or not on_cpu
        self._measures = not self._reuses_shapes and not inference.model.axes[-1].is_fixed
        self._seconds_per_flop = defaultdict[int, dict[int, float]](dict)  # by room and size index
        self._warm = False
        self._shapes = defaultdict[int, list[Triple]](list)  # that have run, by room
        self._wasted: Counter[Triple] = Counter()  # FLOPs, lost by avoiding each shape

    def tiling(self, roi: Roi, room: int) -> tuple[Tiling, int]:
        """Choose the tiles for a region. Also return the index of their size, for `record`."""
        choose = modest_tiling if self._on_cpu else cheapest_tiling
        best = choose(self._tilers, self._cost, roi, room)
        if self._reuses_shapes:
            return self._in_known_shape(best, roi, self._shapes[room]), 0
        rates = dict(self._seconds_per_flop[room])
        if not (self._measures and rates) or best.footprint <= 2 * MODEST_FOOTPRINT:
            return best, 0
        options = {
            index: cheapest_tiling(
                self._tilers, self._cost, roi, best.footprint // _SIZE_RATIO**index
            )
            for index in range(min(max(rates) + 2, _MOST_SIZES))
        }
        index = min(rates, key=lambda index: options[index].flops * rates[index])
        lower = options.get(index + 1)
        if lower and index == max(rates) and lower.flops <= _WORTH_TRYING * options[index].flops:
            index += 1
        return options[index], index

    def record(self, room: int, size_index: int, flops: float, seconds: float) -> None:
        """Record how long a region took, and keep the best rate for each tile size.

        The first region is left out, because it also pays for allocating memory.
        """
        if self._warm and flops:
            rates = self._seconds_per_flop[room]
            rates[size_index] = min(rates.get(size_index, math.inf), seconds / flops)
        self._warm = self._warm or bool(flops)

    def _in_known_shape(self, best: Tiling, roi: Roi, shapes: list[Triple]) -> Tiling:
        """Return a tiling in one of the shapes that have run before, or else `best`.

        A new shape is taken once doing without it has cost as much as its search for kernels.
        """
        known = (tiling_of_shape(self._tilers, self._cost, roi, s) for s in list(shapes))
        other = min(filter(None, known), key=lambda tiling: tiling.flops, default=None)
        if other:
            self._wasted[best.shape] += max(0, int(other.flops - best.flops))
            if self._wasted[best.shape] <= _PASSES_FOR_A_SHAPE * best.flops / len(best.tiles):
                return other
        shapes.append(best.shape)
        return best
