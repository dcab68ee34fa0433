"""`output.grid: input`: the model's activated result, resampled onto the first input's voxels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from funlib.geometry import Roi
from torch import Tensor

from blockpredict.engine.activating_runner import ActivatingRunner
from blockpredict.engine.framed_runner import FramedRunner
from blockpredict.engine.inference import Inference
from blockpredict.engine.runner import BeforePass, Passes, Region, Runner, TakePiece
from blockpredict.geometry.blocks import slices_of
from blockpredict.geometry.regridding import AxisMap, Regridding, source_of

_VALUES_AT_ONCE = 1 << 24


def on_output_grid(runner: Runner, inference: Inference, device: torch.device) -> Runner:
    """Return a runner whose regions are output voxels, given one of the model's."""
    maps, frame = inference.framed.regridding, inference.frame
    runner = RegriddedRunner(runner, maps) if maps else runner
    if frame and inference.model.logits:
        runner = FramedRunner(runner, frame, inference.model.logits, device)
    return ActivatingRunner(runner, inference.outputs) if inference.model.logits else runner


class RegriddedRunner:
    """The `Runner` whose regions are on another grid than those of the runner that it wraps."""

    streams = False

    def __init__(self, runner: Runner, maps: Sequence[AxisMap]) -> None:
        self._runner, self._maps = runner, maps

    def prepare(self, region: Region) -> "RegriddedPasses":
        regridding = Regridding(self._maps, region.roi)
        wanted = None if region.wanted is None else regridding.used_by(region.wanted)
        inner = self._runner.prepare(Region(regridding.source, wanted))
        return RegriddedPasses(self._maps, region.roi, regridding.source, inner)

    def use_less_memory(self) -> bool:
        return self._runner.use_less_memory()

    def run_on_noise(self, roi: Roi) -> list[Tensor]:
        return self._runner.run_on_noise(source_of(self._maps, roi))


@dataclass(frozen=True)
class RegriddedPasses:
    """The `Passes` of a `RegriddedRunner`. `inner` covers `source`, from which `roi` is made."""

    maps: Sequence[AxisMap]
    roi: Roi
    source: Roi
    inner: Passes

    def run(self, take: TakePiece, before_pass: BeforePass) -> None:
        results: list[Tensor] = []

        def collect(piece: Roi, values: Sequence[Tensor]) -> None:
            if not results:
                results.extend(v.new_zeros((len(v), *self.source.shape)) for v in values)
            part = piece.intersect(self.source)
            for result, own in zip(results, values, strict=True):
                result[:, *slices_of(part, self.source)] = own[:, *slices_of(part, piece)]

        self.inner.run(collect, before_pass)
        for band in self._bands(sum(map(len, results))):
            regridding = Regridding(self.maps, band)
            under = slices_of(regridding.source, self.source)
            take(band, [_applied(regridding, result[:, *under]) for result in results])

    def with_more_memory(self) -> "RegriddedPasses":
        return replace(self, inner=self.inner.with_more_memory())

    def with_less_memory(self, note: Callable[[str], None]) -> "RegriddedPasses | None":
        smaller = self.inner.with_less_memory(note)
        return replace(self, inner=smaller) if smaller else None

    def _bands(self, channels: int) -> list[Roi]:
        """Cut the region along its longest axis, so that its floats are never held whole."""
        shape, begin = list(self.roi.shape), list(self.roi.begin)
        axis = shape.index(max(shape))
        shape[axis] = max(1, _VALUES_AT_ONCE * shape[axis] // (channels * self.roi.size))
        bands = []
        for first in range(self.roi.begin[axis], self.roi.end[axis], shape[axis]):
            begin[axis] = first
            bands.append(Roi(begin, shape).intersect(self.roi))
        return bands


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
