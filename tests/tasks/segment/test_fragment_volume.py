"""`output.fragments`."""

import shutil

import numpy as np
import pytest
import zarr
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from tests.jobs import files_in, write_volume
from tests.tasks.segment import reference
from tests.tasks.segment.segmenting import BACKWARD, PLACEMENT, as_segment_job, blobs, rows_of, run


@pytest.fixture
def fragments(job):
    """Where the job writes them."""
    values = blobs((12, 30, 40), channels=3)
    as_segment_job(job, values, method="agglomerate", neighborhood=BACKWARD)
    job.settings["output"]["fragments"] = "out.zarr/fragments"
    return job.folder / "out.zarr/fragments"


def assert_right(job, fragments):
    array = zarr.open_array(fragments)
    np.testing.assert_array_equal(array[:], reference.fragments(job.raw, smooth=1))
    assert array.attrs["offset"] == PLACEMENT["offset"]
    assert array.attrs["blockpredict"]["complete"]


@pytest.mark.parametrize(
    "output", [{}, {"shard": True}, {"path": "precomputed://n", "shard": True}]
)
def test_the_graph_joins_them_into_the_objects(job, fragments, output):
    job.settings["output"] |= output | {"graph": "merges.csv"}
    job.settings["blocks"]["shape"] = [8, 16, 16]
    run(job)
    assert_right(job, fragments)
    assert job.cli("verify", "--all").code == 0

    numbers, rows = job.stored(fragments), rows_of(job.folder / "merges.csv")
    u, v = np.array([(int(r["u"]), int(r["v"])) for r in rows if float(r["score"]) > 0.5]).T
    graph = coo_array((np.ones(len(u)), (u, v)), shape=(int(numbers.max()) + 1,) * 2)
    objects = connected_components(graph, directed=False)[1][numbers]
    np.testing.assert_array_equal(objects, reference.agglomerate(job.raw, 127.5, smooth=1))


def test_a_finished_job_gains_them_and_they_follow_it(job, fragments):
    run(job, "--set", "output.fragments=null")
    run(job)
    assert_right(job, fragments)

    shutil.rmtree(fragments / "0")
    assert not job.status()["complete"]
    run(job)
    assert_right(job, fragments)

    job.raw[:, :4, :8, :8] //= 2
    zarr.open_array(job.input)[:] = job.raw
    run(job, "--redo", "changed", "--set", "output.fragments=out.zarr/elsewhere")
    run(job)
    assert_right(job, fragments)

    job.settings["segment"]["threshold"] = 0.6
    run(job, "--overwrite")
    assert_right(job, fragments)


def test_other_data_is_never_replaced(job, fragments):
    write_volume(fragments, np.ones((4, 4, 4), np.uint8))
    before = files_in(fragments)
    assert "holds other data" in job.cli("run", "--serial", "--overwrite").err
    assert files_in(fragments) == before


def test_only_a_later_config_may_read_them(job, fragments):
    first = {key: job.settings.pop(key) for key in ("segment", "input", "output")}
    second = {"segment": {"method": "labels"}, "input": str(fragments), "output": "sizes.csv"}
    job.settings["steps"] = {"first": first, "second": second}
    assert "config of its own" in job.cli("plan").err
    for step in (first, second):
        job.settings["steps"] = {"only": step}
        run(job)
    assert len(rows_of(job.folder / "sizes.csv")) == job.stored(fragments).max()
