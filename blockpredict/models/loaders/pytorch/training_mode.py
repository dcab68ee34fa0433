"""Finding layers whose training behaviour a trace or an export has frozen in."""

from collections.abc import Iterable, Mapping
from typing import Any

from blockpredict.errors import ModelError

Call = tuple[str, Mapping[str, Any]]  # an aten operator, and its arguments by name


def refuse_training_mode(calls: Iterable[Call], subject: str) -> None:
    """Raise if a call was saved in training mode.

    `eval()` has no effect on such calls, so the output would be random or depend on the tile.
    """
    for operator, arguments in calls:
        if effect := _training_effect(operator, arguments):
            raise ModelError(
                f"{subject} was saved in training mode: its {operator} {effect}.\n"
                "Call `model.eval()` first, and save it again."
            )


def _training_effect(operator: str, arguments: Mapping[str, Any]) -> str | None:
    training = any(arguments.get(flag) is True for flag in ("train", "training", "use_input_stats"))
    dropout = "dropout" in operator and training and arguments.get("p") != 0
    if dropout or "bernoulli" in operator:
        return "drops values at random"
    # With no running statistics it is a non-local layer in eval mode too, which tracing finds.
    if (training or "with_update" in operator) and arguments.get("running_mean") is not None:
        return "uses the statistics of each batch"
    return None
