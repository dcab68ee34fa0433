"""Compares labels, time and peak memory with nnunetv2's predictor: `python -m benchmarks.nnunet`.

The first run installs nnunetv2 and trains a small net with it. Later runs use that again.
A row's agreement and speed are against the row above it.
"""

import argparse
import contextlib
import functools
import json
import math
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
import psutil
import zarr

import blockpredict
from benchmarks.environments import ROOT, WORK_FOLDER, peer_python, set_up
from benchmarks.nnunet import dataset
from blockpredict.geometry.receptive_field import AxisGeometry, AxisTiler

PEER = Path(__file__).with_name("peer.py")
# The configuration, the training steps, the patch's side and the first stage's features.
# torch's fallback for small convolutions slows nnunetv2 on `small`, so `wide` is the one to time.
_NETS = {
    "tiny": ("3d_fullres", 80, 24, 4),
    "tiny-2d": ("2d", 80, 32, 4),
    "small": ("3d_fullres", 150, 32, 16),
    "2d": ("2d", 150, 32, 16),
    "wide": ("3d_fullres", 30, 48, 32),
}
_LARGE = (4001, 4001, 4001)  # no multiple of a patch, which would put the windows on a grid
# The input's spacing. nnU-Net takes the nearest section where z is over 3 times as coarse.
_SPACINGS = {
    "same": dataset.SPACING,
    "finer": (1.2, 0.87, 0.87),
    "coarser": (1.9, 1.3, 1.3),
    "sections": (3.4, 0.9, 0.9),
}


@dataclass(frozen=True)
class Usage:
    """What a whole command took."""

    seconds: float
    cpu_seconds: float
    peak_bytes: int  # of all its processes together

    def __str__(self) -> str:
        return (
            f"{self.seconds:.1f} s ({self.cpu_seconds:.1f} of CPU), {self.peak_bytes / 1e6:.0f} MB"
        )


def measured(command: list[object], folder: Path) -> Usage:
    names = ("raw", "preprocessed", "results")
    environment = os.environ | {f"nnUNet_{name}": str(folder / name) for name in names}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    start, cpu_start, peak = time.perf_counter(), sum(os.times()[2:4]), 0
    with tempfile.TemporaryFile() as log:
        process = psutil.Popen(list(map(str, command)), env=environment, stdout=log, stderr=log)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in family))
                process.wait(0.25)  # listing processes takes CPU time from the contestant
        if process.returncode:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read().decode(errors='replace')[-3000:]}")
    return Usage(time.perf_counter() - start, sum(os.times()[2:4]) - cpu_start, peak)


def trained(net: str) -> Path:
    """Return a results folder, which nnunetv2 trains if it is missing."""
    folder, name = WORK_FOLDER / "nnunet" / net, "Dataset001_Cells"
    results = folder / "results" / name / f"nnUNetTrainer__nnUNetPlans__{_NETS[net][0]}"
    if not (results / "fold_0" / "checkpoint_final.pth").exists():
        print(f"Training {results}", file=sys.stderr)
        dataset.write_dataset(folder / "raw" / name)
        measured([peer_python("nnunetv2"), PEER, "train", *_NETS[net]], folder)
    return results


def config_for(model: Path, image: Path, **settings: object) -> dict[str, object]:
    output = image.with_name(f"{settings.get('statistics', 'tile')}.zarr") / "labels"
    return {"model": {"file": str(model), **settings}, "input": str(image), "output": str(output)}


def run_ours(
    model: Path, image: Path, mirrors: bool, **settings: object
) -> tuple[Usage, np.ndarray]:
    config = config_for(model, image, **settings, **{} if mirrors else {"flips": []})
    (path := image.with_suffix(".yaml")).write_text(json.dumps(config))
    usage = measured([sys.executable, "-m", "blockpredict", "run", "--serial", path], image.parent)
    return usage, zarr.open_array(config["output"], mode="r")[:]


