"""An export whose blocks were deleted is complete for as long as nothing has changed."""

import json
import os
import shutil

import numpy as np
import pytest
import tifffile

from blockpredict.cli import invoke
from blockpredict.errors import OutputError, ResumeError
from tests.jobs import Job, files_in, noise, write_volume
from tests.outputs import models
from tests.outputs.shades import assert_close, shades, use

OUTPUTS = {"tiff": {"path": "a.tif"}, "precomputed": {"path": "precomputed://a", "levels": 2}}


def delete_blocks(job):
    folders = list(job.folder.glob("*.blockpredict"))
    assert folders
    for folder in folders:
        shutil.rmtree(folder)


def finish(job, output):
    job.set_raw(noise((6, 16, 32)), offset=[0, 0, 0])
    shutil.copy(models.__file__, job.folder)
    job.settings |= {
        "model": {"factory": "models.py:Shades"},
        "input": {"path": "raw.zarr/raw"},
        "output": output,
    }
    if "precomputed" in str(output):  # as earlier releases began one
        (job.folder / "a.precomputed.blockpredict").mkdir()
    job.run()
    delete_blocks(job)


def assert_complete(job):
    assert job.status()["complete"]
    assert json.loads(job.cli("plan", "--json").out)["complete"]
    assert job.cli("verify", "--all").code == 0
    assert job.run().computed == 0
    assert not list(job.folder.glob("*.blockpredict"))


@pytest.mark.parametrize("output", OUTPUTS.values(), ids=OUTPUTS)
def test_all_commands_agree_that_it_is_complete_in_a_copy_too(job, capsys, output):
    job = Job(job.folder / "first", capsys)
    finish(job, output | {"argmax": True})
    assert_complete(job)
    labels = shades(job.raw).argmax(0).astype(np.uint8)
    truth = write_volume(job.folder / "truth.zarr/t", labels, resolution=[40, 4, 4])
    assert json.loads(job.cli("score", "--truth", truth, "--json").out)["outputs"][0]["dice"] == 1
    copy = job.folder.with_name("copy")
    job.folder = shutil.copytree(job.folder, copy, copy_function=shutil.copy)
    shutil.rmtree(copy.with_name("first"))
    assert_complete(job)
    export = copy / output["path"].removeprefix("precomputed://")
    assert invoke(["verify", str(export), "--all"]) == 0


def edit_input(job):
    job.raw[5, 15, 31] += 1
    job.set_raw(job.raw, offset=[0, 0, 0])


def edit_setting(job):
    job.settings["input"]["normalize"] = "none"


def edit_model(job):
    file = job.folder / "models.py"
    file.write_text(file.read_text().replace("0.7", "0.75"))


def edit_export(job):
    file = next(job.folder.glob("a/s1/*"), job.folder / "a.tif")
    file.write_bytes(file.read_bytes()[:-4] + b"edit")
    os.utime(file, (1, 1))


@pytest.mark.parametrize("edit", [edit_input, edit_setting, edit_model, edit_export])
@pytest.mark.parametrize("output", OUTPUTS.values(), ids=OUTPUTS)
def test_after_an_edit_it_is_refused_until_it_is_replaced(job, output, edit):
    finish(job, output)
    edit(job)
    assert not job.status()["complete"]
    assert "--overwrite" in job.cli("status").text
    assert job.cli("verify", "--all").code != 0
    before = files_in(job.folder)
    for redo in ((), "changed"):
        with pytest.raises(ResumeError, match=r"(?s)blocks were deleted.*--overwrite"):
            job.run(redo=redo)
    assert files_in(job.folder) == before
    assert job.run(overwrite=True).computed > 2
    delete_blocks(job)
    assert job.status()["complete"]


def test_a_deleted_export_is_made_anew(job):
    finish(job, OUTPUTS["tiff"])
    (job.folder / "a.tif").unlink()
    assert not job.status()["started"]
    assert job.run().computed == 3


def test_without_a_record_it_is_refused(job):
    finish(job, OUTPUTS["tiff"])
    (next(job.folder.glob(".a.tif.*")) / "plan.json").write_text("")
    assert not job.status()["complete"]
    with pytest.raises(OutputError, match="--overwrite"):
        job.run()


def test_time_points_and_a_run_folder_elsewhere(job):
    job.set_raw(noise((2, 1, 6, 16, 32)))
    job.settings["input"] |= {"axes": "tczyx", "time": "all"}
    job.settings["run_dir"] = "run"
    use(job, path="a.tif")
    job.run()
    delete_blocks(job)
    assert_complete(job)


def test_beside_a_zarr_output_an_edit_makes_the_blocks_again(job):
    finish(job, [{"path": "out.zarr/a"}, {"path": "a.tif"}])
    assert_complete(job)
    edit_input(job)
    assert not job.status()["complete"]
    job.run(redo="changed")
    assert_close(tifffile.imread(job.folder / "a.tif"), shades(job.raw))


def test_of_many_jobs_overwrite_replaces_only_the_edited_one(job):
    crops = {name: noise((6, 16, 16), seed) for seed, name in enumerate("ab")}
    for name, crop in crops.items():
        write_volume(job.folder / f"{name}.zarr", crop)
    use(job, path="{name}.tif")
    job.settings |= {"for_each": {"name": list(crops)}, "input": "{name}.zarr"}
    job.run()
    delete_blocks(job)
    assert [each.computed for each in job.run()] == [0, 0]
    write_volume(job.folder / "b.zarr", crops["a"])
    assert job.cli("run", "--serial").code != 0
    assert [each.computed for each in job.run(overwrite=True)] == [0, 2]
    assert_close(tifffile.imread(job.folder / "b.tif"), shades(crops["a"]))
