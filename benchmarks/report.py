"""The results, as Markdown."""

import platform
import re
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

from benchmarks.entries import PEERS
from benchmarks.environments import RELEASE
from benchmarks.jobs import Job, format_shape
from benchmarks.measuring import Result
from blockpredict.machine.devices import usable_cores


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    features = re.findall(r"\b(?:avx2|avx512f|avx512_bf16|amx_bf16|bf16)\b", text)
    parts = [
        f"{name[1] if name else platform.machine()} ({', '.join(sorted(set(features))) or '?'})",
        f"{usable_cores()} cores",
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        *([torch.cuda.get_device_name(0)] if torch.cuda.is_available() else []),
        f"{platform.system()}, Python {platform.python_version()}, torch {version('torch')}",
    ]
    return ", ".join(parts)


def table(job: Job, results: list[Result]) -> str:
    """Format a job's results as a Markdown table. The first result is the reference."""
    rivals = {"the bare loop": {"bare loop"}, RELEASE: {RELEASE}, "the fastest peer": set(PEERS)}
    times = {
        rival: min(seconds)
        for rival, names in rivals.items()
        if (seconds := [result.seconds for result in results if result.entry.name in names])
    }
    rows = [_row(job, result, times) for result in results]
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    lines = [columns, ["---"] * 2 + ["---:"] * (len(columns) - 2)]
    lines += [[row[column] for column in columns] for row in rows]
    heading = (
        f"### {job.name}\n\n{format_shape(job.shape)} uint8 voxels. "
        f"U-Net of {job.fmaps} maps, factor {job.factor}, "
        f"downsampling {', '.join(map(format_shape, job.downsampling))}, "
        f"{job.outputs} outputs stored as uint8. Differences are from the first row, out of 255."
    )
    return "\n".join([heading, "", *(f"| {' | '.join(cells)} |" for cells in lines)])


def _row(job: Job, result: Result, rivals: dict[str, float]) -> dict[str, str]:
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
        **{f"Speed against {name}": f"{s / result.seconds:.2f}x" for name, s in rivals.items()},
        "Largest difference": str(result.difference),
        "GPU busy, whole command": f"{busy[0]:.0%}" if busy else "",
        "GPU busy, first to last kernel": f"{busy[1]:.0%}" if busy else "",
    }
