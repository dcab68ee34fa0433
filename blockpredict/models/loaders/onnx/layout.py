"""Which inputs and outputs of an ONNX graph have their channels last, as TensorFlow's do.

ONNX has no field for that. But its convolutions and pools always have channels on axis 1, so the
transposes between a value and the nearest of them tell where the value's own channels are.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable

from blockpredict.models.loaders.onnx.graph import OnnxGraph, OnnxNode, Value

_CHANNELS_FIRST = {
    "AveragePool",
    "BatchNormalization",
    "Conv",
    "ConvTranspose",
    "DepthToSpace",
    "InstanceNormalization",
    "MaxPool",
    "SpaceToDepth",
}
_LOSE_THE_AXES = {"Flatten", "Gather", "Reshape", "Shape", "Size", "Squeeze", "Unsqueeze"}
_MAX_COLOUR_CHANNELS = 4


def find_channels_last(graph: OnnxGraph) -> set[str]:
    """Return the names of the graph's inputs and outputs that have their channels last."""
    readers: dict[str, list[OnnxNode]] = defaultdict(list)
    writers: dict[str, list[OnnxNode]] = defaultdict(list)
    for node in graph.nodes:
        for name in filter(None, node.inputs):
            readers[name].append(node)
        for name in filter(None, node.outputs):
            writers[name].append(node)

    found = set()
    for value in graph.inputs:
        last = _follow(value, readers, lambda node: node.outputs, forwards=True)
        if _input_looks_last(value) if last is None else last:
            found.add(value.name)
    first = graph.inputs[0]
    for value in graph.outputs:
        if len(value.sizes) not in (0, len(first.sizes)):  # it has no channel axis
            continue
        last = _follow(value, writers, lambda node: node.inputs, forwards=False)
        if _output_looks_last(value, first.name in found) if last is None else last:
            found.add(value.name)
    return found


def _follow(
    value: Value,
    links: dict[str, list[OnnxNode]],
    beyond: Callable[[OnnxNode], Iterable[str]],
    forwards: bool,
) -> bool | None:
    """Whether the value's last axis is axis 1 at the nearest layer; None if none is reached."""
    queue, seen = deque([(value.name, -1)]), {value.name}
    while queue:
        name, axis = queue.popleft()
        for node in links[name]:
            if node.op_type in _CHANNELS_FIRST:
                return axis == 1
            if node.op_type in _LOSE_THE_AXES:
                continue
            moved = axis
            if node.op_type == "Transpose":
                order = node.attributes.get("perm", [])
                if not order or axis >= len(order):
                    continue
                moved = order.index(axis % len(order)) if forwards else order[axis]
            fresh = [other for other in beyond(node) if other not in seen]
            seen.update(fresh)
            queue.extend((other, moved) for other in fresh)
    return None


def _input_looks_last(value: Value) -> bool:
    """Guess from an input's sizes whether its channels are last.

    For a single channel tf2onnx reshapes instead of transposing, so only the sizes can tell.
    """
    second, last = value.fixed_size(1), value.fixed_size(-1)
    return last is not None and (second is None or last <= _MAX_COLOUR_CHANNELS < second)


def _output_looks_last(value: Value, input_is_last: bool) -> bool:
    second, last = value.fixed_size(1), value.fixed_size(-1)
    return last == 1 if (second == 1) != (last == 1) else input_is_last
