"""Checking a file's translation to torch against the file's own runtime."""

from collections.abc import Sequence

import torch
from torch.utils._pytree import tree_leaves

from blockpredict.engine.agreement import disagreement, tolerance
from blockpredict.errors import describe
from blockpredict.geometry.model_info import ModelInfo
from blockpredict.models.loaded import LoadedModel, Original

_TOLERANCE = tolerance("float32", "any")  # two runtimes differ as two devices do


def why_unlike(original: Original, planned: ModelInfo, channels: Sequence[int]) -> str | None:
    """Run a file and its translation on a tile of noise. Say how they differ, if they do."""
    assert planned.sample_shape
    shapes = [(count, *planned.sample_shape[-planned.ndim :]) for count in channels]
    if (question := repr(shapes)) not in original.findings:
        original.findings[question] = _difference(original.load(), original.translation, shapes)
    return original.findings[question]


@torch.no_grad()
def _difference(
    model: LoadedModel, translation: torch.nn.Module, shapes: Sequence[Sequence[int]]
) -> str | None:
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.rand(model.batch_size or 1, *shape, generator=generator) for shape in shapes]
    try:
        results = [tree_leaves(net(*inputs)) for net in (model.members[0], translation)]
    except Exception as error:
        return f"comparing it with its translation to torch failed: {describe(error)}"
    for expected, found in zip(*results, strict=True):
        if found.shape != expected.shape or not torch.equal(found.isfinite(), expected.isfinite()):
            return "its translation to torch gives another result"
        volumes = (result.reshape(1, 1, 1, *result.shape) for result in (expected, found))
        if difference := disagreement(next(volumes), next(volumes), _TOLERANCE):
            return f"its translation to torch differs by {difference:.3g}"
    return None
