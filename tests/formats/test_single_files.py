"""What is particular to `.npy`, MRC, NIfTI and Imaris files."""

from functools import partial

import h5py
import nibabel
import numpy as np
import pytest

from blockpredict.formats.nifti import reading as nifti
from tests.volumes.files import info_of, noise, placement_of, refusal_of, voxels_of
from tests.volumes.single_files import (
    write_bigdataviewer,
    write_imaris,
    write_mrc,
    write_nifti,
    write_npy,
)

DATA = noise((5, 7, 9))
ORIGIN = (0, 0, 0)


def test_npy_never_unpickles(tmp_path):
    assert "Python objects" in refusal_of(write_npy(tmp_path, np.array([[{}]])))


@pytest.mark.parametrize("write", [write_npy, write_mrc, write_nifti, write_imaris])
def test_a_wrong_path_inside_the_file_and_a_short_file_are_refused(tmp_path, write):
    path = write(tmp_path, DATA)
    assert "does not exist" in refusal_of(path / "2")
    path.write_bytes(path.read_bytes()[:-10])
    assert "can't be opened" in refusal_of(path)


@pytest.mark.parametrize("write", [write_npy, write_mrc, write_nifti])
def test_a_2d_image(tmp_path, write):
    path = write(tmp_path, DATA[0])
    assert info_of(path).ndim == 2 and np.array_equal(voxels_of(path)[0, 0], DATA[0])


def test_mrc_voxel_size_and_axis_order(tmp_path):
    size = (13.5, 4.25, 2.1)
    assert placement_of(write_mrc(tmp_path, DATA, size)) == (size, ORIGIN, "angstrom")
    assert placement_of(write_mrc(tmp_path, DATA)) == ((1, 1, 1), ORIGIN, None)
    turned = write_mrc(tmp_path, DATA, size, mapc=2, mapr=3, maps=1)  # stored as x, z, y
    assert np.array_equal(voxels_of(turned)[0], DATA.transpose(1, 2, 0))
    assert info_of(turned).voxel_size == size


@pytest.mark.parametrize(
    ("header", "imod_flags", "dtype"),
    [
        ({}, None, "int8"),
        ({"nversion": 0, "dmin": 0, "dmax": 254}, None, "uint8"),
        ({"nversion": 0}, 0, "uint8"),
        ({"nversion": 0}, 1, "int8"),
    ],
)
def test_mrc_bytes_are_signed_or_not(tmp_path, header, imod_flags, dtype):
    data = noise((5, 7, 9), "uint8")
    path = write_mrc(tmp_path, data.view("int8"), **header)
    if imod_flags is not None:
        with path.open("r+b") as stream:
            stream.seek(152)
            stream.write(b"IMOD" + imod_flags.to_bytes(4, "little"))
    assert np.array_equal(voxels_of(path)[0], data.view(dtype))


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_nifti_voxel_size_scaling_and_time(tmp_path, name):
    path = write_nifti(tmp_path, noise((2, 5, 7, 9)), name, (2.5, 0.7, 0.3), (0.5, -1024))
    assert placement_of(path, time=0) == ((2.5, 0.7, 0.3), (-1.25, -0.35, -0.15), "um")
    expected = nibabel.load(path).get_fdata().T[1]
    assert expected.max() < 0 and np.array_equal(voxels_of(path, time=1)[0], expected)


def test_a_large_gzipped_nifti_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(nifti, "_MOST_UNPACKED_BYTES", DATA.nbytes - 1)
    assert "gunzip" in refusal_of(write_nifti(tmp_path, DATA, "a.nii.gz"))


def test_imaris_times_channels_and_levels(tmp_path):
    data = noise((2, 11, 5, 7, 9))
    path = write_imaris(tmp_path, data, extent=(10, 2.1, 0.9))
    assert placement_of(path, time=0) == ((2, 0.3, 0.1), ORIGIN, "um")
    assert np.array_equal(voxels_of(path, time=1), data[1])
    assert placement_of(path / "1", time=0) == ((2, 0.6, 0.2), ORIGIN, "um")
    assert np.array_equal(
        voxels_of(path / "1", time=0, channels=[10])[0], data[0, 10, :, 1::2, 1::2]
    )


@pytest.mark.parametrize("write", [partial(write_imaris, extent=(5, 8, 10)), write_bigdataviewer])
def test_the_level_of_the_models_voxel_size_is_read(job, write):
    job.settings |= {
        "model": {"factory": "torch.nn:Identity", "voxel_size": [1, 2, 2]},
        "blocks": {},
    }
    data = noise((5, 8, 10))
    job.settings["input"] = {"path": str(write(job.folder, data)), "normalize": "none"}
    job.run()
    assert np.array_equal(job.stored()[0], data[:, 1::2, 1::2])


def test_imaris_time_stamps_and_several_images(tmp_path):
    data = noise((3, 1, 5, 7, 9))
    with h5py.File(path := write_imaris(tmp_path, data), "r+") as file:
        stamps = file.create_group("DataSetInfo/TimeInfo").attrs
        for number, time in enumerate(("00:00.000", "01:30.200", "03:00.000"), 1):
            stamps[f"TimePoint{number}"] = f"2024-01-31 09:{time}"
        file.copy("DataSet", "DataSet1")
        file["DataSet1/ResolutionLevel 0/TimePoint 0/Channel 0/Data"][...] = 7
    assert "Add one of these to the path: DataSet, DataSet1" in refusal_of(path, time=0)
    assert (voxels_of(path / "DataSet1", time=0) == 7).all()
    when = info_of(path / "DataSet", time=0).time_axis
    assert (when.step, when.units) == (90, "s")
