"""The geometry of a model's tiles. A started run keeps it, even if a new one would get another."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from blockpredict.config import Config, key_of
from blockpredict.errors import ConfigError, ModelError, RefusedError
from blockpredict.geometry.blocks import Triple, triple
from blockpredict.geometry.model_info import ModelInfo
from blockpredict.geometry.receptive_field import AxisGeometry
from blockpredict.geometry.volume_info import VolumeInfo
from blockpredict.models.fixed_norms import FixedNorms
from blockpredict.models.loaded import LoadedModel
from blockpredict.models.overrides import settle_axes
from blockpredict.models.tracing.errors import UnknownOperatorError
from blockpredict.models.tracing.geometry import ModelGeometry, survey_model
from blockpredict.models.tracing.state import Snapshot
from blockpredict.tasks.predict.neighborhoods import neighborhoods
from blockpredict.tasks.predict.plan import PredictPlan
from blockpredict.tasks.predict.translation_check import why_unlike

_OTHER_NET = "its graph can't be carried over from the shape that it was exported for"
_USUAL_SAMPLE_OUTPUTS = {2: 256, 3: 48}  # along each axis, by their number


@dataclass(frozen=True)
class ModelFit:
    """The model as it runs on one job's inputs."""

    plan: ModelInfo  # without statistics
    channels: tuple[int, ...]  # how many each output can choose from

    def with_plan(self, **changed: object) -> "ModelFit":
        return ModelFit(self.plan.model_copy(update=changed), self.channels)


def fit_model(
    config: Config, model: LoadedModel, inputs: Sequence[VolumeInfo], started: PredictPlan | None
) -> ModelFit:
    """Trace the model, unless `started` has the answer for this model and these settings."""
    if (
        started
        and model.digest == started.model.digest
        and _tracing_settings(config, inputs)
        == _tracing_settings(started.config, [i.info for i in started.inputs])
    ):
        # A plan has only the chosen channels. That a softmax had two was checked at the start.
        channels = tuple(
            max(2, max(setting.channels) + 1) if setting.channels else len(output.channels)
            for setting, output in zip(config.output, started.outputs, strict=True)
        )
        return ModelFit(started.model, channels)
    earlier = started.model if started and started.model.digest == model.digest else None
    question = repr((_tracing_settings(config, inputs), earlier))
    if question not in model.findings:
        model.findings[question] = _in_best_runtime(config, model, inputs, earlier)
    fit: ModelFit = model.findings[question]
    return fit


def _in_best_runtime(
    config: Config, model: LoadedModel, inputs: Sequence[VolumeInfo], earlier: ModelInfo | None
) -> ModelFit:
    """Trace a file's translation to torch if it computes the same, and otherwise the original."""
    if not model.original:
        return _at_any_size(config, model, inputs, earlier)
    fit, why = None, None
    if not earlier or earlier.is_translated:
        try:
            fit = _at_any_size(config, model, inputs, earlier)
        except UnknownOperatorError as node:
            why = f"its {node} has no exact match in torch"
    if fit and not (why := why_unlike(model.original, fit.plan, [i.channels for i in inputs])):
        return fit.with_plan(is_translated=True)
    settings, original = config.model, model.original.load()
    if why and (settings.statistics == "fixed" or original.why_not(settings.precision, False)):
        key = "statistics" if settings.statistics == "fixed" else "precision"
        raise ConfigError(
            f"model.{key} is {getattr(settings, key)}, but the model runs in onnxruntime, because "
            f"{why}. Remove the key."
        )
    return _traced(config, original, inputs).with_plan(why_untranslated=why)


def _at_any_size(
    config: Config, model: LoadedModel, inputs: Sequence[VolumeInfo], earlier: ModelInfo | None
) -> ModelFit:
    """Trace a file of one shape at that, and then at any size, if it is the same net there."""
    with (model.as_exported or contextlib.nullcontext)():
        exported = _traced(config, model, inputs)
    own = exported.plan
    keeps_size = earlier and all(axis.is_fixed for axis in earlier.axes[-own.ndim :])
    if not model.as_exported or keeps_size or config.model.overlap is not None:
        return exported
    if own.measured:
        return exported.with_plan(why_one_size=f"tracing has no rule for {own.measured}")
    try:
        free = _traced(config, model, inputs)
    except RefusedError:
        return exported.with_plan(why_one_size=_OTHER_NET)
    axes = zip(own.axes, free.plan.axes, strict=True)
    is_alike = free.channels == exported.channels and all(_extends(b, a, own) for a, b in axes)
    if free.plan.inexact or free.plan.measured or not is_alike:
        return exported.with_plan(why_one_size=_OTHER_NET)
    is_fixed = any(axis.is_fixed for axis in free.plan.axes)
    return free.with_plan(why_one_size=_OTHER_NET if is_fixed else None)


