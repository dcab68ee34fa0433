"""Grouping a captured graph into layers: the units whose rows a sweep computes and keeps.

Crops and concatenations are no layers. They only say where a layer finds its input. An operator
that works voxel by voxel joins the layer before it, if nothing else uses that layer.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from blockpredict.models.tracing.graph import VOXEL_BY_VOXEL, Graph, Node


@dataclass(frozen=True, eq=False)
class Link:
    """A layer's result as a part of another layer's input."""

    source: "Layer"
    offset: tuple[int, ...] = (0, 0, 0)  # where the input's first voxel is in that result
    channel: int = 0  # where that result's first channel is in the input


@dataclass(frozen=True)
class Operand:
    """One input of a layer."""

    node: Node
    links: Sequence[Link]


@dataclass(eq=False)
class Layer:
    """An operator, and those that follow it voxel by voxel."""

    nodes: list[Node]
    operands: Sequence[Operand] = field(default=())

    @property
    def first(self) -> Node:
        return self.nodes[0]

    @property
    def last(self) -> Node:
        return self.nodes[-1]

    @property
    def flops_per_voxel(self) -> float:
        return sum(node.flops_per_voxel for node in self.nodes)


def layers_of(graph: Graph) -> list[Layer]:
    """Return the layers, each after those that it reads. The last one reads the outputs."""
    outputs = [node for member in graph.outputs for node in member]
    uses = Counter([*outputs, *(source for node in graph.nodes for source in node.inputs)])
    layers: list[Layer] = []
    links: dict[Node, list[Link]] = {}
    ending_in: dict[Node, Layer] = {}

    def operands(nodes: Sequence[Node]) -> list[Operand]:
        return [Operand(node, [replace(link) for link in links[node]]) for node in nodes]

    for node in graph.nodes:
        if node.kind == "crop":
            links[node] = [_cropped(link, node) for link in links[node.inputs[0]]]
        elif node.kind == "concatenate":
            links[node], channel = [], 0
            for source in node.inputs:
                links[node] += [replace(k, channel=k.channel + channel) for k in links[source]]
                channel += source.channels
        else:
            alone = len(node.inputs) == 1 and uses[node.inputs[0]] == 1
            joins = (
                alone and node.receptive_fields == VOXEL_BY_VOXEL and node.kind not in _OWN_LAYER
            )
            if joins and (layer := ending_in.get(node.inputs[0])):
                layer.nodes.append(node)
            else:
                layers.append(layer := Layer([node], operands(node.inputs)))
            links[node], ending_in[node] = [Link(layer)], layer
    end = replace(outputs[0], kind="other", receptive_fields=VOXEL_BY_VOXEL, flops_per_voxel=0)
    return [*layers, Layer([end], operands(outputs))]


# A pad at the far end, or a convolution that is 1 voxel wide, only looks voxel by voxel.
_OWN_LAYER = ("pad", "convolution")


def _cropped(link: Link, crop: Node) -> Link:
    offset = (
        n + receptive_field.start(0)
        for n, receptive_field in zip(link.offset, crop.receptive_fields, strict=True)
    )
    return replace(link, offset=tuple(offset))
