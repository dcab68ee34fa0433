import numpy as np
import pytest
import tifffile

from blockpredict.config import VolumeConfig
from blockpredict.volumes.opening import open_volume
from tests.volumes.files import info_of, noise, refusal_of, voxels_of, write_sections, write_tiff

DATA = noise((5, 32, 48))


@pytest.mark.parametrize(
    ("resolution", "unit", "size"),
    [
        ((40000, 20000), "centimeter", (0.5, 0.25)),
        ((1e4 / 0.108,) * 2, "centimeter", (0.108, 0.108)),
        ((50800, 50800), "inch", (0.5, 0.5)),
        ((200, 200), "centimeter", (50, 50)),
        *(((dpi, dpi), "inch", None) for dpi in (1, 72, 96, 300)),
        ((28.35, 28.35), "centimeter", None),
        ((4, 4), "none", None),
    ],
)
def test_resolution_tags(tmp_path, resolution, unit, size):
    tags = {"resolution": resolution, "resolutionunit": unit}
    for path in (write_tiff(tmp_path, DATA[0], **tags), write_sections(tmp_path, DATA, **tags)):
        info = info_of(path)
        assert (info.voxel_size[1:], info.units) == ((size, "um") if size else ((1, 1), None))


def test_an_aperio_slide_is_its_largest_image_with_its_own_pixel_size(tmp_path):
    slide = noise((64, 96, 3), "uint8")
    options = {"description": "Aperio Image Library\n96x64|MPP = 0.2520", "metadata": None}
    with tifffile.TiffWriter(path := tmp_path / "slide.svs") as file:
        file.write(slide, tile=(32, 32), resolution=(96, 96), **options)
        file.write(slide[::8, ::8], **options)
        file.write(slide[::2, ::2], tile=(32, 32), **options)
        file.write(slide[:9, :9], subfiletype=1, **options)
    assert np.array_equal(voxels_of(path)[:, 0], slide.transpose(2, 0, 1))
    assert (info_of(path).voxel_size[1:], info_of(path).units) == ((0.252, 0.252), "um")


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ({"cf": 0, "c0": -32768.0, "c1": 1.0}, (DATA.astype(int) - 32768).astype("int16")),
        ({"cf": 0, "c0": -1024, "c1": 0.5}, (DATA * 0.5 - 1024).astype("float32")),
        ({"cf": 1, "c0": 1, "c1": 0, "c2": 2}, (1 + 2.0 * DATA * DATA).astype("float32")),
        ({"cf": 0, "c0": 0, "c1": 1}, DATA),
    ],
)
def test_imagej_values_are_calibrated(tmp_path, function, expected):
    stack = write_tiff(tmp_path, DATA, imagej=True, metadata={"axes": "ZYX", **function})
    for path in (stack, write_sections(tmp_path, DATA, imagej=True, metadata=function)):
        voxels = voxels_of(path)[0]
        assert voxels.dtype == expected.dtype and np.array_equal(voxels, expected)


def test_other_calibration_functions_are_refused(tmp_path):
    path = write_tiff(tmp_path, DATA[0], imagej=True, metadata={"cf": 7, "c0": 1, "c1": 2})
    assert "calibration function 7" in refusal_of(path)


def test_an_orientation_is_refused_until_the_axes_are_given(tmp_path):
    path = write_tiff(tmp_path, DATA, extratags=[(274, "H", 1, 4, False)])
    assert "orientation 4" in refusal_of(path) and "input.axes: [z, y, x]" in refusal_of(path)
    assert np.array_equal(voxels_of(path, axes="zyx")[0], DATA)


@pytest.mark.parametrize(
    "options",
    [{"photometric": "miniswhite"}, {"photometric": "palette", "colormap": noise((3, 256))}],
)
def test_values_that_may_stand_for_others_need_normalize_except_in_a_mask(tmp_path, options):
    data = DATA.astype("uint8")
    path = write_tiff(tmp_path, data, **options)
    assert "Set input.normalize" in refusal_of(path)
    assert np.array_equal(voxels_of(path, normalize="none")[0], data)
    with open_volume(VolumeConfig(path=path), "mask") as mask:
        assert np.array_equal(mask.read(mask.roi)[0], data)


def test_an_imagej_composite_is_not_taken_for_sections(tmp_path):
    assert "may be sections" in refusal_of(write_tiff(tmp_path, DATA, imagej=True))
    path = write_tiff(tmp_path, DATA, imagej=True, metadata={"mode": "composite"})
    assert info_of(path).channels == len(DATA)
