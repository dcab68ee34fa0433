"""Finding a model's number of axes, a shape that it accepts, and the geometry of each axis."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import torch

from blockpredict.config import ModelConfig
from blockpredict.errors import ConfigError, ModelError, describe
from blockpredict.geometry.cost import Cost
from blockpredict.geometry.receptive_field import AxisGeometry
from blockpredict.models.attributes import move_attributes
from blockpredict.models.loaded import LoadedModel
from blockpredict.models.tracing.aliases import scripted_change
from blockpredict.models.tracing.axis_geometry import (
    axis_of,
    centred,
    changing_layer,
    find_size_steps,
    is_frozen,
    other_shape,
    with_sizes,
)
from blockpredict.models.tracing.capture import CaptureError, graph_of
from blockpredict.models.tracing.child import Announce, KilledError, in_child
from blockpredict.models.tracing.errors import (
    ChannelError,
    RankError,
    SizeError,
    UnknownOperatorError,
)
from blockpredict.models.tracing.measure import measure_axis
from blockpredict.models.tracing.passes import Pass, Shape, Tracing
from blockpredict.models.tracing.scale import find_scale
from blockpredict.models.tracing.search import find_shape
from blockpredict.models.tracing.state import Snapshot

_USUAL_TILE = {2: 256, 3: 96}


@dataclass(frozen=True)
class ModelGeometry:
    """A model's geometry and cost, before the config's overrides apply."""

    axes: tuple[AxisGeometry, ...]  # two or three
    channels: Shape  # of each output
    cost: Cost
    not_local: str | None = None
    measured: str | None = None  # the operator that made real passes necessary
    state: str | None = None  # how a pass depends on the passes before it
    needs_plain_layout: bool = False
    why_no_sweep: str | None = None  # of a local model
    outline: tuple[str, ...] = ()  # of its graph, if it can be swept


def survey_model(
    model: LoadedModel,
    config: ModelConfig,
    data_ndim: int,
    channels: Sequence[int],
    selects: Mapping[str, int | str | None],
) -> ModelGeometry:
    """Trace a model. If that kills the process, try again from its `input_shape` upward."""
    move_attributes(model.members[0], torch.device("cpu"))
    trace = functools.partial(_geometry_of_any_rank, model, config, data_ndim, channels, selects)
    if model.shape_proxy:  # another runtime, whose threads a fork would lose
        return trace((), lambda _: None)
    for least in dict.fromkeys([(), config.input_shape or model.input_shape or ()]):
        try:
            return in_child(functools.partial(trace, least))
        except KilledError as error:
            how = str(error)
    raise ModelError(
        f"The model killed the process {how}.\nSet model.input_shape to a shape that it runs on, "
        "such as the one that it was trained on. It is then given nothing smaller."
    )


def _geometry_of_any_rank(
    model: LoadedModel,
    config: ModelConfig,
    data_ndim: int,
    channels: Sequence[int],
    selects: Mapping[str, int | str | None],
    least: Shape,
    announce: Announce,
) -> ModelGeometry:
    """Trace a model. If its number of spatial axes is unknown, try the likelier one first."""
    failures = []
    as_loaded = Snapshot(model.members[0])
    wrong_channels: ChannelError | None = None
    for ndim in _possible_ranks(model, config, data_ndim):
        tracing = Tracing(model, ndim, channels, selects, announce, least)
        try:
            try:
                geometry = _geometry(tracing, model, config)
            except UnknownOperatorError as operator:
                as_loaded.restore()  # it may have kept a tensor that has no values
                tracing.use_values(str(operator))
                geometry = _geometry(tracing, model, config)
            geometry = replace(
                geometry, needs_plain_layout=_needs_plain_layout(tracing, model, config)
            )
            if not as_loaded.changed() and not tracing.reads_earlier_pass:
                return geometry
            state = _state(tracing, model, tuple(axis.min_size for axis in geometry.axes))
            as_loaded.restore()
            return replace(geometry, state=state)
        except RankError as failure:
            as_loaded.restore()
            failures.append(f"As a {ndim}D model: {failure}.")
        except ChannelError as failure:
            as_loaded.restore()
            wrong_channels = wrong_channels or failure
    raise wrong_channels or ModelError(
        "\n".join(["The model's geometry could not be found.", *failures])
        + f"\nIt was given {len(channels)} input(s) of shape (batch, channel, [z,] y, x), with "
        f"{', '.join(map(str, channels))} channel(s). If that is right, set model.input_shape to "
        "a shape that it accepts, and if necessary model.context and model.step."
    )


def _needs_plain_layout(tracing: Tracing, model: LoadedModel, config: ModelConfig) -> bool:
    """Whether the result depends on which tensors share memory. Refuse 16 bits if they alter it."""
    change = tracing.uncertain_change or scripted_change(model.members[0])
    if change and change.through_cast and config.precision.endswith("16"):
        raise ConfigError(
            f"model.precision is {config.precision}, but {change.where} changes a tensor in place "
            "that shares its memory with another only in float32. Set model.precision to tf32."
        )
    return change is not None


def _state(tracing: Tracing, model: LoadedModel, shape: Shape) -> str | None:
    """Describe the state that the model keeps between passes, or return None if it has none.

    State is what a second pass on the same input changes, or reads from the first. A cache does not
    count.
    """
    tracing.trace_pass(shape, lenient=True)
    after_first = Snapshot(model.members[0])
    tracing.trace_pass(shape, lenient=True)
    if changed := after_first.changed():
        return f"the model has state: each pass changes its `{changed[0]}`"
    if layer := tracing.reads_earlier_pass:
        return f"the model has state: {layer} reads what an earlier pass left"
    return None


def _possible_ranks(model: LoadedModel, config: ModelConfig, data_ndim: int) -> list[int]:
    """Return the numbers of spatial axes to try, the likeliest first."""
    kernels = {
        tensor.ndim - 2
        for tensor in model.members[0].state_dict().values()
        if hasattr(tensor, "ndim")
    }
    if given := len(config.input_shape or ()) or model.ndim:
        return [given]
    if 3 in kernels:
        return [3] if 2 not in kernels else [3, 2]
    return [2, 3] if 2 in kernels or data_ndim == 2 else [3, 2]


def _geometry(tracing: Tracing, model: LoadedModel, config: ModelConfig) -> ModelGeometry:
    """Trace the model with one number of spatial axes."""
    given = config.input_shape or model.input_shape
    found = _accepted_pass(tracing, given, from_config=config.input_shape is not None)
    if config.overlap is not None or (given and found.not_local):
        return _as_fixed(tracing, found, config, bool(given), found.not_local)
    large, size_steps = (found, []) if tracing.needs_values else find_size_steps(tracing, found)
    not_local = large.not_local
    one_size = bool(size_steps) and not any(size_steps)
    fixed = [index for index, size_step in enumerate(size_steps) if not size_step]
    if other := other_shape(tracing, large, fixed) if fixed else None:
        one_size, not_local = False, not_local or other.not_local
        if not given and not not_local:
            why = "The sizes that the model accepts along one axis depend on the others."
            raise _shape_needed(tracing, found, why)
    for index in () if given else fixed:
        if is_frozen(tracing, large, index):
            middle = centred(tracing, large, index)
            if middle is None or not_local:
                why = f"The model's output is {list(large.output_shape)} for larger inputs too."
                raise _shape_needed(tracing, found, why)
            large = middle
    if not not_local:
        axes, not_local = _local_axes(tracing, large, size_steps, found.shape)
        if not not_local:
            geometry = ModelGeometry(axes, large.channels, large.cost(), None, large.unknown)
            return _with_sweep(geometry, tracing, large, model)
    return _as_fixed(tracing, found, config, bool(given) or one_size, not_local)


def _with_sweep(
    geometry: ModelGeometry, tracing: Tracing, traced: Pass, model: LoadedModel
) -> ModelGeometry:
    """Add what the graph of the pass that gave the geometry says of a sweep."""
    try:
        graph = graph_of(model, tracing, traced.shape, traced)
    except CaptureError as error:
        return replace(geometry, why_no_sweep=str(error))
    return replace(geometry, outline=graph.outline())


def _local_axes(
    tracing: Tracing, large: Pass, size_steps: list[int | None], least: Shape
) -> tuple[tuple[AxisGeometry, ...], str | None]:
    """Return the geometry of each axis, or no axes and the reason why the model is not local."""
    axes = []
    for index, name in enumerate("zyx"[-tracing.ndim :]):
        if large.unknown or None in large.axes:
            is_fixed = [step is None for step in size_steps] or [False] * tracing.ndim
            # Real passes are slow, so the other axes are as short as they can be.
            narrow = tracing.trace(
                [n if is_fixed[i] or i == index else least[i] for i, n in enumerate(large.shape)]
            )
            axis = measure_axis(tracing, large if narrow.error else narrow, index, is_fixed[index])
            if axis is None:
                cause = f", perhaps because of {large.unknown}" if large.unknown else ""
                return (), f"overlapping tiles disagree along {name}{cause}"
        elif size_step := size_steps[index]:
            axis = with_sizes(tracing, large, index, size_step)
            if axis is None:
                layer = changing_layer(tracing, large, index, size_step)
                return (), f"{layer} crops, pads or scales by the tile's size along {name}"
        else:
            axis = axis_of(large, index)
        assert axis
        axes.append(axis)
    return tuple(axes), None


def _accepted_pass(tracing: Tracing, given: Shape | None, from_config: bool) -> Pass:
    """Return a pass at a shape that the model accepts, which is `given` if possible.

    `from_config` says that the user set `given`, so no other shape may replace it.
    """
    start = given or (1,) * tracing.ndim
    found = find_shape(tracing, start)
    if not found.error and (not given or found.shape == given):
        return found
    if found.error and not given:
        # The search may have given up too soon; if not, the error at a usual size says more.
        usual = tracing.trace((_USUAL_TILE[tracing.ndim],) * tracing.ndim)
        if not usual.error:
            return usual
        found = max(usual, found, key=lambda attempt: attempt.operators)
    nearest = None if found.error else found
    fault = tracing.trace(start).error if given else found.error
    assert fault
    tracing.lenient = True
    loose = tracing.trace(given) if given else find_shape(tracing, start)
    # A model that is not local is used as it was trained, remainder or not.
    if not loose.error and (not nearest or nearest.not_local):
        return loose
    tracing.lenient = False
    if nearest and not from_config:
        return nearest
    cause = str(fault) if isinstance(fault, SizeError) else describe(fault)
    if not from_config:
        raise RankError(f"no shape was accepted; at {list(found.shape)}: {cause}")
    least = nearest or find_shape(tracing, (1,) * tracing.ndim)
    advice = "Give a shape that it accepts" if least.error else f"Use {list(least.shape)}"
    raise ConfigError(f"model.input_shape {list(start)} is not accepted: {cause}\n{advice}.")


def _shape_needed(tracing: Tracing, tile: Pass, why: str) -> ModelError:
    start = (_USUAL_TILE[tracing.ndim],) * tracing.ndim
    usual = tracing.trace(start, lenient=True)
    usual = find_shape(tracing, start) if usual.error or usual.not_local is None else usual
    shape = list((tile if usual.error else usual).shape)
    return ModelError(
        f"{why}\nSo you must choose the tile: set model.input_shape to the shape that it was "
        f"trained on, such as {shape}."
    ).offering("model.input_shape", [shape])


def _as_fixed(
    tracing: Tracing, tile: Pass, config: ModelConfig, shape_known: bool, not_local: str | None
) -> ModelGeometry:
    """Build the geometry of a model that runs on tiles of one shape."""
    if not shape_known:
        why = f"The model is not local: {not_local}." if not_local else "model.overlap is set."
        raise _shape_needed(tracing, tile, why)
    axes = tuple(
        (None if tile.unknown else axis_of(tile, index))
        or _from_shapes(tracing, tile, index, config)
        for index in range(tracing.ndim)
    )
    return ModelGeometry(axes, tile.channels, tile.cost(), not_local, tile.unknown)


def _from_shapes(tracing: Tracing, tile: Pass, index: int, config: ModelConfig) -> AxisGeometry:
    """Derive the geometry of an axis that the trace lost, from input and output sizes."""
    size, outputs = tile.shape[index], tile.output_shape[index]
    scale = Fraction(1) if size == outputs else find_scale(tracing, tile, index)
    context = config.context[index - tracing.ndim] if config.context else None
    if scale is None and context is not None and size > 2 * context:
        scale = Fraction(outputs, size - 2 * context)
    if scale is None:
        raise ModelError(
            f"The model turns {list(tile.shape)} into {list(tile.output_shape)}, and it is not "
            "clear whether it crops or rescales. Set model.context to the input voxels that it "
            "crops on each side (0 if it only rescales)."
        )
    shrink, step = size - outputs / scale, math.lcm(tile.steps[index], scale.denominator)
    border = 0 if shrink else outputs // 8
    return AxisGeometry(
        scale=scale,
        shrink=shrink,
        border=(border, border),
        step=step,
        min_size=size,
        max_size=size,
        size_step=step,
    )
