"""The columns of a table, from its objects' pooled parts."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockpredict.plans import Plan
from blockpredict.tasks.segment.ranges import Rows
from blockpredict.tasks.segment.table.setting import STATISTICS, TableConfig


def table_rows(objects: Rows, plan: Plan, setting: TableConfig, time: int) -> Rows:
    """Return the rows that the user sees, in world units."""
    with np.errstate(invalid="ignore"):  # an image that covers none of an object gives NaN
        columns = dict(_columns(objects, plan, setting, time))
    rows = np.empty(len(objects), [(name, values.dtype) for name, values in columns.items()])
    for name, values in columns.items():
        rows[name] = values
    return rows


def _columns(
    objects: Rows, plan: Plan, setting: TableConfig, time: int
) -> Iterator[tuple[str, NDArray[Any]]]:
    def place(name: str, indices: NDArray[Any]) -> Iterator[tuple[str, NDArray[Any]]]:
        world = indices * plan.voxel_size + plan.offset
        return ((f"{name}_{'zyx'[axis]}", world[:, axis]) for axis in range(3 - plan.ndim, 3))

    voxels = objects["voxels"]
    if plan.time_points:
        yield "t", np.array(time)
    yield "id", objects["id"]
    yield "voxels", voxels
    yield "volume", voxels * math.prod(plan.voxel_size[-plan.ndim :])
    yield from place("centroid", objects["sums"] / voxels[:, np.newaxis] + 0.5)
    yield from place("begin", objects["begin"])
    yield from place("end", objects["end"])
    yield "units", np.array(plan.units or "")
    yield from place("point", objects["point"] + 0.5)
    for number, (name, volume) in enumerate(setting.intensity.items()):
        channels = objects[f"image{number}"].T
        for channel, moments in zip(volume.channels or range(len(channels)), channels, strict=True):
            own = f"{name}_c{channel}" if len(channels) > 1 else name
            yield from zip(
                (f"{own}_{end}" for end in STATISTICS), _statistics(moments), strict=True
            )
    for number, name in enumerate(setting.within):
        yield name, objects[f"atlas{number}"]
        yield f"{name}_share", objects[f"shared{number}"] / voxels


def _statistics(moments: Rows) -> Sequence[NDArray[np.float64]]:
    count = moments["count"]
    low, high = (np.where(count, moments[name], np.nan) for name in ("min", "max"))
    # Sums round, but one value throughout is its own mean.
    mean = np.where(low == high, low, moments["sum"] / count)
    return mean, np.where(low == high, 0, np.sqrt(moments["deviations"] / count)), low, high
