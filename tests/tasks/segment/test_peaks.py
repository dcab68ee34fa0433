"""`method: peaks`, against its definition on the whole volume."""

import shutil

import numpy as np
import pytest

from tests.jobs import write_volume
from tests.tasks.segment.segmenting import PLACEMENT, as_segment_job, blobs, rows_of, run


def reference(values, chosen, radii):
    labels = np.zeros(values.shape, int)
    for voxel in np.argwhere(chosen):
        box = [
            range(max(v - r, 0), min(v + r + 1, n))
            for v, r, n in zip(voxel, radii, values.shape, strict=True)
        ]
        rivals = np.stack(np.meshgrid(*box, indexing="ij"), -1).reshape(-1, values.ndim)
        rivals = rivals[chosen[tuple(rivals.T)]]
        if (rivals[values[tuple(rivals.T)].argmax()] == voxel).all():
            labels[tuple(voxel)] = labels.max() + 1
    assert labels.max() > 3
    return labels


@pytest.mark.parametrize(
    ("shape", "block", "distance", "radii"),
    [
        ((7, 12, 14), [3, 5, 4], [1, 2, 3], (1, 2, 3)),
        ((7, 12, 14), [7, 12, 14], [2, 2], (0, 2, 2)),
        ((20, 24), [8, 7], 2, (2, 2)),
    ],
)
def test_ties_go_to_the_first_and_masked_voxels_hide_none(job, shape, block, distance, radii):
    values, inside = blobs(shape, levels=6), blobs(shape, seed=1) > 80
    as_segment_job(job, values, method="peaks", threshold=0.4, distance=distance)
    placement = {key: value[-len(shape) :] for key, value in PLACEMENT.items()}
    write_volume(job.input, values, **placement)
    job.settings["mask"] = write_volume(job.folder / "mask.zarr", inside.astype("u1"), **placement)
    job.settings["blocks"]["shape"] = block
    run(job)
    assert np.array_equal(job.stored(), reference(values, inside & (values > 102), radii))


def test_dark_spots_in_floats_with_nan(job):
    values = blobs((6, 12, 14), levels=6).astype(np.float32)
    values[::2, ::3, ::2] = np.nan
    as_segment_job(job, values, method="peaks")
    job.settings["input"]["normalize"] = {"from": [0, 255], "to": [1, 0]}
    run(job)
    assert np.array_equal(job.stored(), reference(-values, values < 127.5, (1, 1, 1)))


def test_a_table_alone(job):
    values = blobs((7, 20, 20))
    as_segment_job(job, values, method="peaks")
    table = job.settings["output"] = str(job.folder / "spots.csv")
    run(job)
    found = [[float(row[f"centroid_{a}"]) for a in "zyx"] for row in rows_of(job.folder / table)]
    voxels = np.argwhere(reference(values, values > 127, (1, 1, 1)))
    assert np.array_equal(found, (voxels + 0.5) * PLACEMENT["resolution"] + PLACEMENT["offset"])
    job.settings["output"] = {"table": table}
    assert "already complete" in run(job).text
    assert job.cli("verify", "--all").code == 0
    shutil.rmtree(f"{table}.blockpredict")
    assert "already complete" in run(job).text
    assert job.cli("verify", "--all").code == 0
    job.settings["output"]["path"] = "other.csv"
    assert "keep one" in job.cli("plan").text
