"""Finds a model's geometry from the model itself, with no GPU.

A pass without arithmetic follows each axis through the operators (`tracer`, `rules`). Where an
operator has no rule, real passes on noise take over (`measure`).
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import torch

from blockpredict.config import ModelConfig
from blockpredict.errors import ConfigError, ModelError, describe
from blockpredict.models.attributes import move_attributes
from blockpredict.models.loaded import LoadedModel
from blockpredict.models.probe.findings import (
    ChannelError,
    RankError,
    SizeError,
    UnknownOperatorError,
)
from blockpredict.models.probe.measure import measure_axis
from blockpredict.models.probe.passes import Pass, Prober, Shape
from blockpredict.models.probe.scale import find_scale
from blockpredict.models.probe.search import find_shape
from blockpredict.models.probe.state import Snapshot
from blockpredict.models.probe.survey import (
    axis_of,
    centred,
    changing_layer,
    find_size_steps,
    is_frozen,
    other_shape,
    with_sizes,
)
from blockpredict.plans.cost import Cost
from blockpredict.plans.geometry import AxisGeometry

_USUAL_TILE = {2: 256, 3: 96}


@dataclass(frozen=True)
class Survey:
    """The model as it is, before `context`, `step` and `overlap` of the config apply."""

    axes: tuple[AxisGeometry, ...]  # two or three
    channels: Shape  # of each output
    cost: Cost
    not_local: str | None = None
    measured: str | None = None  # the operator that made real passes necessary
    state: str | None = None  # how a pass depends on the passes before it


def survey_model(
    model: LoadedModel,
    config: ModelConfig,
    data_ndim: int,
    channels: Sequence[int],
    selects: Mapping[str, int | str | None],
) -> Survey:
    failures = []
    move_attributes(model.members[0], torch.device("cpu"))
    as_loaded = Snapshot(model.members[0])
    wrong_channels: ChannelError | None = None
    for ndim in _possible_ranks(model, config, data_ndim):
        prober = Prober(model, ndim, channels, selects)
        try:
            try:
                survey = _survey(prober, model, config)
            except UnknownOperatorError as culprit:
                as_loaded.restore()  # it may have kept a tensor that has no values
                prober.use_values(str(culprit))
                survey = _survey(prober, model, config)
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
        "a shape that it accepts, and if need be model.context and model.step."
    )


def _state(prober: Prober, model: LoadedModel, shape: Shape) -> str | None:
    """What a second pass on the same input changes or reads of the first. A cache is neither."""
    prober.trace_pass(shape, lenient=True)
    after_first = Snapshot(model.members[0])
    prober.trace_pass(shape, lenient=True)
    if changed := after_first.changed():
        return f"the model has state: each pass changes its `{changed[0]}`"
    if layer := prober.reads_earlier_pass:
        return f"the model has state: {layer} reads what an earlier pass left"
    return None


def _possible_ranks(model: LoadedModel, config: ModelConfig, data_ndim: int) -> list[int]:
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
    given = config.input_shape or model.input_shape
    found = _accepted_pass(prober, given, typed=config.input_shape is not None)
    if config.overlap is not None or (given and found.not_local):
        return _as_fixed(prober, found, config, bool(given), found.not_local)
    roomy, size_steps = (found, []) if prober.needs_values else find_size_steps(prober, found)
    not_local = roomy.not_local
    one_size = bool(size_steps) and not any(size_steps)
    fixed = [index for index, size_step in enumerate(size_steps) if not size_step]
    if other := other_shape(prober, roomy, fixed) if fixed else None:
        one_size, not_local = False, not_local or other.not_local
        if not given and not not_local:
            why = "The sizes that the model accepts along one axis depend on the others."
            raise _shape_needed(prober, found, why)
    for index in () if given else fixed:
        if is_frozen(prober, roomy, index):
            middle = centred(prober, roomy, index)
            if middle is None or not_local:
                why = f"The model's output is {list(roomy.output_shape)} for larger inputs too."
                raise _shape_needed(prober, found, why)
            roomy = middle
    if not not_local:
        axes, not_local = _local_axes(prober, roomy, size_steps, found.shape)
        if not not_local:
            return Survey(axes, roomy.channels, roomy.cost or Cost(), None, roomy.unknown)
    return _as_fixed(prober, found, config, bool(given) or one_size, not_local)


def _local_axes(
    prober: Prober, roomy: Pass, size_steps: list[int | None], least: Shape
) -> tuple[tuple[AxisGeometry, ...], str | None]:
    """The axes, or why there are none."""
    axes = []
    for index, name in enumerate("zyx"[-prober.ndim :]):
        if roomy.unknown or None in roomy.axes:
            is_fixed = [step is None for step in size_steps] or [False] * prober.ndim
            # Real passes are dear, so the other axes are as short as they can be.
            narrow = prober.trace(
                [n if is_fixed[i] or i == index else least[i] for i, n in enumerate(roomy.shape)]
            )
            axis = measure_axis(prober, roomy if narrow.error else narrow, index, is_fixed[index])
            if axis is None:
                cause = f", perhaps because of {roomy.unknown}" if roomy.unknown else ""
                return (), f"overlapping tiles disagree along {name}{cause}"
        elif size_step := size_steps[index]:
            axis = with_sizes(prober, roomy, index, size_step)
            if axis is None:
                layer = changing_layer(prober, roomy, index, size_step)
                return (), f"{layer} crops, pads or scales by the tile's size along {name}"
        else:
            axis = axis_of(roomy, index)
        assert axis
        axes.append(axis)
    return tuple(axes), None


def _accepted_pass(prober: Prober, given: Shape | None, typed: bool) -> Pass:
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
    if nearest and not typed:
        return nearest
    cause = str(fault) if isinstance(fault, SizeError) else describe(fault)
    if not typed:
        raise RankError(f"no shape was accepted; at {list(found.shape)}: {cause}")
    least = nearest or find_shape(prober, (1,) * prober.ndim)
    advice = "Give a shape that it accepts" if least.error else f"{list(least.shape)} would do"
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
    """Where the trace lost an axis, the output's size must tell scale from crop."""
    size, outputs = tile.shape[index], tile.output_shape[index]
    scale = Fraction(1) if size == outputs else find_scale(prober, tile, index)
    context = config.context[index - prober.ndim] if config.context else None
    if scale is None and context is not None and size > 2 * context:
        scale = Fraction(outputs, size - 2 * context)
    if scale is None:
        raise ModelError(
            f"The model turns {list(tile.shape)} into {list(tile.output_shape)}, and it could not "
            "be told whether it crops or rescales. Set model.context to the input voxels that it "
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
