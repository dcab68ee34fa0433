"""A new format of outputs gets all that the others have."""

import shutil
from dataclasses import replace

import nibabel
import pytest

from blockpredict import tables
from blockpredict.cli import invoke
from blockpredict.errors import ConfigError, OutputError
from tests.outputs import models
from tests.outputs.shades import assert_close, shades, use


@pytest.fixture
def file(job, monkeypatch):
    row = replace(tables.FORMATS["nifti"], exporter="tests.formats.toy_nifti:NiftiExporter")
    monkeypatch.setitem(tables.FORMATS, "nifti", row)
    use(job, path="result.nii", channels=[1])
    return job.folder / "result.nii"


def voxels(file):
    return nibabel.load(file).get_fdata().T


def test_it_is_written_guarded_and_verified(job, file):
    assert "result.nii is written as NIfTI" in " ".join(job.cli("plan").text.split())
    assert job.run()[0].path == str(file)
    assert_close(voxels(file), shades(job.raw)[1])
    assert nibabel.load(file).header.get_zooms() == (4, 4, 40)
    assert [stage["name"] for stage in job.status()["stages"]] == ["s0", "nifti0"]
    file.write_bytes(b"theirs")
    with pytest.raises(OutputError, match="not the file that this run wrote"):
        job.run()
    file.unlink()
    assert job.run().computed == 1
    shutil.rmtree(f"{file}.blockpredict")
    assert job.run().computed == 0
    assert invoke(["verify", str(file), "--all"]) == 0


def test_its_own_refusal_comes_before_any_write(job, file):
    use(job, channels=[0, 1])
    with pytest.raises(ConfigError, match="one channel"):
        job.run()
    assert not list(job.folder.glob("result*"))


def test_it_ends_a_chain_and_follows_an_edit(job, file):
    first = {key: job.settings.pop(key) for key in ("input", "output")}
    first["output"]["path"] = "out.zarr/shade"
    inverse = {"factory": f"{models.__file__}:Inverse"}
    last = {"model": inverse, "input": "out.zarr/shade", "output": str(file)}
    job.settings["steps"] = {"one": first | {"model": job.settings.pop("model")}, "two": last}
    job.run()
    assert_close(voxels(file), job.raw / 255)
    job.raw[0, 0, :4] = 7
    job.set_raw(job.raw)
    assert [each.computed for each in job.run(redo="changed")] == [1, 2]
    assert_close(voxels(file), job.raw / 255)
