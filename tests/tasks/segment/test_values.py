"""Input values that would give wrong objects are refused."""

import numpy as np
import pytest

from blockpredict.errors import BlockpredictError, ConfigError
from tests.jobs import write_volume
from tests.tasks.segment.segmenting import PLACEMENT, as_segment_job


@pytest.mark.parametrize("value", [7, -1, np.nan])
def test_a_boundary_that_is_no_probability_is_found_outside_the_sample(job, value, monkeypatch):
    monkeypatch.setattr("blockpredict.tasks.segment.input_sample.InputSample.boxes", lambda _: ())
    values = np.zeros((4, 8, 8), np.float32)
    values[3, 7, 7] = value
    as_segment_job(job, values, method="components", boundaries=True)
    with pytest.raises(BlockpredictError, match="needs 0 to 1"):
        job.run()
    inside = (values == 0).astype(np.uint8)
    job.settings["mask"] = write_volume(job.folder / "mask.zarr", inside, **PLACEMENT)
    np.testing.assert_array_equal(job.run(overwrite=True)[0].array[:], inside)


def test_zeros_and_ones_are_not_scaled_to_nothing(job):
    values = np.zeros((4, 8, 8), np.uint8)
    values[1:3, 2:5] = 1
    as_segment_job(job, values, method="components")
    with pytest.raises(ConfigError, match=r"input\.normalize: none"):
        job.run()
    job.settings["input"]["normalize"] = "none"
    np.testing.assert_array_equal(job.run()[0].array[:], values)
