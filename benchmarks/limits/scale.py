"""Measures how blockpredict scales to many blocks, many voxels and many workers."""

import dataclasses
import itertools
import os
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import zarr

from benchmarks.jobs import SMALL
from benchmarks.limits.commands import (
    COMMAND,
    FREE_MODEL,
    QUIET,
    Rows,
    empty_volume,
    measured,
    write_config,
)
from benchmarks.materials import materials_of, volume_of
from blockpredict.blockserver.client import take_blocks
from blockpredict.runfolder.folder import Announcement, RunFolder
from blockpredict.runfolder.journal import Journal
from blockpredict.runfolder.stored_plan import read_plan
from blockpredict.storage.records import read_record
from blockpredict.tasks.task import record_of
from blockpredict.tools import demo

_CLIENTS, _BLOCKS_EACH = 256, 20
_BY_HAND = {"launcher": "none", "host": "127.0.0.1", "device": "cpu"}


def _announcement(folder: RunFolder, scheduler: subprocess.Popen[bytes]) -> Announcement:
    while not ((found := read_record(folder.server_file, Announcement)) and found.address):
        assert scheduler.poll() is None
        time.sleep(0.05)
    return found


def million_blocks(folder: Path) -> Rows:
    volume = empty_volume(folder / "input.zarr", (1000, 1000, 1000))
    job = {"model": FREE_MODEL, "input": volume, "blocks": {"shape": [10, 10, 10]}}
    config, run_folder = write_config(folder, **job, workers=_BY_HAND), RunFolder(folder / "run")
    usages = {"`plan`": measured([*COMMAND, "plan", config])}
    with subprocess.Popen([*COMMAND, "run", config], **QUIET) as scheduler:
        _announcement(run_folder, scheduler)
        scheduler.terminate()
    plan = read_plan(run_folder)
    assert plan and len(plan.grid()) == 10**6
    zarr.open_array(folder / "out.zarr/prediction")[0, 0, 0, 10] = 1  # or it counts as emptied
    done = np.ones(10**6, bool)
    done[[0, 500_000, -1]] = 0
    record_of(plan).of["s0"].set_done(done)
    usages["`status`"] = measured([*COMMAND, "status", config])
    usages["a resume with 3 left"] = measured([*COMMAND, "run", write_config(folder, **job)])
    for name, usage in usages.items():
        yield f"10⁶ blocks: {name}", f"{usage.seconds:.1f} s, {usage.own_bytes / 1e6:.0f} MB"


def ten_times_the_volume(folder: Path) -> Rows:
    files = Path(demo.__file__).parent
    model = {"factory": f"{files / 'unet.py'}:UNet", "weights": files / "unet.safetensors"}
    usages = []
    for depth in (256, 2560):
        volume = volume_of((depth, 384, 384))
        job = {"model": model, "input": volume, "blocks": {"shape": [128, 192, 192]}}
        usages.append(measured([*COMMAND, "run", write_config(folder / str(depth), **job)]))
    small, large = usages
    yield (
        "Ten times the volume, in blocks of one shape",
        f"{large.seconds / small.seconds:.1f} times the time, "
        f"{large.all_bytes / small.all_bytes:.2f} times the peak memory",
    )


def ten_times_the_block(folder: Path) -> Rows:
    peaks = {}
    for depth in (128, 1280, 12800):
        # With many outputs, a block that was held whole would stand out from torch's own memory.
        job = dataclasses.replace(SMALL, shape=(depth, 128, 128), outputs=13)
        materials, blocks = materials_of(job), {"shape": job.shape}
        settings = {"model": materials.model, "input": materials.volume, "blocks": blocks}
        config = write_config(folder / str(depth), **settings)
        peaks[depth] = measured([*COMMAND, "run", config]).child_bytes / 1e6
    for short, long in itertools.pairwise(peaks):
        yield (
            f"A worker's peak memory for a block of {long} sections, against {short}",
            f"{peaks[long] / peaks[short]:.2f} times ({peaks[long]:.0f} MB)",
        )


def many_workers(folder: Path) -> Rows:
    os.environ["TOKIO_WORKER_THREADS"] = "1"
    volume = empty_volume(folder / "input.zarr", (_BLOCKS_EACH * 8, _CLIENTS * 8, 8))
    job = {"model": FREE_MODEL, "input": volume, "blocks": {"shape": [8, 8, 8]}}
    config, run_folder = write_config(folder, **job, workers=_BY_HAND), RunFolder(folder / "run")
    with subprocess.Popen([*COMMAND, "run", config], **QUIET) as scheduler:
        found = _announcement(run_folder, scheduler)

        def simulate(name: str) -> None:
            journal = Journal(run_folder.journals(found.session), name)

            def do(index: int) -> bool:
                journal.write({"kind": "taken", "job": 0, "stage": "s0", "index": index})
                time.sleep(1)
                journal.write(
                    {"kind": "done", "job": 0, "stage": "s0", "index": index, "counts": {}}
                )
                return True

            assert found.address
            take_blocks(found.address, lambda: True, do)

        clients = [threading.Thread(target=simulate, args=(str(n),)) for n in range(_CLIENTS)]
        start = time.perf_counter()
        for client in clients:
            client.start()
        for client in clients:
            client.join()
        seconds = time.perf_counter() - start
    assert scheduler.returncode == 0
    yield f"{_CLIENTS} clients that sleep 1 s a block", f"{_BLOCKS_EACH / seconds:.1%} of ideal"
