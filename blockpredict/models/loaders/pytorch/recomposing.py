"""Restores the resizes and pads that `run_decompositions` has turned into indexing.

Tracing can't follow lists of indices. A replacement is made only if it gives the same values.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

_aten = torch.ops.aten
_INDEXING = (_aten.index.Tensor, _aten._unsafe_index.Tensor)
Call = tuple[Any, tuple[Any, ...]]  # an operator, and its arguments after the tensor


class _NotAloneError(Exception):
    """A node depends on more than the tensor that is indexed, and constants."""


def recompose(module: GraphModule) -> None:
    """Replace each run of nodes that resizes or pads one tensor by the operator that does that."""
    graph, has_changed = module.graph, False
    if any(getattr(getattr(n.target, "_schema", None), "is_mutable", False) for n in graph.nodes):
        return  # it was not decomposed, and a write through a view could alter the indices
    for node in list(graph.nodes):
        source = node.args[0] if node.target in _INDEXING and node.users else None
        if isinstance(source, Node) and (found := _operator_from(module, source, node)):
            last, (function, arguments) = found
            with graph.inserting_after(last):
                restored = graph.call_function(function, (source, *arguments))
            restored.meta["val"], has_changed = last.meta["val"], True
            last.replace_all_uses_with(restored)
            _erase_unused(last)
    if has_changed:
        module.recompile()


def _erase_unused(node: Node) -> None:
    if not node.users and node.op == "call_function" and not node._erased:
        sources = node.all_input_nodes
        node.graph.erase_node(node)
        for source in sources:
            _erase_unused(source)


def _operator_from(module: GraphModule, source: Node, first: Node) -> tuple[Node, Call] | None:
    """Return where the run of nodes from `first` ends, and the call that equals it."""
    old = _space(source)
    if len(old) not in (2, 3):
        return None
    x = torch.rand(1, 1, *old, generator=torch.Generator().manual_seed(0))
    value_of = _evaluator(module, source, x)
    for last in dict.fromkeys([first, _meeting_point(source, first)]):
        # As text, since a batch may be a symbol.
        if last is None or str(_shape(last)[:2]) != str(_shape(source)[:2]):
            continue
        for function, arguments in _candidates(old, _space(last)):
            try:
                expected, found = value_of(last), function(x, *arguments)
            except (_NotAloneError, RuntimeError, IndexError):
                continue
            if found.shape == expected.shape and torch.allclose(found, expected, 0, 1e-6):
                return last, (function, arguments)
    return None


def _shape(node: Node) -> list[Any]:
    return list(value.shape) if isinstance(value := node.meta.get("val"), Tensor) else []


def _space(node: Node) -> list[int]:
    """Return the sizes behind the channels, or none if the data decide one."""
    sizes = _shape(node)[2:]
    return sizes if all(isinstance(size, int) for size in sizes) else []


def _meeting_point(source: Node, first: Node) -> Node | None:
    """Return the first node in which the 4 or 8 corners of a linear interpolation all meet."""
    count, corners = 2 ** len(_space(source)), dict[Node, frozenset[Node]]()
    node = first
    while node.op not in ("output", "root"):
        reached = frozenset[Node]().union(*(corners.get(n, ()) for n in node.all_input_nodes))
        is_corner = node.target in _INDEXING and node.args[0] is source
        corners[node] = reached | {node} if is_corner else reached
        # The last step is `a + weight * (b - a)`, whose difference already has them all.
        if len(corners[node]) == count and node.target is _aten.add.Tensor:
            return node
        node = node.next
    return None


def _candidates(old: list[int], new: list[int]) -> Iterator[Call]:
    if len(old) != len(new):
        return
    if old == new:
        yield _aten.clone.default, ()
    ndim = len(old)
    for name in (f"upsample_nearest{ndim}d", f"_upsample_nearest_exact{ndim}d"):
        yield getattr(_aten, name).vec, (new, None)
    linear = _aten.upsample_bilinear2d if ndim == 2 else _aten.upsample_trilinear3d
    yield linear.vec, (new, False, None)
    grown = [axis for axis in range(ndim) if new[axis] != old[axis]]
    if len(grown) == 1 and (added := new[grown[0]] - old[grown[0]]) > 0:  # a pad goes axis by axis
        for before in sorted(range(added + 1), key=lambda n: abs(2 * n - added)):
            amounts = [0] * 2 * ndim
            amounts[2 * (ndim - 1 - grown[0]) : 2 * (ndim - grown[0])] = before, added - before
            for name in (f"reflection_pad{ndim}d", f"replication_pad{ndim}d"):
                yield getattr(_aten, name).default, (amounts,)


def _evaluator(module: GraphModule, source: Node, x: Tensor) -> Callable[[Node], Any]:
    """Return a function that computes a node, where `source` has the value `x`."""

    @functools.cache
    def value_of(node: Node) -> Any:
        if node is source:
            return x
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(module)
        if node.op != "call_function" or not callable(node.target):
            raise _NotAloneError
        return node.target(*map_arg(node.args, value_of), **map_arg(node.kwargs, value_of))

    return value_of
