"""Rewrites a graph that was exported for one shape, so that it takes other sizes too."""

import math
from typing import Any

import torch
from torch.fx import GraphModule, Node

from blockpredict.models.loaders import any_size

_aten = torch.ops.aten
_VIEWS = (_aten.view.default, _aten.reshape.default, _aten._unsafe_view.default)


def free_sizes(module: GraphModule) -> None:
    """Replace the frozen sizes of crops, resizes and views. Each node must know its shape."""
    graph = module.graph
    with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
        joins = graph.call_function(dict)
    for node in list(graph.nodes):
        if isinstance(node.target, torch._ops.OpOverload) and node.args:
            exported = _shape_of(node.args[0])
            if exported and 0 not in exported:
                with graph.inserting_before(node):
                    _free(node, exported, joins)
    module.recompile()


def _shape_of(node: Any) -> list[int | None] | None:
    """Return a tensor's shape in the export, with None for a dynamic batch."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    if not isinstance(value, torch.Tensor):
        return None
    return [size if isinstance(size, int) else None for size in value.shape]


def _free(node: Node, exported: list[Any], joins: Node) -> None:
    operator: Any = node.target
    x, name = node.args[0], operator._schema.name.removeprefix("aten::")
    arguments = {argument.name: argument.default_value for argument in operator._schema.arguments}
    arguments.update(zip(list(arguments), node.args, strict=False), **node.kwargs)

    def call(function: Any, *args: Any) -> None:
        node.target, node.args, node.kwargs = function, (x, *args), {}

    def change(**changed: Any) -> None:
        call(operator, *list((arguments | changed).values())[1:])

    def computed(function: Any, *args: Any) -> Node:
        return node.graph.call_function(function, (x, exported, *args))

    if name in ("slice", "narrow"):
        dim, start = arguments["dim"], arguments["start"]
        end = arguments["end"] if name == "slice" else arguments["length"]
        if exported[dim] and not any(isinstance(bound, Node) for bound in (start, end)):
            end = end if name == "slice" else start % exported[dim] + end
            bounds = any_size.margins(exported[dim], start, end)
            call(_aten.slice.Tensor, dim, *bounds, arguments.get("step", 1))
    elif operator in _VIEWS:
        call(operator, computed(_viewed, node.args[1], joins))
    elif name == "unflatten" and exported[arguments["dim"]]:
        change(sizes=computed(_unflattened, arguments["dim"], arguments["sizes"]))
    elif name == "expand":
        call(operator, any_size.expanded(exported, arguments["size"]))
    elif "upsample" in name and arguments["output_size"]:
        change(output_size=computed(_resized, arguments["output_size"]))
    elif name == "native_group_norm":
        change(HxW=node.graph.call_function(_voxels, (x,)))


def _filled(x: torch.Tensor, exported: list[int | None]) -> list[int]:
    return [size or own for size, own in zip(exported, x.shape, strict=True)]


def _viewed(x: torch.Tensor, exported: Any, target: list[int], joins: any_size.Joins) -> list[int]:
    return any_size.viewed(_filled(x, exported), x.shape, target, joins)


def _unflattened(x: torch.Tensor, exported: Any, dim: int, sizes: list[int]) -> list[int]:
    return any_size.viewed([exported[dim]], [x.shape[dim]], sizes, {})


def _resized(x: torch.Tensor, exported: Any, target: list[int]) -> list[int]:
    return any_size.resized(_filled(x, exported), x.shape, target)


def _voxels(x: torch.Tensor) -> int:
    return math.prod(x.shape[2:])
