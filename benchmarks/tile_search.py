"""Finding the tile at which a peer is fastest.

Whole commands take too long to try many. So each candidate is first judged by its forward pass,
which is the same for every peer, and only the best few are run in full.
"""

import itertools
import math
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch

from benchmarks.entries import Script, Tiling
from benchmarks.jobs import Job, Shape, format_shape
from benchmarks.measuring import Runner
from benchmarks.nets import UNet

_FINALISTS = 3
_BYTES_PER_INPUT_VALUE = 24  # a generous peak for a pass, per voxel and top-level feature map
_SIZE_CLASSES_PER_DOUBLING = 2
_SMALLEST_SHARE = 1 / 3  # of the usual tile's input


def candidates(job: Job, parallel: int) -> list[Tiling]:
    """List tilings to try: for each class of size, the one that reads the least input."""
    most = psutil.virtual_memory().available * 0.75 / (_BYTES_PER_INPUT_VALUE * job.fmaps)
    least = _SMALLEST_SHARE * _voxels(job, job.usual_tile)
    edges = map(_equal_parts, job.shape, job.step, job.context)
    best: dict[int, Shape] = {}
    # Among equals the longest rows win, since convolutions run faster along them.
    for tile in sorted(itertools.product(*edges), key=lambda t: (_work(job, t, parallel), t)):
        if least <= _voxels(job, tile) <= most / parallel and job.tile_count(tile) >= parallel:
            best.setdefault(round(_SIZE_CLASSES_PER_DOUBLING * math.log2(_voxels(job, tile))), tile)
    return [Tiling(best[size], parallel) for size in sorted(best)]


def _equal_parts(size: int, step: int, context: int) -> set[int]:
    edges = {step * math.ceil(size / parts / step) for parts in range(1, 9)}
    # dask takes a chunk's context from its next neighbour alone.
    return {edge for edge in edges if (size % edge or edge) >= context} or {size}


def _voxels(job: Job, tile: Shape) -> int:
    return math.prod(job.input_shape(tile))


def _rounds(job: Job, tile: Shape, parallel: int) -> int:
    return math.ceil(job.tile_count(tile) / parallel)


def _work(job: Job, tile: Shape, parallel: int) -> int:
    return _voxels(job, tile) * _rounds(job, tile, parallel)


def finalists(job: Job, parallel: int) -> list[Tiling]:
    net = UNet(**job.net_args).eval()
    estimates = {}
    for tiling in candidates(job, parallel):
        seconds, cpu_seconds = _time_pass(net, job.input_shape(tiling.tile), parallel)
        rounds = _rounds(job, tiling.tile, parallel)
        estimates[tiling] = seconds * rounds
        _note_time("passes alone", tiling, seconds * rounds, cpu_seconds * rounds)
    return sorted(estimates, key=estimates.__getitem__)[:_FINALISTS]


def _time_pass(net: UNet, shape: Shape, parallel: int) -> tuple[float, float]:
    """Time a forward pass, and return its wall-clock and CPU seconds."""

    @torch.inference_mode()
    def forward(_: int) -> None:
        net(torch.rand(1, 1, *shape))

    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // parallel))
    times: list[tuple[float, float]] = []
    try:
        with ThreadPoolExecutor(parallel) as pool:
            while sum(seconds for seconds, _ in times) < 3:  # short passes are noisy
                start, cpu_start = time.perf_counter(), time.process_time()
                list(pool.map(forward, range(parallel)))
                times.append((time.perf_counter() - start, time.process_time() - cpu_start))
    finally:
        torch.set_num_threads(threads)
    return min(times)


def search(runner: Runner, peers: list[str]) -> dict[str, Tiling]:
    job = runner.materials.job
    serial = _windows(job) if peers == ["monai"] else finalists(job, parallel=1)
    found = {}
    for peer in peers:
        tilings = serial
        if peer == "dask" and torch.get_num_threads() > 1:
            tilings = serial + finalists(job, parallel=torch.get_num_threads())
        seconds = {}
        for tiling in tilings:
            result = runner.run(Script(peer, "search", tiling))
            seconds[tiling] = result.seconds
            _note_time(peer, tiling, result.seconds, result.cpu_seconds)
        found[peer] = min(seconds, key=seconds.__getitem__)
    print(f"For best_tiles.py: {job.name!r}: {found}", file=sys.stderr)
    return found


def _windows(job: Job) -> list[Tiling]:
    """List MONAI's windows to try. They overlap, so a pass alone says little about them."""
    cubes = [Tiling((edge,) * 3, batch) for edge, batch in ((96, 4), (160, 1), (256, 1))]
    return [*cubes, Tiling(job.shape)]


def _note_time(subject: str, tiling: Tiling, seconds: float, cpu_seconds: float) -> None:
    print(
        f"{subject}, output {format_shape(tiling.tile)}, {tiling.parallel} at a time: "
        f"{seconds:.1f} s, {cpu_seconds:.1f} s of CPU",
        file=sys.stderr,
    )
