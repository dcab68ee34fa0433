"""The part of a plan that decides how a loaded model runs."""

from dataclasses import dataclass
from typing import Self

from blockpredict.config import Activation, Precision
from blockpredict.plans import ModelPlan, Plan


@dataclass(frozen=True)
class Head:
    """What one output takes from the model's result."""

    select: int | str | None  # which tensor, if the model returns several
    activation: Activation
    channels: tuple[int, ...]


@dataclass(frozen=True)
class NetworkSpec:
    """All that a `Network` needs of a plan. It has no paths, shapes of volumes or output dtypes.

    Jobs that load the same model and have equal specs can share a network. A model that
    normalises by the statistics of its volume has those in `model`, so its specs differ.
    """

    model: ModelPlan
    precision: Precision
    compile: bool
    input_channels: tuple[int, ...]
    heads: tuple[Head, ...]

    @classmethod
    def of(cls, plan: Plan) -> Self:
        heads = tuple(Head(o.select, o.activation, o.channels) for o in plan.outputs)
        if plan.model.logits:
            heads = (Head(None, "none", tuple(range(plan.model.logits))),)
        return cls(
            model=plan.model,
            precision=plan.config.model.precision,
            compile=plan.config.model.compile,
            input_channels=tuple(source.facts.channels for source in plan.inputs),
            heads=heads,
        )
