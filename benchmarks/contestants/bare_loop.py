"""The loop that anyone writes first: read a tile, predict, write, repeat."""

import itertools

import numpy as np
import torch
import zarr

from benchmarks.contestants.assignment import Assignment


def main(task: Assignment) -> None:
    torch.backends.cudnn.benchmark = True
    executor = task.make_executor()
    volume = zarr.open_array(task.volume, mode="r")
    output = task.create_output(volume.shape)
    shape, tile, context = map(np.array, (volume.shape, task.tile, task.context))
    for corner in itertools.product(*map(range, [0, 0, 0], shape, tile)):
        begin, end = corner - context, corner + tile + context
        raw = volume[tuple(map(slice, np.maximum(begin, 0), np.minimum(end, shape)))]
        beyond = np.maximum([-begin, end - shape], 0).T
        values = executor.predict(np.pad(raw, beyond))
        kept = np.minimum(tile, shape - corner)
        output[:, *map(slice, corner, corner + kept)] = values[:, *map(slice, kept)]


if __name__ == "__main__":
    main(Assignment.from_command_line())
