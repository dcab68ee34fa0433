"""Measures the overheads that keep the device from useful work."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import zarr

import blockpredict
from benchmarks.jobs import JOBS, PRODUCTION, SMALL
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
from benchmarks.materials import CUBES, materials_of, volume_of
from benchmarks.measuring import largest_difference
from blockpredict.tasks.predict import summary

_COPY = """
import sys, time, tensorstore as ts
source, target = ({"driver": "zarr", "kvstore": f"file://{path}"} for path in sys.argv[1:3])
start = time.perf_counter()
copy = ts.open(target, create=True, schema=ts.open(source).result().schema).result()
copy.write(ts.open(source).result()).result()
print(time.perf_counter() - start)
"""
_LOAD = """
import json, runpy, sys, time, torch
model = json.loads(sys.argv[1])
state = torch.load(model["weights"])
print(time.time())
file, name = model["factory"].rsplit(":", 1)
runpy.run_path(file)[name](**model["args"]).load_state_dict(state)
print(time.time())
"""


def _small_job() -> dict[str, Any]:
    materials = materials_of(SMALL)
    return {"model": materials.model, "input": materials.volume}


def first_pass(folder: Path) -> Rows:
    for job in (SMALL, PRODUCTION):
        materials, times = materials_of(job), []
        settings = {"model": materials.model, "input": materials.volume}
        for attempt in range(3):
            start = time.time()
            ends = subprocess.check_output(
                [sys.executable, "-c", _LOAD, json.dumps(materials.model)]
            )
            config = write_config(folder / f"{job.name}-{attempt}", **settings)
            times.append(
                [*(float(end) - start for end in ends.split()), _until_first_block(config)]
            )
        read, built, ours = np.median(times, axis=0)
        yield (
            f"`{job.name}`: until the worker has its first block, against a script that imports "
            "torch and loads the checkpoint into the net",
            f"{ours / built:.2f} times ({ours:.1f} s and {built:.1f} s, "
            f"which is {read:.1f} s without building the net)",
        )


def _until_first_block(config: Path) -> float:
    start, journals = time.perf_counter(), config.parent / "run/journals"
    with subprocess.Popen([*COMMAND, "run", config], **QUIET) as process:
        while not any('"taken"' in file.read_text() for file in journals.glob("*/*.jsonl")):
            assert process.poll() is None
            time.sleep(0.02)
        seconds = time.perf_counter() - start
        process.terminate()
    return seconds


def device_share(folder: Path) -> Rows:
    job = _small_job() | {"blocks": {"shape": [172, 172, 116]}}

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
    volume = volume_of((1024, 1536, 1536))
    yield from _against_copy(folder, "an identity model", FREE_MODEL, volume)


def free_channels(folder: Path) -> Rows:
    factory = f"{Path(__file__).with_name('free_net.py')}:Fan"
    model = {"factory": factory, "args": {"channels": 13}}
    yield from _against_copy(folder, "a free 13-channel model", model, volume_of((256, 768, 768)))


def _against_copy(folder: Path, name: str, model: dict[str, Any], volume: Path) -> Rows:
    config, output = write_config(folder, model=model, input=volume), folder / "out.zarr/prediction"
    ours = measured([*COMMAND, "run", config]).seconds
    paths = [output, folder / "copy.zarr"]
    start = time.perf_counter()
    copying = float(subprocess.check_output([sys.executable, "-c", _COPY, *paths]))
    whole = time.perf_counter() - start
    gigabytes = zarr.open_array(output, mode="r").nbytes / 1e9
    label = f"Speed of {name} over a tensorstore copy of its {gigabytes:.1f} GB of output"
    yield f"{label}: whole commands", f"{whole / ours:.0%} ({ours:.1f} s and {whole:.1f} s)"
    yield f"{label}: without start-up", f"{copying / working_seconds(config):.0%}"


def by_section(folder: Path) -> Rows:
    shape, times = (96, 4096, 4096), []
    for name, chunks in {"cubes": CUBES, "sections": (1, *shape[1:])}.items():
        config = write_config(folder / name, model=FREE_MODEL, input=volume_of(shape, chunks))
        times.append(measured([*COMMAND, "run", config]).seconds)
    outputs = (folder / name / "out.zarr/prediction" for name in ("cubes", "sections"))
    if largest_difference(*(zarr.open_array(path, mode="r") for path in outputs)):
        raise RuntimeError("The outputs from cubes and from sections differ.")
    cubes, sections = times
    yield (
        "96x4096x4096 stored by section, against the same in cubes, with an identity model",
        f"{sections / cubes:.2f} times the time ({sections:.1f} s and {cubes:.1f} s)",
    )


def masked_share(folder: Path) -> Rows:
    job = _small_job() | {"blocks": {"shape": [68, 68, 68]}}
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
    for name in ("small", "production", "gpu"):
        job = JOBS[name]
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
