"""A package's preprocessing and postprocessing, on tensors in our layout.

The formulas are those of bioimageio.core. As there, every statistic is of the raw input, whatever
steps come before it. Numbers are kept as Python's, so casting the net does not round them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from blockpredict.errors import ModelError
from blockpredict.geometry.distribution import AGREEMENT, Distribution
from blockpredict.models.loaded import Statistics
from blockpredict.models.loaders.bioimageio.description import (
    BATCH,
    CHANNEL,
    Step,
    TensorSpec,
    given_inputs,
)

Operation = Callable[[torch.Tensor], torch.Tensor]

# bioimageio.core adds this to every divisor, whatever `eps` the package gives.
_EPS = 1e-6


@dataclass(frozen=True)
class _Measure:
    """One statistic of one input, and how to compute it."""

    input: str
    per_channel: bool
    function: Callable[[Distribution], float]
    rank: float | None = None  # of a percentile

    def of(self, channels: Sequence[Distribution]) -> list[float]:
        rows = channels if self.per_channel else [Distribution.pooled(channels)]
        return [self.function(row) if len(row.values) else math.nan for row in rows]


class VolumeStatistics:
    """The `Preprocessing` of a package: the whole-volume statistics that its steps need."""

    def __init__(self, inputs: Sequence[TensorSpec]) -> None:
        self._inputs = inputs
        self.measures: dict[str, _Measure] = {}
        self.references: set[tuple[str, str]] = set()  # a tensor, and the input that it measures
        self.values: Statistics = {}

    def measure(self, inputs: Sequence[Sequence[Distribution]]) -> Statistics:
        names = self._names(len(inputs))
        absent = {tensor.name for tensor in self._inputs} - set(names)
        for tensor, source in sorted(self.references):
            if source in absent and tensor not in absent:
                raise ModelError(
                    f"The package scales `{tensor}` by statistics of its optional input "
                    f"`{source}`. Add that volume to `input`."
                )
        return {
            name: measure.of(inputs[names.index(measure.input)])
            for name, measure in self.measures.items()
            if measure.input not in absent
        }

    def agrees(self, *halves: Sequence[Sequence[Distribution]]) -> bool:
        (one, other), names = map(self.measure, halves), self._names(len(halves[0]))
        for name, values in one.items():
            own = self.measures[name]
            # The range is that between its percentiles, or else one standard deviation.
            alike = [
                one[key]
                for key, each in self.measures.items()
                if (each.input, each.per_channel) == (own.input, own.per_channel)
                and None not in (each.rank, own.rank)
            ]
            std = replace(own, function=Distribution.std).of(halves[0][names.index(own.input)])
            width = np.ptp(alike, 0) if len(alike) > 1 else np.array(std)
            is_close = (width > 0) & (np.abs(np.subtract(values, other[name])) <= AGREEMENT * width)
            if own.rank in (0, 100) or not is_close.all():  # no sample has the extremes
                return False
        return True

    def _names(self, count: int) -> list[str]:
        return [tensor.name for tensor in given_inputs(self._inputs, count)]

    def calibrate(self, statistics: Statistics) -> None:
        self.values = {name: list(values) for name, values in statistics.items()}


class StepBuilder:
    """Turns a package's steps into tensor functions, and collects the statistics that they need."""

    def __init__(self, inputs: Sequence[TensorSpec], subject: str) -> None:
        self.statistics = VolumeStatistics(inputs)
        self._inputs = [tensor.name for tensor in inputs]
        self._subject = subject

    def operations(self, tensor: TensorSpec) -> list[Operation]:
        return [self._operation(step, tensor) for step in tensor.steps]

    def _operation(self, step: Step, tensor: TensorSpec) -> Operation:
        arguments = step.arguments
        match step.name:
            case "ensure_dtype":
                return _cast(np.dtype(arguments["dtype"]))
            case "sigmoid":
                return torch.sigmoid
            case "softmax":
                if arguments.get("axis", CHANNEL) != CHANNEL:
                    raise self._refusal(step, tensor, f"runs along {arguments['axis']}")
                return lambda x: x.softmax(1)
            case "binarize":
                threshold = self._given(step, tensor, "threshold")
                return lambda x: (x > threshold(x)).to(x.dtype)
            case "scale_linear":
                gain, offset = (self._given(step, tensor, name) for name in ("gain", "offset"))
                return lambda x: x * gain(x) + offset(x)
            case "fixed_zero_mean_unit_variance":
                mean, std = (self._given(step, tensor, name) for name in ("mean", "std"))
                return lambda x: (x - mean(x)) / (std(x) + _EPS)
            case "zero_mean_unit_variance":
                mean = self._measured(step, tensor, "mean", 0, Distribution.mean)
                std = self._measured(step, tensor, "std", 1, Distribution.std)
                return lambda x: (x - mean(x)) / (std(x) + _EPS)
            case "scale_range":
                low = self._percentile(step, tensor, "min_percentile", 0, "linear")
                high = self._percentile(step, tensor, "max_percentile", 1, "linear")
                return lambda x: (x - low(x)) / (high(x) - low(x) + _EPS)
            case "clip":
                floor = self._bound(step, tensor, "min", -np.inf)
                ceiling = self._bound(step, tensor, "max", np.inf)
                return lambda x: x.clamp(min=floor(x)).clamp(max=ceiling(x))
            case "scale_mean_variance":
                raise self._refusal(step, tensor, "needs statistics of the whole output")
        raise self._refusal(step, tensor, "is not known to work voxel by voxel")

    def _given(self, step: Step, tensor: TensorSpec, name: str) -> Callable[[torch.Tensor], Any]:
        values = np.ravel(step.arguments[name]).tolist()
        axis = step.arguments.get("axis", CHANNEL)
        if len(values) > 1 and axis != CHANNEL:
            raise self._refusal(step, tensor, f"has a `{name}` for each position along {axis}")
        return lambda x: _per_channel(values, x)

    def _bound(
        self, step: Step, tensor: TensorSpec, side: str, neutral: float
    ) -> Callable[[torch.Tensor], Any]:
        if f"{side}_percentile" not in step.arguments:
            return lambda x: step.arguments.get(side, neutral)
        per_sample = BATCH not in step.arguments.get("axes", [BATCH])
        method = "inverted_cdf" if per_sample else "linear"
        return self._percentile(step, tensor, f"{side}_percentile", neutral, method)

    def _percentile(
        self, step: Step, tensor: TensorSpec, argument: str, neutral: float, method: Any
    ) -> Callable[[torch.Tensor], Any]:
        rank = step.arguments[argument]
        return self._measured(
            step,
            tensor,
            f"percentile {rank:g} ({method})",
            neutral,
            lambda values: values.percentiles([rank], method)[0],
            rank,
        )

    def _measured(
        self,
        step: Step,
        tensor: TensorSpec,
        label: str,
        neutral: float,
        function: Callable[[Distribution], float],
        rank: float | None = None,
    ) -> Callable[[torch.Tensor], Any]:
        source = step.arguments.get("reference_tensor", tensor.name)
        if source not in self._inputs:
            raise self._refusal(step, tensor, "needs statistics of the whole output")
        axes = step.arguments.get("axes")
        if axes is not None and (apart := [axis for axis in tensor.space if axis not in axes]):
            raise self._refusal(step, tensor, f"takes statistics per section along {apart[0]}")
        per_channel = axes is not None and CHANNEL not in axes
        name = f"{source}: {label}{' per channel' if per_channel else ''}"
        statistics = self.statistics
        statistics.measures[name] = _Measure(source, per_channel, function, rank)
        statistics.references.add((tensor.name, source))
        return lambda x: _per_channel(statistics.values.get(name, [neutral]), x)

    def _refusal(self, step: Step, tensor: TensorSpec, reason: str) -> ModelError:
        return ModelError(
            f"{self._subject} has a step `{step.name}` on `{tensor.name}` that {reason}, so it "
            "can't be done block by block.\nRemove the step from the package's description, and "
            "apply it to the whole volume yourself."
        )


def _cast(dtype: np.dtype[Any]) -> Operation:
    """Return an operation that rounds values as a cast to `dtype` would, but keeps them floats."""
    if dtype.kind == "b":
        return lambda x: (x != 0).to(x.dtype)
    return torch.trunc if dtype.kind in "iu" else lambda x: x


def _per_channel(values: list[float], x: torch.Tensor) -> float | torch.Tensor:
    if len(values) == 1:
        return values[0]
    return torch.tensor(values, dtype=x.dtype).view(-1, *[1] * (x.ndim - 2)).to(x.device)
