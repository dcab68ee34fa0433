"""Our cells against those of Cellpose 3's `eval`, and the time and memory of each.

DATA has the images img2d.tif and img3d.tif, and the Cellpose file cellpose_nuclei.
At the default side, `speed` and `tenfold` take minutes, and Cellpose many gigabytes.
"""

import argparse
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import zarr

from benchmarks import report
from benchmarks.environments import ROOT, WORK_FOLDER, peer_python, set_up
from benchmarks.limits.commands import COMMAND, Rows, Usage, measured

_MODEL, _IOU = "cellpose_nuclei", 0.8
# The image; our keys of `model` and `segment`; Cellpose's options.
_CASES: dict[str, tuple[str, dict[str, Any], dict[str, Any], dict[str, Any]]] = {
    "2D": ("img2d.tif", {}, {}, {}),
    "2D, diameter 20": ("img2d.tif", {"diameter": 20}, {}, {"diameter": 20}),
    "3D by planes": ("img3d.tif", {"planes": ["yx", "zx", "zy"]}, {}, {"do_3D": True}),
    "3D by stitching": ("img3d.tif", {}, {"stitch": 0.25}, {"stitch_threshold": 0.25}),
}


def ours(folder: Path, image: Path, model: dict[str, Any], segment: dict[str, Any]) -> Usage:
    """Run the whole command, from a TIFF to `ours.tif`."""
    folder.mkdir()
    axes = "zyx"[-tifffile.TiffFile(image).series[0].ndim :]
    raw = {"path": image, "axes": axes, "voxel_size": [1] * len(axes)}
    steps = {
        "flows": {"model": model, "input": raw, "output": "flows.zarr"},
        "cells": {
            "segment": {"method": "flows", **segment},
            "input": "flows.zarr",
            "output": "ours.tif",
        },
    }
    config = {"steps": steps, "workers": {"device": "cpu", "host": "127.0.0.1"}}
    (folder / "job.yaml").write_text(json.dumps(config, default=str))
    return measured([*COMMAND, "run", folder / "job.yaml"], ROOT)


def theirs(folder: Path, image: Path, model: Path, options: dict[str, Any], *flows: Path) -> Usage:
    script = ROOT / "benchmarks/contestants/cellpose_eval.py"
    arguments = model, image, folder / "theirs.tif", json.dumps(options), *flows
    return measured([peer_python("cellpose"), "-W", "ignore", script, *arguments], folder)


def matches(folder: Path) -> str:
    """Count the cells of the two results that match. Above an IoU of 0.5, none has two partners."""
    own, other = (tifffile.imread(folder / f"{name}.tif").ravel() for name in ("ours", "theirs"))
    sizes = [np.bincount(labels.astype(np.int64)) for labels in (own, other)]
    both = (own > 0) & (other > 0)
    pairs, shared = np.unique(own[both].astype(np.int64) << 32 | other[both], return_counts=True)
    unions = sizes[0][pairs >> 32] + sizes[1][pairs & 0xFFFFFFFF] - shared
    count, (found, wanted) = (
        (shared >= _IOU * unions).sum(),
        (np.count_nonzero(s[1:]) for s in sizes),
    )
    return f"{count} of Cellpose's {wanted} ({count / wanted:.1%}); we have {found}"


def agreement(folder: Path, data: Path, side: int) -> Rows:
    for number, (name, (image, model, segment, options)) in enumerate(_CASES.items()):
        own = folder / str(number)
        ours(own, data / image, {"file": data / _MODEL, **model}, segment)
        z_axis = {"z_axis": 0} if name.startswith("3D") else {}
        theirs(own, data / image, data / _MODEL, options | z_axis, own / "flows.npy")
        apart = np.abs(zarr.open_array(own / "flows.zarr")[:] - np.load(own / "flows.npy")).max()
        yield f"Cells that match, {name}", f"{matches(own)}. Flows differ by up to {apart:.1g}."


def tiled_up(folder: Path, data: Path, side: int) -> Path:
    """Write a square of the 2D image and its mirror images, so that no cell is cut off."""
    image, path = tifffile.imread(data / "img2d.tif")[:side, :side], folder / f"{side}.tif"
    tifffile.imwrite(path, np.pad(image, [(0, side - n) for n in image.shape], "symmetric"))
    return path


def speed(folder: Path, data: Path, side: int) -> Rows:
    image, own = tiled_up(folder, data, side), folder / "job"
    we, they = ours(own, image, {"file": data / _MODEL}, {}), theirs(own, image, data / _MODEL, {})
    yield f"{side} x {side}, Cellpose", _shown(they)
    times, share = they.seconds / we.seconds, we.all_bytes / they.all_bytes
    yield f"{side} x {side}, ours", f"{_shown(we)}: {times:.2f} times as fast, in {share:.0%}"
    yield "Cells that match there", matches(own)


def tenfold(folder: Path, data: Path, side: int) -> Rows:
    """Compare an image of that side with one of a tenth of its area."""
    sides, model = (round(side / math.sqrt(10)), side), {"file": data / _MODEL}
    small, large = (ours(folder / str(n), tiled_up(folder, data, n), model, {}) for n in sides)
    yield f"{sides[0]} x {sides[0]}", _shown(small)
    time, memory = large.seconds / small.seconds, large.all_bytes / small.all_bytes
    yield f"{side} x {side}", f"{_shown(large)}: {time:.1f} and {memory:.2f} times as much"


def _shown(usage: Usage) -> str:
    return f"{usage.seconds:.1f} s ({usage.cpu_seconds:.0f} of CPU), {usage.all_bytes / 1e9:.2f} GB"


def main() -> None:
    measures = {each.__name__: each for each in (agreement, speed, tenfold)}
    parser = argparse.ArgumentParser("python -m benchmarks.cells.against_cellpose", None, __doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("side", type=int, nargs="?", default=8192, help="of the tiled-up image")
    options = parser.parse_args()
    set_up()
    print(f"Hardware: {report.hardware()}\n\n| Measure | Result |\n|---|---|", flush=True)
    with tempfile.TemporaryDirectory(prefix="cellpose-", dir=WORK_FOLDER) as folder:
        for name, result in measures[options.measure](Path(folder), options.data, options.side):
            print(f"| {name} | {result} |", flush=True)


if __name__ == "__main__":
    main()
