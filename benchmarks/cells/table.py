"""A table with intensities against scikit-image's `regionprops`, and what a plain table costs.

All are whole commands in one process. Ours also finds a point in each object.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import zarr
from scipy import ndimage

from benchmarks import report
from benchmarks.contestants import regionprops
from benchmarks.environments import WORK_FOLDER, set_up
from benchmarks.limits.commands import COMMAND, Usage, measured, write_config

_SIDE = 128


def _volumes(folder: Path, tiles: tuple[int, ...]) -> tuple[Path, Path]:
    """Write blobs of some hundred voxels, and a noisy image of them."""
    rng = np.random.default_rng(0)
    field = ndimage.gaussian_filter(rng.standard_normal((_SIDE,) * 3, np.float32), 2, mode="wrap")
    field = np.tile(field / field.std(), tiles)
    image = (1000 + 100 * field + rng.integers(0, 9, field.shape, np.uint8)).astype(np.uint16)
    paths = folder / "labels.zarr", folder / "image.zarr"
    for path, values in zip(paths, (ndimage.label(field > 1.4)[0], image), strict=True):
        zarr.create_array(str(path), data=values, chunks=(64, _SIDE, _SIDE))
    return paths


def _run(folder: Path, **settings: object) -> Usage:
    return measured([*COMMAND, "run", write_config(folder, **settings), "--serial"])


def _largest_difference(ours: Path, theirs: Path) -> tuple[int, float]:
    """Return the number of objects, and the largest relative difference in any column."""
    own = np.loadtxt(ours, delimiter=",", skiprows=1, usecols=[0, 1, *range(3, 12), *range(16, 20)])
    own[:, 2:5] -= 0.5  # scikit-image counts from the first voxel's centre
    wanted = np.loadtxt(theirs, delimiter=",")
    return len(own), float((abs(own - wanted) / np.maximum(abs(wanted), 1)).max())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cells.table", description=__doc__)
    parser.add_argument("--tiles", type=int, nargs=3, default=(2, 4, 6), help="of 128 voxels")
    options = parser.parse_args()
    set_up()
    print(f"Hardware: {report.hardware()}\n\n| Measure | Result |\n|---|---|", flush=True)
    with tempfile.TemporaryDirectory(prefix="table-", dir=WORK_FOLDER) as name:
        folder = Path(name)
        labels, image = _volumes(folder, tuple(options.tiles))
        theirs = measured([sys.executable, regionprops.__file__, labels, image, folder / "sk.csv"])
        table = {"path": folder / "own.csv", "intensity": {"raw": image}}
        ours = _run(folder, segment={"method": "labels"}, input=labels, output={"table": table})
        count, difference = _largest_difference(folder / "own.csv", folder / "sk.csv")
        megavoxels = np.prod(options.tiles) * _SIDE**3 / 1e6
        print(
            f"| {count:,} objects in {megavoxels:.0f} Mvoxel, against `regionprops` "
            f"| {theirs.seconds / ours.seconds:.1f} times as fast ({ours.seconds:.1f} s; "
            f"{theirs.cpu_seconds / ours.cpu_seconds:.1f} times on the CPU), equal to "
            f"{difference:.0e}; "
            f"{ours.own_bytes / 1e6:.0f} MB against {theirs.own_bytes / 1e6:.0f} |",
            flush=True,
        )
        job = {"segment": {"method": "components", "threshold": 1144 / 65535}, "input": image}
        bare, plain = (
            _run(folder / name, **job, output={"path": "out.zarr", "table": path})
            for name, path in (("bare", None), ("plain", "objects.csv"))
        )
        print(
            f"| `components` with a plain table, against none | {plain.seconds / bare.seconds:.2f} "
            f"times the time ({plain.cpu_seconds / bare.cpu_seconds:.2f} times the CPU's) |"
        )


if __name__ == "__main__":
    main()
