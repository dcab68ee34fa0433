"""Finding the tile at which a peer is fastest.

Whole commands take too long to try many. So each candidate is first judged by its forward pass,
and only the best few are run in full.
"""

import functools
import itertools
import math
import sys

import psutil

from benchmarks.entries import TUNED, Script, Tiling
from benchmarks.jobs import Job, Shape, format_shape
from benchmarks.measuring import Runner
from blockpredict.machine.devices import usable_cores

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


def finalists(runner: Runner, name: str, parallel: int) -> list[Tiling]:
    job, estimates = runner.materials.job, {}
    for tiling in candidates(job, parallel):
        first, later = runner.time_passes(Script.of(job, name, "search", tiling))
        estimates[tiling] = first + later * (_rounds(job, tiling.tile, parallel) - 1)
        _note_time(f"{name}, passes alone", tiling, estimates[tiling])
    return sorted(estimates, key=estimates.__getitem__)[:_FINALISTS]


def search(runner: Runner, peers: list[str]) -> dict[str, Tiling]:
    job, found = runner.materials.job, {}
    finalists_of = functools.cache(functools.partial(finalists, runner))
    for peer in peers:
        if any(job.context):
            counts = {1, usable_cores()} if peer in ("dask", *TUNED) else {1}
            # The stock peers all have the same forward pass.
            tilings = [
                t for n in counts for t in finalists_of(peer if peer in TUNED else "dask", n)
            ]
        else:
            tilings = _windows(job)
        seconds = {}
        for tiling in tilings:
            seconds[tiling] = runner.run(Script.of(job, peer, "search", tiling)).seconds
            _note_time(peer, tiling, seconds[tiling])
        found[peer] = min(seconds, key=seconds.__getitem__)
    print(f"For best_tiles.py: {job.name!r}: {found}", file=sys.stderr)
    return found


def _windows(job: Job) -> list[Tiling]:
    """List MONAI's windows to try. They overlap, so a pass alone says little about them."""
    if job.window:
        return [Tiling(job.window, batch) for batch in (1, 2, 4)]
    cubes = [Tiling((edge,) * 3, batch) for edge, batch in ((96, 4), (160, 1), (256, 1))]
    return [*cubes, Tiling(job.shape)]


def _note_time(subject: str, tiling: Tiling, seconds: float) -> None:
    tiles = f"output {format_shape(tiling.tile)}, {tiling.parallel} at a time"
    print(f"{subject}, {tiles}: {seconds:.1f} s", file=sys.stderr)
