"""`method: labels` keeps the ids, and needs no copy of them for a table."""

import numpy as np
import pytest
import zarr

from tests.jobs import write_volume
from tests.tasks.segment.segmenting import PLACEMENT, as_segment_job, blobs, rows_of, run

IDS = np.array([0, 7, 2**64 - 1, 2**53 + 1, 2**53, 3], np.uint64)[
    blobs((8, 20, 20), levels=6) // 51
]


def assert_counted(table, labels):
    ids, counts = np.unique(labels[labels > 0], return_counts=True)
    found = [(int(row["id"]), int(row["voxels"])) for row in rows_of(table)]
    assert found == list(zip(ids.tolist(), counts.tolist(), strict=True))


@pytest.mark.parametrize("values", [IDS, IDS.astype(np.int16) & 255, IDS.astype("u1").astype("f4")])
def test_ids_are_kept_inside_the_roi_and_mask(job, values):
    as_segment_job(job, values, method="labels")
    inside = (blobs(values.shape, seed=1) > 100).astype(np.uint8)
    job.settings["mask"] = write_volume(job.folder / "mask.zarr", inside, **PLACEMENT)
    job.settings["roi"] = {"offset": [1, 2, 3], "shape": [7, 18, 17], "units": "voxels"}
    run(job)
    assert np.array_equal(job.stored(), (values.astype(np.uint64) * inside)[1:, 2:, 3:])


def test_a_table_alone_copies_nothing_and_follows_an_edit(job):
    as_segment_job(job, IDS, method="labels")
    job.settings["output"] = str(table := job.folder / "cells.csv")
    run(job)
    assert_counted(table, IDS)
    blocks = job.folder / "cells.csv.blockpredict"
    assert not job.stored(blocks).size and not list(blocks.glob("[0-9]*"))
    assert "already complete" in run(job).text
    assert job.cli("verify", "--all").code == 0
    zarr.open_array(job.input)[0, 0, :5] = 99
    assert "changed under 1 block(s)" in job.cli("run", "--serial").text
    run(job, "--redo", "changed")
    assert_counted(table, zarr.open_array(job.input)[...])


@pytest.mark.parametrize(
    ("values", "keys", "message"),
    [
        (IDS, {}, "id 18446744073709551615, too large for output.dtype uint32"),
        (IDS.astype(np.int32), {}, "value -1, but ids are whole numbers"),
        (np.full((2, 3, 4), 0.5), {}, "value 0.5, but ids are whole numbers"),
        (IDS, {"threshold": 0.2}, "`threshold`, which labels does not use"),
        (IDS, {"min_size": 2}, "keeps every object"),
    ],
)
def test_refusals(job, values, keys, message):
    as_segment_job(job, values, method="labels", **keys)
    job.settings["output"]["dtype"] = "uint32"
    assert message in " ".join(job.cli("run", "--serial").text.split())
