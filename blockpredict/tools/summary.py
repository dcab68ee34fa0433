"""The summary of a plan, which `plan` prints and the Python API returns."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from blockpredict.config import SegmentConfig, key_of
from blockpredict.config.credentials import without_credentials
from blockpredict.config.export_paths import export_path
from blockpredict.config.quantities import format_list
from blockpredict.formats.precomputed.checks import precomputed_notes
from blockpredict.formats.tiff.checks import tiff_notes
from blockpredict.geometry.regridding import AxisMap
from blockpredict.geometry.tiling import useful_share
from blockpredict.geometry.volume_info import VolumeFacts, maps_to_model
from blockpredict.jobs.planner import Decision
from blockpredict.launchers import allocation_spec, make_launcher
from blockpredict.machine.devices import (
    cpu_tile_bytes,
    device_notes,
    gpu_tile_bytes,
    job_count,
    memory_warning,
    planned_device,
    worker_count,
)
from blockpredict.outputs.label_images import label_warnings
from blockpredict.outputs.metadata import axis_names, chunk_shape, funlib_fault, stored_shape
from blockpredict.plans import OutputPlan, Plan
from blockpredict.runfolder.folder import RunFolder
from blockpredict.stages.marks import Marks
from blockpredict.storage.records import Record
from blockpredict.tasks.predict.block_time import planned_passes
from blockpredict.tasks.predict.idle_settings import idle_settings, misleading_settings
from blockpredict.tasks.predict.layout import rereading_warnings
from blockpredict.tasks.predict.trained_voxel_size import voxel_size_offer

ASSUMED_GPU_BYTES = 24e9


class VolumeSummary(Record):
    """The format, shape and placement of an input or mask."""

    path: str
    format: str
    shape: tuple[int, ...]
    channels: int
    dtype: str
    voxel_size: tuple[float, ...]
    offset: tuple[float, ...]
    units: str | None
    origins: dict[str, str]
    normalization: str | None = None
    resampling: str | None = None  # which level is read, and what the model is fed


class OutputSummary(Record):
    """The shape, storage and placement of an output."""

    path: str
    axes: tuple[str, ...]
    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    dtype: str
    range: tuple[float, float] | None
    activation: str
    voxel_size: tuple[float, ...]
    offset: tuple[float, ...]
    units: str | None
    zarr_format: int
    levels: int
    bytes: int  # before compression, all levels
    resampling: str | None = None  # from the model's voxels, with `grid: input`


class PlanSummary(Record):
    """What `run` would do for a config.

    Shapes are in z, y, x, or y, x for a 2D image. `input` and `output` are the first of each.
    """

    model: str
    precision: str
    context: tuple[int, ...]
    context_after: tuple[int, ...]
    step: tuple[int, ...]
    scale: tuple[float, ...]
    exact: bool
    why_inexact: tuple[str, ...]
    input: VolumeSummary
    inputs: tuple[VolumeSummary, ...]
    mask: VolumeSummary | None
    output: OutputSummary
    outputs: tuple[OutputSummary, ...]
    block_shape: tuple[int, ...]
    blocks: int
    masked: int
    done: int
    complete: bool
    segment: dict[str, Any] | None = None  # its settings, in a job that has no model
    flips: tuple[str, ...] = ()
    planes: tuple[str, ...] = ()
    passes: int = 1  # for each voxel: mirror images times planes times the ensemble's members
    why_tiles: str | None = None  # None if the model is swept
    tile_shape: tuple[int, ...]  # or a column's. An estimate: each worker chooses for its device.
    useful_arithmetic: float
    device: str
    launcher: str
    jobs: int
    job_script: str | None
    run_dir: str
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


class JobSummary(PlanSummary):
    """The plan of one job of a config with `for_each` or `steps`."""

    values: dict[str, Any]  # of the names that it uses, and its `step`


def summarize(decision: Decision) -> PlanSummary:
    plan, config = decision.plan, decision.plan.config
    axes, workers, ndim = plan.model.axes[-plan.ndim :], config.workers, plan.ndim
    device = planned_device(workers)
    if device == "cuda":
        memory = gpu_tile_bytes(ASSUMED_GPU_BYTES, plan.bytes_beside_tiles)
    else:
        memory = cpu_tile_bytes(
            workers, worker_count(workers) if workers.launcher == "local" else 1
        )
    region, tiling = planned_passes(plan, memory, plan.sweeps)
    marks = Marks(RunFolder(config.run_folder), plan)
    inputs = tuple(_volume(i.facts, i.normalization.description) for i in plan.inputs)
    outputs = tuple(_output(plan, output) for output in plan.outputs)
    launcher = make_launcher(allocation_spec("blockpredict-RUN", workers, config.run_folder))
    members = f", an ensemble of {plan.model.members}" if plan.model.members > 1 else ""
    return PlanSummary(
        model="none" if config.segment else f"{plan.model.ndim}D {plan.model.kind}{members}",
        segment=_segment(config.segment) if config.segment else None,
        precision=config.model.precision,
        context=tuple(axis.context[0] for axis in axes),
        context_after=tuple(axis.context[1] for axis in axes),
        step=tuple(axis.step for axis in axes),
        scale=tuple(float(axis.scale) for axis in axes),
        exact=not plan.why_inexact,
        why_inexact=plan.why_inexact,
        input=inputs[0],
        inputs=inputs,
        mask=_volume(plan.mask.facts) if plan.mask else None,
        output=outputs[0],
        outputs=outputs,
        block_shape=plan.block_shape[-ndim:],
        blocks=len(plan.grid()) * plan.time_count,
        masked=int(decision.masked.sum()) * plan.time_count,
        done=int(marks.done(0).sum()),
        complete=decision.resumes
        and decision.stored.is_finished
        and marks.is_complete_and_intact(),
        flips=config.model.flips,
        planes=config.model.planes,
        passes=plan.planes.passes * plan.model.members,
        why_tiles=plan.model.why_tiles(config.model),
        tile_shape=tiling.shape[-ndim:],
        useful_arithmetic=round(useful_share(plan.tilers(), plan.model.cost, region, tiling), 3),
        device=device,
        launcher=workers.launcher,
        jobs=0 if workers.launcher == "none" else job_count(workers),
        job_script=launcher.script("JOB") if launcher else None,
        run_dir=str(config.run_folder),
        notes=tuple(_notes(decision)),
        warnings=tuple(job_warnings(plan)),
    )


def _segment(settings: SegmentConfig) -> dict[str, Any]:
    return settings.model_dump(include={"threshold", *settings.changed_keys()})


def _volume(facts: VolumeFacts, normalization: str | None = None) -> VolumeSummary:
    resampling, facts = _resampling(facts), facts.as_given
    per_axis = {n: getattr(facts, n)[-facts.ndim :] for n in ("shape", "voxel_size", "offset")}
    return VolumeSummary(
        path=without_credentials(facts.location),
        normalization=normalization,
        resampling=resampling,
        **per_axis,
        **facts.model_dump(include={"format", "channels", "dtype", "units", "origins"}),
    )


def _resampling(facts: VolumeFacts) -> str | None:
    if not facts.resampled:
        return None
    level, ndim, steps = facts.as_read, facts.ndim, []
    if level.location != facts.location:
        name = without_credentials(level.location).rpartition("/")[2]
        steps.append(
            f"level {name} is read, with voxel size {format_list(level.voxel_size[-ndim:])}"
        )
    steps += _axis_steps(maps_to_model(facts)[-ndim:], facts.resampled.method)
    size = f"{format_list(facts.voxel_size[-ndim:])} {facts.units or ''}".strip()
    return f"{', '.join(steps)}: the model sees {list(facts.shape[-ndim:])} at {size}"


def _axis_steps(maps: Sequence[AxisMap], method: str = "linear") -> Iterator[str]:
    for name, each in zip("zyx"[3 - len(maps) :], maps, strict=True):
        if not each.copies:
            how = "mean" if each.ratio > 1 and method == "linear" else method
            how = how if each.order is None else {0: "nearest", 1: "linear", 3: "cubic"}[each.order]
            yield f"{name} times {float(1 / each.ratio):.4g} ({how})"


def _output(plan: Plan, output: OutputPlan) -> OutputSummary:
    voxels = sum(math.prod(level.shape) for level in plan.levels[: output.levels])
    return OutputSummary(
        axes=tuple(axis_names(plan, output)),
        shape=tuple(stored_shape(plan, output, plan.shape)),
        chunks=tuple(chunk_shape(plan, output, output.chunks)),
        voxel_size=plan.voxel_size[-plan.ndim :],
        offset=plan.offset[-plan.ndim :],
        units=plan.units,
        resampling=", ".join(_axis_steps((plan.regridding or ())[-plan.ndim :])) or None,
        bytes=voxels * output.voxel_bytes * plan.time_count,
        **output.model_dump(
            include={"path", "dtype", "range", "activation", "zarr_format", "levels"}
        ),
    )


def _notes(decision: Decision) -> Iterator[str]:
    plan, asked = decision.plan, decision.plan.config.blocks.shape
    if decision.note:
        yield decision.note
    block, shape = plan.block_shape[-plan.ndim :], plan.shape[-plan.ndim :]
    if asked and any(min(a, n) != min(b, n) for a, b, n in zip(asked, block, shape, strict=True)):
        yield f"blocks.shape {list(asked)} is rounded up to {list(block)}, for whole chunks."
    if table := plan.config.output[0].table:
        yield f"{table} gets a row for each object."
    yield from tiff_notes(plan)
    yield from precomputed_notes(plan)
    yield from idle_settings(plan)
    yield from device_notes(plan.config.workers)
    yield from voxel_size_offer(plan)
    if plan.model.measured:
        yield f"The geometry was measured on real passes, because of {plan.model.measured}."


def job_warnings(plan: Plan) -> Iterator[str]:
    volumes = {key_of("input", i, len(plan.inputs)): s.facts for i, s in enumerate(plan.inputs)}
    volumes |= {"mask": plan.mask.facts} if plan.mask else {}
    for facts in volumes.values():
        yield from facts.warnings
    known = next(filter(None, (facts.units for facts in volumes.values())), None)
    for key, facts in volumes.items():
        if known and not facts.units:
            yield f"{key} has no units, and is taken to be in {known}. If not, set {key}.units."
    yield from misleading_settings(plan)
    yield from rereading_warnings(plan)
    yield from label_warnings(plan)
    if lack := memory_warning(plan.config.workers, plan.block_bytes + plan.block_input_bytes):
        yield lack
    fault = funlib_fault(plan.voxel_size[-plan.ndim :], plan.offset[-plan.ndim :])
    if fault and not all(export_path(output.path) for output in plan.outputs):
        yield fault
