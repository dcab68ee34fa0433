"""An nnU-Net's input is read, turned and cropped as its own reader and preprocessor do."""

import json

import nibabel
import numpy as np
import pytest
import tifffile
import torch
from funlib.geometry import Roi

import blockpredict
from blockpredict.errors import RefusedError
from blockpredict.tasks import measuring
from blockpredict.volumes import census
from blockpredict.volumes.conditioned import ConditionedVolume
from blockpredict.volumes.volume import StoredVolume
from tests.jobs import noise, write_volume
from tests.models.loaders.nnunet_folders import REGIONS
from tests.models.loaders.test_nnunet import (
    ALL_SCHEMES,
    OTHER,
    SHAPE,
    SPACING,
    assert_labels,
    set_up,
    write_input,
)

THICK = (3.7, 0.9, 1.1)
BORDER = [(0, 0), (2, 1), (15, 2), (0, 5)]


@pytest.fixture
def counted(monkeypatch):
    """Cuts small volumes into many blocks, and lists those that are counted."""
    numbers, count_block = [], census.count_block
    monkeypatch.setattr(census, "_BLOCK_VOXELS", 500)
    monkeypatch.setattr(census, "_MOST_BLOCK_VOXELS", 500)
    monkeypatch.setattr(
        census, "count_block", lambda *given: numbers.append(given[2]) or count_block(*given)
    )
    return numbers


def with_border(job, **options):
    """A dim specimen with a cavity, a notch that is open to the outside, and zeros around it."""
    folder = set_up(job, **options)
    job.raw = 60 + job.raw // 2
    job.raw[:, 3:8, 9:14, 6:20] = job.raw[:, :5, :6, :8] = 0
    job.raw[:, -1] //= 4
    job.raw = np.pad(job.raw, BORDER)
    write_input(job)
    return folder


def assert_logits(job, logits):
    np.testing.assert_allclose(job.stored(), logits, atol=1e-4)


BORDERED = {
    "plain": {},
    "resampled": {"voxel_size": OTHER, "schemes": ALL_SCHEMES},
    "masked": {"voxel_size": OTHER, "masked": True, "schemes": ALL_SCHEMES[1::2]},
    "masked sections": {"voxel_size": THICK, "masked": True},
    "sections across y": {"voxel_size": (0.9, 3.7, 1.1), "masked": True, "order": (1, 0, 2)},
    "only the box is resampled": {"voxel_size": (2, 1, 1.017)},
    "regions": {"voxel_size": OTHER, **REGIONS},
    "2d": {"voxel_size": THICK, "patch": (12, 16), "spacing": (1.0, 1.0)},
}


@pytest.mark.parametrize(
    ("case", "by"),
    [(case, "planning") for case in BORDERED]
    + [("sections across y", "a stage"), ("2d", "a stage")],
)
def test_a_border_of_zeros_is_cropped_and_is_background(job, counted, monkeypatch, case, by):
    monkeypatch.setattr(measuring, "_MOST_BYTES_WHILE_PLANNING", 1e9 * (by == "planning"))
    folder, values = with_border(job, **BORDERED[case]), job.output.with_name("values")
    job.settings["output"] = [str(job.output), {"path": str(values), "argmax": False}]
    job.run()
    logits = folder.logits(job.raw, job.voxel_size)
    wanted = torch.tensor(logits).sigmoid() if folder.regions else torch.tensor(logits).softmax(0)
    np.testing.assert_allclose(job.stored(values), wanted, atol=2e-5)
    assert_labels(job, folder, logits)
    assert len(counted) == len(set(counted)) > 8
    assert len(job.status()["stages"]) == (1 if by == "planning" else 3)


