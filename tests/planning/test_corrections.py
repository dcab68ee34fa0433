"""A run that misread a file's metadata resumes if, and only if, its voxels are right."""

import json

import h5py
import numpy as np
import pytest

from blockpredict.errors import ResumeError
from blockpredict.formats import hdf5
from tests.jobs import write_volume
from tests.models.test_odd_nets import run_half


def mark_as_begun_earlier(job):
    file = job.run_folder / "plan.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"first_version": 2}))


@pytest.mark.parametrize("brightest", [32767, 32768])
def test_bigdataviewer_data_that_was_read_as_int16(job, monkeypatch, brightest):
    raw = job.raw.astype("uint16")
    raw[..., 0, 0, 0] = brightest
    with h5py.File(job.folder / "bdv.h5", "w") as file:
        file["t00000/s00/0/cells"] = raw.view("int16")
        file["s00/resolutions"] = np.ones((1, 3))
    job.settings["input"] = {"path": "bdv.h5/t00000/s00/0/cells", "normalize": "none"}
    monkeypatch.setattr(hdf5, "_as_bigdataviewer", lambda stored, *_: stored)
    run_half(job, monkeypatch)
    if brightest == 32767:
        assert job.run().computed == 10
        assert job.cli("verify").code == 0
    else:
        with pytest.raises(ResumeError, match=r"(?s)dtype was int16.*misread the file"):
            job.run()


def test_a_unit_that_was_not_read(job, monkeypatch):
    job.set_raw(job.raw, units=None)
    run_half(job, monkeypatch)
    mark_as_begun_earlier(job)
    job.set_raw(job.raw, units=["um"] * 3)
    assert job.run().computed == 10
    job.assert_exact()


def test_a_finished_run_with_such_a_unit_still_verifies(job):
    job.set_raw(job.raw, units=None)
    job.run()
    mark_as_begun_earlier(job)
    job.set_raw(job.raw, units=["um"] * 3)
    assert job.run().computed == 0
    assert job.cli("verify").code == 0


def test_a_unit_that_moves_the_mask_is_refused(job):
    mask = job.folder / "mask.zarr/mask"
    place = {"resolution": [2000] * 3, "offset": [0] * 3, "units": ["nm"] * 3}
    write_volume(mask, np.ones((2, 2, 2), "uint8"), **place)
    job.settings["mask"] = {"path": str(mask)}
    job.set_raw(job.raw, units=None)
    job.run()
    mark_as_begun_earlier(job)
    job.set_raw(job.raw, units=["um"] * 3)
    with pytest.raises(ResumeError, match="units was not set"):
        job.run()
