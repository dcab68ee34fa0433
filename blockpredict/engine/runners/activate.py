"""Activating a model's result last, after its logits have been averaged and resampled."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch
from funlib.geometry import Roi
from torch import Tensor

from blockpredict.engine.inference import Encoding
from blockpredict.engine.network import activated
from blockpredict.engine.runners.interface import BeforePass, Passes, Region, Runner, TakePartial


class ActivatingRunner:
    """The `Runner` that makes each output's values from the logits of the runner that it wraps."""

    streams = False

    def __init__(self, runner: Runner, outputs: Sequence[Encoding]) -> None:
        self._runner, self._outputs = runner, outputs

    def prepare(self, region: Region) -> Passes:
        return functools.partial(self._run, self._runner.prepare(region))

    def _run(self, inner: Passes, take: TakePartial, before_pass: BeforePass) -> None:
        def activate(partial: Roi, values: Sequence[Tensor]) -> None:
            (logits,) = values
            take(partial, [_values(logits, output) for output in self._outputs])

        inner(activate, before_pass)


def _values(logits: Tensor, output: Encoding) -> Tensor:
    if output.regions:
        return _label_scores(logits, output.regions)
    return activated(logits[None], replace(output.head, select=None), 1, 3)[0]


def _label_scores(logits: Tensor, regions: Sequence[int]) -> Tensor:
    """Return a score for each label, which is positive only for the one that is painted last.

    So regions need no other rule than `argmax`, and a near tie shows as a small margin.
    """
    highest_later = torch.full_like(logits[0], -torch.inf)
    scores = (-1 - logits.abs().amax(0)).repeat(max(regions) + 1, 1, 1, 1)
    for label, own in reversed(list(zip(regions, logits, strict=True))):
        scores[label] = scores[label].maximum(own.minimum(-highest_later))
        highest_later = highest_later.maximum(own)
    scores[0] = scores[0].maximum(-highest_later)
    return scores
