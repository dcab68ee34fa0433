"""The merge in bounded memory, on long neurites. It runs the whole command, with one worker.

`large` takes about five minutes on two cores, and the others under two.
"""

import argparse
import filecmp
import math
import sys
import tempfile
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from benchmarks import report
from benchmarks.environments import RELEASE, WORK_FOLDER, release_python, set_up
from benchmarks.limits.commands import COMMAND, Rows, Usage, measured, write_config
from benchmarks.measuring import largest_difference
from benchmarks.neurons.tissue import SEGMENT, SIDE, pattern, write_volume
from blockpredict.tasks.segment.block_files import StoredTables
from blockpredict.tasks.segment.contacts import BYTES_PER_CONTACT
from blockpredict.tasks.segment.methods.agglomerate.merge_tree import open_contacts

Counts = tuple[int, int, int]  # of the pattern, along z, y and x
_SIZES: list[Counts] = [(2, 2, 3), (3, 3, 4), (4, 5, 6)]
_BYTES_PER_VOXEL = 64e9 / 1e12  # as for a teravoxel in 64 GB


def _segment(folder: Path, source: Path, memory: float | None, **more: Any) -> Usage:
    segment = SEGMENT | ({"memory": f"{memory / 1024:.0f}kB"} if memory else {})
    config = write_config(folder, input=source, segment=segment, **{"output": "out.zarr"} | more)
    return measured([*COMMAND, "run", config])


def _bands(folder: Path) -> int:
    """Return the number of files of merges, which is that of the bands if those are small."""
    return len(list(folder.glob("run/pieces/*/tree/*.zip"))) - 1


def _merge_seconds(folder: Path) -> float:
    """Return the time from the last block's fragments until the merge was stored."""
    begin, end = (
        max(file.stat().st_mtime for file in folder.glob(pattern))
        for pattern in ("run/pieces/*/[0-9]*/*.zip", "run/run-*/merge.zip")
    )
    return end - begin


def little_memory(folder: Path, affinities: np.ndarray, _: list[Counts]) -> Rows:
    source = write_volume(folder / "in.zarr", affinities, (2, 2, 2))
    output = {"path": "out.zarr", "table": "table.csv"}
    ample = _segment(folder / "ample", source, None, output=output)
    blocks = map(StoredTables, folder.glob("ample/run/pieces/*/0/*.zip"))
    contacts = sum(len(open_contacts(tables, Fraction(255, 4))) for tables in blocks)
    memory = contacts * BYTES_PER_CONTACT / 50
    little = _segment(folder / "little", source, memory, output=output)
    both = [folder / "ample", folder / "little"]
    if largest_difference(*(zarr.open_array(each / "out.zarr") for each in both)):
        raise RuntimeError("The labels differ.")
    if not filecmp.cmp(*(each / "table.csv" for each in both), shallow=False):
        raise RuntimeError("The tables differ.")
    yield (
        f"81 Mvoxel in {memory / 1e6:.1f} MB, 1/50 of what one band of all contacts needs",
        f"The same labels and table, from {_bands(folder / 'little')} bands, "
        f"in {little.seconds / ample.seconds:.2f} times the time ({little.seconds:.1f} s)",
    )


def large(folder: Path, affinities: np.ndarray, sizes: list[Counts]) -> Rows:
    """Merge three sizes, each with a teravoxel's memory for each voxel, and so with its bands."""
    voxels, blocks = [math.prod(each) * SIDE**3 for each in sizes], {"shape": [128, 256, 256]}
    seconds = []
    for number, (counts, size) in enumerate(zip(sizes, voxels, strict=True)):
        source = write_volume(folder / f"{number}.zarr", affinities, counts)
        usage = _segment(
            own := folder / str(number), source, size * _BYTES_PER_VOXEL, blocks=blocks
        )
        seconds.append(_merge_seconds(own))
        yield (
            f"The merge of {size / 1e6:,.0f} Mvoxel in {size * _BYTES_PER_VOXEL / 1e6:.1f} MB",
            f"{seconds[-1]:.1f} s of {usage.seconds:.0f} s, in {_bands(own)} bands",
        )
    power, _ = np.polyfit(np.log(voxels), np.log(seconds), 1)
    hours = [seconds[-1] * (1e12 / voxels[-1]) ** each / 3600 for each in (power, 1)]
    yield (
        "Extrapolated to a teravoxel in 64 GB",
        f"{hours[0]:.1f} h by their power law ({power:.2f}); {hours[1]:.1f} h in proportion",
    )
    small = _segment(
        folder / "small", folder / "0.zarr", voxels[-1] * _BYTES_PER_VOXEL, blocks=blocks
    )
    yield (
        f"The largest against the smallest, both in {voxels[-1] * _BYTES_PER_VOXEL / 1e6:.1f} MB",
        f"{usage.seconds / small.seconds:.1f} times the time, "
        f"{usage.child_bytes / small.child_bytes:.2f} times the worker's peak memory "
        f"({usage.child_bytes / 1e6:.0f} MB), "
        f"{usage.own_bytes / small.own_bytes:.2f} times the scheduler's",
    )


def against_the_release(folder: Path, affinities: np.ndarray, sizes: list[Counts]) -> Rows:
    cases: dict[str, tuple[np.ndarray, dict[str, Any]]] = {
        "components": (affinities[:1], {"threshold": 0.97}),
        "seeded": (
            np.stack([affinities[0], 255 - affinities[1]]),
            {"seed_below": 0.03, "steps": 4},
        ),
        "agglomerate": (affinities, SEGMENT | {"smooth": 1}),
    }
    for method, (values, settings) in cases.items():
        ratios = []
        for side in (1, 2):
            source = write_volume(folder / f"{method}{side}.zarr", values, (side,) * 3)
            seconds = []
            for python in (Path(sys.executable), release_python()):
                times = []
                for repeat in range(3 if side == 1 else 1):  # the first may compile
                    own = folder / f"{method}-{side}-{len(seconds)}-{repeat}"
                    segment = {"method": method} | settings
                    config = write_config(own, input=source, segment=segment, output="out.zarr")
                    line = [python, "-m", "blockpredict", "run", config]
                    times.append(measured(line, cwd=own, watch_memory=False).seconds)
                seconds.append(min(times))
            ratios.append(f"{seconds[0] / seconds[1]:.2f} ({seconds[0]:.1f} s)")
        yield (
            f"`{method}` on 10 and 81 Mvoxel, in times the time of {RELEASE}",
            " and ".join(ratios),
        )


MEASURES = {"memory": little_memory, "release": against_the_release, "large": large}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.neurons.merge", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--tiny", action="store_true", help="try `large` on 10 to 30 Mvoxel")
    options = parser.parse_args()
    set_up()
    print(f"Hardware: {report.hardware()}\n\n| Measure | Result |\n|---|---|", flush=True)
    affinities, sizes = pattern(), [(1, 1, n) for n in (1, 2, 3)] if options.tiny else _SIZES
    with tempfile.TemporaryDirectory(prefix="merge-", dir=WORK_FOLDER) as name:
        source = write_volume(Path(name, "in.zarr"), affinities, (1, 1, 1))
        _segment(Path(name, "compiling"), source, 1e6)
        for measure in options.only:
            for row in MEASURES[measure](Path(name, measure), affinities, sizes):
                print("| {} | {} |".format(*row), flush=True)


if __name__ == "__main__":
    main()
