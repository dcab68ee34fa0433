"""`plan`: one job's summary as labelled rows, or a table of many."""

from collections.abc import Iterable, Iterator, Sequence

from blockpredict.cli.job_table import say_job, say_job_table, say_remarks
from blockpredict.cli.terminal import say, say_aside, say_json, stdout_kept_clean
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
        say_job(plans[0][0], plan_rows(plans[0][1], in_full=True))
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
    for label, field in (("Inexact", "why_inexact"), ("Note", "notes"), ("Warning", "warnings")):
        say_remarks(label, ((job, text) for job, plan in plans for text in getattr(plan, field)))
    say("For one job in full, choose it with --only NAME=VALUE.")


def _shared(texts: Iterable[str]) -> str:
    distinct = set(texts)
    return distinct.pop() if len(distinct) == 1 else "varies"


def plan_rows(plan: PlanSummary, in_full: bool) -> Iterator[tuple[str, str]]:
    """Yield each row's label and text. `in_full` adds the metadata's origins and the job script."""
    for volume in plan.inputs:
        yield "Input", _volume(volume, in_full)
    if plan.mask:
        yield "Mask", _volume(plan.mask, in_full)
    yield from plan.task_rows
    for output in plan.outputs:
        yield "Output", _output(output)
    counts = [f"{n:,} {name}" for name, n in (("masked", plan.masked), ("done", plan.done)) if n]
    yield "Blocks", ", ".join([f"{plan.blocks:,} of {list(plan.block_shape)}", *counts])
    kinds = {"none": "started by hand, with `blockpredict worker`", "local": f"{plan.jobs} local"}
    jobs = kinds.get(plan.launcher, f"{plan.jobs} {plan.launcher} job(s)")
    yield "Workers", jobs if plan.launcher == "none" else f"{jobs}, on {plan.device}"
    if in_full and plan.job_script:
        yield "Script", plan.job_script.strip()
    yield from (("Note", note) for note in plan.notes)
    yield from (("Warning", warning) for warning in plan.warnings)


def _placement(item: VolumeSummary | OutputSummary) -> str:
    units = f" {item.units}" if item.units else ""
    return f"voxel size {format_list(item.voxel_size)}, offset {format_list(item.offset)}{units}"


def _volume(volume: VolumeSummary, with_origins: bool) -> str:
    channels = f"{volume.channels} channels of " if volume.channels > 1 else ""
    lines = [
        f"{volume.path} ({volume.format})",
        f"{channels}{list(volume.shape)} {volume.dtype}, {_placement(volume)}",
    ]
    if with_origins:
        by_origin: dict[str, list[str]] = {}
        for name, origin in volume.origins.items():
            source = "not in the metadata, so assumed" if origin == "default" else origin
            by_origin.setdefault(source, []).append(name.replace("_", " "))
        lines += [f"{', '.join(names)}: {origin}" for origin, names in by_origin.items()]
    if volume.resampling:
        lines.append(f"resampling: {volume.resampling}")
    if volume.normalization:
        lines.append(f"normalisation: {volume.normalization}")
    return "\n".join(lines)


def _output(output: OutputSummary) -> str:
    if not output.bytes:
        return f"{output.path} (a table, with no copy of the labels)\n{_placement(output)}"
    values = f"{output.dtype}{f' for {format_list(output.range)}' if output.range else ''}"
    activation = f", activation {output.activation}" if output.activation else " labels"
    levels = f", {output.levels} levels" if output.levels > 1 else ""
    resampling = f"resampling: {output.resampling}, onto the input's voxels\n"
    kind = f"zarr {output.zarr_format}" if output.format == "zarr" else output.format
    kind = f"made from blocks in zarr {output.zarr_format}" if output.blocks_path else kind
    return (
        f"{output.path} ({kind}{levels})\n"
        f"{list(output.shape)} {values}{activation}, {_placement(output)}\n"
        f"{resampling if output.resampling else ''}"
        f"{format_amount(output.bytes, 'B')} before compression, in chunks of {list(output.chunks)}"
    )
