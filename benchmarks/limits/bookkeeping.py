"""What planning, records and the search for changes cost, mostly against the last release."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from benchmarks.environments import RELEASE, release_python
from benchmarks.limits.commands import (
    FREE_MODEL,
    Rows,
    Usage,
    empty_volume,
    measured,
    waiting_scheduler,
    write_config,
)
from benchmarks.materials import volume_of
from blockpredict.jobs.expanding import load_jobs
from blockpredict.runfolder.block_record import counter_part, input_part
from blockpredict.runfolder.folder import RunFolder
from blockpredict.runfolder.stored_plan import read_plan
from blockpredict.tasks.task import record_of
from blockpredict.tools import demo
from blockpredict.tools.status import read_statuses

_OURS = "ours"
_MILLION = {"model": FREE_MODEL, "blocks": {"shape": [10, 10, 10]}}
_LEFT = [0, 500_000, 999_999]


def _commands() -> dict[str, list[Any]]:
    pythons = {_OURS: Path(sys.executable), RELEASE: release_python()}
    return {side: [python.with_name("blockpredict")] for side, python in pythons.items()}


def _compared(usages: dict[str, list[Usage]], with_memory: bool = False) -> str:
    """Compare the least of each side's figures."""

    def ratio(figure: Callable[[Usage], float], what: str, unit: str) -> str:
        ours, theirs = (min(map(figure, usages[side])) for side in (_OURS, RELEASE))
        return f"{ours / theirs:.2f} times the {what} ({ours:.3g} {unit})"

    parts = [ratio(lambda u: u.seconds, "time", "s"), ratio(lambda u: u.cpu_seconds, "CPU", "s")]
    if with_memory:
        parts.append(ratio(lambda u: u.own_bytes / 1e6, "memory", "MB"))
    return ", ".join(parts)


def small_commands(folder: Path, rounds: int = 4) -> Rows:
    """Run jobs that are so small that start-up and bookkeeping are nearly all of them."""
    files, raw = Path(demo.__file__).parent, volume_of((64, 96, 96))
    model = {"factory": f"{files}/unet.py:UNet", "weights": files / "unet.safetensors"}
    output = {"path": "out.zarr/prediction", "dtype": "uint8"}
    predict = {"model": model | {"activation": "sigmoid"}, "input": raw, "output": output}
    segment = {"segment": {"method": "components", "threshold": 0.5}, "output": "out.zarr/cells"}
    steps = {"predict": predict, "segment": segment | {"input": output["path"]}}
    jobs = {
        "prediction": predict,
        "segmentation": segment | {"input": raw},
        "chain": {"steps": steps, "output": None, "run_dir": None},
    }
    calls = {
        "`plan`": ("plan", "prediction"),
        "`run` of a prediction": ("run", "prediction"),
        "`status`": ("status", "prediction"),
        "`run` of a finished job": ("run", "prediction"),
        "`run` of a segmentation": ("run", "segmentation"),
        "`run` of a chain of the two": ("run", "chain"),
    }
    usages: dict[str, dict[str, list[Usage]]] = defaultdict(lambda: defaultdict(list))
    for attempt in range(rounds):  # the first also fills the caches of bytecode and kernels
        for label, (verb, job) in calls.items():
            for side, command in _commands().items():
                config = write_config(folder / f"{side}-{attempt}-{job}", **jobs[job])
                line = [*command, verb, config]
                usages[label][side].append(measured(line, config.parent, watch_memory=False))
    for label, each in usages.items():
        yield f"A small job: {label}, against {RELEASE}", _compared(each)


