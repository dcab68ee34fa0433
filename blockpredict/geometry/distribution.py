"""The values of one channel of a volume, and their statistics."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

_MOST_DISTINCT = 1 << 16  # so that 16-bit integers are counted exactly
_DROPPED_BITS = 12  # of a float32: a bin is 2⁻¹¹ of its distance from the median wide
AGREEMENT = 0.01  # between the halves of a sample that will do, as a share of the resulting range


@dataclass(frozen=True)
class Distribution:
    """Finite values: each once and in any order, or rising and with `counts`."""

    values: NDArray[Any]
    counts: NDArray[np.int64] | None = None

    @classmethod
    def of(cls, voxels: NDArray[Any], clip: tuple[float, float] | None = None) -> "Distribution":
        """Return the values of these voxels, without NaN and infinities."""
        values = voxels.ravel()
        values = values.astype(np.result_type(values, np.float32)).clip(*clip) if clip else values
        return cls(values[np.isfinite(values)] if values.dtype.kind == "f" else values)

    @classmethod
    def pooled(cls, parts: Iterable["Distribution"]) -> "Distribution":
        """Return the values of all parts, which are all counted, or none of them."""
        values, counts = zip(*((part.values, part.counts) for part in parts), strict=True)
        if counts[0] is None:
            return cls(np.concatenate(values))
        distinct, index = np.unique(np.concatenate(values), return_inverse=True)
        summed = np.bincount(index, np.concatenate(counts)).astype(np.int64)
        return (
            cls(distinct, summed) if len(distinct) <= _MOST_DISTINCT else _binned(distinct, summed)
        )

    def counted(self) -> "Distribution":
        """Return the same in bounded memory. The mean and both extremes stay exact."""
        values = self.values
        if values.dtype.kind == "f" or values.dtype.itemsize > 2:
            return _binned(values.astype(np.float64), None)
        lowest = int(np.iinfo(values.dtype).min) if values.dtype.kind == "i" else 0
        counts = np.bincount(values.astype(np.intp) - lowest)
        return Distribution(np.flatnonzero(counts) + float(lowest), counts[counts > 0])

    def mean(self) -> float:
        return float(np.average(self.values.astype(np.float64), weights=self.counts))

    def std(self) -> float:
        apart = self.values.astype(np.float64) - self.mean()
        return math.sqrt(np.average(np.square(apart, out=apart), weights=self.counts))

    def percentiles(
        self, ranks: Iterable[float], method: Literal["linear", "inverted_cdf"] = "linear"
    ) -> list[float]:
        """Return what `np.percentile` does."""
        if self.counts is None:
            values = self.values.astype(np.float64)
            found = np.percentile(values, list(ranks), method=method, overwrite_input=True)
            return list(map(float, found))
        ends, shares = np.cumsum(self.counts), np.divide(list(ranks), 100)
        places = shares * (ends[-1] - 1) if method == "linear" else np.ceil(shares * ends[-1]) - 1
        below, above = (
            self.values[ends.searchsorted(each.clip(0), "right")]
            for each in (np.floor(places), np.ceil(places))
        )
        return list(map(float, below + places % 1 * (above - below)))


def _binned(values: NDArray[np.float64], counts: NDArray[np.int64] | None) -> Distribution:
    """Replace close values by their mean. Rare, far ones keep their weight in every statistic."""
    if not len(values):
        return Distribution(values, np.zeros(0, np.int64))
    if counts is None:
        median = np.median(values[:: 1 + len(values) // 1001])
    else:
        median = values[np.cumsum(counts).searchsorted(counts.sum() / 2)]
    apart, (low, high) = values - median, (values.min(), values.max())
    bins = (apart.astype(np.float32).view(np.uint32) >> _DROPPED_BITS).astype(np.intp) + 2
    bins[values == low], bins[values == high] = 0, 1
    totals = np.bincount(bins, counts)
    used = np.flatnonzero(totals)
    sums = np.bincount(bins, apart if counts is None else apart * counts)
    means = np.select([used == 0, used == 1], [low, high], median + sums[used] / totals[used])
    order = means.argsort()
    return Distribution(means[order], totals[used][order].astype(np.int64))
