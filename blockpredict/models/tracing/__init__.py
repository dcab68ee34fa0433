"""The probe: finds a model's geometry from the model itself, with no GPU.

A traced pass, which does no arithmetic, follows each axis through the operators (`tracer`,
`rules`). If an operator has no rule, real passes on noise are used instead (`measure`).
"""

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
from blockpredict.models.tracing.child import Announce, KilledError, in_child
from blockpredict.models.tracing.errors import (
    ChannelError,
    RankError,
    SizeError,
    UnknownOperatorError,
)
from blockpredict.models.tracing.measure import measure_axis
from blockpredict.models.tracing.passes import Pass, Prober, Shape
from blockpredict.models.tracing.scale import find_scale
from blockpredict.models.tracing.search import find_shape
from blockpredict.models.tracing.state import Snapshot
from blockpredict.models.tracing.survey import (
    axis_of,
    centred,
    changing_layer,
    find_size_steps,
    is_frozen,
    other_shape,
    with_sizes,
)

_USUAL_TILE = {2: 256, 3: 96}


@dataclass(frozen=True)
class Survey:
    """The probe's result: a model's geometry and cost, before the config's overrides apply."""

    axes: tuple[AxisGeometry, ...]  # two or three
    channels: Shape  # of each output
    cost: Cost
    not_local: str | None = None
    measured: str | None = None  # the operator that made real passes necessary
    state: str | None = None  # how a pass depends on the passes before it
    needs_plain_layout: bool = False


def survey_model(
    model: LoadedModel,
    config: ModelConfig,
    data_ndim: int,
    channels: Sequence[int],
    selects: Mapping[str, int | str | None],
) -> Survey:
    """Probe a model. If that kills the process, try again from its `input_shape` upward."""
    move_attributes(model.members[0], torch.device("cpu"))
    probe = functools.partial(_survey_any_rank, model, config, data_ndim, channels, selects)
    if model.stand_in:  # another runtime, whose threads a fork would lose
        return probe((), lambda _: None)
    for least in dict.fromkeys([(), config.input_shape or model.input_shape or ()]):
        try:
            return in_child(functools.partial(probe, least))
        except KilledError as error:
            how = str(error)
    raise ModelError(
        f"The model killed the process {how}.\nSet model.input_shape to a shape that it runs on, "
        "such as the one that it was trained on. It is then given nothing smaller."
    )


def _survey_any_rank(
    model: LoadedModel,
    config: ModelConfig,
    data_ndim: int,
    channels: Sequence[int],
    selects: Mapping[str, int | str | None],
    least: Shape,
    announce: Announce,
) -> Survey:
    """Probe a model. If its number of spatial axes is unknown, try the likelier one first."""
    failures = []
    as_loaded = Snapshot(model.members[0])
    wrong_channels: ChannelError | None = None
    for ndim in _possible_ranks(model, config, data_ndim):
        prober = Prober(model, ndim, channels, selects, announce, least)
        try:
            try:
                survey = _survey(prober, model, config)
            except UnknownOperatorError as operator:
                as_loaded.restore()  # it may have kept a tensor that has no values
                prober.use_values(str(operator))
                survey = _survey(prober, model, config)
            survey = replace(survey, needs_plain_layout=_needs_plain_layout(prober, model, config))
            if not as_loaded.changed() and not prober.reads_earlier_pass:
                return survey
            state = _state(prober, model, tuple(axis.min_size for axis in survey.axes))
            as_loaded.restore()
            return replace(survey, state=state)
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


def _needs_plain_layout(prober: Prober, model: LoadedModel, config: ModelConfig) -> bool:
    """Whether the result depends on which tensors share memory. Refuse 16 bits if they alter it."""
    change = prober.uncertain_change or scripted_change(model.members[0])
    if change and change.through_cast and config.precision.endswith("16"):
        raise ConfigError(
            f"model.precision is {config.precision}, but {change.where} changes a tensor in place "
            "that shares its memory with another only in float32. Set model.precision to tf32."
        )
    return change is not None


def _state(prober: Prober, model: LoadedModel, shape: Shape) -> str | None:
    """Describe the state that the model keeps between passes, or return None if it has none.

    State is what a second pass on the same input changes, or reads from the first. A cache does not
    count.
    """
    prober.trace_pass(shape, lenient=True)
    after_first = Snapshot(model.members[0])
    prober.trace_pass(shape, lenient=True)
    if changed := after_first.changed():
        return f"the model has state: each pass changes its `{changed[0]}`"
    if layer := prober.reads_earlier_pass:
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


def _survey(prober: Prober, model: LoadedModel, config: ModelConfig) -> Survey:
    """Probe the model with the prober's number of spatial axes."""
    given = config.input_shape or model.input_shape
    found = _accepted_pass(prober, given, from_config=config.input_shape is not None)
    if config.overlap is not None or (given and found.not_local):
        return _as_fixed(prober, found, config, bool(given), found.not_local)
    large, size_steps = (found, []) if prober.needs_values else find_size_steps(prober, found)
    not_local = large.not_local
    one_size = bool(size_steps) and not any(size_steps)
    fixed = [index for index, size_step in enumerate(size_steps) if not size_step]
    if other := other_shape(prober, large, fixed) if fixed else None:
        one_size, not_local = False, not_local or other.not_local
        if not given and not not_local:
            why = "The sizes that the model accepts along one axis depend on the others."
            raise _shape_needed(prober, found, why)
    for index in () if given else fixed:
        if is_frozen(prober, large, index):
            middle = centred(prober, large, index)
            if middle is None or not_local:
                why = f"The model's output is {list(large.output_shape)} for larger inputs too."
                raise _shape_needed(prober, found, why)
            large = middle
    if not not_local:
        axes, not_local = _local_axes(prober, large, size_steps, found.shape)
        if not not_local:
            return Survey(axes, large.channels, large.cost or Cost(), None, large.unknown)
    return _as_fixed(prober, found, config, bool(given) or one_size, not_local)


