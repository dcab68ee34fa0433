"""The shape proxy for an ONNX graph: torch operators of the same geometry, which is traced.

Shapes, and which voxels depend on which, are those of onnxruntime. Values need not be. Whatever
derives from the input's voxels is a float32 tensor; constants and shapes are numpy arrays.

A converter such as onnx2torch can't replace this. It substitutes the nearest torch operator, as for
Resize's coordinate modes, and tracing would then report a wrong context as exact. Here a node
without an exact match is unsupported, and tracing measures the real session instead.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from blockpredict.models.loaders.onnx import (
    axis_operators,
    value_operators,
    window_operators,
)
from blockpredict.models.loaders.onnx.call import NodeCall, UnsupportedNodeError, as_tensor
from blockpredict.models.loaders.onnx.graph import OnnxGraph, OnnxNode
from blockpredict.models.loaders.sizes import check_shapes
from blockpredict.models.tracing.errors import UnknownOperatorError

_OPERATORS = value_operators.OPERATORS | axis_operators.OPERATORS | window_operators.OPERATORS
_RANDOM = ("Random", "Bernoulli", "Multinomial")


class ShapeProxy:
    """Runs a graph node by node with torch operators, in place of its onnxruntime session."""

    def __init__(self, graph: OnnxGraph) -> None:
        self._graph = graph
        self._evaluators: dict[int, Any] = {}

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        declared = self._graph.inputs
        check_shapes([tensor.shape for tensor in inputs], [value.sizes for value in declared])
        values = {value.name: tensor for value, tensor in zip(declared, inputs, strict=True)}
        return [as_tensor(result) for result in self._run(self._graph, values)]

    def _run(self, graph: OnnxGraph, outer: dict[str, Any]) -> list[Any]:
        values = outer | graph.constants
        for node in graph.nodes:
            proxied_layer = f"{node.op_type} ({node.name})"  # tracing reads this from the stack
            try:
                results = self._results(node, values)
                if any(node.outputs[len(results) :]):  # such as a pool's indices
                    raise UnsupportedNodeError
            except UnsupportedNodeError as error:
                raise UnknownOperatorError(proxied_layer) from error
            values.update(zip(node.outputs, results, strict=False))
        return [values[output.name] for output in graph.outputs]

    def _results(self, node: OnnxNode, values: dict[str, Any]) -> Sequence[Any]:
        inputs: list[Any] = [values[name] if name else None for name in node.inputs]
        call = NodeCall(inputs, dict(node.attributes), len(node.outputs), self._graph.opset)
        if node.op_type == "If":
            branch = "then_branch" if call.numbers(0) == [True] else "else_branch"
            return self._run(node.attributes[branch], values)
        if node.op_type == "Shape":
            shape = inputs[0].shape[call.take("start", 0) : call.take("end")]
            return [np.array(shape, np.int64)]
        if node.op_type == "Size":
            return [np.array(np.prod(inputs[0].shape), np.int64)]
        if node.op_type == "CastLike" and isinstance(inputs[1], torch.Tensor):
            return inputs[:1]
        if not any(isinstance(value, torch.Tensor) for value in inputs):
            return self._evaluated(node, inputs)
        if node.op_type not in _OPERATORS:
            raise UnsupportedNodeError
        results = _OPERATORS[node.op_type](call)
        if call.attributes:  # one that the operator did not take may change the geometry
            raise UnsupportedNodeError
        return [results] if isinstance(results, torch.Tensor) else results

    def _evaluated(self, node: OnnxNode, inputs: list[Any]) -> Sequence[Any]:
        """Compute a node whose inputs are all constants, with ONNX's reference implementation."""
        from onnx.reference import ReferenceEvaluator  # slow to import, and workers never get here

        # A loop's body can read voxels that are not among the node's inputs.
        if node.op_type.startswith(_RANDOM) or "body" in node.attributes:
            raise UnsupportedNodeError
        try:
            if id(node) not in self._evaluators:
                opsets = {"": self._graph.opset}
                self._evaluators[id(node)] = ReferenceEvaluator(node.proto, opsets=opsets)
            feeds = dict(zip(node.inputs, inputs, strict=True))
            return list(self._evaluators[id(node)].run(None, feeds))
        except Exception as error:
            raise UnsupportedNodeError from error
