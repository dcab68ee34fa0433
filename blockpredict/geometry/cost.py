"""What a forward pass costs in arithmetic and memory, as a function of its input shape."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockpredict.storage.records import Record


class Term(Record):
    """An amount per input voxel, of feature maps that are smaller than the input by `shrink`."""

    per_voxel: float
    shrink: tuple[float, float, float] = (0, 0, 0)


Terms = tuple[Term, ...]


class Cost(Record):
    """A model's arithmetic and memory for any tile shape. The sizes in a shape may be arrays.

    The defaults stand for a model whose layers are hidden.
    """

    work: Terms = (Term(per_voxel=1e5),)  # FLOPs
    peaks: tuple[Terms, ...] = ((Term(per_voxel=256),),)  # values alive at the fullest moments
    tensors: Terms = (Term(per_voxel=64),)  # the largest ones

    def flops(self, shape: Sequence[Any]) -> NDArray[np.float64]:
        return _total(self.work, shape)

    def footprint(self, shape: Sequence[Any]) -> NDArray[np.float64]:
        """Return a pass's peak memory, as the voxels that need as much if no map shrinks."""
        fullest = functools.reduce(np.maximum, (_total(peak, shape) for peak in self.peaks))
        return fullest / self.values_per_voxel

    def widest(self, shape: Sequence[Any]) -> NDArray[np.float64]:
        """Return the number of values in the largest tensor of a pass."""
        return functools.reduce(np.maximum, (_total([term], shape) for term in self.tensors))

    @property
    def flops_per_voxel(self) -> float:
        """The FLOPs for each input voxel, if none were spent on context."""
        return sum(term.per_voxel for term in self.work)

    @property
    def values_per_voxel(self) -> float:
        return max(sum(term.per_voxel for term in peak) for peak in self.peaks)


def fullest(moments: Sequence[Terms]) -> tuple[Terms, ...]:
    """Return the moments of a pass that hold most memory, for tiles from tiny to very large."""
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
