"""dask's `map_overlap`, on its threaded scheduler, which opens no port."""

import dask.array as da
import numpy as np

from benchmarks.contestants.assignment import Assignment


def main(task: Assignment) -> None:
    executor = task.make_executor(at_once=task.parallel)
    volume = da.from_zarr(task.volume, chunks=tuple(task.tile))
    prediction = da.map_overlap(
        executor.predict,
        volume,
        depth=tuple(task.context),
        boundary=0,
        trim=False,  # valid convolutions have done that
        allow_rechunk=False,
        new_axis=0,
        chunks=((task.channels,), *volume.chunks),
        meta=np.empty((0, 0, 0, 0), np.uint8),
        name="predict",  # or dask would hash the weights to make one up
    )
    output = task.create_output(volume.shape)
    da.store(prediction, output, lock=False, scheduler="threads", num_workers=task.parallel)


if __name__ == "__main__":
    main(Assignment.from_command_line())
