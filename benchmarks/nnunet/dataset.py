"""Synthetic cells with membranes, as NIfTI files and as a dataset for nnU-Net."""

import json
from collections.abc import Sequence
from pathlib import Path

import nibabel
import numpy as np
import torch

SPACING = (1.5, 1.0, 1.0)  # of the training data, in z, y, x
_CELL = 10  # the distance between independent random values, in the units of the spacing
_CASES, _CASE_SHAPE = 5, (48, 64, 64)


def cells(
    shape: Sequence[int], spacing: Sequence[float], seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a noisy uint8 image, and its labels: 1 for a membrane and 2 inside it."""
    random = np.random.default_rng(seed)
    coarse = [round(n * size / _CELL) + 1 for n, size in zip(shape, spacing, strict=True)]
    knots = torch.from_numpy(random.standard_normal((1, 1, *coarse), np.float32))
    field = torch.nn.functional.interpolate(knots, tuple(shape), mode="trilinear")[0, 0].numpy()
    labels = np.digitize(field, [0.15, 0.5]).astype(np.uint8)
    image = np.float32([70, 170, 115])[labels] + 18 * random.standard_normal(shape, np.float32)
    return image.clip(1, 255).astype(np.uint8), labels


def save(path: Path, voxels: np.ndarray, spacing: Sequence[float]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(voxels.T, np.diag([*spacing[::-1], 1])), path)


def write_dataset(folder: Path) -> None:
    for case in range(_CASES):
        image, labels = cells(_CASE_SHAPE, SPACING, seed=case)
        save(folder / "imagesTr" / f"case{case}_0000.nii", image, SPACING)
        save(folder / "labelsTr" / f"case{case}.nii", labels, SPACING)
    description = {
        "channel_names": {"0": "cells"},
        "labels": {"background": 0, "membrane": 1, "inside": 2},
        "numTraining": _CASES,
        "file_ending": ".nii",
    }
    (folder / "dataset.json").write_text(json.dumps(description))
