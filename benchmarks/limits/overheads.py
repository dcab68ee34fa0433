"""Measures the overheads that keep the device from useful work."""

import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import zarr

import blockpredict
from benchmarks import nets
from benchmarks.jobs import JOBS, SMALL
from benchmarks.limits.commands import (
    COMMAND,
    FREE_MODEL,
    QUIET,
    Rows,
    empty_volume,
    measured,
    worker_seconds,
    working_seconds,
    write_config,
)
from benchmarks.limits.slow_storage import slow_bucket
from benchmarks.materials import write_materials, write_volume
from blockpredict.tools import summary

_COPY = """
import sys, time, tensorstore as ts
source, like, target = ({"driver": "zarr", "kvstore": f"file://{path}"} for path in sys.argv[1:4])
start = time.perf_counter()
copy = ts.open(target, create=True, schema=ts.open(like).result().schema).result()
copy[0].write(ts.open(source).result()).result()
print(time.perf_counter() - start)
"""


def _small_job(folder: Path) -> dict[str, Any]:
    materials = write_materials(SMALL, folder)
    model = {"factory": f"{nets.__file__}:UNet", "weights": materials.weights}
    return {"model": model, "input": materials.volume}


def first_tile(folder: Path) -> Rows:
    job, times = _small_job(folder), []
    for attempt in range(3):
        config = write_config(folder / str(attempt), **job)
        start = time.perf_counter()
        with subprocess.Popen([*COMMAND, "run", config], **QUIET) as process:
            journals = config.parent / "run/journals"
            while not any('"taken"' in file.read_text() for file in journals.glob("*/*.jsonl")):
                assert process.poll() is None
                time.sleep(0.02)
            times.append(time.perf_counter() - start)
            process.terminate()
    yield "From the command until the worker has its first block", f"{np.median(times):.1f} s"


def device_share(folder: Path) -> Rows:
    job = _small_job(folder) | {"blocks": {"shape": [172, 172, 116]}}

    def share(config: Path) -> str:
        measured([*COMMAND, "run", config])
        first, *_, last, _ = worker_seconds(config, "done")
        computing = last["compute"] - first["compute"]
        return f"{computing / (sum(last.values()) - sum(first.values())):.1%}"

    label = "Share of steady-state time spent computing"
    yield label, share(write_config(folder / "disk", **job))
    with slow_bucket(job["input"].parent, delay=0.05) as bucket:
        output = {"path": f"{bucket}/out.zarr/prediction", "dtype": "uint8"}
        remote = job | {"input": f"{bucket}/input.zarr/raw", "output": output}
        yield (
            f"{label}, on S3 with 50 ms added to each request",
            share(write_config(folder / "s3", **remote)),
        )


def free_model(folder: Path) -> Rows:
    volume = folder / "input.zarr/raw"
    write_volume(volume, (1024, 1536, 1536))
    config = write_config(folder, model=FREE_MODEL, input=volume)
    ours = measured([*COMMAND, "run", config]).seconds
    paths = [volume, folder / "out.zarr/prediction", folder / "copy.zarr"]
    start = time.perf_counter()
    copying = float(subprocess.check_output([sys.executable, "-c", _COPY, *paths]))
    whole = time.perf_counter() - start
    label = "Speed of an identity model over a tensorstore copy, 2.4 GB"
    yield f"{label}: whole commands", f"{whole / ours:.0%} ({ours:.1f} s and {whole:.1f} s)"
    yield f"{label}: without start-up", f"{copying / working_seconds(config):.0%}"


def masked_share(folder: Path) -> Rows:
    job = _small_job(folder) | {"blocks": {"shape": [68, 68, 68]}}
    distance = np.linalg.norm(np.indices((85,) * 3) - 42, axis=0)
    mask = (distance <= np.quantile(distance, 0.1)).astype(np.uint8)
    zarr.create_array(str(folder / "mask.zarr"), data=mask, attributes={"voxel_size": [4] * 3})
    configs = (
        write_config(folder / "all", **job),
        write_config(folder / "ball", **job, mask=folder / "mask.zarr"),
    )
    plan = blockpredict.plan(configs[1])
    for config in configs:
        measured([*COMMAND, "run", config])
    share = working_seconds(configs[1]) / working_seconds(configs[0])
    blocks = 1 - plan.masked / plan.blocks
    yield (
        f"Time without start-up, with a ball of {mask.mean():.0%} of the volume as the mask",
        f"{share:.0%}, for {blocks:.0%} of the blocks",
    )


def useful_arithmetic(folder: Path) -> Rows:
    """Report the share of useful arithmetic from the plan, which needs no GPU."""
    volume = empty_volume(folder / "input.zarr", (4000, 20000, 20000))
    for name, job in JOBS.items():
        model = {
            "factory": f"{Path(__file__).with_name('constant_net.py')}:build",
            "args": job.net_args,
        }
        config = write_config(
            folder / name,
            model=model | {"precision": "bfloat16"},
            input=volume,
            workers={"launcher": "slurm", "count": 60},
        )
        shares = []
        for memory in (24, 80):
            with mock.patch.object(summary, "ASSUMED_GPU_BYTES", memory * 1e9):
                shares.append(f"{blockpredict.plan(config).useful_arithmetic:.0%} in {memory} GB")
        yield f"Useful arithmetic planned for the `{name}` net in bfloat16", ", ".join(shares)
