"""Checking a file's translation to torch against the file's own runtime."""

from collections.abc import Sequence

import torch
from torch.utils._pytree import tree_leaves

from blockpredict.engine.agreement import disagreement, tolerance
from blockpredict.errors import describe
from blockpredict.geometry.model_info import ModelInfo
from blockpredict.models.loaded import LoadedModel

_TOLERANCE = tolerance("float32", "any")  # two runtimes differ as two devices do


@torch.no_grad()
def why_unlike(
    translation: torch.nn.Module, original: LoadedModel, planned: ModelInfo, channels: Sequence[int]
) -> str | None:
    """Run both on one tile of noise. Say how they differ, or return None if they agree."""
    assert planned.sample_shape
    shape, generator = planned.sample_shape[-planned.ndim :], torch.Generator().manual_seed(0)
    batch = original.batch_size or 1
    inputs = [torch.rand(batch, count, *shape, generator=generator) for count in channels]
    try:
        results = [tree_leaves(net(*inputs)) for net in (original.members[0], translation)]
    except Exception as error:
        return f"comparing it with its translation to torch failed: {describe(error)}"
    for expected, found in zip(*results, strict=True):
        if found.shape != expected.shape or not torch.equal(found.isfinite(), expected.isfinite()):
            return "its translation to torch gives another result"
        volumes = (result.reshape(1, 1, 1, *result.shape) for result in (expected, found))
        if difference := disagreement(next(volumes), next(volumes), _TOLERANCE):
            return f"its translation to torch differs by {difference:.3g}"
    return None