def _local_axes(
    prober: Prober, large: Pass, size_steps: list[int | None], least: Shape
) -> tuple[tuple[AxisGeometry, ...], str | None]:
    """Return the geometry of each axis, or no axes and the reason why the model is not local."""
    axes = []
    for index, name in enumerate("zyx"[-prober.ndim :]):
        if large.unknown or None in large.axes:
            is_fixed = [step is None for step in size_steps] or [False] * prober.ndim
            # Real passes are slow, so the other axes are as short as they can be.
            narrow = prober.trace(
                [n if is_fixed[i] or i == index else least[i] for i, n in enumerate(large.shape)]
            )
            axis = measure_axis(prober, large if narrow.error else narrow, index, is_fixed[index])
            if axis is None:
                cause = f", perhaps because of {large.unknown}" if large.unknown else ""
                return (), f"overlapping tiles disagree along {name}{cause}"
        elif size_step := size_steps[index]:
            axis = with_sizes(prober, large, index, size_step)
            if axis is None:
                layer = changing_layer(prober, large, index, size_step)
                return (), f"{layer} crops, pads or scales by the tile's size along {name}"
        else:
            axis = axis_of(large, index)
        assert axis
        axes.append(axis)
    return tuple(axes), None


def _accepted_pass(prober: Prober, given: Shape | None, from_config: bool) -> Pass:
    """Return a pass at a shape that the model accepts, which is `given` if possible.

    `from_config` says that the user set `given`, so no other shape may replace it.
    """
    start = given or (1,) * prober.ndim
    found = find_shape(prober, start)
    if not found.error and (not given or found.shape == given):
        return found
    if found.error and not given:
        # The search may have given up too soon; if not, the error at a usual size says more.
        usual = prober.trace((_USUAL_TILE[prober.ndim],) * prober.ndim)
        if not usual.error:
            return usual
        found = max(usual, found, key=lambda attempt: attempt.operators)
    nearest = None if found.error else found
    fault = prober.trace(start).error if given else found.error
    assert fault
    prober.lenient = True
    loose = prober.trace(given) if given else find_shape(prober, start)
    # A model that is not local is used as it was trained, remainder or not.
    if not loose.error and (not nearest or nearest.not_local):
        return loose
    prober.lenient = False
    if nearest and not from_config:
        return nearest
    cause = str(fault) if isinstance(fault, SizeError) else describe(fault)
    if not from_config:
        raise RankError(f"no shape was accepted; at {list(found.shape)}: {cause}")
    least = nearest or find_shape(prober, (1,) * prober.ndim)
    advice = "Give a shape that it accepts" if least.error else f"Use {list(least.shape)}"
    raise ConfigError(f"model.input_shape {list(start)} is not accepted: {cause}\n{advice}.")


def _shape_needed(prober: Prober, tile: Pass, why: str) -> ModelError:
    start = (_USUAL_TILE[prober.ndim],) * prober.ndim
    usual = prober.trace(start, lenient=True)
    usual = find_shape(prober, start) if usual.error or usual.not_local is None else usual
    return ModelError(
        f"{why}\nSo you must choose the tile: set model.input_shape to the shape that it was "
        f"trained on, such as {list((tile if usual.error else usual).shape)}."
    )


def _as_fixed(
    prober: Prober, tile: Pass, config: ModelConfig, shape_known: bool, not_local: str | None
) -> Survey:
    """Build the survey of a model that runs on tiles of one shape."""
    if not shape_known:
        why = f"The model is not local: {not_local}." if not_local else "model.overlap is set."
        raise _shape_needed(prober, tile, why)
    axes = tuple(
        (None if tile.unknown else axis_of(tile, index))
        or _from_shapes(prober, tile, index, config)
        for index in range(prober.ndim)
    )
    return Survey(axes, tile.channels, tile.cost or Cost(), not_local, tile.unknown)


def _from_shapes(prober: Prober, tile: Pass, index: int, config: ModelConfig) -> AxisGeometry:
    """Derive the geometry of an axis that the trace lost, from input and output sizes."""
    size, outputs = tile.shape[index], tile.output_shape[index]
    scale = Fraction(1) if size == outputs else find_scale(prober, tile, index)
    context = config.context[index - prober.ndim] if config.context else None
    if scale is None and context is not None and size > 2 * context:
        scale = Fraction(outputs, size - 2 * context)
    if scale is None:
        raise ModelError(
            f"The model turns {list(tile.shape)} into {list(tile.output_shape)}, and it is not "
            "clear whether it crops or rescales. Set model.context to the input voxels that it "
            "crops on each side (0 if it only rescales)."
        )
    shrink, step = size - outputs / scale, math.lcm(tile.steps[index], scale.denominator)
    halo = 0 if shrink else outputs // 8
    return AxisGeometry(
        scale=scale,
        shrink=shrink,
        halo=(halo, halo),
        step=step,
        min_size=size,
        max_size=size,
        size_step=step,
    )
