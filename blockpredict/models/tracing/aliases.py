"""Finding in-place changes whose effect depends on whether torch copied a tensor.

`contiguous` and `reshape` copy in one memory layout and not in another, and `float` only in 16
bits. That matters once one of the two tensors is changed in place, and the other is then read.
"""

import re
from dataclasses import dataclass, field

import torch
from torch import Tensor

_MEMORY = "_blockpredict_memory"
_SCRIPTED_COPY = re.compile(r"(%\S+) : [^=\n]*= aten::(?:contiguous|reshape|flatten)\((%[^,)]+)")


@dataclass(frozen=True)
class Change:
    """An in-place change that may have reached another tensor."""

    where: str
    through_cast: bool
    moves_values: bool  # whether it changes which input voxels a value depends on


@dataclass(eq=False)
class TensorMemory:
    """What a tensor and its views hold."""

    # The memories that may be this one, and whether that depends on the dtype.
    links: list[tuple["TensorMemory", bool]] = field(default_factory=list)
    change: Change | None = None  # made to one of those


def memory_of(tensor: Tensor) -> TensorMemory:
    memory: TensorMemory = vars(tensor).setdefault(_MEMORY, TensorMemory())
    return memory


def record_view(view: Tensor, base: Tensor) -> None:
    setattr(view, _MEMORY, memory_of(base))


def record_possible_copy(copy: Tensor, source: Tensor, is_cast: bool) -> None:
    setattr(copy, _MEMORY, TensorMemory([(memory_of(source), is_cast)]))
    memory_of(source).links.append((memory_of(copy), is_cast))


def record_change(tensor: Tensor, where: str, moves_values: bool) -> None:
    """Mark each memory that may be this tensor's. The links form a tree."""
    own = memory_of(tensor)
    waiting = [(other, own, is_cast) for other, is_cast in own.links]
    while waiting:
        memory, previous, through_cast = waiting.pop()
        moved_before = memory.change is not None and memory.change.moves_values
        memory.change = Change(where, through_cast, moves_values or moved_before)
        links = (link for link in memory.links if link[0] is not previous)
        waiting += [(other, memory, through_cast or is_cast) for other, is_cast in links]


def scripted_change(module: torch.nn.Module) -> Change | None:
    """Look for such a change in TorchScript's text, since a trace does not show its calls."""
    for name, layer in module.named_children():
        if not (isinstance(layer, torch.jit.ScriptModule) and hasattr(layer, "forward")):
            if change := scripted_change(layer):
                return change
            continue
        text = str(layer.inlined_graph)
        for copy in _SCRIPTED_COPY.finditer(text):
            either = "|".join(map(re.escape, copy.groups()))
            if re.search(rf"aten::\w+_\(({either})[,)]", text[copy.end() :]):
                return Change(f"layer `{name}`", through_cast=False, moves_values=False)
    return None
