"""Measures what a volume costs when three quarters of it are one value, with no mask."""

import math
from pathlib import Path

import numpy as np
import zarr

from benchmarks.jobs import SMALL, Shape
from benchmarks.limits.commands import COMMAND, Rows, measured, working_seconds, write_config
from benchmarks.materials import CUBES, materials_of, volume_of

_BLANK = 100  # not the padding's value
_SQUARED_RADIUS = (3 / (16 * math.pi)) ** (2 / 3)  # of a ball that fills a quarter of a unit cube


def three_quarters_blank(folder: Path, shape: Shape = SMALL.shape) -> Rows:
    model, full = materials_of(SMALL).model, volume_of(shape)

    def seconds(name: str, volume: Path) -> float:
        config = write_config(folder / name, model=model, input=volume)
        measured([*COMMAND, "run", config])
        return working_seconds(config)

    seconds("warm-up", volume_of((100, 100, 100)))  # loads the libraries from disk
    whole, cells = seconds("full", full), zarr.open_array(full, mode="r")[:]
    z, y, x = np.ix_(*(np.linspace(-0.5, 0.5, n, dtype=np.float32) for n in shape))
    layouts = {
        "along z": z < -0.25,
        "along y": y > 0.25,
        "along x": x < -0.25,
        "around a ball": z**2 + y**2 + x**2 < _SQUARED_RADIUS,
    }
    for number, (name, inside) in enumerate(layouts.items()):
        volume = folder / f"{number}.zarr"
        zarr.create_array(str(volume), data=np.where(inside, cells, _BLANK), chunks=CUBES)
        yield (
            f"Time without start-up, with three quarters blank {name}, against none",
            f"{seconds(str(number), volume) / whole:.2f} times",
        )