def test_what_the_net_is_fed_knows_the_stored_voxels_beneath_it(job, counted, monkeypatch):
    with_border(job, voxel_size=OTHER, masked=True)
    fed, reads = [], []
    as_planned, read = ConditionedVolume.as_planned, StoredVolume.read
    monkeypatch.setattr(
        ConditionedVolume, "as_planned", lambda *given: fed.append(as_planned(*given)) or fed[-1]
    )
    job.run()
    monkeypatch.setattr(
        StoredVolume, "read", lambda self, roi: reads.append(roi) or read(self, roi)
    )
    for corner in ((0, 0, 0), (2, 9, 9)):
        volume, box = fed[0], Roi(corner, (2, 3, 3))
        reads.clear()
        volume.read(box)
        [(_, beneath)] = volume.stored_parts(box)
        assert reads and all(map(beneath.contains, reads))
        assert volume.sources()[0].affected(reads[0]).contains(box)


def test_an_empty_volume_is_predicted_whole(job):
    folder = set_up(job, OTHER)
    job.raw[:] = 0
    write_input(job)
    job.settings["output"]["activation"] = "none"
    job.run()
    np.testing.assert_allclose(job.stored(), folder.logits(job.raw, OTHER), atol=1e-2)


def test_the_nearest_section_is_nnunets_where_two_are_as_near(job):
    folder = set_up(job, (49, 1, 1), shape=(2, 12, 16), spacing=(2.0, 1.0, 1.0))
    job.settings["output"]["activation"] = "none"
    job.run()
    assert_logits(job, folder.logits(job.raw, job.voxel_size))


def test_a_roi_and_a_mask_leave_the_box_as_it_is_with_real_workers(job):
    folder = with_border(job, voxel_size=OTHER, masked=True)
    inside = noise(job.raw.shape[1:], seed=1) > 100
    inside[..., 14:] = False
    mask = write_volume(job.folder / "mask.zarr", inside, resolution=OTHER, units=["um"] * 3)
    job.settings["roi"] = {"offset": [1, 1, 5], "shape": [8, 30, 24], "units": "voxels"}
    job.settings["mask"] = mask
    job.run(serial=False)
    logits = folder.logits(job.raw, OTHER)
    logits[0, ~inside] = 1000
    assert_labels(job, folder, logits[:, 1:9, 1:31, 5:29])


def test_a_roi_in_the_border_is_background(job):
    with_border(job)
    job.settings["roi"] = {"offset": [0, 0, 0], "shape": [8, 9, 20], "units": "voxels"}
    job.run()
    assert job.stored().shape == (8, 9, 20) and not job.stored().any()


def test_the_models_grid_covers_the_border_too(job):
    folder = with_border(job, voxel_size=(2, 1, 2))
    job.settings["output"] |= {"grid": "model", "activation": "none"}
    job.run()
    logits = job.stored()
    assert logits.shape == (3, 14, 38, 62) and (logits[0, ..., 52:] == 128).all()
    means = logits.reshape(3, 14, 38, 31, 2).mean(-1)
    np.testing.assert_allclose(means, folder.logits(job.raw, job.voxel_size), atol=1e-4)


def test_each_time_point_has_its_own_box(job):
    folder = with_border(job, voxel_size=OTHER, masked=True)
    series = np.stack([job.raw, np.roll(job.raw, -9, 2), 1 + job.raw])
    write_volume(job.input, series, resolution=OTHER, units=["um"] * 3)
    job.settings["input"] |= {"axes": list("tczyx"), "time": "all"}
    job.settings["output"]["activation"] = "none"
    job.run()
    assert_logits(job, np.stack([folder.logits(raw, OTHER) for raw in series]))
    assert job.cli("verify", "--all").code == 0


def test_the_box_of_an_earlier_step_is_found_once_it_is_written(job, counted):
    folder, copy = with_border(job, voxel_size=OTHER), job.folder / "copy.zarr"
    first = {"input": {"path": str(job.input), "normalize": "none"}, "output": str(copy)}
    second = {"model": job.settings["model"], "input": str(copy), "output": str(job.output)}
    job.settings = {
        "workers": job.settings["workers"],
        "roi": {"offset": [0, 10, 0], "shape": [8, 20, 30], "units": "voxels"},
        "steps": {"copy": {"model": {"factory": "torch.nn:Identity"}, **first}, "labels": second},
    }
    assert len(blockpredict.plan(job.config)) == 2 and not counted
    job.run()
    assert_labels(job, folder, folder.logits(job.raw, OTHER)[:, :8, 10:30, :30])
    assert len(counted) == len(set(counted))


