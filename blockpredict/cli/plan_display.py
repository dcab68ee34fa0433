"""`plan`: formats a plan's summary as labelled rows."""

import json
from collections.abc import Iterator
from typing import Any

from blockpredict.config.export_paths import export_path
from blockpredict.config.quantities import format_amount, format_list
from blockpredict.tools.summary import (
    ASSUMED_GPU_BYTES,
    OutputSummary,
    PlanSummary,
    VolumeSummary,
)


def plan_rows(plan: PlanSummary, in_full: bool) -> Iterator[tuple[str, str]]:
    """Yield each row's label and text. `in_full` adds the metadata's origins and the job script."""
    for volume in plan.inputs:
        yield "Input", _volume(volume, in_full)
    if plan.mask:
        yield "Mask", _volume(plan.mask, in_full)
    yield ("Segment", _segment(plan.segment)) if plan.segment else ("Model", _model(plan))
    if plan.flips or plan.planes:
        yield "Passes", _passes(plan)
    if not plan.exact:
        reasons = "; ".join(plan.why_inexact)
        yield "Inexact", f"{reasons}.\nTiles are fixed on one grid: blocks and ROI change nothing."
    for output in plan.outputs:
        yield "Output", _output(output, bool(plan.segment))
    counts = [f"{n:,} {name}" for name, n in (("masked", plan.masked), ("done", plan.done)) if n]
    yield "Blocks", ", ".join([f"{plan.blocks:,} of {list(plan.block_shape)}", *counts])
    gpu = f" on a {format_amount(ASSUMED_GPU_BYTES, 'B')} GPU" if plan.device == "cuda" else ""
    useful = f"{plan.useful_arithmetic:.0%} useful arithmetic"
    size = f"about {list(plan.tile_shape)}{gpu}: {useful}"
    if plan.why_tiles:
        yield "Tiles", f"{size}\nno sweep, because {plan.why_tiles}"
    elif not plan.segment:
        yield "Sweep", f"through {size}"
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


def _segment(settings: dict[str, Any]) -> str:
    rest = (
        f"{key} {json.dumps(value)}"
        for key, value in settings.items()
        if key not in ("method", "reuse")
    )
    return (
        f"{settings['method']}, {', '.join(rest)}\nexact: equal to one pass over the whole region"
    )


def _model(plan: PlanSummary) -> str:
    geometry = [f"context {list(plan.context)}", f"step {list(plan.step)}"]
    if plan.context_after != plan.context:
        geometry[0] += f" before and {list(plan.context_after)} after"
    if set(plan.scale) != {1}:
        geometry.append(f"scale {format_list(plan.scale)}")
    precision = "float32" if plan.precision == "tf32" and plan.device == "cpu" else plan.precision
    exact = "\nexact: equal to one pass over the whole volume" if plan.exact else ""
    return f"{plan.model} in {precision}, {', '.join(geometry)}{exact}"


def _passes(plan: PlanSummary) -> str:
    parts = [f"planes {', '.join(plan.planes)}"] if plan.planes else []
    if plan.flips:
        parts.append(f"{2 ** len(plan.flips)} mirror images along {', '.join(plan.flips)}")
    return f"{plan.passes} for each voxel, averaged: {'; '.join(parts)}"


def _output(output: OutputSummary, is_labels: bool) -> str:
    values = f"{output.dtype}{f' for {format_list(output.range)}' if output.range else ''}"
    activation = " labels" if is_labels else f", activation {output.activation}"
    levels = f", {output.levels} levels" if output.levels > 1 else ""
    resampling = f"resampling: {output.resampling}, onto the input's voxels\n"
    exported = export_path(output.path)
    kind = "made from blocks in zarr" if exported else "zarr"
    return (
        f"{exported or output.path} ({kind} {output.zarr_format}{levels})\n"
        f"{list(output.shape)} {values}{activation}, {_placement(output)}\n"
        f"{resampling if output.resampling else ''}"
        f"{format_amount(output.bytes, 'B')} before compression, in chunks of {list(output.chunks)}"
    )
