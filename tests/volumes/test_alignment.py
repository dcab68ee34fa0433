"""Origins and directions: what headers say, and how other volumes are laid on an input."""

import itertools
import json

import nibabel
import numpy as np
import pytest
import tifffile

from blockpredict.errors import ConfigError, VolumeError
from tests.jobs import noise, write_volume
from tests.volumes.files import info_of, placement_of, refusal_of, voxels_of
from tests.volumes.single_files import write_mrc

RAW = noise((6, 10, 12)) | 1
INSIDE = np.zeros(RAW.shape, np.uint8)
INSIDE[1:4, 3:9, 2:7] = 1
AFFINE = np.array([[-0.7, 0, 0, 190.3], [0, -0.8, 0, 150], [0, 0, 2.5, -430], [0, 0, 0, 1]])
CORNER, DIRECTION = (-431.25, -150.4, -190.65), ((1, 0, 0), (0, -1, 0), (0, 0, -1))
TILT = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.2, 0.1))
SIDEWAYS = [[1, -1], [2, 1], [0, -1]]
CROP = np.s_[1:9, 2:, 1:5]  # x, y, z


def scan(path, data, affine=AFFINE, turn=None, crop=None):
    image = nibabel.Nifti1Image(data.T, affine)
    image.header.set_xyzt_units("mm")
    image = image.slicer[crop] if crop else image
    nibabel.save(image.as_reoriented(np.array(turn)) if turn else image, path)
    return str(path)


@pytest.fixture
def copy(job):
    """A job that copies a scan."""
    job.settings |= {"model": {"factory": "torch.nn:Identity"}, "blocks": {}}
    job.settings["input"] = {"path": scan(job.folder / "ct.nii", RAW), "normalize": "none"}
    return job


def assert_masks(job, mask, **keys):
    job.settings["mask"] = {"path": str(mask), **keys}
    job.run(overwrite=True)
    assert np.array_equal(job.stored()[0], RAW * INSIDE)


def test_the_sform_wins_and_the_qform_stands_in(tmp_path):
    image = nibabel.Nifti1Image(RAW.T, AFFINE)
    for sform, qform, corner in [(2, 1, CORNER), (0, 1, (-1.25, -0.4, -0.35)), (0, 0, (0, 0, 0))]:
        image.header.set_sform(AFFINE, sform)
        image.header.set_qform(np.diag([0.7, 0.8, 2.5, 1]), qform)
        nibabel.save(nibabel.Nifti1Image(RAW.T, None, image.header), tmp_path / "a.nii")
        assert placement_of(tmp_path / "a.nii")[:2] == ((2.5, 0.8, 0.7), corner)


def test_an_affine_that_contradicts_pixdim_is_refused(tmp_path):
    header = nibabel.Nifti1Image(RAW.T, AFFINE).header
    header.set_zooms((1, 1, 1))
    nibabel.save(nibabel.Nifti1Image(RAW.T, None, header), tmp_path / "a.nii")
    assert "Set input.voxel_size" in refusal_of(tmp_path / "a.nii")


def test_placement_follows_the_axes_that_the_config_renames(tmp_path):
    info = info_of(scan(tmp_path / "a.nii", RAW), axes=list("yxz"))
    assert info.shape == (12, 6, 10) and info.voxel_size == (0.7, 2.5, 0.8)
    assert info.offset == tuple(CORNER[i] for i in (2, 0, 1))
    assert info.direction == tuple(DIRECTION[i] for i in (2, 0, 1))
    assert info_of(write_mrc(tmp_path, RAW, (3, 2, 1)), axes=list("xyz")).voxel_size == (1, 2, 3)
    metadata = {"axes": "ZYX", "spacing": 3, "unit": "um"}
    tifffile.imwrite(tmp_path / "a.tif", RAW, imagej=True, resolution=(1, 0.5), metadata=metadata)
    assert info_of(tmp_path / "a.tif", axes=list("yzx")).voxel_size == (2, 3, 1)