def _extends(free: AxisGeometry, fixed: AxisGeometry, exported: ModelInfo) -> bool:
    """Whether an axis takes the exported size, and has the geometry that it has there."""
    size = fixed.min_size
    if size not in range(free.min_size, free.max_size + 1, free.size_step):
        return False
    # An inexact plan has cut its border and its step down to the tile.
    names = ["scale", "shrink", *(() if exported.inexact else ("border", "step", "size_step"))]
    return all(getattr(free, name) == getattr(fixed, name) for name in names)


def _traced(config: Config, model: LoadedModel, inputs: Sequence[VolumeInfo]) -> ModelFit:
    count, first = len(config.output), inputs[0]
    geometry = survey_model(
        model,
        config.model,
        first.ndim,
        [info.channels for info in inputs],
        {key_of("output", i, count): output.select for i, output in enumerate(config.output)},
    )
    if len(geometry.axes) > first.ndim:
        raise ModelError(
            f"The model is 3D, but the input is a 2D image of {list(first.shape[1:])}. "
            "If it has a z axis, name its axes with input.axes."
        )
    axes, inexact = settle_axes(geometry, config.model, model.recipe.context)
    ndim = len(geometry.axes)
    if (windows := model.recipe.windows) != "monai":
        own = {"spreads": True, "tapers": windows == "cellpose"}
        axes = tuple(axis.model_copy(update=own) for axis in axes)
    plan = ModelInfo(
        digest=model.digest,
        kind=model.kind,
        members=len(model.members),
        ndim=ndim,
        axes=axes,
        inexact=(*inexact, geometry.state) if geometry.state else inexact,
        measured=geometry.measured,
        cost=geometry.cost,
        why_no_sweep=geometry.why_no_sweep,
        outline=() if inexact else geometry.outline,
        needs_plain_layout=geometry.needs_plain_layout,
        neighborhoods=neighborhoods(config, ndim, geometry.channels),
        voxel_sides=model.recipe.voxel_sides,
        diameter=model.recipe.diameter,
        labels_diameter=model.recipe.labels_diameter,
        sample_shape=_sample_shape(axes, config.model.input_shape or model.input_shape, ndim),
        logits=geometry.channels[0] if model.recipe.classes else None,
    )
    if isinstance(member := model.members[0], FixedNorms):
        fixes = _fixes_norms(member, model, config, geometry, inputs)
        plan = plan.model_copy(update={"fixes_norms": fixes})
    return ModelFit(plan, geometry.channels)


def _fixes_norms(
    member: FixedNorms,
    model: LoadedModel,
    config: Config,
    geometry: ModelGeometry,
    inputs: Sequence[VolumeInfo],
) -> bool:
    """Whether the model has any norm to fix. Refuse it if that can't make it local."""
    if geometry.not_local:
        is_scripted = any(isinstance(each, torch.jit.ScriptModule) for each in member.modules())
        hidden = " TorchScript's norms are found only in a `model.file`." * is_scripted
        raise ModelError(
            f"model.statistics is fixed, but the model is still not local: {geometry.not_local}.\n"
            "Remove the key. It replaces only InstanceNorm and GroupNorm."
            + ("" if config.model.file else hidden)
        )
    shape, batch = [axis.min_size for axis in geometry.axes], model.batch_size or 1
    as_loaded = Snapshot(member)
    has_norms = member.has_norms([torch.zeros(batch, info.channels, *shape) for info in inputs])
    as_loaded.restore()
    if has_norms and not (config.model.input_shape or model.input_shape):
        raise ConfigError(
            "model.statistics is fixed, so the statistics come from sample tiles. Set "
            "model.input_shape to the shape that the model was trained on."
        )
    return has_norms


def _sample_shape(axes: Sequence[AxisGeometry], trained: Sequence[int] | None, ndim: int) -> Triple:
    """Return the least accepted shape that holds the one that it was trained on, or a usual one."""
    sides = [1] * (3 - ndim)
    for axis, side in zip(axes[-ndim:], trained or [0] * ndim, strict=True):
        outputs = axis.output_size(side) if side else _USUAL_SAMPLE_OUTPUTS[ndim]
        sides.append(min(axis.size_for(outputs), axis.largest_size))
    return triple(sides)


def _tracing_settings(config: Config, inputs: Sequence[VolumeInfo]) -> object:
    """Return all that the result of tracing depends on, besides the model's digest."""
    model = config.model
    return (
        model.factory and model.factory.rpartition(":")[2],
        (model.args, model.input_shape, model.context, model.step, model.overlap),
        (model.neighborhood, model.precision.endswith("16"), model.statistics),
        [(info.ndim, info.channels) for info in inputs],
        [(output.select, output.channels, output.neighborhood) for output in config.output],
    )
