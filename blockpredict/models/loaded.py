"""The loaded model that every loader returns, whatever the file's format."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, get_args

import torch

from blockpredict.geometry.distribution import Distribution
from blockpredict.geometry.model_info import ModelInfo
from blockpredict.models.recipe import Recipe

Statistics = dict[str, list[float]]
# What the engine may do with a model: change its weights' dtype and layout, compile it, and run
# its layers one by one.
Ability = Literal["cast", "compile", "sweep"]


class Preprocessing(Protocol):
    """A model's own normalisation, where it needs statistics of the whole volume."""

    def measure(self, inputs: Sequence[Sequence[Distribution]]) -> Statistics:
        """Compute the statistics from the raw values of each channel of each input."""

    def agrees(self, *halves: Sequence[Sequence[Distribution]]) -> bool:
        """Whether two halves of a sample are so alike that the sample will do."""

    def calibrate(self, statistics: Statistics) -> None:
        """Make the model use these statistics. Until then it uses neutral values."""


@dataclass(frozen=True)
class Original:
    """A file in its own runtime, from which a model was translated to torch."""

    translation: torch.nn.Module  # which must compute the same
    load: Callable[[], "LoadedModel"]
    # How the two have differed, or None, by the input's shapes. Comparing them takes real passes.
    findings: dict[str, str | None] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class LoadedModel:
    """One net or an ensemble, ready to run, with what its file says about it.

    Each member is on the CPU and in eval mode. It takes one float32 tensor per input, shaped
    (batch, channel, [z,] y, x), and returns a tensor, a tuple, a list or a dict.
    """

    members: tuple[torch.nn.Module, ...]  # several are an ensemble
    digest: str  # of the built state and the source files
    kind: str  # for people: "torch module", "ONNX", ...
    # The local files that went into the digest, and the folders whose listings did.
    files: frozenset[Path] = frozenset()
    ndim: int | None = None  # spatial axes, where the file says
    input_shape: tuple[int, ...] | None = None  # a spatial shape that the file says it accepts
    batch_size: int | None = None  # set if it takes only this many samples at once
    recipe: Recipe = field(default_factory=Recipe)
    # What is traced instead of members[0], if that does not run on torch's operators.
    shape_proxy: Callable[..., Any] | None = None
    original: Original | None = None
    # Set if the file has one shape, and the members take others too, which tracing must confirm.
    # In this context they take only the file's.
    as_exported: Callable[[], AbstractContextManager[None]] | None = None
    abilities: frozenset[Ability] = frozenset(get_args(Ability))
    normalizes: bool = False  # True: it takes raw values
    preprocessing: Preprocessing | None = None
    digest_parts: dict[str, Any] = field(default_factory=dict, compare=False)  # what it hashes
    # What tracing has found so far, by the question, for jobs that share this model.
    findings: dict[str, Any] = field(default_factory=dict, compare=False)

    def as_planned(self, planned: ModelInfo) -> "LoadedModel":
        """Return this model, or its original if the plan does not use the translation."""
        return self.original.load() if self.original and not planned.is_translated else self

    def calibrate(self, statistics: Statistics | None) -> None:
        """Give the model's own preprocessing the statistics of a plan, if there are any."""
        if self.preprocessing and statistics:
            self.preprocessing.calibrate(statistics)

    def why_not(self, precision: str, compiles: bool) -> str | None:
        """Say which of these settings the model can't run with. Return None if it can."""
        if precision == "int8" and compiles:
            return "torch can't compile int8"
        needed = {"cast": precision not in ("tf32", "float32"), "compile": compiles}
        lacking = [name for name, is_on in needed.items() if is_on and name not in self.abilities]
        return f"torch can't {' or '.join(lacking)} this model" if lacking else None
