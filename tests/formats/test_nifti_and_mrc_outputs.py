"""Outputs as NIfTI and MRC, opened with the libraries of their users."""

import io
import shutil

import mrcfile
import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from blockpredict.cli import invoke
from blockpredict.config import VolumeConfig
from blockpredict.errors import ConfigError, StopRunError
from blockpredict.formats.common import plain_voxels
from blockpredict.volumes.opening import open_volume
from tests.jobs import noise, write_volume
from tests.outputs.shades import assert_close, shades, use

RAW = noise((6, 12, 20))
ROI = {"offset": [1, 2, 4], "shape": [4, 8, 8], "units": "voxels"}
FORMS = ("pixdim", "qform_code", "sform_code", "quatern_b", "qoffset_x", "srow_x", "srow_z")


@pytest.fixture(autouse=True)
def small_pieces(job, monkeypatch):
    monkeypatch.setattr(plain_voxels, "PIECE_BYTES", 600)
    job.settings["blocks"]["shape"] = [6, 12, 20]
    use(job, chunks=[3, 4, 5])


def scan(job, voxels=RAW):
    """An oblique, mirrored scan, whose qform and sform differ."""
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_rotvec([0.1, 0.2, 0.3]).as_matrix() * [-0.7, 0.9, 2.3]
    affine[:3, 3] = [101.3, -77.7, 12.9]
    image = nibabel.Nifti1Image(voxels.T, None)
    image.set_sform(affine, "mni")
    affine[:3, 3] += 5
    image.set_qform(affine, "scanner")
    image.header.set_xyzt_units("mm", "msec")
    image.header["pixdim"][4] = 800 if voxels.ndim == 4 else 1
    image.to_filename(job.folder / "scan.nii.gz")
    job.settings["input"] = {"path": "scan.nii.gz"}
    return nibabel.load(job.folder / "scan.nii.gz")


def place_of(path):
    with open_volume(VolumeConfig(path=str(path), time=0), "input") as volume:
        return volume.info


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_a_chain_ends_in_the_header_of_its_scan(job, name):
    raw = scan(job)
    use(job, path="a.zarr", channels=[0], dtype="uint8")
    first = {key: job.settings.pop(key) for key in ("model", "input", "output")}
    last = {"segment": {"method": "components", "threshold": 0.8}, "input": "a.zarr"}
    job.settings["steps"] = {"one": first, "two": last | {"output": name}}
    labels = job.run()[1][0].array[:]
    image = nibabel.load(job.folder / name)
    assert labels.max() > 3
    np.testing.assert_array_equal(np.asarray(image.dataobj).T, labels, strict=True)
    for field in FORMS:
        np.testing.assert_array_equal(image.header[field], raw.header[field])
    ours, theirs = (sitk.ReadImage(job.folder / each) for each in (name, "scan.nii.gz"))
    assert sitk.GetArrayFromImage(sitk.Mask(theirs, ours > 0)).any()  # needs one physical space


def test_a_rescaled_roi_with_time_and_channels_overlays_the_scan(job):
    raw = scan(job, np.stack([RAW, 255 - RAW]))
    job.settings["input"]["time"] = "all"
    job.settings["roi"] = ROI | {"offset": [0, 2, 4]}
    job.settings["model"]["voxel_size"] = [4.6, 1.8, 0.35]
    job.settings["output"] |= {"path": "a.nii", "dtype": "uint8"}
    stored = job.run()[0].array[:]
    image = nibabel.load(job.folder / "a.nii")
    assert image.shape == (16, 4, 2, 2, 3)
    assert_close(image.get_fdata().T.swapaxes(0, 1), stored)
    to_raw = nibabel.affines.from_matvec(np.diag([0.5, 2, 2]), [3.75, 2.5, 0.5])
    for form in ("get_sform", "get_qform"):
        assert_close(getattr(image, form)(), getattr(raw, form)() @ to_raw, 1e-4)
    assert (image.header["pixdim"][4], image.header.get_xyzt_units()) == (800, ("mm", "msec"))
    assert sitk.ReadImage(job.folder / "a.nii").GetNumberOfComponentsPerPixel() == 3
    shutil.rmtree(job.folder / "a.nii.blockpredict")
    assert job.run().computed == 0
    assert invoke(["verify", str(job.folder / "a.nii"), "--all"]) == 0


@pytest.mark.parametrize("shape", [(6, 12, 20), (12, 20)])
@pytest.mark.parametrize(("name", "per_nm"), [("a.nii.gz", 1e-3), ("a.mrc", 10)])
def test_the_place_of_another_format_is_kept(job, name, per_nm, shape):
    size, offset = [40, 4, 5][-len(shape) :], [80, -8, 25][-len(shape) :]
    job.set_raw(noise(shape), resolution=size, offset=offset, units=["nm"] * len(shape))
    del job.settings["blocks"]
    use(job, path=name, channels=[1], chunks=[3, 4, 5][-len(shape) :])
    job.run()
    file = job.folder / name
    back = place_of(file)
    np.testing.assert_allclose(back.shown(back.voxel_size), np.multiply(size, per_nm), 1e-6)
    np.testing.assert_allclose(back.shown(back.offset), np.multiply(offset, per_nm), 1e-6)
    assert_close(sitk.GetArrayFromImage(sitk.ReadImage(file)).squeeze(), shades(job.raw)[1])
    assert name != "a.mrc" or mrcfile.validate(file, io.StringIO())


