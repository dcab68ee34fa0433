"""Runs the real command, and reads what its workers reported."""

import contextlib
import json
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import zarr

from benchmarks.measuring import cpu_seconds_of_children
from blockpredict.runfolder.folder import Announcement, RunFolder
from blockpredict.runfolder.journal import JournalReader
from blockpredict.storage.records import read_record

Rows = Iterator[tuple[str, str]]
COMMAND = [sys.executable, "-m", "blockpredict"]
FREE_MODEL = {"factory": "torch.nn:Identity", "input_shape": [8, 8, 8]}
QUIET: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


@dataclass(frozen=True)
class Usage:
    """The time and peak memory of one command."""

    seconds: float
    cpu_seconds: float  # with its children
    own_bytes: int  # peak resident memory of the command's own process
    all_bytes: int  # with its children
    child_bytes: int  # of the largest child, which is a worker


def write_config(folder: Path, **settings: Any) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    usual = {
        "output": {"path": "out.zarr/prediction", "dtype": "uint8"},
        "workers": {"device": "cpu"},
        "run_dir": "run",
    }
    given = {key: value for key, value in (usual | settings).items() if value is not None}
    (folder / "job.yaml").write_text(json.dumps(given, default=str))
    return folder / "job.yaml"


def empty_volume(path: Path, shape: tuple[int, ...]) -> Path:
    zarr.create_array(str(path), shape=shape, dtype="uint8", chunks=(100,) * 3)
    return path


def measured(line: list[Any], cwd: Path | None = None, watch_memory: bool = True) -> Usage:
    """Run a command. Watching its memory takes some percent of a core."""
    samples, ended = [[0]], threading.Event()

    def watch() -> None:
        while watch_memory and not ended.wait(0.05):
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                samples.append([each.memory_info().rss for each in family])

    start, cpu_start = time.perf_counter(), cpu_seconds_of_children()
    process = psutil.Popen(list(map(str, line)), cwd=cwd, stdout=subprocess.DEVNULL)
    threading.Thread(target=watch, daemon=True).start()
    process.communicate()  # psutil's `wait` polls, which would round the time up
    seconds, cpu_seconds = time.perf_counter() - start, cpu_seconds_of_children() - cpu_start
    ended.set()
    if process.returncode:
        raise RuntimeError(f"{line} ended with {process.returncode}")
    own, child = max(sizes[0] for sizes in samples), max(max([0, *s[1:]]) for s in samples)
    return Usage(seconds, cpu_seconds, own, max(map(sum, samples)), child)


@contextlib.contextmanager
def waiting_scheduler(config: Path, command: list[Any] = COMMAND) -> Iterator[subprocess.Popen]:
    """Start a run whose workers come by hand, and yield its process once it serves blocks."""
    folder = RunFolder(config.parent / "run")
    by_hand = ["--set", "workers.launcher=none", "--set", "workers.host=127.0.0.1"]
    with subprocess.Popen([*command, "run", config, *by_hand], cwd=config.parent, **QUIET) as run:
        while not ((found := read_record(folder.server_file, Announcement)) and found.address):
            assert run.poll() is None
            time.sleep(0.05)
        yield run


def worker_seconds(config: Path, kind: str) -> list[dict[str, float]]:
    """Return the only worker's seconds by activity, at each event of this kind."""
    (journals,) = (config.parent / "run/journals").iterdir()
    events = (event for _, event in JournalReader(journals).news())
    return [event["seconds"] for event in events if event["kind"] == kind]


def working_seconds(config: Path) -> float:
    """Return the time from when the worker was ready until its last block was stored."""
    last = worker_seconds(config, "done")[-1]
    return sum(last.values()) - last["start-up"]