def million_blocks(folder: Path, rounds: int = 1) -> Rows:
    np.lib.format.open_memmap(file := folder / "input.npy", "w+", np.uint8, (1000,) * 3)
    trusted = empty_volume(folder / "input.zarr", (1000,) * 3)
    inputs = {
        "one file": {_OURS: file, RELEASE: file},
        "`assume_unchanged`": {
            _OURS: {"path": trusted, "assume_unchanged": True},
            RELEASE: trusted,
        },
    }
    plane = _plane_of_chunks(folder / "plane")
    for number, (kind, given) in enumerate(inputs.items()):
        usages: dict[str, dict[str, list[Usage]]] = defaultdict(lambda: defaultdict(list))
        for side, command in [*_commands().items()] * rounds:
            shutil.rmtree(own := folder / f"{number}-{side}", ignore_errors=True)
            config = write_config(own, **_MILLION, input=given[side])
            usages["`plan`"][side].append(measured([*command, "plan", config], own))
            with waiting_scheduler(config, command) as scheduler:
                scheduler.terminate()
            _link_planes(own / "out.zarr/prediction/0", plane, 100)
            _record_nearly_all(RunFolder(own / "run"), side)
            status = json.loads(subprocess.check_output([*command, "status", config, "--json"]))
            assert status["done"] == 10**6 - len(_LEFT), status  # or the resume would take hours
            for label, verb in (("`status`", "status"), ("a resume with 3 left", "run")):
                usages[label][side].append(measured([*command, verb, config], own))
        for label, each in usages.items():
            yield f"10⁶ blocks, {kind}: {label}, against {RELEASE}", _compared(each, True)


def _plane_of_chunks(path: Path) -> Path:
    """Write 100 folders, each with 100 files that hold a chunk of 10³."""
    layout = {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}}
    zarr.create_array(path / "one", data=np.ones((10,) * 3, np.uint8), **layout)
    chunk = (path / "one/0/0/0").read_bytes()
    for y in range(100):
        (row := path / f"all/{y}").mkdir(parents=True)
        for x in range(100):
            (row / str(x)).write_bytes(chunk)
    return path / "all"


def _link_planes(array: Path, plane: Path, count: int) -> None:
    """Give an array all its chunks. To a listing, links to one plane are as many files."""
    array.mkdir(exist_ok=True)
    shutil.copytree(plane, array / "0", copy_function=os.link)  # links alone look empty to some
    for z in range(1, count):
        (array / str(z)).symlink_to(plane)


def _record_nearly_all(folder: RunFolder, side: str) -> None:
    """Write the marks and the entries that workers would have left."""
    (state,), done = folder.path.glob("run-*"), np.ones(10**6, bool)
    done[_LEFT] = False
    (state / "s0.done").write_bytes(done.tobytes())
    if side == RELEASE:
        entries = np.zeros(done.sum(), [("stage", "<u4"), ("index", "<u4"), ("checksum", "<u8")])
        entries["index"] = np.flatnonzero(done)
        (state / "checksums").mkdir(exist_ok=True)
        entries.tofile(state / "checksums/cpu-all.bin")
        return
    plan = read_plan(folder)
    assert plan
    record = record_of(plan)
    counters = {counter_part(index): 0 for index in range(len(record.main.counters))}
    for part, value in ({0: 1, input_part(0): 1} | counters).items():
        record.of["s0"].add_column(done, part, value, plan.generation)


def search_for_changes(folder: Path, planes: int = 30, rounds: int = 3) -> Rows:
    """Time all that `status` does after its imports, since start-up would hide the search."""
    layout = {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}}
    volume, shape = folder / "input.zarr", (10 * planes, 1000, 1000)
    zarr.create_array(volume, shape=shape, dtype="uint8", chunks=(10,) * 3, **layout)
    _link_planes(volume, _plane_of_chunks(folder / "plane"), planes)
    config = write_config(folder, model=FREE_MODEL, input=volume)
    with waiting_scheduler(config) as scheduler:
        scheduler.terminate()

    def search() -> None:
        ((_, status),) = read_statuses(load_jobs(config))
        assert status.stages and not (status.changes or status.unchecked)

    seconds = defaultdict(list)
    for work in [search, lambda: _list_plainly(str(volume))] * rounds:
        start = time.process_time()
        work()
        seconds[work].append(time.process_time() - start)
    ours, plain = map(min, seconds.values())
    yield (
        f"The search for changes in {planes * 10_000:,} files, against `scandir` and `stat`",
        f"{ours / plain:.2f} times the CPU ({ours:.2f} s)",
    )


def _list_plainly(folder: str) -> None:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir():
                _list_plainly(entry.path)
            else:
                entry.stat()
