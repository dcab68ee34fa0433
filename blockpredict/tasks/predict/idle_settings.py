"""Settings that are valid, but have no effect on this job."""

from collections.abc import Iterator

from blockpredict.config import key_of
from blockpredict.config.quantities import format_list
from blockpredict.tasks.predict.inference import inference_of
from blockpredict.tasks.predict.plan import PredictPlan

_FOR_CLUSTERS = ("time", "queue", "account", "setup", "prefix", "extra_args")
_NEARLY_SQUARE = 1.2


def misleading_settings(plan: PredictPlan) -> Iterator[str]:
    """Yield a warning for each setting that does not do what it asks for."""
    model, inputs = plan.config.model, plan.config.input
    axes = list(zip("zyx", plan.model.axes, strict=True))[-plan.model.ndim :]
    # Tiles that are blended have no border, whatever the model sees.
    uncropped = [
        name
        for name, axis in axes
        if not axis.shrink and (any(axis.border) or model.overlap is not None)
    ]
    for index, setting in enumerate(inputs):
        if setting.pad != "zeros" and uncropped:
            yield (
                f"{key_of('input', index, len(inputs))}.pad is {setting.pad}, but the model crops "
                f"nothing along {', '.join(uncropped)}, so at the volume's faces it sees its own "
                "padding. The key only fills the volume up to a size that the model accepts. To "
                "pad otherwise, change the net's padding, or crop its output in the net."
            )
    voxel_size = plan.inputs[0].info.voxel_size
    sides = [voxel_size[axis] for order in inference_of(plan).planes.orders for axis in order[1:]]
    if inference_of(plan).planes.transposes and max(sides) > _NEARLY_SQUARE * min(sides):
        yield (
            f"model.planes gives the model voxels of {format_list(voxel_size)}, so it sees "
            "stretched sections. Set model.voxel_size to the pixel size that it was trained on, "
            "for all three axes."
        )
    if model.overlap is not None and model.statistics == "fixed":
        yield "model.overlap keeps the model on tiles. With fixed statistics it needs none."
    if model.overlap is not None and model.step:
        yield "model.step has no effect with model.overlap, which alone places the tiles."
    if model.overlap is not None and model.context:
        yield "model.context discards no border with model.overlap: whole tiles are blended."


def idle_settings(plan: PredictPlan) -> Iterator[str]:
    """Yield a note for each setting that could be removed without changing the result."""
    model, workers = plan.config.model, plan.config.workers
    axes = plan.model.axes[-plan.model.ndim :]
    if model.input_shape and not (model.is_calibrated or all(axis.is_fixed for axis in axes)):
        yield "model.input_shape does not set the tile: any size gives the same result."
    if model.statistics == "fixed" and not plan.model.fixes_norms:
        yield "model.statistics has nothing to fix: the model has no InstanceNorm or GroupNorm."
    if model.activation != "none" and all(output.activation for output in plan.config.output):
        yield "model.activation has no effect, as each output has its own."
    if not model.voxel_size and any(i.resample == "nearest" for i in plan.config.input):
        yield "input.resample has no effect without model.voxel_size."
    if model.planes == ("yx",):
        yield "model.planes has no effect: a 2D model runs on yx by default."
    unused = [f"workers.{name}" for name in _FOR_CLUSTERS if getattr(workers, name)]
    if unused and workers.launcher == "local":
        yield f"Only cluster jobs use {', '.join(unused)}, and workers.launcher is local."
