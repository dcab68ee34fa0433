"""Finding what a model keeps from one pass to the next, such as a counter or a running mean."""

import copy
from collections import OrderedDict, defaultdict
from typing import Any

import torch
from torch import Tensor

from blockpredict.models.digest import digest_of

_TORCH_ATTRIBUTES = frozenset(vars(torch.nn.Module()))
_MUTABLE = (list, dict, OrderedDict, defaultdict)
_MAX_DEPTH = 3  # containers within containers


class Snapshot:
    """A module's attributes and buffers at one moment."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module, self._summary = module, _summaries(module)
        holders: list[Any] = [vars(layer) for layer in module.modules()]
        holders += [v for own in holders for v in own.values() if type(v) in _MUTABLE]
        self._holders = [(holder, copy.copy(holder)) for holder in holders]
        self._buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]

    def changed(self) -> list[str]:
        """Return the names of the attributes, buffers and parameters that have changed."""
        now = _summaries(self._module)
        return [name for name, value in now.items() if self._summary.get(name) != value]

    def restore(self) -> None:
        """Put back the attributes and buffers. Parameters are too large to keep a copy of."""
        for holder, content in self._holders:
            holder.clear()
            (holder.update if isinstance(holder, dict) else holder.extend)(content)
        for buffer, values in self._buffers:
            buffer.data = values


def _summaries(module: torch.nn.Module) -> dict[str, object]:
    # The sum shows a change through `.data`, which is not counted as a write.
    summaries: dict[str, object] = {
        name: (_writes(p), repr(p.detach().sum().item())) for name, p in module.named_parameters()
    }
    summaries |= {name: _summary(buffer) for name, buffer in module.named_buffers()}
    for prefix, layer in module.named_modules():
        for name, value in vars(layer).items():
            if name not in _TORCH_ATTRIBUTES:
                summaries[f"{prefix}.{name}".removeprefix(".")] = _summary(value)
    return summaries


def _summary(value: Any, depth: int = 0) -> object:
    if isinstance(value, Tensor):
        # A kept feature map is harmless until a later pass reads it, which the tracer sees.
        return "traced" if value.is_meta else (_writes(value), digest_of(value))
    if isinstance(value, dict | list | tuple) and depth < _MAX_DEPTH:
        items = value.values() if isinstance(value, dict) else value
        return [_summary(item, depth + 1) for item in items]
    if isinstance(value, int | float | str) or type(value).__module__ == "numpy":
        return digest_of(value)
    return None


def _writes(tensor: Tensor) -> int:
    """Count a tensor's in-place changes. A traced pass adds to this without changing values."""
    return 0 if tensor.is_inference() else int(tensor._version)
