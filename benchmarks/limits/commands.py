"""Runs the real command, and reads what its workers reported."""

import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import zarr

from blockpredict.runfolder.journal import JournalReader

Rows = Iterator[tuple[str, str]]
COMMAND = [sys.executable, "-m", "blockpredict"]
FREE_MODEL = {"factory": "torch.nn:Identity", "input_shape": [8, 8, 8]}
QUIET: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


@dataclass(frozen=True)
class Usage:
    """The time and peak memory of one command."""

    seconds: float
    own_bytes: int  # peak resident memory of the command's own process
    all_bytes: int  # with its children
    child_bytes: int  # of the largest child, which is a worker


def write_config(folder: Path, **settings: Any) -> Path:
    folder.mkdir(exist_ok=True)
    usual = {
        "output": {"path": "out.zarr/prediction", "dtype": "uint8"},
        "workers": {"device": "cpu"},
        "run_dir": "run",
    }
    (folder / "job.yaml").write_text(json.dumps(usual | settings, default=str))
    return folder / "job.yaml"


def empty_volume(path: Path, shape: tuple[int, ...]) -> Path:
    zarr.create_array(str(path), shape=shape, dtype="uint8", chunks=(100,) * 3)
    return path


def measured(line: list[Any]) -> Usage:
    start, own, total, child = time.perf_counter(), 0, 0, 0
    process = psutil.Popen(list(map(str, line)), stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            sizes = [p.memory_info().rss for p in [process, *process.children(recursive=True)]]
            own, total = max(own, sizes[0]), max(total, sum(sizes))
            child = max([child, *sizes[1:]])
        time.sleep(0.05)
    if process.returncode:
        raise RuntimeError(f"{line} ended with {process.returncode}")
    return Usage(time.perf_counter() - start, own, total, child)


def worker_seconds(config: Path, kind: str) -> list[dict[str, float]]:
    """Return the only worker's seconds by activity, at each event of this kind."""
    (journals,) = (config.parent / "run/journals").iterdir()
    events = (event for _, event in JournalReader(journals).news())
    return [event["seconds"] for event in events if event["kind"] == kind]


def working_seconds(config: Path) -> float:
    """Return the time from when the worker was ready until its last block was stored."""
    last = worker_seconds(config, "done")[-1]
    return sum(last.values()) - last["start-up"]
