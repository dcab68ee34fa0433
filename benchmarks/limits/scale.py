"""Measures how blockpredict scales to many voxels and many workers."""

import dataclasses
import itertools
import os
import threading
import time
from pathlib import Path

from benchmarks.jobs import SMALL
from benchmarks.limits.commands import (
    COMMAND,
    FREE_MODEL,
    Rows,
    empty_volume,
    measured,
    waiting_scheduler,
    write_config,
)
from benchmarks.materials import materials_of, volume_of
from blockpredict.blockserver.client import take_blocks
from blockpredict.runfolder.folder import Announcement, RunFolder
from blockpredict.runfolder.journal import Journal
from blockpredict.storage.records import read_record
from blockpredict.tools import demo

_CLIENTS, _BLOCKS_EACH = 256, 20
_COUNTS = {"voxels": 8**3, "clipped0": 0}


def ten_times_the_volume(folder: Path) -> Rows:
    files = Path(demo.__file__).parent
    model = {"factory": f"{files / 'unet.py'}:UNet", "weights": files / "unet.safetensors"}
    usages = []
    for depth in (256, 2560):
        volume = volume_of((depth, 384, 384))
        job = {
            "model": model | {"activation": "sigmoid"},
            "input": volume,
            "blocks": {"shape": [128, 192, 192]},
        }
        usages.append(measured([*COMMAND, "run", write_config(folder / str(depth), **job)]))
    small, large = usages
    yield (
        "Ten times the volume, in blocks of one shape",
        f"{large.seconds / small.seconds:.1f} times the time, "
        f"{large.child_bytes / small.child_bytes:.2f} times a worker's peak memory",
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
    config, run_folder = write_config(folder, **job), RunFolder(folder / "run")
    with waiting_scheduler(config) as scheduler:
        found = read_record(run_folder.server_file, Announcement)

        def simulate(name: str) -> None:
            journal = Journal(run_folder.journals(found.session), name)

            def do(index: int) -> bool:
                journal.write({"kind": "taken", "job": 0, "stage": "s0", "index": index})
                time.sleep(1)
                journal.write(
                    {"kind": "done", "job": 0, "stage": "s0", "index": index, "counts": _COUNTS}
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
