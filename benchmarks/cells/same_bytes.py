"""Whether blocks, workers and kills change the labels or the table of one stored prediction.

DATA has the images img2d.tif and img3d.tif, and the Cellpose file cellpose_nuclei.
"""

import argparse
import contextlib
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tifffile
import zarr

from benchmarks.environments import WORK_FOLDER, set_up
from benchmarks.limits.commands import COMMAND, QUIET, write_config
from blockpredict.runfolder.journal import JournalReader

# The image; keys of `model` and `segment`; two block shapes.
_CASES: dict[str, tuple[str, dict[str, Any], dict[str, Any], list[int], list[int]]] = {
    "2D": ("img2d.tif", {}, {}, [256, 256], [67, 151]),
    "3D by planes": ("img3d.tif", {"planes": ["yx", "zx", "zy"]}, {}, [16, 32, 32], [7, 23, 19]),
    "3D by stitching": ("img3d.tif", {}, {"stitch": 0.25}, [16, 32, 32], [7, 23, 19]),
}
_BLOCKS_BETWEEN_KILLS = 35


def run(config: Path, kills: bool = False) -> int:
    """Run a job to its end. Return how often it was killed, with all its processes."""
    count = 0
    while True:
        goal = _blocks_done(config) + _BLOCKS_BETWEEN_KILLS
        process = psutil.Popen([*COMMAND, "run", config], stdout=QUIET["stdout"])
        while kills and process.poll() is None and _blocks_done(config) < goal:
            time.sleep(0.02)
        if not kills or process.poll() is not None:
            if process.wait():
                raise subprocess.CalledProcessError(process.returncode, process.args)
            return count
        for each in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
        count += 1


def _blocks_done(config: Path) -> int:
    sessions = config.parent.glob("run/journals/*")
    return sum(e["kind"] == "done" for each in sessions for _, e in JournalReader(each).news())


def compare(folder: Path, data: Path, name: str) -> str:
    image, model, segment, even, odd = _CASES[name]
    shape = tifffile.imread(data / image).shape
    raw = {"path": data / image, "axes": "zyx"[-len(shape) :], "voxel_size": [1] * len(shape)}
    model = {"file": data / "cellpose_nuclei", **model}
    run(write_config(folder, model=model, input=raw, output="flows.zarr"))
    results, kills = [], 0
    for number, (block, count) in enumerate([(shape, 1), (even, 2), (odd, 2)]):
        config = write_config(
            own := folder / str(number),
            segment={"method": "flows", **segment},
            input=folder / "flows.zarr",
            output={"path": "cells.zarr", "table": {"path": "t.csv", "intensity": {"raw": raw}}},
            blocks={"shape": block},
            workers={"count": count, "host": "127.0.0.1"},
        )
        kills += run(config, kills=block is odd)
        labels = np.asarray(zarr.open_array(own / "cells.zarr")[:])
        results.append((labels.tobytes(), (own / "t.csv").read_bytes()))
    verdict = "The same bytes" if len(set(results)) == 1 else "DIFFERENT"
    ways = f"one block; {even} on 2 workers; {odd} on 2 workers, killed {kills} times"
    return f"{verdict}, of {labels.max()} cells: {ways}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cells.same_bytes", None, __doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("--only", nargs="+", choices=_CASES, default=list(_CASES))
    options = parser.parse_args()
    set_up()
    print("| Case | Labels and table |\n|---|---|", flush=True)
    for name in options.only:
        with tempfile.TemporaryDirectory(prefix="same-bytes-", dir=WORK_FOLDER) as folder:
            print(f"| {name} | {compare(Path(folder), options.data, name)} |", flush=True)


if __name__ == "__main__":
    main()
