"""Segmenting in blocks, against tools that hold the whole volume."""

import itertools
import sys
from pathlib import Path

import numpy as np
import zarr
from scipy import ndimage
from scipy.spatial import KDTree

from benchmarks.contestants import whole_volume_labels
from benchmarks.environments import peer_python
from benchmarks.limits.commands import COMMAND, Rows, Usage, measured, write_config
from benchmarks.measuring import largest_difference
from blockpredict.tools.metrics import Overlaps

_THRESHOLDS = (0.3, 0.4, 0.5, 0.6, 0.7)
_BACKWARD = (-np.eye(3, dtype=int)).tolist()
_CELL_VOXELS = 40**3


def _tiled(path: Path, pattern: np.ndarray, counts: tuple[int, int, int]) -> Path:
    """Store a pattern, repeated along z, y and x."""
    sides = pattern.shape[-3:]
    shape = (*pattern.shape[:-3], *np.multiply(sides, counts).tolist())
    chunks = (*pattern.shape[:-3], *(side // 2 for side in sides))
    axes = list("czyx"[-len(shape) :])
    array = zarr.create_array(
        str(path), shape=shape, dtype="uint8", chunks=chunks, dimension_names=axes
    )
    for cell in itertools.product(*map(range, counts)):
        array[..., *(slice(n * s, (n + 1) * s) for n, s in zip(cell, sides, strict=True))] = pattern
    return path


def _blobs(side: int = 250) -> np.ndarray:
    """Return probabilities of blobs that fill about 7% of a cube, and go on across its faces."""
    noise = np.random.default_rng(0).standard_normal((side,) * 3, np.float32)
    field = ndimage.gaussian_filter(noise, 4, mode="wrap")
    return (255 / (1 + np.exp(6 - 4 * field / field.std()))).astype(np.uint8)


def _cells(seed: int, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return Voronoi cells with 0 between them, and their noisy, blurred affinities."""
    rng, shape = np.random.default_rng(seed), (side,) * 3
    centres = KDTree(rng.random((side**3 // _CELL_VOXELS, 3)) * side, boxsize=side)
    cells = (
        centres.query(np.indices(shape, np.float32).reshape(3, -1).T, workers=-1)[1].reshape(shape)
        + 1
    )
    cells *= ndimage.minimum_filter(cells, 2, mode="wrap") == ndimage.maximum_filter(
        cells, 2, mode="wrap"
    )
    affinities = []
    for axis in range(3):
        joined = ((cells == np.roll(cells, 1, axis)) & (cells != 0)).astype(np.float32)
        noise = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), 1.5, mode="wrap")
        logits = 8 * (ndimage.gaussian_filter(joined, 0.7, mode="wrap") - 0.6) + noise / noise.std()
        affinities.append((255 / (1 + np.exp(-logits))).astype(np.uint8))
    return cells, np.stack(affinities)


def _segmented(folder: Path, source: Path, dtype: str = "uint64", **segment: object) -> Usage:
    output = {"path": "out.zarr", "dtype": dtype}
    config = write_config(folder, segment=segment, input=source, output=output)
    return measured([*COMMAND, "run", config, "--overwrite"])


def _agglomerated(folder: Path, source: Path, threshold: float) -> Usage:
    return _segmented(
        folder, source, method="agglomerate", threshold=threshold, neighborhood=_BACKWARD
    )


def _total_voi(truth: np.ndarray, path: Path) -> float:
    overlaps = Overlaps()
    overlaps.add(Overlaps.count(truth.ravel(), zarr.open_array(path)[:].ravel()))
    return sum(overlaps.object_errors()[:2])


def components(folder: Path) -> Rows:
    pattern, settings = _blobs(), {"method": "components", "threshold": 0.5, "dtype": "uint32"}
    source = _tiled(folder / "large.zarr", pattern, (4, 4, 4))
    whole = measured(
        [sys.executable, whole_volume_labels.__file__, "components", source, folder / "whole"]
    )
    ours = _segmented(folder / "large", source, **settings)
    if largest_difference(
        *(zarr.open_array(folder / name) for name in ("whole", "large/out.zarr"))
    ):
        raise RuntimeError("The labels differ from those of scipy.ndimage.label.")
    yield (
        "`components` on 1 Gvoxel, against reading it all, `scipy.ndimage.label` and writing",
        f"{ours.seconds / whole.seconds:.2f} times the time ({ours.seconds:.1f} s), "
        f"{ours.all_bytes / whole.all_bytes:.2f} times the memory ({ours.all_bytes / 1e6:.0f} MB)",
    )
    one, ten = (
        _segmented(
            folder / str(n), _tiled(folder / f"{n}.zarr", pattern, (2 * n, 2, 2)), **settings
        )
        for n in (1, 10)
    )
    yield (
        "`components` on ten times 125 Mvoxel",
        f"{ten.seconds / one.seconds:.1f} times the time, "
        f"{ten.child_bytes / one.child_bytes:.2f} times a worker's memory",
    )


def agglomerate(folder: Path, side: int = 320) -> Rows:
    waterz = [peer_python("waterz"), whole_volume_labels.__file__, "waterz"]
    # Each side gets its best threshold on other cells than it is scored on.
    truth, affinities = _cells(1, 160)
    source, errors = _tiled(folder / "tuning.zarr", affinities, (1, 1, 1)), {}
    measured([*waterz, source, folder / "tuned", *_THRESHOLDS])
    their_best = min(_THRESHOLDS, key=lambda t: _total_voi(truth, folder / f"tuned/{t}"))
    for threshold in _THRESHOLDS:
        _agglomerated(folder / "tuning", source, threshold)
        errors[threshold] = _total_voi(truth, folder / "tuning/out.zarr")
    best = min(errors, key=errors.__getitem__)

    truth, affinities = _cells(2, side)
    source = _tiled(folder / "one.zarr", affinities, (1, 1, 1))
    theirs = measured([*waterz, source, folder / "theirs", their_best])
    one = _agglomerated(folder / "one", source, best)
    voi = [_total_voi(truth, folder / name) for name in ("one/out.zarr", f"theirs/{their_best}")]
    yield (
        f"`agglomerate` on {side}³, against lsd-style fragments and waterz",
        f"{theirs.seconds / one.seconds:.1f} times as fast ({one.seconds:.1f} s); "
        f"total VOI {voi[0]:.3f} against {voi[1]:.3f}",
    )
    ten = _agglomerated(folder / "ten", _tiled(folder / "ten.zarr", affinities, (5, 2, 1)), best)
    yield (
        "`agglomerate` on ten times that volume",
        f"{ten.seconds / one.seconds:.1f} times the time",
    )
    ratios = [
        _agglomerated(folder / name, folder / f"{name}.zarr", best + 0.05).seconds / first.seconds
        for name, first in (("one", one), ("ten", ten))
    ]
    yield (
        "Another threshold, against the first run",
        "{:.2f} and {:.2f} times the time, on those two".format(*ratios),
    )