def run_theirs(model: Path, image: Path, mirrors: bool) -> tuple[Usage, np.ndarray]:
    output = image.with_name(f"{image.stem}-labels.nii")
    command = [peer_python("nnunetv2"), PEER, "predict", model, image, output]
    usage = measured(command + ["--no-mirroring"] * (not mirrors), image.parent)
    return usage, np.asarray(nibabel.load(output).dataobj).T


def compare(model: Path, case: str, extent: list[float], mirrors: bool) -> None:
    """Print a row for each contestant, for a volume of this physical extent."""
    spacing = _SPACINGS[case]
    shape = [round(length / size) for length, size in zip(extent, spacing, strict=True)]
    voxels, truth = dataset.cells(shape, spacing, seed=100)
    with tempfile.TemporaryDirectory(dir=WORK_FOLDER) as folder:
        dataset.save(image := Path(folder, "image.nii"), voxels, spacing)
        before = None
        for name, run in _CONTESTANTS.items():
            usage, labels = run(model, image, mirrors)
            right = np.mean((labels == truth)[truth > 0])
            cells = [case, shape, "yes" if mirrors else "no", name, usage, f"{right:.1%}", "", ""]
            if before:
                same = np.mean((labels == before[1])[(labels > 0) | (before[1] > 0)])
                cells[-2:] = f"{same:.3%}", f"{before[0].seconds / usage.seconds:.2f}"
            print("|", " | ".join(map(str, cells)), "|", flush=True)
            before = usage, labels


def plan_large_volume(model: Path) -> None:
    """Print what a volume of many blocks adds, from its plans. Running it would take weeks."""
    with tempfile.TemporaryDirectory(dir=WORK_FOLDER) as folder:
        image, attributes = Path(folder, "image.zarr"), {"resolution": dataset.SPACING}
        zarr.create_array(image, shape=_LARGE, chunks=(128,) * 3, dtype="u1", attributes=attributes)
        tile, fixed = (
            blockpredict.plan(
                config_for(model, image, statistics=each) | {"workers": {"device": "cpu"}}
            )
            for each in ("tile", "fixed")
        )
    repeats = math.prod(map(_repeats, tile.tile_shape, tile.block_shape, _LARGE))
    print(
        f"\nAs planned for {list(_LARGE)}, in {tile.blocks} blocks: "
        f"{repeats:.2f} times the windows of one pass, and "
        f"{fixed.useful_arithmetic / tile.useful_arithmetic:.1f} times the arithmetic of `fixed`."
    )


def _repeats(patch: int, block: int, length: int) -> float:
    """Return the windows of all blocks along one axis, over those of one pass."""
    tiler = AxisTiler(AxisGeometry(min_size=patch, max_size=patch, spreads=True), length, 0.5)
    each = (tiler.spans(at, min(at + block, length), patch) for at in range(0, length, block))
    return sum(map(len, each)) / len(tiler.spans(0, length, patch))


# Each is compared with the one before it.
_CONTESTANTS = {
    "nnunetv2": run_theirs,
    "blockpredict": run_ours,
    "`statistics: fixed`": functools.partial(run_ours, statistics="fixed"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of: {', '.join(_SPACINGS)}, memory")
    parser.add_argument("--net", default="small", choices=_NETS)
    parser.add_argument("--side", type=int, default=80, help="of the volume, in the net's voxels")
    options = parser.parse_args()
    if unknown := set(options.parts) - {*_SPACINGS, "memory"}:
        parser.error(f"no such part: {', '.join(unknown)}")
    set_up()
    model, extent = trained(options.net), [options.side * n for n in dataset.SPACING]
    print("| Spacing | Shape | Mirrors | Contestant | Usage | Is right | Agreement | Speed |")
    print("|---" * 8 + "|")
    for part in options.parts or ["finer"]:
        if part == "memory":  # without mirroring, which takes 8 times as long in the same memory
            for factor in (1, 10):
                compare(model, "finer", [n * factor ** (1 / 3) for n in extent], mirrors=False)
        else:
            compare(model, part, extent, mirrors=True)
    plan_large_volume(model)


if __name__ == "__main__":
    main()