def test_a_resume_and_the_tools_use_the_stored_pass(job, counted):
    with_border(job, voxel_size=OTHER, masked=True)
    assert job.cli("preview", "--output", job.folder / "preview.png").code == 0
    job.run()
    labels = job.stored()
    counted.clear()
    assert job.cli("verify", "--all").code == 0 and blockpredict.plan(job.config).complete
    next(job.output.glob(".blockpredict/run-*/s0.done")).unlink()
    job.run()
    assert not counted and (job.stored() == labels).all()


@pytest.mark.parametrize(
    "scheme, ranges, trusted",
    [
        ("CT", "4:5,20:22,24:26", False),
        ("ZScore", "4:8,20:30,14:26", False),
        ("CT", "0:1,3:4,3:4", False),
        ("CT", "0:1,3:4,3:4", True),
    ],
)
def test_an_edit_is_redone_with_the_box_and_statistics_that_it_gives(job, scheme, ranges, trusted):
    folder = with_border(job, voxel_size=OTHER, schemes=(f"{scheme}Normalization",))
    job.settings["input"]["assume_unchanged"] = trusted
    job.settings["output"]["activation"] = "none"
    job.run()
    job.raw[:, *(slice(*map(int, each.split(":"))) for each in ranges.split(","))] = 100
    write_input(job)
    job.run(redo=ranges)
    assert_logits(job, folder.logits(job.raw, OTHER))


def use_nifti(job, ras, spacing, codes="RAS", unit="mm"):
    """Store z, y, x values that lie along S, A, R in another orientation. Return its inverse."""
    there = nibabel.orientations.axcodes2ornt(codes)
    turn = nibabel.orientations.ornt_transform(nibabel.orientations.axcodes2ornt("RAS"), there)
    image = nibabel.Nifti1Image(ras.T, np.diag([*spacing[::-1], 1])).as_reoriented(turn)
    image.header.set_xyzt_units(unit)
    nibabel.save(image, job.folder / "scan.nii")
    job.settings["input"] = {"path": str(job.folder / "scan.nii")}
    return lambda stored: nibabel.apply_orientation(stored.T, there).T


@pytest.mark.parametrize("reader", ["NibabelIOWithReorient", "SimpleITKIOWithReorient"])
@pytest.mark.parametrize("codes, spacing", [("LPS", SPACING), ("PIR", OTHER), ("SLA", THICK)])
def test_a_reader_that_reorients_feeds_ras_and_the_output_lies_as_stored(
    job, reader, codes, spacing
):
    folder = with_border(job, reader=reader, masked=True)
    to_ras = use_nifti(job, job.raw[0], spacing, codes)
    job.run()
    assert_labels(job, folder, folder.logits(job.raw, spacing), to_ras(job.stored()))


def test_a_turned_input_takes_a_roi_and_a_mask_as_it_is_stored(job):
    set_up(job, reader="NibabelIOWithReorient", patch=(12, 16), spacing=(1.0, 1.0))
    use_nifti(job, job.raw[0], OTHER, "ILP")
    job.run()
    whole, scan = job.stored(), nibabel.load(job.folder / "scan.nii")
    inside = np.zeros(whole.shape, np.uint8)
    inside[:9, 5:, :4] = 1
    nibabel.save(nibabel.Nifti1Image(inside.T, None, scan.header), job.folder / "mask.nii")
    job.settings["mask"] = str(job.folder / "mask.nii")
    job.settings["roi"] = {"offset": [2, 3, 1], "shape": [15, 17, 8], "units": "voxels"}
    job.run(overwrite=True)
    np.testing.assert_array_equal(job.stored(), (whole * inside)[2:17, 3:20, 1:9])


