"""A time axis on its way from an input to the outputs, and keys that a started run may gain."""

import nibabel
import numpy as np
import pytest
import torch
import zarr

import blockpredict
from blockpredict.errors import ResumeError
from blockpredict.geometry.volume_info import TimeAxis
from tests.volumes.files import info_of, noise, refusal_of, write_sections, write_tiff, write_zarr

DATA = noise((5, 2, 16, 16), "uint8")


def net():
    return torch.nn.MaxPool3d(1)


def run(source, output, **more):
    job = {"model": {"factory": f"{__file__}:net"}, "input": source, "output": output, **more}
    blockpredict.run(job | {"workers": {"device": "cpu"}}, serial=True)


def imagej(folder):
    metadata = {"axes": "TZYX", "finterval": 2.5, "tunit": "min", "unit": "um", "spacing": 2}
    return write_tiff(folder, DATA, imagej=True, metadata=metadata)


def ome_tiff(folder):
    metadata = {"axes": "TZYX", "TimeIncrement": 2.5, "TimeIncrementUnit": "min"}
    return write_tiff(folder, DATA, "a.ome.tif", metadata=metadata)


def funlib(folder):
    units = ["minutes", "nm", "nm", "nm"]
    return write_zarr(
        folder, DATA, {"axis_names": list("tzyx"), "voxel_size": [2.5, 4, 4, 4], "units": units}
    )


@pytest.mark.parametrize("write", [imagej, ome_tiff, funlib])
def test_the_step_is_read_and_a_time_point_must_be_chosen(tmp_path, write):
    path = write(tmp_path)
    assert info_of(path, time=0).time_axis == TimeAxis(step=2.5, units="min")
    assert "has 5 time points. Set input.time" in refusal_of(path)


def test_the_step_of_nifti(tmp_path):
    image = nibabel.Nifti1Image(DATA.T, np.eye(4))
    image.header.set_zooms((1, 1, 1, 0.8))
    image.header.set_xyzt_units("mm", "sec")
    nibabel.save(image, path := tmp_path / "a.nii")
    assert info_of(path, time=0).time_axis == TimeAxis(step=0.8, units="s")


@pytest.mark.parametrize(
    ("time", "expected"),
    [
        ("all", TimeAxis(step=2.5, units="min")),
        ([1, 3], TimeAxis(start=2.5, step=5, units="min")),
        ([0, 1, 4], TimeAxis(times=(0, 2.5, 10), units="min")),
    ],
)
def test_times_reach_every_output_of_a_chain(tmp_path, time, expected):
    first = f"{tmp_path}/first.ome.zarr"
    run({"path": str(imagej(tmp_path)), "time": time}, {"path": first, "layout": "ome"})
    later = [f"{tmp_path}/second.zarr/a", f"{tmp_path}/second.ome.tif"]
    run({"path": first, "time": "all"}, later)
    for path in (first, *later):
        assert info_of(path, time=0).time_axis == expected
    image = zarr.open_group(first).attrs["multiscales"][0]
    scale, shift = image["datasets"][0]["coordinateTransformations"]
    assert (scale["scale"][0], shift["translation"][0]) == (expected.step, expected.start)
    assert image["axes"][0].get("unit") == (None if expected.times else "minute")


def test_a_run_may_gain_a_key_only_with_the_value_that_it_ran_with(tmp_path):
    path = str(write_sections(tmp_path, np.zeros((8, 8, 8), "uint8")))
    output = f"{tmp_path}/out.zarr/a"
    run(path, output)
    for other in ({"axes": "xyz"}, {"gaps": "zeros"}):
        with pytest.raises(ResumeError, match=f"input.{next(iter(other))} was not set"):
            run({"path": path, **other}, output)
    run({"path": path, "axes": "zyx", "gaps": "ignore", "time": 0, "channels": [0]}, output)


def test_a_run_that_had_its_sections_in_another_order_is_refused(tmp_path):
    blank = np.zeros((3, 8, 8), "uint8")  # so that no sample of the voxels tells
    path = write_sections(tmp_path, blank, numbers=[1, 2, 3])
    run(str(path), output := f"{tmp_path}/out.zarr/a")
    (path / "s2.tif").rename(path / "s0.tif")
    (path / "s3.tif").rename(path / "s-1.tif")
    with pytest.raises(ResumeError, match="order of sections was by name"):
        run(str(path), output)
