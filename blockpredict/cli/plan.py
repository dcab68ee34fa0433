"""`plan`: one job's summary as labelled rows, or a table of many."""

from collections.abc import Iterable, Iterator, Sequence

from blockpredict.cli.job_table import say_job, say_job_table, say_remarks
from blockpredict.cli.terminal import say, say_aside, say_json, say_rows, stdout_kept_clean
from blockpredict.config.quantities import format_amount, format_list
from blockpredict.jobs.job import Job, Jobs
from blockpredict.jobs.outlook import plan_jobs
from blockpredict.tools.summary import OutputSummary, PlanSummary, VolumeSummary, summarize


def show_plans(jobs: Jobs, as_json: bool, overwrite: bool) -> None:
    with stdout_kept_clean():
        found = [
            (each.job, summarize(each.decision) if each.decision else None, each.error)
            for each in plan_jobs(jobs, overwrite, say_aside)
        ]
    plans = [(job, summary) for job, summary, _ in found if summary]
    if as_json and jobs.is_many:
        fields = [
            {"values": job.values}
            | (summary.model_dump(mode="json") if summary else {"error": str(error)})
            for job, summary, error in found
        ]
        say_json({"jobs": fields})
    elif as_json and plans:
        say_json(plans[0][1].model_dump(mode="json"))
    elif len(found) == len(plans) == 1:
        ((job, plan),) = plans
        say_job(job, plan_rows(plan, with_origins=True))
        say_rows([("Script", plan.job_script.strip())] if plan.job_script else [])
    elif plans:
        _say_table(plans)
    jobs.raise_for_failures([(job, error) for job, _, error in found])


def _say_table(plans: Sequence[tuple[Job, PlanSummary]]) -> None:
    def cells(group: Sequence[PlanSummary]) -> list[str]:
        return [
            _shared(f"{list(plan.output.shape)} {plan.output.dtype}" for plan in group),
            _shared(str(list(plan.context)) for plan in group),
            _shared("yes" if plan.exact else "no" for plan in group),
            _shared(f"{plan.jobs} {plan.launcher}, {plan.device}" for plan in group),
            f"{sum(plan.blocks - plan.masked for plan in group):,}",
            f"{sum(plan.done for plan in group):,}",
            format_amount(sum(output.bytes for plan in group for output in plan.outputs), "B"),
        ]

    header = ["Output", "Context", "Exact", "Workers", "Blocks", "Done", "Size"]
    say_job_table(header, plans, cells, unsummed=4)
    for label, field in (("Warning", "warnings"), ("Inexact", "why_inexact"), ("Note", "notes")):
        say_remarks(label, ((job, text) for job, plan in plans for text in getattr(plan, field)))
    say("For one job in full, choose it with --only NAME=VALUE.")


def _shared(texts: Iterable[str]) -> str:
    distinct = set(texts)
    return distinct.pop() if len(distinct) == 1 else "varies"


def plan_rows(
    plan: PlanSummary, with_origins: bool = False, serial: bool = False
) -> Iterator[tuple[str, str]]:
    """Yield each row's label and text: first what may be wrong, then the work and its parts."""
    yield from (("Warning", warning) for warning in plan.warnings)
    yield "Work", _work(plan, serial)
    for volume in plan.inputs:
        yield "Input", _volume(volume, with_origins)
    if plan.mask:
        yield "Mask", _volume(plan.mask, with_origins)
    yield from plan.task_rows
    for output in plan.outputs:
        yield "Output", _output(output, plan.input)
        yield from ((key.capitalize(), path) for key, path in output.extras.items())
    yield from (("Note", note) for note in plan.notes)


def _work(plan: PlanSummary, serial: bool) -> str:
    counts = [f"{n:,} {name}" for name, n in (("masked", plan.masked), ("done", plan.done)) if n]
    blocks = ", ".join([f"{plan.blocks:,} block(s) of {list(plan.block_shape)}", *counts])
    if plan.complete:
        return f"none, since it is complete: {blocks}"
    if serial:
        return f"{blocks}; in this process"
    if plan.launcher == "none":
        return f"{blocks}; workers are started by hand, with `blockpredict worker`"
    kind = "worker(s)" if plan.launcher == "local" else "job(s)"
    return f"{blocks}; {plan.jobs} {plan.launcher} {kind} on {plan.device}"


def _placement(item: VolumeSummary | OutputSummary) -> str:
    units = f" {item.units}" if item.units else ""
    offset = f", offset {format_list(item.offset)}" if any(item.offset) else ""
    return f"voxel size {format_list(item.voxel_size)}{units}{offset}"


def _volume(volume: VolumeSummary, with_origins: bool) -> str:
    channels = f"{volume.channels} channels of " if volume.channels > 1 else ""
    lines = [
        f"{volume.path} ({volume.format}), {channels}{list(volume.shape)} {volume.dtype}",
        _placement(volume),
    ]
    if with_origins:
        by_origin: dict[str, list[str]] = {}
        for name, origin in volume.origins.items():
            source = "not in the metadata, so assumed" if origin == "default" else origin
            by_origin.setdefault(source, []).append(name.replace("_", " "))
        lines.append("; ".join(f"{', '.join(names)}: {at}" for at, names in by_origin.items()))
    if volume.resampling:
        lines.append(f"resampling: {volume.resampling}")
    if volume.normalization:
        lines.append(f"normalisation: {volume.normalization}")
    return "\n".join(lines)


def _output(output: OutputSummary, source: VolumeSummary) -> str:
    own = [_placement(output)] * (_placement(output) != _placement(source))
    if not output.bytes:
        return "\n".join([f"{output.path} (a table, with no copy of the labels)", *own])
    values = f"{output.dtype}{f' for {format_list(output.range)}' if output.range else ''}"
    values += " labels" if output.is_labels else f", activation {output.activation}"
    levels = f", {output.levels} levels" if output.levels > 1 else ""
    kind = f"zarr {output.zarr_format}" if output.format == "zarr" else output.format
    kind = f"made from blocks in zarr {output.zarr_format}" if output.blocks_path else kind
    if output.resampling:
        own.append(f"resampling: {output.resampling}, onto the input's voxels")
    size = f"{format_amount(output.bytes, 'B')} before compression"
    first = f"{output.path} ({kind}{levels}), {size}"
    return "\n".join(
        [first, f"{list(output.shape)} {values}, in chunks of {list(output.chunks)}", *own]
    )
