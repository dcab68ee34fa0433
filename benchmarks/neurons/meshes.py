"""Meshing in blocks, against each object of the whole volume with the same libraries and settings.

Both are whole commands in one process. Ours also makes the coarser levels, encodes and writes.
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
import zarr
from scipy import ndimage
from scipy.spatial import KDTree

from benchmarks import report
from benchmarks.contestants import whole_volume_meshes
from benchmarks.environments import WORK_FOLDER, set_up
from benchmarks.limits.commands import COMMAND, Usage, measured, write_config

_SIDE, _OBJECT_VOXELS = 100, 30**3


def _cells() -> np.ndarray:
    """Return a cube of Voronoi cells with wavy walls."""
    rng, shape = np.random.default_rng(0), (_SIDE,) * 3
    waves = ndimage.gaussian_filter(rng.standard_normal((3, *shape), np.float32), (0, 4, 4, 4))
    points = (np.indices(shape) + 2 * waves / waves.std()).reshape(3, -1).T
    centres = KDTree(rng.random((_SIDE**3 // _OBJECT_VOXELS, 3)) * _SIDE)
    return centres.query(points)[1].reshape(shape).astype(np.uint32) + 1


def _tiled(path: Path, pattern: np.ndarray, counts: tuple[int, ...], new_ids: bool) -> Path:
    shape = np.multiply(counts, _SIDE).tolist()
    array = zarr.create_array(str(path), shape=shape, dtype="uint32", chunks=pattern.shape)
    for number, tile in enumerate(itertools.product(*map(range, counts))):
        array.blocks[tile] = pattern + new_ids * number * pattern.max()
    return path


def _added_to_a_finished_job(source: Path) -> Usage:
    output = {"path": "out.zarr", "dtype": "uint32"}
    settings = {"segment": {"method": "labels"}, "blocks": {"shape": [128] * 3}}
    config = write_config(source.with_suffix(""), input=source, output=output, **settings)
    measured(line := [*COMMAND, "run", config, "--serial"])
    return measured([*line, "--set", f"output.meshes={config.parent / 'meshes'}"])


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.neurons.meshes", description=__doc__
    )
    parser.add_argument("--side", type=int, default=2, help="of the volume, in 100 voxels")
    parser.add_argument("--times", type=int, default=6, help="as long, for the larger volume")
    options = parser.parse_args()
    set_up()
    print(f"Hardware: {report.hardware()}\n\n| Measure | Result |\n|---|---|", flush=True)
    cells, side = _cells(), options.side
    foam = (ndimage.minimum_filter(cells, 4) != ndimage.maximum_filter(cells, 4)).astype(np.uint32)
    with tempfile.TemporaryDirectory(prefix="meshes-", dir=WORK_FOLDER) as name:
        for kind, pattern in (("small objects", cells), ("one object", foam)):
            one = _tiled(Path(name, f"{kind}.zarr"), pattern, (side,) * 3, pattern is cells)
            whole = measured([sys.executable, whole_volume_meshes.__file__, one])
            ours = _added_to_a_finished_job(one)
            print(
                f"| {side**3} Mvoxel of {kind}, against the whole volume "
                f"| {ours.seconds / whole.seconds:.2f} times the time ({ours.seconds:.1f} s; "
                f"{ours.cpu_seconds / whole.cpu_seconds:.2f} times the CPU's), "
                f"{ours.own_bytes / 1e6:.0f} MB against {whole.own_bytes / 1e6:.0f} |",
                flush=True,
            )
        longer = side, side, side * options.times
        large = _added_to_a_finished_job(_tiled(Path(name, "large.zarr"), foam, longer, False))
        print(
            f"| {options.times} times as much of that object "
            f"| {large.seconds / ours.seconds:.1f} times the time, "
            f"{large.own_bytes / ours.own_bytes:.2f} times the memory |"
        )


if __name__ == "__main__":
    main()
