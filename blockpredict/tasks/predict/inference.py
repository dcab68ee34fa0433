"""Turning a plan into what the engine takes."""

from funlib.geometry import Roi

from blockpredict.engine.inference import Encoding, Head, Inference, InputFeed
from blockpredict.tasks.predict.plan import PredictPlan


def inference_of(plan: PredictPlan, time: int = 0) -> Inference:
    """Return the inference of one of a plan's time points."""
    model, conditioning = plan.model, plan.conditioning
    normalizations = tuple(source.normalization for source in plan.inputs)
    if plan.time_points:
        now = plan.time_points[time]
        model = model.model_copy(update={"statistics": now.statistics})
        normalizations, conditioning = now.normalizations, now.conditioning
    inputs = zip(plan.inputs, normalizations, plan.config.input, strict=True)
    return Inference(
        model=model,
        settings=plan.config.model,
        workers=plan.config.workers,
        inputs=tuple(InputFeed(i.info, linear, i.origin, given.pad) for i, linear, given in inputs),
        outputs=tuple(
            Encoding(
                Head(o.select, o.activation, o.channels),
                o.regions,
                o.denormalize,
                o.argmax,
                o.dtype,
                o.range,
            )
            for o in plan.outputs
        ),
        roi=Roi(plan.begin, plan.shape),
        block_shape=plan.block_shape,
        slab_axis=plan.slab_axis,
        slab_rows=plan.slab_rows,
        regridding=plan.regridding,
        conditioning=conditioning,
    )
