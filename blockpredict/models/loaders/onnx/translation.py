"""An ONNX graph as a torch module.

A converter such as onnx2torch can't replace this. It substitutes the nearest torch operator, as for
Resize's coordinate modes, which would give wrong voxels. Here a node without an exact match is
unsupported, and the file then runs in onnxruntime.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from blockpredict.models.loaders.any_size import Shape
from blockpredict.models.loaders.onnx import axis_operators, value_operators, window_operators
from blockpredict.models.loaders.onnx.call import NodeCall, PassContext, UnsupportedNodeError
from blockpredict.models.loaders.onnx.constants import evaluated, is_foldable
from blockpredict.models.loaders.onnx.graph import OnnxGraph, OnnxNode
from blockpredict.models.loaders.onnx.group_norm import with_group_norms
from blockpredict.models.loaders.sizes import ShapeGuard
from blockpredict.models.tracing.errors import UnknownOperatorError

_OPERATORS = value_operators.OPERATORS | axis_operators.OPERATORS | window_operators.OPERATORS
_SOME_BATCH = 3  # not 1, which a view could add or drop


class _Program:
    """The nodes that a pass runs, and what is known before it. Copies of a module share it."""

    def __init__(self, graph: OnnxGraph) -> None:
        self.constants: dict[str, Any] = dict(graph.constants)
        for node in filter(is_foldable, graph.nodes):
            if all(name in self.constants for name in filter(None, node.inputs)):
                with contextlib.suppress(UnsupportedNodeError):  # until a pass gets there
                    results = evaluated(node, list(map(self.constants.get, node.inputs)))
                    self.constants.update(zip(node.outputs, results, strict=False))
        self.graph = with_group_norms(graph, self.constants)
        self.exported: dict[str, Shape] = {}  # each tensor's shape, if the sizes are frozen
        self.last_readers = {name: node for node in self.graph.nodes for name in _read_by(node)}
        for value in graph.outputs:
            self.last_readers.pop(value.name, None)

    def __deepcopy__(self, memo: object) -> "_Program":
        return self


def _read_by(node: OnnxNode) -> Iterator[str]:
    yield from node.inputs
    for branch in node.attributes.values():
        if isinstance(branch, OnnxGraph):
            yield from (name for inner in branch.nodes for name in _read_by(inner))
            yield from (value.name for value in branch.outputs)


class Translation(torch.nn.Module):
    """Runs a graph node by node with torch's operators, in the graph's own layout.

    Without `needs_values` it is a shape proxy: shapes, and which voxels depend on which, are those
    of onnxruntime, but values need not be.
    """

    def __init__(self, graph: OnnxGraph, needs_values: bool = True) -> None:
        super().__init__()
        self._program, self._needs_values = _Program(graph), needs_values
        self.guard = ShapeGuard([value.sizes for value in graph.inputs])
        self.weights = torch.nn.ParameterList()
        self._places: dict[str, int] = {}
        self._register_weights()

    def free_sizes(self) -> None:
        """Let a graph of one shape take other sizes. All that it derives from shapes is kept."""
        shapes = [
            [_SOME_BATCH if s.step else s.example for s in own] for own in self.guard.declared
        ]
        try:
            values = self._values([torch.empty(shape, device="meta") for shape in shapes], False)
        except (UnknownOperatorError, RuntimeError, ValueError, IndexError):
            return  # tracing meets the same, and reports it
        for name, value in values.items():
            if isinstance(value, torch.Tensor):
                self._program.exported[name] = tuple(value.shape)
            else:
                self._program.constants[name] = value
        self._register_weights()
        self.guard.is_lifted = True

    def _register_weights(self) -> None:
        constants = self._program.constants
        nodes = (node for node in self._program.graph.nodes if node.outputs[0] not in constants)
        for name in (name for node in nodes for name in node.inputs):
            is_weight = name in constants and constants[name].dtype.kind == "f"
            if is_weight and constants[name].ndim and name not in self._places:
                self._places[name] = len(self.weights)
                values = torch.from_numpy(np.require(constants[name], np.float32, ["C", "W"]))
                self.weights.append(torch.nn.Parameter(values, requires_grad=False))

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        self.guard.check([tensor.shape for tensor in inputs])
        values = self._values(inputs, forgets=True)
        results = [self._tensor(v.name, values, inputs[0]) for v in self._program.graph.outputs]
        return [result if result.is_floating_point() else result.float() for result in results]

    def _values(self, inputs: Sequence[torch.Tensor], forgets: bool) -> dict[str, Any]:
        """Run a pass. If it `forgets`, each value is dropped after its last use."""
        program, graph = self._program, self._program.graph
        values = program.constants | {v.name: x for v, x in zip(graph.inputs, inputs, strict=True)}
        context = PassContext(graph.opset, inputs[0].dtype, self._needs_values, {})
        for node in graph.nodes:
            self._run(node, values, context, inputs[0])
            for name in _read_by(node) if forgets else ():
                if program.last_readers.get(name) is node:
                    values.pop(name, None)
        return values

    def _run(
        self, node: OnnxNode, values: dict[str, Any], context: PassContext, like: torch.Tensor
    ) -> None:
        if node.outputs[0] in self._program.constants:
            return
        try:
            results = self._results(node, values, context, like)
            if any(node.outputs[len(results) :]):  # such as a pool's indices
                raise UnsupportedNodeError
        except UnsupportedNodeError as error:
            raise UnknownOperatorError(str(node)) from error
        values.update(zip(node.outputs, results, strict=False))

    def _results(
        self, node: OnnxNode, values: dict[str, Any], context: PassContext, like: torch.Tensor
    ) -> Sequence[Any]:
        proxied_layer = str(node)  # noqa: F841 (tracing reads it from the stack)
        inputs: list[Any] = [values[name] if name else None for name in node.inputs]
        has_voxels = any(isinstance(value, torch.Tensor) for value in inputs)
        if node.op_type == "If" and not has_voxels:
            branch = node.attributes["then_branch" if inputs[0] else "else_branch"]
            values.update(branch.constants)
            for inner in branch.nodes:
                self._run(inner, values, context, like)
            return [values[output.name] for output in branch.outputs]
        if node.op_type == "Shape":
            part = slice(node.attributes.get("start"), node.attributes.get("end"))
            return [np.array(inputs[0].shape[part], np.int64)]
        if node.op_type == "Size":
            return [np.array(np.prod(inputs[0].shape), np.int64)]
        if not has_voxels:
            return evaluated(node, inputs)
        if node.op_type == "CastLike" and not isinstance(inputs[0], torch.Tensor):
            dtype = torch.float32 if inputs[1].is_floating_point() else inputs[1].dtype
            return [np.asarray(inputs[0], str(dtype).removeprefix("torch."))]
        if node.op_type not in _OPERATORS:
            raise UnsupportedNodeError
        call = NodeCall(
            inputs,
            dict(node.attributes),
            len(node.outputs),
            lambda index: self._tensor(node.inputs[index], values, like),
            self._program.exported.get(node.inputs[0], tuple(inputs[0].shape)),
            context,
        )
        results = _OPERATORS[node.op_type](call)
        if call.attributes:  # one that the operator did not take may change the result
            raise UnsupportedNodeError
        return [results] if isinstance(results, torch.Tensor) else results

    def _tensor(self, name: str, values: dict[str, Any], like: torch.Tensor) -> torch.Tensor:
        """Return a value as a tensor, on the device of `like`."""
        if isinstance(value := values[name], torch.Tensor):
            return value
        if name in self._places:
            weight: torch.Tensor = self.weights[self._places[name]]
            return weight.to(like.device)
        tensor = torch.from_numpy(np.array(value))
        return tensor.to(like.device, like.dtype if tensor.is_floating_point() else None)