@pytest.mark.parametrize("name", ["out.zarr/a", "out.ome.tif"])
def test_an_output_is_read_back_where_its_scan_lies(copy, name):
    copy.settings["output"] = {"path": name}
    copy.settings["roi"] = {"offset": [2, 0, 0], "shape": [4, 10, 12], "units": "voxels"}
    copy.run()
    info = info_of(copy.folder / name)
    assert (info.offset, info.direction) == ((-426.25, *CORNER[1:]), DIRECTION)
    if name.endswith("tif"):
        assert 'PositionZ="-423.75"' in tifffile.tiffcomment(copy.folder / name)


def test_channel_files_in_every_orientation(tmp_path):
    first = scan(tmp_path / "a.nii", RAW, TILT @ AFFINE)
    for order in itertools.permutations(range(3)):
        for signs in itertools.product((1, -1), repeat=3):
            turn = list(zip(order, signs, strict=True))
            second = scan(tmp_path / "b.nii", RAW // 2, TILT @ AFFINE, turn)
            assert np.array_equal(voxels_of([first, second]), [RAW, RAW // 2])


@pytest.mark.parametrize("affine", [AFFINE, TILT @ AFFINE])
def test_a_mask_that_was_cropped_and_turned(copy, affine):
    scan(copy.folder / "ct.nii", RAW, affine)
    assert_masks(copy, scan(copy.folder / "body.nii", INSIDE, affine, SIDEWAYS, CROP))


def test_an_output_in_another_orientation_as_a_mask(copy):
    settings = dict(copy.settings)
    source = {"path": scan(copy.folder / "body.nii", INSIDE, turn=SIDEWAYS), "normalize": "none"}
    copy.settings |= {"input": source, "output": "body.zarr/a"}
    copy.run()
    copy.settings = settings
    assert_masks(copy, copy.folder / "body.zarr/a")


def test_a_step_covers_the_roi_of_one_that_turns_its_output(copy):
    second = {name: copy.settings.pop(name) for name in ("model", "input", "output")}
    affine = AFFINE.copy()
    affine[2, 3] = -6.25  # about 0, so that the mirrored roi lies inside it too
    scan(copy.folder / "ct.nii", RAW, affine)
    body = scan(copy.folder / "body.nii", INSIDE, affine, [[0, 1], [1, 1], [2, -1]])
    first = second | {"input": {"path": body, "normalize": "none"}, "output": "body.zarr/a"}
    copy.settings |= {
        "roi": {"offset": [1, 0, 0], "shape": [2, 10, 12], "units": "voxels"},
        "steps": {"first": first, "second": second | {"mask": "body.zarr/a"}},
    }
    copy.run()
    assert np.array_equal(copy.stored()[0], (RAW * INSIDE)[1:3])


def test_a_further_input_is_turned(copy):
    (copy.folder / "net.py").write_text(
        "import torch\nclass Less(torch.nn.Module):\n  def forward(self, a, b): return a - b"
    )
    other = {"path": scan(copy.folder / "b.nii", INSIDE, turn=SIDEWAYS), "normalize": "none"}
    copy.settings |= {"model": {"factory": "net.py:Less"}, "input": [copy.settings["input"], other]}
    copy.run()
    assert np.array_equal(copy.stored()[0], RAW - INSIDE)


@pytest.mark.parametrize("affine", [TILT @ AFFINE, np.eye(4)])
def test_an_oblique_mask_and_one_with_a_blank_affine_are_refused(copy, affine):
    mask = scan(copy.folder / "body.nii", INSIDE, affine)
    with pytest.raises(VolumeError, match=r"orientation.*mask\.offset"):
        assert_masks(copy, mask)
    assert_masks(copy, mask, voxel_size=[2.5, 0.8, 0.7], offset=CORNER)


def test_an_input_whose_affine_is_overridden_keeps_its_mask(copy):
    copy.settings["input"]["offset"] = [0, 0, 0]
    assert_masks(copy, scan(copy.folder / "body.nii", INSIDE, turn=SIDEWAYS))
    with pytest.raises(VolumeError, match=r"Set mask\.offset"):
        assert_masks(copy, scan(copy.folder / "part.nii", INSIDE, crop=CROP))


def test_a_mask_with_no_origin_lies_voxel_on_voxel_or_needs_one(copy):
    np.save(copy.folder / "whole.npy", INSIDE)
    assert_masks(copy, copy.folder / "whole.npy")
    part = write_volume(copy.folder / "part.zarr", INSIDE[1:], resolution=[2.5, 0.8, 0.7])
    with pytest.raises(VolumeError, match=r"Set mask\.offset"):
        assert_masks(copy, part)
    assert_masks(copy, part, offset=[-428.75, *CORNER[1:]])


def test_a_mask_with_no_voxel_size_and_another_shape_is_refused(copy):
    np.save(copy.folder / "raw.npy", RAW)
    np.save(copy.folder / "coarse.npy", INSIDE[::2, ::2, ::2])
    copy.settings["input"]["path"] = "raw.npy"
    with pytest.raises(VolumeError, match=r"mask\.voxel_size"):
        assert_masks(copy, copy.folder / "coarse.npy")


def test_a_missing_unit_is_not_guessed(copy):
    copy.settings["input"]["path"] = write_volume(copy.folder / "a.zarr", RAW, resolution=[8] * 3)
    mask = write_volume(copy.folder / "m.zarr", INSIDE, resolution=[0.008] * 3, units=["um"] * 3)
    with pytest.raises(VolumeError, match=r"Set input\.units"):
        assert_masks(copy, mask)
    copy.settings["input"]["units"] = "nm"
    assert_masks(copy, mask)


def test_a_guessed_spacing_is_not_resampled(copy):
    metadata = {"axes": "ZYX", "unit": "um"}
    tifffile.imwrite(copy.folder / "a.tif", RAW, imagej=True, resolution=(2, 2), metadata=metadata)
    copy.settings["input"]["path"] = "a.tif"
    copy.settings["model"]["voxel_size"] = [2, 1, 1]
    with pytest.raises(ConfigError, match=r"no `spacing`.*Set input\.voxel_size"):
        copy.run()
    copy.settings["model"]["voxel_size"] = [1, 1]
    copy.run()
    assert copy.stored().shape == (1, 6, 5, 6)


def test_mrc_origins(tmp_path):
    starts = {"nxstart": 1, "nystart": 2, "nzstart": 3}
    assert info_of(write_mrc(tmp_path, RAW, (4, 4, 4), origin=(1, 2, 3))).offset == (3, 2, 1)
    assert info_of(write_mrc(tmp_path, RAW, (4, 4, 4), **starts)).offset == (12, 8, 4)
    path = write_mrc(tmp_path, RAW, (4, 4, 4), mapc=2, mapr=3, maps=1, **starts)
    assert info_of(path).offset == (8, 4, 12)


def test_an_mrc_mask_lies_voxel_on_voxel_or_needs_an_offset(copy):
    path = write_mrc(copy.folder, RAW, (4, 4, 4), origin=(8, 8, 8))
    copy.settings["input"]["path"] = str(path.rename(copy.folder / "tomogram.mrc"))
    assert_masks(copy, write_mrc(copy.folder, INSIDE, (4, 4, 4), origin=(-8, -8, -8)))
    part = write_mrc(copy.folder, INSIDE[1:], (4, 4, 4), origin=(8, 8, 12))
    with pytest.raises(VolumeError, match=r"(?s)MRC.*Set mask\.offset"):
        assert_masks(copy, part)
    assert_masks(copy, part, offset=[12, 8, 8])


def test_a_truth_is_turned(copy):
    scan(copy.folder / "ct.nii", INSIDE)
    copy.run()
    truth = scan(copy.folder / "truth.nii", INSIDE, turn=SIDEWAYS, crop=CROP)
    assert '"dice": 1.0' in json.dumps(
        json.loads(copy.cli("score", "--truth", truth, "--json").out)
    )
