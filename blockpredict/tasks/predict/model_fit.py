"""The geometry of a model's tiles. A started run keeps it, even if a new one would get another."""

from collections.abc import Sequence
from dataclasses import dataclass

from blockpredict.config import Config, key_of
from blockpredict.errors import ModelError
from blockpredict.geometry.blocks import Triple, triple
from blockpredict.geometry.model_info import ModelInfo
from blockpredict.geometry.receptive_field import AxisGeometry
from blockpredict.geometry.volume_info import VolumeFacts
from blockpredict.models.loaded import LoadedModel
from blockpredict.models.overrides import settle_axes
from blockpredict.models.tracing.capture import CaptureError, capture
from blockpredict.models.tracing.geometry import survey_model
from blockpredict.tasks.predict.neighborhoods import neighborhoods
from blockpredict.tasks.predict.plan import PredictPlan

_USUAL_SAMPLE_OUTPUTS = {2: 256, 3: 48}  # along each axis, by their number


@dataclass(frozen=True)
class ModelFit:
    """The model as it runs on one job's inputs."""

    plan: ModelInfo  # without statistics
    channels: tuple[int, ...]  # how many each output can choose from


def fit_model(
    config: Config, model: LoadedModel, inputs: Sequence[VolumeFacts], started: PredictPlan | None
) -> ModelFit:
    """Trace the model, unless `started` has the answer for this model and these settings."""
    if (
        started
        and model.digest == started.model.digest
        and _tracing_settings(config, inputs)
        == _tracing_settings(started.config, [i.facts for i in started.inputs])
    ):
        # A plan has only the chosen channels. That a softmax had two was checked at the start.
        channels = tuple(
            max(2, max(setting.channels) + 1) if setting.channels else len(output.channels)
            for setting, output in zip(config.output, started.outputs, strict=True)
        )
        return ModelFit(started.model, channels)
    question = repr(_tracing_settings(config, inputs))
    if question not in model.findings:
        model.findings[question] = _traced(config, model, inputs)
    fit: ModelFit = model.findings[question]
    return fit


def _traced(config: Config, model: LoadedModel, inputs: Sequence[VolumeFacts]) -> ModelFit:
    count, first = len(config.output), inputs[0]
    geometry = survey_model(
        model,
        config.model,
        first.ndim,
        [facts.channels for facts in inputs],
        {key_of("output", i, count): output.select for i, output in enumerate(config.output)},
    )
    if len(geometry.axes) > first.ndim:
        raise ModelError(
            f"The model is 3D, but the input is a 2D image of {list(first.shape[1:])}. "
            "If it has a z axis, name its axes with input.axes."
        )
    axes, inexact = settle_axes(geometry, config.model, model.recipe.context)
    ndim = len(geometry.axes)
    if model.recipe.windows == "nnunet":
        axes = tuple(axis.model_copy(update={"spreads": True}) for axis in axes)
    plan = ModelInfo(
        digest=model.digest,
        kind=model.kind,
        members=len(model.members),
        ndim=ndim,
        axes=axes,
        inexact=(*inexact, geometry.state) if geometry.state else inexact,
        measured=geometry.measured,
        cost=geometry.cost,
        needs_plain_layout=geometry.needs_plain_layout,
        neighborhoods=neighborhoods(config, ndim, geometry.channels),
        voxel_sides=model.recipe.voxel_sides,
        sample_shape=_sample_shape(axes, config.model.input_shape or model.input_shape, ndim),
        logits=geometry.channels[0] if model.recipe.classes else None,
    )
    # Whatever model.sweep says now, since a resume may change it.
    if not plan.inexact and config.model.overlap is None:
        try:
            capture(model, plan, [f.channels for f in inputs], [o.select for o in config.output])
        except CaptureError as error:
            plan = plan.model_copy(update={"why_no_sweep": str(error)})
    return ModelFit(plan, geometry.channels)


def _sample_shape(axes: Sequence[AxisGeometry], trained: Sequence[int] | None, ndim: int) -> Triple:
    """Return the least accepted shape that holds the one that it was trained on, or a usual one."""
    sides = [1] * (3 - ndim)
    for axis, side in zip(axes[-ndim:], trained or [None] * ndim, strict=True):
        outputs = axis.output_size(side) if side else _USUAL_SAMPLE_OUTPUTS[ndim]
        sides.append(min(axis.size_for(outputs), axis.largest_size))
    return triple(sides)


def _tracing_settings(config: Config, inputs: Sequence[VolumeFacts]) -> object:
    """Return all that the result of tracing depends on, besides the model's digest."""
    model = config.model
    return (
        model.factory and model.factory.rpartition(":")[2],
        (model.args, model.input_shape, model.context, model.step, model.overlap),
        (model.neighborhood, model.precision.endswith("16"), model.statistics),
        [(facts.ndim, facts.channels) for facts in inputs],
        [(output.select, output.channels, output.neighborhood) for output in config.output],
    )
