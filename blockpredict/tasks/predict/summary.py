"""What `plan` says of a prediction's model."""

from collections.abc import Iterator
from typing import Any

from blockpredict.config.quantities import format_amount, format_list
from blockpredict.geometry.regridding import describe_maps
from blockpredict.geometry.tiling import useful_share
from blockpredict.machine.devices import (
    cpu_tile_bytes,
    gpu_tile_bytes,
    planned_device,
    worker_count,
)
from blockpredict.tasks.predict.block_time import planned_passes
from blockpredict.tasks.predict.idle_settings import idle_settings
from blockpredict.tasks.predict.inference import inference_of
from blockpredict.tasks.predict.plan import PredictPlan
from blockpredict.tasks.predict.trained_voxel_size import (
    axes_offer,
    diameter_offer,
    voxel_size_offer,
)
from blockpredict.tasks.task import TaskSummary

ASSUMED_GPU_BYTES = 24e9


def summarize_model(plan: PredictPlan) -> TaskSummary:
    inference, model, settings = inference_of(plan), plan.model, plan.config.model
    axes, workers = model.axes[-plan.ndim :], plan.config.workers
    if (device := planned_device(workers)) == "cuda":
        memory = gpu_tile_bytes(ASSUMED_GPU_BYTES, inference.bytes_beside_tiles)
    else:
        sharers = worker_count(workers) if workers.launcher == "local" else 1
        memory = cpu_tile_bytes(workers, sharers)
    region, tiling = planned_passes(plan, memory, inference.sweeps)
    members = f", an ensemble of {model.members}" if model.members > 1 else ""
    fields = {
        "model": f"{model.ndim}D {model.kind}{members}",
        "precision": settings.precision,
        "statistics": settings.statistics,
        "context": [axis.context[0] for axis in axes],
        "context_after": [axis.context[1] for axis in axes],
        "step": [axis.step for axis in axes],
        "scale": [float(axis.scale) for axis in axes],
        "flips": settings.flips,
        "planes": settings.planes,
        "passes": inference.planes.passes * model.members,
        "why_tiles": model.why_tiles(settings),
        "tile_shape": list(tiling.shape[-plan.ndim :]),
        "useful_arithmetic": round(useful_share(inference.tilers(), model.cost, region, tiling), 3),
    }
    resampling = ", ".join(describe_maps((plan.regridding or ())[-plan.ndim :])) or None
    notes = [
        *idle_settings(plan),
        *voxel_size_offer(plan),
        *diameter_offer(plan),
        *axes_offer(plan),
    ]
    if model.why_untranslated:
        notes.append(f"The model runs in onnxruntime, because {model.why_untranslated}.")
    if model.measured:
        notes.append(f"The geometry was measured on real passes, because of {model.measured}.")
    return TaskSummary(
        fields,
        [{"activation": output.activation, "resampling": resampling} for output in plan.outputs],
        list(_rows(plan, fields, device)),
        notes,
    )


def _rows(plan: PredictPlan, fields: dict[str, Any], device: str) -> Iterator[tuple[str, str]]:
    settings = plan.config.model
    is_full = settings.precision == "tf32" and device == "cpu"
    text = "{model} in " + ("float32" if is_full else "{precision}") + ", context {context}"
    if fields["context_after"] != fields["context"]:
        text += " before and {context_after} after"
    text = (text + ", step {step}").format(**fields)
    if set(fields["scale"]) != {1}:
        text += f", scale {format_list(fields['scale'])}"
    if plan.model.fixes_norms and plan.model.sample_shape:
        shape = list(plan.model.sample_shape[-plan.model.ndim :])
        text += f"\nfixed statistics, from sample tiles of {shape}"
    if reasons := "; ".join(plan.why_inexact):
        yield "Model", text
        yield "Inexact", f"{reasons}.\nTiles are fixed on one grid: blocks and ROI change nothing."
    else:
        yield "Model", f"{text}\nexact: equal to one pass over the whole volume"
    passes = [f"planes {', '.join(settings.planes)}"] if settings.planes else []
    if settings.flips:
        passes.append(f"{2 ** len(settings.flips)} mirror images along {', '.join(settings.flips)}")
    if passes:
        yield "Passes", f"{fields['passes']} for each voxel, averaged: {'; '.join(passes)}"
    gpu = f" on a {format_amount(ASSUMED_GPU_BYTES, 'B')} GPU" if device == "cuda" else ""
    size = f"about {fields['tile_shape']}{gpu}: {fields['useful_arithmetic']:.0%} useful arithmetic"
    if fields["why_tiles"]:
        yield "Tiles", size if reasons else f"{size}\nno sweep, because {fields['why_tiles']}"
    else:
        yield "Sweep", f"through {size}"
