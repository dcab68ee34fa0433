"""The summary of a plan, which `plan` prints and the Python API returns."""

import math
from collections.abc import Iterator, Mapping
from itertools import chain, repeat
from typing import Any

from pydantic import Field

from blockpredict.config import key_of
from blockpredict.config.credentials import without_credentials
from blockpredict.config.quantities import format_list
from blockpredict.geometry.regridding import describe_maps
from blockpredict.geometry.volume_info import VolumeInfo, maps_to_model
from blockpredict.jobs.planner import Decision
from blockpredict.launchers import allocation_spec, make_launcher
from blockpredict.machine.devices import device_notes, job_count, memory_warning, planned_device
from blockpredict.outputs.label_images import label_warnings
from blockpredict.outputs.metadata import axis_names, chunk_shape, funlib_fault, stored_shape
from blockpredict.plans import OutputPlan, Plan
from blockpredict.stages.exporter import format_notes
from blockpredict.storage.records import Record
from blockpredict.tasks.task import task_named


class VolumeSummary(Record):
    """The format, shape and placement of an input or mask."""

    path: str
    format: str
    shape: tuple[int, ...]
    channels: int
    dtype: str
    voxel_size: tuple[float, ...]
    offset: tuple[float, ...]
    """The corner of the first voxel."""
    units: str | None
    origins: dict[str, str]
    """Where the placement came from."""
    normalization: str | None = None
    """How raw values become the model's."""
    resampling: str | None = None
    """Which level is read, and what the model is fed."""


class OutputSummary(Record):
    """The shape, storage and placement of an output."""

    path: str
    format: str
    blocks_path: str | None
    """The zarr that a single file is made from, or None."""
    axes: tuple[str, ...]
    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    dtype: str
    range: tuple[float, float] | None
    activation: str | None = None
    voxel_size: tuple[float, ...]
    offset: tuple[float, ...]
    units: str | None
    zarr_format: int
    levels: int
    bytes: int
    """Of all levels, before compression."""
    resampling: str | None = None
    """From the model's voxels, with `grid: input`."""
    is_labels: bool = False
    """Whether it holds objects or classes."""
    extras: dict[str, str] = Field(default_factory=dict)
    """The path of each of `table`, `graph` and `meshes` that it has."""


class PlanSummary(Record):
    """What `run` would do for a config. `plan --json` prints the same fields.

    Shapes are in z, y, x, or y, x for a 2D image. A segmentation has None for a model's fields.
    """

    model: str | None = None
    """The kind of model."""
    precision: str | None = None
    statistics: str | None = None
    context: tuple[int, ...] = ()
    """Input voxels that the model or the method needs before the output."""
    context_after: tuple[int, ...] = ()
    """The same after the output."""
    step: tuple[int, ...] | None = None
    """The model's total downsampling."""
    scale: tuple[float, ...] | None = None
    """Output voxels per input voxel."""
    exact: bool
    """Whether the output equals one pass over the whole volume."""
    why_inexact: tuple[str, ...]
    """The reasons if not."""
    input: VolumeSummary
    """The first of `inputs`. Each is a `VolumeSummary`, as is `mask`."""
    inputs: tuple[VolumeSummary, ...]
    mask: VolumeSummary | None
    output: OutputSummary
    """The first of `outputs`. Each is an `OutputSummary`."""
    outputs: tuple[OutputSummary, ...]
    block_shape: tuple[int, ...]
    blocks: int
    masked: int
    """How many of the `blocks` lie outside the mask."""
    done: int
    """How many an earlier run has stored."""
    complete: bool
    segment: dict[str, Any] | None = None
    """The method and its settings, or None for a prediction."""
    flips: tuple[str, ...] | None = None
    planes: tuple[str, ...] | None = None
    passes: int | None = None
    """How often each voxel is predicted: mirror images times planes times the ensemble's
    members."""
    why_tiles: str | None = None
    """Why the model runs on tiles, or None if it is swept."""
    tile_shape: tuple[int, ...] | None = None
    """The input shape of a tile or of a sweep's column. It is an estimate: each worker chooses."""
    useful_arithmetic: float | None = None
    """The estimated share of arithmetic that is not spent on context."""
    device: str
    launcher: str
    jobs: int
    """How many cluster jobs or local processes are started."""
    job_script: str | None
    """None except on a cluster."""
    run_dir: str
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    task_rows: tuple[tuple[str, str], ...] = Field(exclude=True, repr=False)  # for the terminal


class JobSummary(PlanSummary):
    """The plan of one job of a config with `for_each` or `steps`."""

    values: dict[str, Any]
    """The values of the `for_each` names that the job uses, and its `step`."""


