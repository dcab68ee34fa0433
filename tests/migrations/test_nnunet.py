"""nnU-Net runs of version 2 go on only if their blocks are those that they would get now."""

import json
import shutil

import numpy as np
import pytest
import tifffile

import blockpredict
from blockpredict.errors import RefusedError
from tests.migrations.old_runs import STORED, as_begun_earlier
from tests.models.loaders.test_nnunet import OTHER, SPACING, set_up, write_input
from tests.models.loaders.test_nnunet_inputs import counted, use_nifti, with_border  # noqa: F401


def as_released(job, finished, **info):
    """Make the job's stored plan one that version 2 began."""
    file = job.output / ".blockpredict" / "plan.json"
    as_begun_earlier(job.run_folder, conditioning=None)
    plan = json.loads(file.read_text())
    plan["inputs"][0]["facts"] |= info
    file.write_text(json.dumps(plan))
    if not finished:
        attributes = job.output / ".zattrs"
        stored = json.loads(attributes.read_text())
        stored["blockpredict"]["complete"] = False
        attributes.write_text(json.dumps(stored))
        marks = next(job.output.glob(".blockpredict/run-*/s0.done"))
        marks.write_bytes(bytes(len(marks.read_bytes())))


def turned_scan(job):
    set_up(job, reader="NibabelIOWithReorient")
    use_nifti(job, job.raw[0], SPACING, "LPS")


def cavity(job):
    set_up(job, masked=True)
    job.raw[:, 3:6, 10:14, 12:20] = 0
    write_input(job)


@pytest.mark.parametrize(
    "prepare, info, cause",
    [
        (with_border, {}, "border of zeros"),
        (turned_scan, {}, "to RAS"),
        (cavity, {}, "enclosed zeros"),
        (lambda job: set_up(job, OTHER), {"shape": [5, 5, 5]}, "its spacing file"),
    ],
)
def test_an_affected_run_of_the_last_release_is_refused_unless_finished(job, prepare, info, cause):
    prepare(job)
    job.run()
    labels = job.stored()
    as_released(job, True, **info)
    assert blockpredict.run(job.config, serial=True).computed == 0
    as_released(job, False)
    with pytest.raises(RefusedError, match=f"{cause}.*--overwrite"):
        job.run()
    job.run(overwrite=True)
    np.testing.assert_array_equal(job.stored(), labels)


def test_a_run_of_the_last_release_did_not_read_the_spacing_file(job):
    set_up(job, reader="Tiff3DIO")
    file, metadata = job.folder / "cell_0000.tif", {"axes": "ZYX", "spacing": 2, "unit": "um"}
    tifffile.imwrite(file, job.raw[0], imagej=True, resolution=(1, 1), metadata=metadata)
    job.settings["input"] = str(file)
    job.run()
    (job.folder / "cell.json").write_text(json.dumps({"spacing": OTHER}))
    as_released(job, True)
    assert job.run().computed == 0
    as_released(job, False)
    with pytest.raises(RefusedError, match=r"its spacing file.*--overwrite"):
        job.run()


def test_a_run_of_the_last_release_resumes_with_the_units_that_it_now_needs(job):
    set_up(job, (8, 4, 4), shape=(4, 6, 7))
    job.settings["model"]["units"] = "um"
    job.run()
    as_released(job, False)
    file = job.output / ".blockpredict" / "plan.json"
    plan = json.loads(file.read_text())
    plan["config"]["model"]["units"] = None
    file.write_text(json.dumps(plan))
    assert job.run().computed


def test_an_unaffected_run_of_the_last_release_is_measured_once(tmp_path, counted):  # noqa: F811
    folder = shutil.copytree(STORED / "version-2-nnunet", tmp_path / "job")
    assert blockpredict.run(folder / "job.yaml", serial=True).computed == 2 and counted
    plan = json.loads((folder / "out.zarr/labels/.blockpredict/plan.json").read_text())
    assert plan["conditioning"]["shape"] == [4, 8, 32] and not plan["conditioning"]["extremes"]
