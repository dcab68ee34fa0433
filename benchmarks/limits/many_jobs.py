"""What it costs to have many small jobs in one config."""

import shutil
from pathlib import Path

import numpy as np
import tifffile

from benchmarks.jobs import SMALL
from benchmarks.limits.commands import COMMAND, Rows, measured, write_config
from benchmarks.materials import materials_of, volume_of

BOX_FILTER = {"factory": "torch.nn:AvgPool3d", "args": {"kernel_size": 3, "stride": 1}}


def _add_files(folder: Path, numbers: range, shape: tuple[int, ...]) -> None:
    (folder / "crops").mkdir(parents=True, exist_ok=True)
    for number in numbers:
        raw = np.random.default_rng(number).integers(0, 256, shape, np.uint8)
        tifffile.imwrite(folder / f"crops/{number}.tif", raw, metadata={"axes": "ZYX"})


def _config(folder: Path, **settings: object) -> Path:
    job = {"model": BOX_FILTER, "input": "crops/{crop}.tif", "output": "out.zarr/{crop}"}
    return write_config(
        folder, **{"for_each": {"crop": "found"}, "run_dir": None, **job, **settings}
    )


def _single_job_seconds(folder: Path) -> float:
    _add_files(folder, range(1), (32, 64, 64))
    config = write_config(folder, model=BOX_FILTER, input="crops/0.tif")
    return measured([*COMMAND, "run", config], watch_memory=False).seconds


def small_files(folder: Path) -> Rows:
    one, seconds = _single_job_seconds(folder / "one"), {}
    for count in (20, 200):
        _add_files(folder / str(count), range(count), (32, 64, 64))
        line = [*COMMAND, "run", _config(folder / str(count))]
        seconds[count] = measured(line, watch_memory=False).seconds
    yield (
        "200 TIFF files of 32x64x64 and a box filter, against one",
        f"{seconds[200] / one:.1f} times the time",
    )
    yield "Ten times the jobs: 200 against 20", f"{seconds[200] / seconds[20]:.1f} times the time"


def small_volumes(folder: Path, count: int = 64) -> Rows:
    job = {"model": materials_of(SMALL).model, "blocks": {"shape": [128] * 3}}
    (folder / "parts").mkdir()
    for number in range(count):
        (folder / f"parts/{number}").symlink_to(volume_of((128,) * 3))
    whole = write_config(folder / "whole", input=volume_of((128 * count, 128, 128)), **job)
    output = {"path": "out.zarr/{crop}", "dtype": "uint8"}
    parts = _config(folder / "many", input=f"{folder}/parts/{{crop}}", output=output, **job)
    one, many = (measured([*COMMAND, "run", config]).seconds for config in (whole, parts))
    yield (
        f"{count} volumes of 128³, against the same blocks in one",
        f"{many / one:.2f} times the time",
    )


def ten_thousand_jobs(folder: Path, count: int = 10_000) -> Rows:
    one = _single_job_seconds(folder / "one")
    _add_files(folder, range(count), (4, 16, 16))
    config = _config(folder)
    measured([*COMMAND, "run", config])
    usages = {"`status`": measured([*COMMAND, "status", config])}
    for number in (0, count // 2, count - 1):
        shutil.rmtree(folder / f"out.zarr/{number}")
    usages["a `run` with 3 left"] = measured([*COMMAND, "run", config])
    for name, usage in usages.items():
        result = (
            f"{usage.seconds / one:.1f} times a single job's `run`, {usage.own_bytes / 1e6:.0f} MB"
        )
        yield f"{count:,} jobs: {name}", result
