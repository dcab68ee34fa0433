"""How large a tile may be."""

from funlib.geometry import Roi

from blockpredict.plan_file import Plan
from blockpredict.tiling import Tiling, cheapest_tiling

# A smaller tile is tried only if it costs at most this much more arithmetic.
_WORTH_TRYING = 1.25
_LADDER = 3


class TileBudget:
    """All that memory allows on a GPU. On a CPU, smaller tiles may suit the caches better.

    There, each block is a measurement: sizes are tried downward for as long as they gain.
    """

    def __init__(self, plan: Plan, most_voxels: int, measures: bool) -> None:
        self._tilers, self._cost = plan.tilers(), plan.model.cost
        self.voxels = most_voxels
        self.measures = measures and not all(a.is_fixed for a in plan.model.axes[1:])
        self._seconds_per_flop: dict[int, float] = {}
        self._warm = False

    def tiling(self, roi: Roi) -> tuple[Tiling, int]:
        """With the limit that it was made for."""
        limit = self.voxels
        best = cheapest_tiling(self._tilers, self._cost, roi, limit)
        rates = dict(self._seconds_per_flop)
        if not self.measures or not rates:
            return best, limit
        options = {n: cheapest_tiling(self._tilers, self._cost, roi, n) for n in rates}
        limit = min(options, key=lambda n: options[n].flops * rates[n])
        if limit == min(rates) and len(rates) < 6:
            lower = options[limit].voxels // _LADDER
            trial = cheapest_tiling(self._tilers, self._cost, roi, lower)
            if trial.voxels <= lower and trial.flops <= _WORTH_TRYING * options[limit].flops:
                return trial, lower
        return options[limit], limit

    def record(self, limit: int, flops: float, seconds: float) -> None:
        """The best time counts: the first block also pays for its memory and its kernels."""
        if self._warm and limit <= self.voxels and flops:
            known = self._seconds_per_flop.get(limit, float("inf"))
            self._seconds_per_flop[limit] = min(known, seconds / flops)
        self._warm = True

    def lower_below(self, voxels: int) -> None:
        self.voxels = min(self.voxels, voxels // 2)
        self._seconds_per_flop = {}
