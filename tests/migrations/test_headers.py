"""A run that misread a file's metadata resumes if, and only if, its voxels are right."""

# ruff: noqa: F811 (an imported fixture)

import h5py
import numpy as np
import pytest
import zarr

from blockpredict.errors import ResumeError
from blockpredict.formats import hdf5
from blockpredict.formats.nifti import reading as nifti
from tests.jobs import write_volume
from tests.migrations.old_runs import as_begun_earlier
from tests.models.test_odd_nets import run_half
from tests.volumes.test_alignment import CROP, INSIDE, RAW, assert_masks, copy, scan  # noqa: F401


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
    as_begun_earlier(job.run_folder)
    if brightest == 32767:
        assert job.run().computed == 10
        assert job.cli("verify").code == 0
    else:
        with pytest.raises(ResumeError, match=r"(?s)dtype was int16.*misread it"):
            job.run()


def test_a_unit_that_was_not_read(job, monkeypatch):
    job.set_raw(job.raw, units=None)
    run_half(job, monkeypatch)
    as_begun_earlier(job.run_folder)
    job.set_raw(job.raw, units=["um"] * 3)
    assert job.run().computed == 10
    job.assert_exact()


def test_a_finished_run_with_such_a_unit_still_verifies(job):
    job.set_raw(job.raw, units=None)
    job.run()
    as_begun_earlier(job.run_folder)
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
    as_begun_earlier(job.run_folder)
    job.set_raw(job.raw, units=["um"] * 3)
    with pytest.raises(ResumeError, match="units was not set"):
        job.run()


def run_without_affines(job, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(nifti, "_affine", lambda *_: None)
        job.run()
    as_begun_earlier(job.run_folder)


def test_an_earlier_run_keeps_its_place_and_later_jobs_read_it(copy, monkeypatch):
    mask = scan(copy.folder / "body.nii", INSIDE)
    copy.settings["mask"] = mask
    copy.settings["roi"] = {"offset": [2, 0, 0], "shape": [4, 10, 12], "units": "voxels"}
    run_without_affines(copy, monkeypatch)
    assert copy.run().computed == copy.run().computed == copy.cli("verify", "--all").code == 0
    assert zarr.open_array(copy.output).attrs["offset"] == [5, 0, 0]
    del copy.settings["roi"]
    copy.settings |= {"input": str(copy.output), "output": "next.zarr/a"}
    copy.run()
    assert np.array_equal(copy.stored(copy.folder / "next.zarr/a")[0], (RAW * INSIDE)[2:])


def test_an_earlier_chain_with_a_roi_stays_complete(copy, monkeypatch):
    first = {name: copy.settings.pop(name) for name in ("model", "input", "output")}
    second = {"model": first["model"], "input": str(copy.output), "output": "next.zarr/a"}
    copy.settings |= {
        "roi": {"offset": [2, 1, 0], "shape": [4, 8, 12], "units": "voxels"},
        "mask": scan(copy.folder / "body.nii", INSIDE),
        "steps": {"first": first, "second": second},
    }
    with monkeypatch.context() as patch:
        patch.setattr(nifti, "_affine", lambda *_: None)
        copy.run()
    for file in copy.folder.rglob("plan.json"):
        as_begun_earlier(file.parent)
    (copy.folder / "ct.nii").touch()  # so that each step is planned again
    assert [result.computed for result in copy.run()] == [0, 0]


@pytest.mark.parametrize("change", [{"turn": [[0, -1], [1, 1], [2, 1]]}, {"crop": CROP}])
def test_an_earlier_run_that_misplaced_its_mask_is_refused(copy, monkeypatch, change):
    copy.settings["mask"] = {"path": scan(copy.folder / "body.nii", INSIDE, **change)}
    with monkeypatch.context() as patch:
        patch.setattr("blockpredict.volumes.sources.aligned", lambda volume, *_: volume)
        run_without_affines(copy, monkeypatch)
    with pytest.raises(ResumeError, match="--overwrite"):
        copy.run()
    assert_masks(copy, copy.folder / "body.nii")
