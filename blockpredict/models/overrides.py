"""Applies the config's `context`, `step`, `overlap` and `input_shape` to the traced geometry."""

import math
from collections.abc import Sequence

from blockpredict.config import ModelConfig
from blockpredict.errors import ConfigError, ModelError
from blockpredict.geometry.receptive_field import AxisGeometry
from blockpredict.models.tracing.geometry import ModelGeometry

_DEFAULT_TILE_OUTPUT = 128


def settle_axes(
    geometry: ModelGeometry, config: ModelConfig, own_border: Sequence[int] | None
) -> tuple[tuple[AxisGeometry, ...], tuple[str, ...]]:
    """Return the geometry of z, y and x that a run uses, and any reasons why it is not exact.

    `own_border` is the border that the model's file declares, in input voxels.
    """
    axes, ndim = list(geometry.axes), len(geometry.axes)
    _check(axes, config)
    reasons = [geometry.not_local] if geometry.not_local else []
    if config.overlap is not None:
        reasons.append(f"model.overlap is {config.overlap}, so tiles are blended")
        axes = [axis.model_copy(update={"border": (0, 0)}) for axis in axes]
        return _in_3d(axes), tuple(reasons)

    if config.context:
        needed = [_least_context(axis) for axis in axes]
        if not geometry.not_local and any(
            c < n for c, n in zip(config.context, needed, strict=True)
        ):
            reasons.append(
                f"model.context {list(config.context)} is below the receptive field, {needed}"
            )
        axes = [_with_border(a, c - a.pad) for a, c in zip(axes, config.context, strict=True)]
    if config.step:
        own = [axis.step for axis in axes]
        if any(step % n for step, n in zip(config.step, own, strict=True)):
            reasons.append(
                f"model.step {list(config.step)} is not a multiple of the model's own, {own}"
            )
        axes = [_with_step(axis, step) for axis, step in zip(axes, config.step, strict=True)]

    too_small = [index for index, axis in enumerate(axes) if axis.advance(axis.max_size) <= 0]
    if too_small and not reasons:
        axis = axes[too_small[0]]
        reasons.append(
            f"the model's largest input along {'zyx'[too_small[0] - ndim]}, {axis.max_size}, is "
            f"too small for its receptive field, {_least_context(axis)}, and its step, {axis.step}"
        )
    for index, axis in enumerate(axes):
        if reasons:
            size = config.input_shape[index] if config.input_shape else _default_size(axis)
            border = own_border[index] if own_border else None
            axes[index] = _fit_into_tile(_fixed(axis, size), config, border)
    return _in_3d(axes), tuple(reasons)


def _check(axes: Sequence[AxisGeometry], config: ModelConfig) -> None:
    if any(axis.shrink < 0 for axis in axes):
        raise ModelError(
            f"The model's output overhangs its input by {[float(-a.shrink) for a in axes]} voxels, "
            "so it has no place in the volume. Crop it in the model."
        )
    for key, values in (("context", config.context), ("step", config.step)):
        if values and len(values) != len(axes):
            raise ConfigError(
                f"model.{key} is {list(values)}, but the model is {len(axes)}D. "
                f"Give {len(axes)} numbers."
            )
    crop = [int(axis.shrink // 2) for axis in axes]
    if config.context and any(c < n for c, n in zip(config.context, crop, strict=True)):
        raise ConfigError(
            f"model.context is {list(config.context)}, but the model itself crops {crop} on each "
            "side. Give at least that, or remove the key."
        )


def _least_context(axis: AxisGeometry) -> int:
    return (
        axis.pad + math.ceil(max(axis.border) / axis.scale)
        if any(axis.border)
        else int(axis.shrink // 2)
    )


def _with_border(axis: AxisGeometry, input_voxels: int) -> AxisGeometry:
    border = max(0, math.ceil(input_voxels * axis.scale))
    return axis.model_copy(update={"border": (border, border)})


def _with_step(axis: AxisGeometry, step: int) -> AxisGeometry:
    # A tile must at least start on an edge of an output voxel.
    return axis.model_copy(update={"step": math.lcm(step, axis.scale.denominator)})


def _default_size(axis: AxisGeometry) -> int:
    size = axis.size_for(max(_DEFAULT_TILE_OUTPUT, 2 * sum(axis.border) + 2 * axis.output_step))
    return min(size, axis.largest_size)


def _fixed(axis: AxisGeometry, size: int) -> AxisGeometry:
    return axis.model_copy(update={"min_size": size, "max_size": size})


def _fit_into_tile(axis: AxisGeometry, config: ModelConfig, own_border: int | None) -> AxisGeometry:
    """Reduce the border and the step so that a fixed tile keeps some output.

    This is only for plans that are already not exact.
    """
    outputs = axis.output_size(axis.min_size)
    if config.context is None and own_border is not None:
        axis = _with_border(axis, own_border)
    elif config.context is None:
        axis = axis.model_copy(update={"border": tuple(min(h, outputs // 4) for h in axis.border)})
    if axis.advance(axis.min_size) < (outputs - sum(axis.border)) / 2:
        axis = _with_step(axis, 1)
    if axis.advance(axis.min_size) <= 0:
        raise ConfigError(
            f"A context of {axis.context[0]} leaves nothing of a tile of {axis.min_size}. "
            "Lower model.context, or raise model.input_shape."
        )
    return axis


def _in_3d(axes: Sequence[AxisGeometry]) -> tuple[AxisGeometry, ...]:
    return (AxisGeometry(), *axes)[-3:]
