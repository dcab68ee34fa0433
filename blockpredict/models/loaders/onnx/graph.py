"""An ONNX graph as plain values."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from blockpredict.errors import ModelError, describe, import_extra
from blockpredict.models.loaders.sizes import Sizes

if TYPE_CHECKING:
    import onnx
else:
    onnx = import_extra("onnx", "onnx")


@dataclass(frozen=True)
class Value:
    """An input or output of the graph."""

    name: str
    sizes: tuple[Sizes, ...]
    dtype: np.dtype[Any]

    def fixed_size(self, axis: int) -> int | None:
        return self.sizes[axis].example if self.sizes and not self.sizes[axis].step else None


@dataclass(frozen=True, eq=False)
class OnnxNode:
    """One operator of the graph."""

    op_type: str  # with its domain, unless that is the standard one
    name: str
    inputs: tuple[str, ...]  # "" is an optional one that is left out
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    proto: onnx.NodeProto
    opset: int

    def __str__(self) -> str:
        return f"{self.op_type} ({self.name})"


@dataclass(frozen=True)
class OnnxGraph:
    """A model's graph, or a branch within it. The nodes are in the order in which they run."""

    inputs: list[Value]
    outputs: list[Value]
    nodes: list[OnnxNode]
    constants: dict[str, NDArray[Any]]
    opset: int
    files: set[Path]  # the model's, and those of its external data


def read_graph(path: Path, subject: str) -> OnnxGraph:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        external = _external_files(model, path)
        if missing := sorted(str(file) for file in external if not file.is_file()):
            raise ModelError(
                f"{subject} keeps its weights in {missing[0]}. Copy that file there too."
            )
        graph = _converted(model, path, {path, *external})
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(
            f"{subject} is truncated, damaged or not ONNX ({describe(error)}).\n"
            "Copy it again, with any file of external data that was saved beside it."
        ) from error
    for value in graph.inputs:
        if value.dtype.kind != "f":
            raise ModelError(
                f"{subject} takes `{value.name}` as {value.dtype}. Export it for float32 inputs."
            )
    for node in graph.nodes:
        if _is_training(node, graph.constants):
            raise ModelError(
                f"{subject} was exported in training mode, as its {node.op_type} `{node.name}` "
                "shows.\nCall `model.eval()` first, and export it again."
            )
    return graph


def _is_training(node: OnnxNode, constants: dict[str, NDArray[Any]]) -> bool:
    """Whether a node drops values at random, or ignores running statistics that it has."""
    given = dict(enumerate(constants.get(name) for name in node.inputs))
    if node.op_type == "Dropout":
        return bool(given.get(2)) and bool(given.get(1) != 0)  # training_mode, and the ratio
    is_batch_norm = node.op_type == "BatchNormalization" and node.attributes.get("training_mode")
    return bool(is_batch_norm and (means := given.get(3)) is not None and means.any())


def _external_files(model: onnx.ModelProto, path: Path) -> set[Path]:
    entries = (entry for tensor in _tensors(model.graph) for entry in tensor.external_data)
    return {path.parent / entry.value for entry in entries if entry.key == "location"}


def _converted(model: onnx.ModelProto, path: Path, files: set[Path]) -> OnnxGraph:
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    if model.functions:
        from onnx.inliner import inline_local_functions

        model = inline_local_functions(model)
    return _graph(model.graph, opset, path, files)


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield from (attribute.t, *attribute.tensors)
        for branch in (attribute.g, *attribute.graphs):
            yield from _tensors(branch)


def _graph(graph: onnx.GraphProto, opset: int, path: Path, files: set[Path]) -> OnnxGraph:
    constants = {tensor.name: _array(tensor, path) for tensor in graph.initializer}
    nodes = []
    for proto in graph.node:
        attributes = {a.name: _attribute(a, opset, path) for a in proto.attribute}
        if proto.op_type == "Constant" and "value" in attributes:
            constants[proto.output[0]] = attributes["value"]
            continue
        domain = "" if proto.domain in ("", "ai.onnx") else f"{proto.domain}."
        # A copy, since any part of the model keeps all of it in memory.
        own = onnx.NodeProto.FromString(proto.SerializeToString())
        name = own.name or own.output[0]
        names = tuple(own.input), tuple(own.output)
        nodes.append(OnnxNode(domain + own.op_type, name, *names, attributes, own, opset))
    inputs = [_value(info) for info in graph.input if info.name not in constants]
    return OnnxGraph(
        inputs, [_value(info) for info in graph.output], nodes, constants, opset, files
    )


def _attribute(attribute: onnx.AttributeProto, opset: int, path: Path) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return _array(value, path)
    if isinstance(value, onnx.GraphProto):
        return _graph(value, opset, path, set())
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _array(tensor: onnx.TensorProto, path: Path) -> NDArray[Any]:
    return np.array(onnx.numpy_helper.to_array(tensor, str(path.parent)))  # writable, for torch


def _value(info: onnx.ValueInfoProto) -> Value:
    tensor = info.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type or onnx.TensorProto.FLOAT)
    return Value(info.name, tuple(map(_sizes, tensor.shape.dim)), dtype)


def _sizes(dimension: onnx.TensorShapeProto.Dimension) -> Sizes:
    if dimension.dim_value > 0:
        return Sizes(dimension.dim_value)
    # torch writes a derived size as "16*h" or "16*h + 12".
    if derived := re.fullmatch(r"(\d+)\*\w+([+-]\d+)?", dimension.dim_param.replace(" ", "")):
        return Sizes(int(derived[2] or 0), int(derived[1]))
    return Sizes(1, 1)
