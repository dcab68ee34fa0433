"""Finding GroupNorm in an ONNX graph. torch writes it as an InstanceNorm between two views."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from blockpredict.models.loaders.onnx.graph import OnnxGraph, OnnxNode


def with_group_norms(graph: OnnxGraph, constants: Mapping[str, Any]) -> OnnxGraph:
    """Return the graph with one `GroupedInstanceNormalization` for each such three nodes."""
    writers = {node.outputs[0]: node for node in graph.nodes}
    uses = Counter(name for node in graph.nodes for name in node.inputs)
    uses.update(value.name for value in graph.outputs)

    def source(node: OnnxNode | None, op_type: str) -> OnnxNode | None:
        found = writers.get(node.inputs[0]) if node and uses[node.inputs[0]] == 1 else None
        return found if found and found.op_type == op_type else None

    nodes = dict(writers)
    for last in (node for node in graph.nodes if node.op_type == "Reshape"):
        norm = source(last, "InstanceNormalization")
        if not (norm and (first := source(norm, "Reshape"))):
            continue
        scale, bias = (constants.get(name, np.nan) for name in norm.inputs[1:])
        if np.all(scale == 1) and np.all(bias == 0) and len(first.inputs) == len(last.inputs) == 2:
            del nodes[first.outputs[0]], nodes[norm.outputs[0]]
            nodes[last.outputs[0]] = replace(
                norm,
                op_type="GroupedInstanceNormalization",
                inputs=(*first.inputs, last.inputs[1]),
                outputs=last.outputs,
            )
    return replace(graph, nodes=list(nodes.values()))
