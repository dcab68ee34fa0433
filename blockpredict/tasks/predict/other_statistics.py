"""A job with the other value of `model.statistics`, and by how much its result would differ."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockpredict.config import Config
from blockpredict.errors import RefusedError
from blockpredict.models.fixed_norms import with_fixed_norms
from blockpredict.tasks.predict.model_fit import fit_model
from blockpredict.tasks.predict.plan import PredictOutput, PredictPlan
from blockpredict.tasks.predict.planning import draft_plan
from blockpredict.tasks.predict.sources import PredictSources

_TILING_KEYS = ("overlap", "context", "step")  # they keep a local net on tiles


@dataclass(frozen=True)
class Difference:
    """How far a result is from another, in the output where it is furthest."""

    largest: float = 0
    mean: float = 0
    labels: float = 0  # the share that differ

    @classmethod
    def between(
        cls,
        results: Sequence[NDArray[Any]],
        reference: Sequence[NDArray[Any]],
        outputs: Sequence[PredictOutput],
    ) -> "Difference":
        """Each array has one output's channels first, before argmax and quantising."""
        rows = list(zip(results, reference, outputs, strict=True))
        errors = [np.abs(found - wanted) for found, wanted, _ in rows]
        return cls(
            largest=max(float(error.max()) for error in errors),
            mean=max(float(error.mean()) for error in errors),
            labels=max(float(_changed_labels(*row).mean()) for row in rows),
        )


def _changed_labels(
    found: NDArray[Any], wanted: NDArray[Any], output: PredictOutput
) -> NDArray[np.bool_]:
    """Flag where the class differs, or else each channel's side of 0.5 (of 0, if it is signed)."""
    if output.argmax or (output.activation == "softmax" and len(found) > 1):
        return np.asarray(found.argmax(0) != wanted.argmax(0))[None]
    middle = 0.5 if wanted.min() >= 0 else 0
    return np.asarray((found > middle) != (wanted > middle))


def fixing_would_help(plan: PredictPlan, sources: PredictSources) -> bool:
    """Whether the model has norms that use each tile's statistics, and is local but for them."""
    if plan.config.model.statistics == "fixed" or not plan.model.inexact:
        return False
    model, config = sources.model, _switched(sources.config)
    question = repr(("fixing would help", config.model))
    if question not in model.findings:
        try:
            fit = fit_model(config, with_fixed_norms(model), [i.info for i in plan.inputs], None)
            model.findings[question] = fit.plan.fixes_norms and not fit.plan.inexact
        except RefusedError:
            model.findings[question] = False
    return bool(model.findings[question])


def with_other_statistics(
    plan: PredictPlan, sources: PredictSources
) -> tuple[PredictPlan, PredictSources]:
    """Return the plan and the sources that the other value would give. They share the volumes."""
    other = copy.copy(sources)
    other.config, other.inputs, other.mask = _switched(sources.config), sources.inputs, sources.mask
    draft = draft_plan(other.config, other, other.model, [None] * len(plan.outputs))
    return draft.with_points([plan.point(time) for time in range(plan.time_count)]), other


def _switched(config: Config) -> Config:
    keys: dict[str, object] = {"statistics": "tile"}
    if config.model.statistics == "tile":
        keys = {"statistics": "fixed", **dict.fromkeys(_TILING_KEYS)}
    return config.model_copy(update={"model": config.model.model_copy(update=keys)})