@pytest.mark.parametrize(
    "reader, flipped", [("NibabelIOWithReorient", (2,)), ("SimpleITKIOWithReorient", (1, 2))]
)
def test_each_reader_has_its_own_orientation_for_a_scan_with_no_affine(job, reader, flipped):
    folder = set_up(job, reader=reader)
    image = nibabel.Nifti1Image(np.flip(job.raw[0], flipped).T, None)
    image.header.set_zooms(SPACING[::-1])
    nibabel.save(image, job.folder / "scan.nii")
    job.settings["input"] = str(job.folder / "scan.nii")
    job.run()
    assert_labels(job, folder, folder.logits(job.raw, SPACING), np.flip(job.stored(), flipped))


def test_two_orientations_are_refused_where_itk_may_take_either(job):
    set_up(job, reader="SimpleITKIOWithReorient")
    image = nibabel.Nifti1Image(job.raw[0].T, np.diag([1, 1, 2, 1]))
    image.header.set_qform(np.diag([-1, -1, 2, 1]), code=1)
    nibabel.save(image, job.folder / "scan.nii")
    job.settings["input"] = str(job.folder / "scan.nii")
    with pytest.raises(RefusedError, match="sform and the qform"):
        job.run()


@pytest.mark.parametrize("unit, in_mm", [("micron", 1e-3), ("meter", 1e3), ("unknown", 1)])
@pytest.mark.parametrize("reader", ["SimpleITKIO", "NibabelIO"])
def test_only_itk_converts_a_nifti_to_millimetres(job, reader, unit, in_mm):
    factor = in_mm if reader == "SimpleITKIO" else 1
    folder = set_up(job, reader=reader, spacing=[n * factor for n in SPACING])
    use_nifti(job, job.raw[0], OTHER, unit=unit)
    job.run()
    assert_labels(job, folder, folder.logits(job.raw, [n * factor for n in OTHER]))


@pytest.mark.parametrize("trained", [SPACING, (1.0, 1.0, 1.0)])
def test_a_tiff_has_the_spacing_of_its_spacing_file(job, trained):
    folder, file = set_up(job, reader="Tiff3DIO", spacing=trained), job.folder / "cell_0000.tif"
    tifffile.imwrite(file, job.raw[0], imagej=True, resolution=(2, 2), metadata={"axes": "ZYX"})
    job.settings["input"] = str(file)
    (job.folder / "cell.json").write_text(json.dumps({"spacing": OTHER}))
    job.run()
    assert_labels(job, folder, folder.logits(job.raw, OTHER))
    (job.folder / "cell.json").write_text(json.dumps({"spacing": [1, 0, 1]}))
    with pytest.raises(RefusedError, match=r"cell\.json is nnU-Net's spacing file"):
        job.run()


def test_both_axes_of_a_2d_image_are_splined_if_its_pixels_are_not_square(job):
    folder = set_up(job, shape=(1, *SHAPE[1:]), patch=(12, 16), spacing=(5.0, 5.0))
    write_volume(job.input, job.raw[0, 0], resolution=[8.1, 8])
    job.settings["blocks"] = {}
    job.run()
    assert_labels(job, folder, folder.logits(job.raw, (999 * 8.1, 8.1, 8)), job.stored()[None])


def test_a_spacing_that_may_be_in_other_units_needs_the_models(job):
    folder = set_up(job, (8, 4, 4), shape=(4, 6, 7))
    with pytest.raises(RefusedError, match=r"Set model\.units"):
        job.run()
    job.settings["model"]["units"] = "um"
    job.run()
    assert_labels(job, folder, folder.logits(job.raw, job.voxel_size))


def test_values_beyond_rgb_are_refused(job):
    set_up(job, schemes=("RGBTo01Normalization",))
    job.raw = job.raw.astype(np.uint16) * 2
    write_input(job)
    with pytest.raises(RefusedError, match="RGB values from 0 to 255"):
        job.run()
