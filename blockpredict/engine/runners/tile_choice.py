"""Choosing each block's tiles, within the memory of the device."""

from collections import Counter, defaultdict

from funlib.geometry import Roi

from blockpredict.engine.inference import Inference
from blockpredict.geometry.blocks import Triple
from blockpredict.geometry.tiling import Tiling, cheapest_tiling, modest_tiling, tiling_of_shape

# cuDNN's search for kernels, on each new shape, costs about so many passes.
_PASSES_FOR_A_SHAPE = 4


class TileChooser:
    """Chooses the tiles of each region, within `room`: the footprint that memory allows.

    A GPU takes tiles as large as that, in few shapes. A CPU takes the smallest that waste little.
    """

    def __init__(self, inference: Inference, on_cpu: bool) -> None:
        self._tilers, self._cost, self._on_cpu = inference.tilers(), inference.model.cost, on_cpu
        self._reuses_shapes = inference.settings.compile or not on_cpu
        self._shapes = defaultdict[int, list[Triple]](list)  # that have run, by room
        self._wasted: Counter[Triple] = Counter()  # FLOPs, lost by avoiding each shape

    def tiling(self, roi: Roi, room: int) -> Tiling:
        choose = modest_tiling if self._on_cpu else cheapest_tiling
        best = choose(self._tilers, self._cost, roi, room)
        return self._in_known_shape(best, roi, self._shapes[room]) if self._reuses_shapes else best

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
