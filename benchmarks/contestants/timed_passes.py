"""Prints the seconds of a contestant's first pass over a tile, and of a later one."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.contestants.assignment import Assignment


def main(task: Assignment) -> None:
    executor = task.make_executor(at_once=task.parallel)
    tiles = np.random.default_rng(0).integers(0, 256, (task.parallel, *task.input_shape), np.uint8)
    times: list[float] = []
    with ThreadPoolExecutor(task.parallel) as pool:
        while sum(times[1:]) < 2:  # short passes are noisy
            start = time.perf_counter()
            list(pool.map(executor.predict, tiles))
            times.append(time.perf_counter() - start)
    print(times[0], min(times[1:]))


if __name__ == "__main__":
    main(Assignment.from_command_line())
