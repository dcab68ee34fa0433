"""What a forward pass costs in arithmetic and memory, as a function of its input shape."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockpredict.plans.facts import Record


class Term(Record):
    """An amount per input voxel, of feature maps that are smaller than the input by `shrink`."""

    per_voxel: float
    shrink: tuple[float, float, float] = (0, 0, 0)


Terms = tuple[Term, ...]


class Cost(Record):
    """The defaults stand for a model whose layers are hidden. Sizes may be arrays."""

    work: Terms = (Term(per_voxel=1e5),)  # FLOPs
    peaks: tuple[Terms, ...] = ((Term(per_voxel=256),),)  # values alive at the fullest moments
    tensors: Terms = (Term(per_voxel=64),)  # the largest ones

    def flops(self, shape: Sequence[Any]) -> NDArray[np.float64]:
        return _total(self.work, shape)

    def footprint(self, shape: Sequence[Any]) -> NDArray[np.float64]:
        """Memory, as the voxels that would need as much if no feature map shrank."""
        fullest = functools.reduce(np.maximum, (_total(peak, shape) for peak in self.peaks))
        return fullest / self.values_per_voxel

    def widest(self, shape: Sequence[Any]) -> NDArray[np.float64]:
        """Values in the largest tensor."""
        return functools.reduce(np.maximum, (_total([term], shape) for term in self.tensors))

    @property
    def flops_per_voxel(self) -> float:
        """With no context at all."""
        return sum(term.per_voxel for term in self.work)

    @property
    def values_per_voxel(self) -> float:
        return max(sum(term.per_voxel for term in peak) for peak in self.peaks)


def fullest(moments: Sequence[Terms]) -> tuple[Terms, ...]:
    """Those that hold most for a tile that is hardly larger than the context, or a larger one."""
    shrink = np.max([term.shrink for moment in moments for term in moment], axis=0)
    shapes = (shrink + 1)[:, np.newaxis] * [1.05, 1.5, 3, 100]
    totals = np.array([_total(moment, list(shapes)) for moment in moments])
    return tuple(moments[index] for index in np.unique(totals.argmax(axis=0)))


def _total(terms: Iterable[Term], shape: Sequence[Any]) -> NDArray[np.float64]:
    total = np.zeros(())
    for term in terms:
        sizes = [np.maximum(n - lost, 1) for n, lost in zip(shape, term.shrink, strict=True)]
        total = total + term.per_voxel * math.prod(sizes)
    return total
