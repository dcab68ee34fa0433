"""The loaded model that every loader returns, whatever the file's format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

from blockpredict.geometry.distribution import Distribution

Statistics = dict[str, list[float]]


class Preprocessing(Protocol):
    """A model's own normalisation, where it needs statistics of the whole volume."""

    def measure(self, inputs: Sequence[Sequence[Distribution]]) -> Statistics:
        """Compute the statistics from the raw values of each channel of each input."""

    def agrees(self, *halves: Sequence[Sequence[Distribution]]) -> bool:
        """Whether two halves of a sample are so alike that the sample will do."""

    def calibrate(self, statistics: Statistics) -> None:
        """Make the model use these statistics. Until then it uses neutral values."""


@dataclass(frozen=True)
class OwnInference:
    """How a model's own predictor runs it: on spread windows, whose logits it averages."""

    overlap: float
    flips: tuple[str, ...]
    region_labels: tuple[int, ...]  # what each channel paints; empty if the channels are classes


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
    context: tuple[int, ...] | None = None  # the file's own halo, in input voxels
    voxel_sides: tuple[tuple[float, str], ...] = ()  # that the file names, with their units
    # What is traced instead of members[0], if that does not run on torch's operators.
    shape_proxy: Callable[..., Any] | None = None
    native: bool = True  # False: torch can't cast or compile it
    may_have_group_norm: bool = True  # False only where all of its layers are known
    normalizes: bool = False  # True: it takes raw values
    preprocessing: Preprocessing | None = None
    inference: OwnInference | None = None
    # Given the number of inputs, how the file says to pad each: an `input.pad` or a description.
    pads: Callable[[int], Sequence[str | None]] = lambda count: [None] * count
    digest_parts: dict[str, Any] = field(default_factory=dict, compare=False)  # what it hashes
    # The traced geometries so far, by their question, for jobs that share this model.
    surveys: dict[str, Any] = field(default_factory=dict, compare=False)
