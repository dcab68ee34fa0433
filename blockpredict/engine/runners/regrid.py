"""`output.grid: input`: the model's activated result, resampled onto the first input's voxels."""

import functools
from collections.abc import Sequence

import torch
from funlib.geometry import Roi
from torch import Tensor

from blockpredict.engine.runners.interface import (
    BeforePass,
    Passes,
    Region,
    Runner,
    TakePartial,
    bands,
)
from blockpredict.geometry.blocks import slices_of
from blockpredict.geometry.regridding import AxisMap, Regridding


class RegriddedRunner:
    """The `Runner` whose regions are on another grid than those of the runner that it wraps."""

    streams = False

    def __init__(self, runner: Runner, maps: Sequence[AxisMap]) -> None:
        self._runner, self._maps = runner, maps

    def prepare(self, region: Region) -> Passes:
        regridding = Regridding(self._maps, region.roi)
        wanted = None if region.wanted is None else regridding.used_by(region.wanted)
        inner = self._runner.prepare(Region(regridding.source, wanted, region.carry))
        return functools.partial(self._run, region.roi, regridding.source, inner)

    def _run(
        self, roi: Roi, source: Roi, inner: Passes, take: TakePartial, before_pass: BeforePass
    ) -> None:
        """Make `roi` from `source`, which `inner` covers."""
        results: list[Tensor] = []

        def collect(partial: Roi, values: Sequence[Tensor]) -> None:
            if not results:
                results.extend(v.new_zeros((len(v), *source.shape)) for v in values)
            part = partial.intersect(source)
            for result, own in zip(results, values, strict=True):
                result[:, *slices_of(part, source)] = own[:, *slices_of(part, partial)]

        inner(collect, before_pass)
        for band in bands(roi, sum(map(len, results))):
            regridding = Regridding(self._maps, band)
            under = slices_of(regridding.source, source)
            take(band, [_applied(regridding, result[:, *under]) for result in results])


def _applied(regridding: Regridding, values: Tensor) -> Tensor:
    """Do what `Regridding.apply` does, on the device."""
    for axis, indices, weights in regridding.steps():
        picks = torch.as_tensor(indices, device=values.device)
        shares = torch.as_tensor(weights, dtype=values.dtype, device=values.device)
        total = values.index_select(axis, picks[0]).mul_(shares[0])
        for picked, share in zip(picks[1:], shares[1:], strict=True):
            total += values.index_select(axis, picked).mul_(share)
        values = total
    return values