def tomogram(job, voxels=RAW, **fields):
    with mrcfile.new(job.folder / "tomogram.mrc", voxels.astype(np.float32) / 255) as file:
        file.voxel_size = (13.48, 13.1, 7.3)
        for name, value in fields.items():
            file.header[name] = value
    job.settings["input"] = {"path": "tomogram.mrc"}
    use(job, path="a.mrc", channels=[0])


@pytest.mark.parametrize("roi", [None, ROI], ids=["whole", "roi"])
@pytest.mark.parametrize(
    "fields",
    [{"origin": (10.5, -3, 7)}, {"nxstart": -7, "nzstart": 2, "mapc": 2, "mapr": 1}],
    ids=["origin", "start"],
)
def test_an_mrc_has_the_header_of_its_tomogram(job, fields, roi):
    tomogram(job, **fields)
    job.settings["roi"] = roi
    output = job.run()[0]
    assert mrcfile.validate(job.folder / "a.mrc", io.StringIO())
    back = place_of(job.folder / "a.mrc")
    np.testing.assert_allclose(
        [back.offset, back.voxel_size], [output.offset, output.voxel_size], 1e-6
    )
    with (
        mrcfile.open(job.folder / "a.mrc") as ours,
        mrcfile.open(job.folder / "tomogram.mrc") as raw,
    ):
        box = np.s_[1:5, 4:12, 2:10] if "mapc" in fields else np.s_[1:5, 2:10, 4:12]
        assert_close(ours.data, raw.data[box] if roi else raw.data)
        assert ours.header.origin.tolist() == (0, 0, 0) or "origin" in fields
        if not roi:
            assert ours.header.tobytes()[:76] == raw.header.tobytes()[:76]
            assert ours.header.origin == raw.header.origin


def test_time_points_of_bytes_are_a_stack_of_volumes(job):
    tomogram(job, np.stack([RAW, 255 - RAW]))
    job.settings["input"]["time"] = "all"
    use(job, dtype="uint8")
    job.run()
    assert mrcfile.validate(job.folder / "a.mrc", io.StringIO())
    np.testing.assert_array_equal(mrcfile.read(job.folder / "a.mrc"), [RAW, 255 - RAW])
    shutil.rmtree(job.folder / "a.mrc.blockpredict")
    assert job.cli("verify", "--all").code == 0


@pytest.mark.parametrize("name", ["a.nii.gz", "a.mrc"])
def test_another_job_thresholds_what_the_bytes_stand_for(job, name):
    job.set_raw(RAW)
    use(job, path=name, channels=[0], dtype="uint8", range=[-1, 1])
    stored = job.run()[0].array[0]
    del job.settings["model"]
    job.settings["segment"] = {"method": "components", "threshold": 0.5}
    job.settings |= {"input": name, "output": "b.zarr"}
    np.testing.assert_array_equal(job.run()[0].array[:] > 0, stored > 0.75 * 255)


def test_a_range_does_not_follow_its_header_to_other_voxels(job):
    job.set_raw(RAW)
    use(job, path="a.nii", channels=[0], dtype="uint8")
    job.run()
    image = nibabel.load(job.folder / "a.nii")
    nibabel.Nifti1Image(RAW.T // 128, None, image.header).to_filename(job.folder / "b.nii")
    sitk.WriteImage(sitk.ReadImage(job.folder / "a.nii"), job.folder / "c.nii")
    for name, ends in [("a.nii", (0, 1)), ("b.nii", None), ("c.nii", None)]:
        with open_volume(VolumeConfig(path=str(job.folder / name)), "mask") as volume:
            assert volume.value_range == ends


def test_an_mrc_never_rounds_a_label(job):
    del job.settings["model"]
    job.settings["input"] = write_volume(job.folder / "ids.zarr", RAW + np.uint32(2**24))
    job.settings |= {
        "segment": {"method": "labels"},
        "output": {"path": "a.mrc", "dtype": "uint32"},
    }
    with pytest.raises(StopRunError, match="can't hold the label"):
        job.run()
    assert not (job.folder / "a.mrc").exists()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"path": "a.mrc"}, "holds one"),
        ({"path": "a.nii", "dtype": "float16"}, "NIfTI lacks"),
        ({"path": "a.nii.gz", "levels": 2}, "no levels"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(job, settings, cause):
    use(job, **settings)
    with pytest.raises(ConfigError, match=cause):
        job.run()
    assert not list(job.folder.glob("a.*"))
