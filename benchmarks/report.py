"""The results, as Markdown."""

import platform
import re
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

from benchmarks.entries import PEERS, TUNED, Blockpredict
from benchmarks.environments import RELEASE
from benchmarks.jobs import Job, format_shape
from benchmarks.measuring import Result
from blockpredict.machine.devices import usable_cores

_RIVALS = (
    ("the fastest tuned contestant ({})", TUNED),
    ("the fastest stock peer ({})", PEERS),
    ("the bare loop", ["bare loop"]),
    (RELEASE, [RELEASE]),
)


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    features = sorted(set(re.findall(r"\b(?:avx2|avx512(?:f|_bf16|_vnni)|amx_bf16|bf16)\b", text)))
    # A virtual machine may give the brand alone.
    features[:0] = dict.fromkeys(map(" ".join, re.findall(r"(family|model)\s*: (\d+)", text)))
    parts = [
        f"{name[1] if name else platform.machine()} ({', '.join(features) or '?'})",
        f"{usable_cores()} cores",
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        *([torch.cuda.get_device_name(0)] if torch.cuda.is_available() else []),
        f"{platform.system()}, Python {platform.python_version()}, torch {version('torch')}",
    ]
    return ", ".join(parts)


def table(job: Job, results: list[Result]) -> str:
    """Format a job's results as a Markdown table. The first result is the reference."""
    rows = [_row(job, result) for result in results]
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    lines = [columns, ["---"] * 2 + ["---:"] * (len(columns) - 2)]
    lines += [[row[column] for column in columns] for row in rows]
    heading = (
        f"### {job.name}\n\n{format_shape(job.shape)} uint8 voxels. "
        f"U-Net of {job.fmaps} maps, factor {job.factor}, "
        f"downsampling {', '.join(map(format_shape, job.downsampling))}, "
        f"{job.outputs} outputs stored as uint8. Differences are from the first row, out of 255."
    )
    markdown = (f"| {' | '.join(cells)} |" for cells in lines)
    return "\n".join([heading, "", *markdown, "", *_speeds(results)])


def _speeds(results: list[Result]) -> Iterator[str]:
    """Give the speed of each of our rows against rivals of its precision, and our default."""
    for ours in (result for result in results if result.entry.name == Blockpredict.name):
        entry, parts = ours.entry, []
        alike = [result for result in results if result.entry.precision == entry.precision]
        rivals = {what: [r for r in alike if r.entry.name in names] for what, names in _RIVALS}
        if entry != (default := Blockpredict("default")):
            rivals["our default"] = [result for result in results if result.entry == default]
        for what, found in rivals.items():
            if rival := min(found, key=lambda result: result.seconds, default=None):
                parts.append(
                    f"{rival.seconds / ours.seconds:.2f} against {what.format(rival.entry.name)}"
                )
        if parts:
            yield f"- Speed of `{entry.variant}`, in {entry.precision}: {'; '.join(parts)}."


def _row(job: Job, result: Result) -> dict[str, str]:
    entry, busy = result.entry, result.gpu_busy
    tile = "its own choice"
    if entry.tiling:
        tile = format_shape(job.input_shape(tuple(map(min, entry.tiling.tile, job.shape))))
        tile += f", {entry.tiling.parallel} at a time" if entry.tiling.parallel > 1 else ""
    return {
        "Contestant": f"{entry.name}, {entry.variant}",
        "Input tile": tile,
        "Seconds": f"{result.seconds:.1f}",
        "CPU seconds": f"{result.cpu_seconds:.1f}",
        "Largest difference": str(result.difference),
        "Mean difference": f"{result.mean_difference:.2f}",
        "GPU busy, whole command": f"{busy[0]:.0%}" if busy else "",
        "GPU busy, first to last kernel": f"{busy[1]:.0%}" if busy else "",
    }
