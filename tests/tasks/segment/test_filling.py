"""`segment.fill`. Its equality with one pass is in `test_equality.py`."""

import numpy as np

from tests.tasks.segment import reference
from tests.tasks.segment.segmenting import as_segment_job, blobs, expected, run

BOUNDARIES = {"method": "agglomerate", "boundaries": True, "threshold": 0.5}


def test_boundaries_are_filled_by_default_and_another_fill_is_a_change(job):
    values = blobs((12, 30, 40), levels=3)
    as_segment_job(job, values, **BOUNDARIES)
    run(job)
    assert job.stored().all()

    job.settings["segment"]["fill"] = 8
    run(job)
    job.settings["segment"]["fill"] = 0
    assert "segment.fill" in job.cli("run", "--serial").err
    run(job, "--overwrite")
    assert not job.stored().all()
    np.testing.assert_array_equal(job.stored(), expected(values, **BOUNDARIES, fill=0))

    del job.settings["segment"]["fill"]
    assert "segment.fill" in job.cli("run", "--serial").err


def test_objects_that_keep_to_their_sections_grow_only_there(job):
    values = blobs((4, 30, 40), levels=3)
    values[2] = 255
    as_segment_job(job, values, **BOUNDARIES, neighborhood=[[0, -1, 0], [0, 0, -1]], fill=0)
    job.settings["segment"]["per_section"] = True
    run(job)
    wanted = [reference.filled(section, 3, True) for section in job.stored()]

    job.settings["segment"]["fill"] = 3
    run(job, "--overwrite")

    np.testing.assert_array_equal(job.stored(), wanted)
    assert not job.stored()[2].any()
