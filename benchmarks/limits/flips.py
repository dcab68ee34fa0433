"""Measures what `model.flips` costs, in time and in reading."""

import math
import time
from pathlib import Path
from typing import Any
from unittest import mock

import blockpredict
from benchmarks.jobs import SMALL, Shape
from benchmarks.limits.commands import Rows, write_config
from benchmarks.materials import materials_of, volume_of
from blockpredict.engine.feeding import Feeder, RawInput


def four_against_one(folder: Path, shape: Shape = (260, 260, 260)) -> Rows:
    """Run both jobs in this process, since a shared start-up would flatter the ratio."""
    model, volume = materials_of(SMALL).model, volume_of(shape)
    _timed_run(folder / "warm-up", model, volume_of((64, 64, 64)))
    one, plain_voxels = _timed_run(folder / "one", model, volume)
    four, voxels = _timed_run(folder / "four", model | {"flips": ["y", "x"]}, volume)
    label = "Four mirrored passes against one"
    yield f"{label}: time", f"{four / one:.2f} times ({four:.1f} s and {one:.1f} s)"
    yield (
        f"{label}: input voxels read, with context",
        f"{voxels / plain_voxels:.2f} times ({voxels / math.prod(shape):.2f} of the volume)",
    )


def _timed_run(folder: Path, model: dict[str, Any], volume: Path) -> tuple[float, int]:
    """Return a job's seconds, and the input voxels that it read."""
    config, sizes, read = write_config(folder, model=model, input=volume), [], Feeder.read

    def counted(*given: Any) -> RawInput:
        raw = read(*given)
        sizes.append(raw.roi.size)
        return raw

    with mock.patch.object(Feeder, "read", counted):
        start = time.perf_counter()
        blockpredict.run(config, serial=True)
    return time.perf_counter() - start, sum(sizes)
