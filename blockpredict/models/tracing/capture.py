"""The graph that a sweep computes in parts, from one traced pass of each member of a model.

A local model's crops, pads and windows are the same at every size that it accepts, so one graph
serves for them all.
"""

from collections.abc import Sequence

from blockpredict.errors import describe
from blockpredict.geometry.model_info import ModelInfo
from blockpredict.models.loaded import LoadedModel
from blockpredict.models.tracing.aliases import scripted_change
from blockpredict.models.tracing.graph import Graph
from blockpredict.models.tracing.passes import Pass, Shape, Tracing
from blockpredict.models.tracing.state import Snapshot

# At the smallest size, feature maps are one voxel long, which hides how they were made.
_STEPS_ABOVE_SMALLEST = 3


class CaptureError(Exception):
    """Raised for a model that can't be computed in parts. The message says why, for the user."""


def capture(
    model: LoadedModel,
    info: ModelInfo,
    channels: Sequence[int],
    selects: Sequence[int | str | None],
) -> Graph:
    """Return the graph of a planned model, whose weights are on the CPU."""
    axes = info.axes[-info.ndim :]
    shape = [min(a.min_size + _STEPS_ABOVE_SMALLEST * a.size_step, a.largest_size) for a in axes]
    tracing = Tracing(model, info.ndim, channels, {str(i): s for i, s in enumerate(selects)})
    if info.measured:
        raise CaptureError(f"tracing has no rule for {info.measured}")
    return graph_of(model, tracing, tuple(shape))


def graph_of(
    model: LoadedModel, tracing: Tracing, shape: Shape, first: Pass | None = None
) -> Graph:
    """Join the members' graphs at a shape. `first` is the first one's pass, if that is traced."""
    if "sweep" not in model.abilities:
        raise CaptureError(f"the layers of this model ({model.kind}) can't be run one by one")
    passes = [first or _traced(model, tracing, shape, 0)]
    passes += [_traced(model, tracing, shape, i) for i in range(1, len(model.members))]
    if why := next((own.why_no_sweep for own in passes if own.why_no_sweep), None):
        raise CaptureError(why)
    if tracing.uncertain_change or scripted_change(model.members[0]):
        raise CaptureError("it changes a tensor in place that may or may not be a copy")
    if len({own.output_shape for own in passes}) > 1:
        raise CaptureError("the members of the ensemble differ in geometry")
    graphs = [own.graph for own in passes if own.graph]
    nodes = list(dict.fromkeys(node for graph in graphs for node in graph.nodes))
    whole = Graph.leading_to([graph.outputs[0] for graph in graphs], nodes, graphs[0].inputs)
    if not {source for node in whole.nodes for source in node.inputs} <= set(nodes):
        raise CaptureError("it reads what an earlier pass left")
    return whole


def _traced(model: LoadedModel, tracing: Tracing, shape: Shape, member: int) -> Pass:
    as_loaded = Snapshot(model.members[member])
    try:
        traced = tracing.trace_pass(shape, True, member)  # the geometry has settled the sizes
        if traced.error:
            raise traced.error
    except Exception as error:
        raise CaptureError(f"tracing it failed: {describe(error)}") from error
    finally:
        as_loaded.restore()  # it may have kept a tensor that has no values
    return traced