def summarize(decision: Decision) -> PlanSummary:
    plan, record, config = decision.plan, decision.record, decision.plan.config
    own, workers, main = task_named(plan.task).summary(plan), config.workers, record.main.name
    inputs = tuple(_volume(i.info, i.normalization.description) for i in plan.inputs)
    outputs = tuple(map(_output, repeat(plan), plan.outputs, chain(own.output_fields, repeat({}))))
    launcher = make_launcher(allocation_spec("blockpredict-RUN", workers, config.run_folder))
    changes = decision.changes
    return PlanSummary(
        **own.fields,
        task_rows=tuple(own.rows),
        exact=not plan.why_inexact,
        why_inexact=plan.why_inexact,
        input=inputs[0],
        inputs=inputs,
        mask=_volume(plan.mask.info) if plan.mask else None,
        output=outputs[0],
        outputs=outputs,
        block_shape=plan.block_shape[-plan.ndim :],
        blocks=len(record.main.blocks),
        masked=int(record.main.masked(decision.outside).sum()),
        done=int((record.done(main) & ~changes.to_do_again()[main]).sum()) if changes else 0,
        complete=decision.is_complete,
        device=planned_device(workers),
        launcher=workers.launcher,
        jobs=0 if workers.launcher == "none" else job_count(workers),
        job_script=launcher.script("JOB") if launcher else None,
        run_dir=str(config.run_folder),
        notes=(*decision.notes, *_notes(plan), *own.notes),
        warnings=tuple(job_warnings(decision)),
    )


def _volume(info: VolumeInfo, normalization: str | None = None) -> VolumeSummary:
    resampling, info = _resampling(info), info.as_given
    per_axis = {n: getattr(info, n)[-info.ndim :] for n in ("shape", "voxel_size", "offset")}
    return VolumeSummary(
        path=without_credentials(info.location),
        normalization=normalization,
        resampling=resampling,
        **per_axis,
        **info.model_dump(include={"format", "channels", "dtype", "units", "origins"}),
    )


def _resampling(info: VolumeInfo) -> str | None:
    if not info.resampled:
        return None
    level, ndim, steps = info.as_read, info.ndim, []
    if level.location != info.location:
        name = without_credentials(level.location).rpartition("/")[2]
        steps.append(
            f"level {name} is read, with voxel size {format_list(level.voxel_size[-ndim:])}"
        )
    steps += describe_maps(maps_to_model(info)[-ndim:], info.resampled.method)
    rounded = (float(f"{side:.4g}") for side in info.voxel_size[-ndim:])
    size = f"{format_list(rounded)} {info.units or ''}".strip()
    return f"{', '.join(steps)}: the model sees {list(info.shape[-ndim:])} at {size}"


def _output(plan: Plan, output: OutputPlan, of_task: Mapping[str, Any]) -> OutputSummary:
    voxels = sum(math.prod(level.shape) for level in plan.levels[: output.levels])
    own = plan.config.output[plan.outputs.index(output)]
    return OutputSummary(
        axes=tuple(axis_names(plan, output)),
        shape=tuple(stored_shape(plan, output, plan.shape)),
        chunks=tuple(chunk_shape(plan, output, output.chunks)),
        voxel_size=plan.voxel_size[-plan.ndim :],
        offset=plan.offset[-plan.ndim :],
        units=plan.units,
        blocks_path=output.blocks_path if output.is_exported else None,
        bytes=voxels * output.voxel_bytes * plan.time_count * plan.stores_voxels,
        is_labels=output.is_labels,
        extras={key: own.extra_paths.get(key, own.path) for key in own.extras if own.extras[key]},
        **output.model_dump(include={"path", "format", "dtype", "range", "zarr_format", "levels"}),
        **of_task,
    )


def _notes(plan: Plan) -> Iterator[str]:
    asked = plan.config.blocks.shape
    block, shape = plan.block_shape[-plan.ndim :], plan.shape[-plan.ndim :]
    if asked and any(min(a, n) != min(b, n) for a, b, n in zip(asked, block, shape, strict=True)):
        whole = (
            "chunks and tiles"
            if plan.config.segment and plan.config.segment.runs_code
            else "chunks"
        )
        yield f"blocks.shape {list(asked)} is rounded up to {list(block)}, for whole {whole}."
    fault = funlib_fault(plan.voxel_size[-plan.ndim :], plan.offset[-plan.ndim :])
    if fault and any(output.format == "zarr" for output in plan.outputs):
        yield fault
    yield from format_notes(plan)
    yield from device_notes(plan.config.workers)


def job_warnings(decision: Decision) -> Iterator[str]:
    plan = decision.plan
    volumes = {key_of("input", i, len(plan.inputs)): s.info for i, s in enumerate(plan.inputs)}
    volumes |= {"mask": plan.mask.info} if plan.mask else {}
    for info in volumes.values():
        yield from info.warnings
    known = next(filter(None, (info.units for info in volumes.values())), None)
    for key, info in volumes.items():
        if known and not info.units:
            yield f"{key} has no units, and is taken to be in {known}. If not, set {key}.units."
    yield from task_named(plan.task).warnings(plan)
    yield from task_named(plan.task).findings(plan)
    yield from label_warnings(plan)
    main = decision.record.main
    if lack := memory_warning(plan.config.workers, main.block_bytes, main.working_bytes):
        yield lack
