"""A model's operators as a graph, with the input voxels that each needs for a range of its own.

This module does not import torch.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from fractions import Fraction
from typing import Any, Literal

from blockpredict.geometry.blocks import ceil_div
from blockpredict.models.tracing.axis_mapping import Window

Kind = Literal[
    "input",
    "convolution",
    "batch_norm",
    "crop",  # by `receptive_fields` alone
    "pad",  # by `receptive_fields` and `fill` alone
    "concatenate",  # along the channels
    "reshape",
    "resize",  # its second argument is the shape of its result, or the end of that
    "other",  # runs on any part with the arguments that it was captured with
]


@dataclass(frozen=True)
class ReceptiveField:
    """How an operator's output lies on its input along one axis. The default is voxel by voxel."""

    window: Window = field(default_factory=lambda: Window(1))
    spreads: bool = False  # the window is laid on the output, as in upsampling
    # True: the operator pads each part itself. False: its padding is added to its input for it.
    pads_itself: bool = False
    least: int = 1  # the shortest input that it accepts

    def needs(self, begin: int, end: int, size: int) -> tuple[int, int]:
        """Return the range to run on, of an input of this size, for a range of the output.

        It goes beyond the input where that must be padded.
        """
        first, stop = self.start(begin), self.stop(end)
        if not self.pads_itself:
            return first, stop
        stop = min(size, max(stop, self.least))
        first = max(0, min(first, stop - self.least))
        return first if self.spreads else first - first % self.window.stride, stop

    def start(self, begin: int) -> int:
        """Return the first input that an output depends on, in an endless volume."""
        window = self.window
        if self.spreads:
            return ceil_div(begin + window.padding - window.extent + 1, window.stride)
        return begin * window.stride - window.padding

    def stop(self, end: int) -> int:
        """Return the end of the input that the outputs before `end` depend on."""
        window = self.window
        if self.spreads:
            return ceil_div(end + window.padding, window.stride)
        return (end - 1) * window.stride - window.padding + window.extent

    def origin(self, first: int) -> int:
        """Return the output at which the result starts, for a part that starts at `first`."""
        padding, stride = 0 if self.pads_itself else self.window.padding, self.window.stride
        return first * stride - padding if self.spreads else (first + padding) // stride


VOXEL_BY_VOXEL = (ReceptiveField(), ReceptiveField(), ReceptiveField())


@dataclass(eq=False)
class Node:
    """One tensor of a pass, and the operator that makes it.

    Triples are z, y, x. The z of a 2D model is its batch.
    """

    kind: Kind
    shape: tuple[int, ...]  # in the captured pass
    dtype: Any  # torch's
    dims: tuple[int, ...]
    strides: tuple[Fraction, ...]  # input voxels from one element to the next
    inputs: Sequence["Node"] = ()
    receptive_fields: tuple[ReceptiveField, ...] = VOXEL_BY_VOXEL
    fill: float = 0  # the value of its input's padding
    operator: Any = None
    # As the operator was called, with a node in place of each tensor that depends on the input.
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    result: int = 0  # which of the operator's tensors it is
    flops_per_voxel: float = 0
    problem: str | None = None  # why it can't be computed in parts

    @property
    def named(self) -> dict[str, Any]:
        """The operator's arguments by name, defaults included."""
        defaults = {own.name: own.default_value for own in self.operator._schema.arguments}
        return defaults | dict(zip(defaults, self.args, strict=False)) | self.kwargs

    @property
    def channels(self) -> int:
        """The number of values in each voxel."""
        return math.prod(n for d, n in enumerate(self.shape) if d and d not in self.dims)

    @property
    def is_standard(self) -> bool:
        """Whether it is shaped (batch, channel, [z,] y, x)."""
        return (len(self.shape), self.dims) in ((5, (2, 3, 4)), (4, (0, 2, 3)))


@dataclass(frozen=True)
class Graph:
    """The nodes that a model's outputs depend on, each after its inputs."""

    nodes: Sequence[Node]
    inputs: Sequence[Node]
    outputs: Sequence[Sequence[Node]]  # for each member of the ensemble

    @classmethod
    def leading_to(
        cls, outputs: Sequence[Sequence[Node]], nodes: Sequence[Node], inputs: Sequence[Node]
    ) -> "Graph":
        """Return the graph of those nodes that the outputs depend on."""
        used = {node for own in outputs for node in own}
        for node in reversed(nodes):
            used.update(node.inputs if node in used else ())
        return cls([node for node in nodes if node in used], inputs, outputs)

    def outline(self) -> tuple[str, ...]:
        """Return the first member's graph as text, with no operators: enough to schedule a sweep.

        There is a line of JSON for each node, and a last one that lists the outputs.
        """
        nodes = Graph.leading_to(self.outputs[:1], self.nodes, self.inputs).nodes
        number = {node: index for index, node in enumerate(nodes)}
        lines: list[object] = []
        for node in nodes:
            windows = () if node.receptive_fields == VOXEL_BY_VOXEL else node.receptive_fields
            tensor = node.shape, node.dims, [stride.as_integer_ratio() for stride in node.strides]
            inputs, fields = [number[n] for n in node.inputs], list(map(astuple, windows))
            lines.append([node.kind, *tensor, inputs, fields, node.flops_per_voxel])
        lines.append([number[node] for node in self.outputs[0]])
        return tuple(json.dumps(line, separators=(",", ":")) for line in lines)

    @classmethod
    def from_outline(cls, outline: Sequence[str], members: int = 1) -> "Graph":
        """Return a graph that can't be run, of so many members like the outlined one."""
        *lines, ends = map(json.loads, outline)
        nodes, outputs = list[Node](), []
        for member in range(members):
            own: list[Node] = []
            for kind, shape, dims, ratios, inputs, windows, flops in lines:
                strides = tuple(Fraction(*ratio) for ratio in ratios)
                node = Node(
                    kind, tuple(shape), None, tuple(dims), strides, [own[i] for i in inputs]
                )
                fields = tuple(ReceptiveField(Window(*window), *rest) for window, *rest in windows)
                node.receptive_fields, node.flops_per_voxel = fields or VOXEL_BY_VOXEL, flops
                own.append(nodes[len(own)] if member and kind == "input" else node)
            nodes += [node for node in own if not member or node.kind != "input"]
            outputs.append([own[index] for index in ends])
        return cls(nodes, [node for node in nodes if node.kind == "input"], outputs)

    def size(self, node: Node, input_shape: Sequence[int]) -> tuple[int, ...]:
        """Return a node's size in a pass on an input of another shape that the model accepts."""
        first = self.inputs[0]
        axes = zip(node.dims, node.strides, first.dims, input_shape, strict=True)
        return tuple(node.shape[d] + (n - first.shape[own]) // stride for d, stride, own, n in axes)
