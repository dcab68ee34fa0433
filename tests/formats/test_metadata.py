"""Voxel size, corner and unit in each dialect; TIFF's are in test_tiff.py."""

import itertools
import re

import numpy as np
import pytest

from blockpredict.errors import VolumeError
from blockpredict.geometry.units import canonical_unit, convert, ome_unit
from tests.volumes.files import (
    info_of,
    noise,
    placement_of,
    refusal_of,
    scale,
    translation,
    voxels_of,
    write_hdf5,
    write_n5,
    write_ome,
    write_precomputed,
    write_zarr,
)

DATA = noise((3, 6, 7))
ZERO = (0, 0, 0)
CELLMAP = {"axes": list("zyx"), "scale": [8, 4, 2], "translate": [28, 30, 32], "units": ["nm"] * 3}
CELLMAP_X_FIRST = {key: values[::-1] for key, values in CELLMAP.items()}
CELLMAP_PLACE = ((8, 4, 2), (24, 28, 31), "nm")
VIEWER = {"pixelResolution": {"dimensions": [1, 2, 3], "unit": "um"}}
CASES = {
    "daisy": (
        write_zarr,
        {"resolution": [50, 9.8, 4.6], "offset": [-100, 0.5, 46]},
        ((50, 9.8, 4.6), (-100, 0.5, 46), None),
    ),
    "daisy in N5, x first": (
        write_n5,
        {"resolution": [4, 5, 40], "offset": [8, 10, 80]},
        ((40, 5, 4), (80, 10, 8), None),
    ),
    "CREMI": (write_hdf5, {"resolution": np.array([40.0, 4, 4])}, ((40, 4, 4), ZERO, None)),
    "funlib.persistence": (
        write_zarr,
        {"voxel_size": [4, 2, 1], "offset": [8, 2, 3], "axis_names": "zyx", "units": ["nm"] * 3},
        ((4, 2, 1), (8, 2, 3), "nm"),
    ),
    "`unit`": (write_zarr, {"voxel_size": [4, 2, 1], "unit": "micron"}, ((4, 2, 1), ZERO, "um")),
    "empty units": (
        write_zarr,
        {"voxel_size": [4, 2, 1], "units": [""] * 3},
        ((4, 2, 1), ZERO, None),
    ),
    "mixed units": (
        write_zarr,
        {"voxel_size": [0.05, 4, 4], "units": ["um", "nm", "nm"]},
        ((50, 4, 4), ZERO, "nm"),
    ),
    "neuroglancer's N5": (
        write_n5,
        {"resolution": [4, 5, 40], "axes": list("xyz"), "units": ["nm"] * 3},
        ((40, 5, 4), ZERO, "nm"),
    ),
    "CellMap in zarr": (write_zarr, {"transform": CELLMAP}, CELLMAP_PLACE),
    "CellMap in N5": (write_n5, {"transform": CELLMAP}, CELLMAP_PLACE),
    "CellMap, `ordering`": (
        write_n5,
        {"transform": CELLMAP_X_FIRST | {"ordering": "F"}},
        CELLMAP_PLACE,
    ),
    "CellMap, `order`": (write_n5, {"transform": CELLMAP_X_FIRST | {"order": "F"}}, CELLMAP_PLACE),
    "CellMap, x first unsaid": (write_n5, {"transform": CELLMAP_X_FIRST}, CELLMAP_PLACE),
    "CellMap beside a viewer's": (
        write_n5,
        {"transform": CELLMAP, "pixelResolution": {"dimensions": [2, 4, 8], "unit": "nm"}},
        CELLMAP_PLACE,
    ),
    "viewer": (write_n5, VIEWER, ((3, 2, 1), (-1.5, -1, -0.5), "um")),
    "viewer, bare": (write_n5, {"pixelResolution": [1, 2, 3]}, ((3, 2, 1), (-1.5, -1, -0.5), None)),
    "viewer, downsampled": (
        write_n5,
        VIEWER | {"downsamplingFactors": [4, 2, 1]},
        ((3, 4, 4), (-1.5, -1, -0.5), "um"),
    ),
    "element_size_um": (
        write_hdf5,
        {"element_size_um": np.array([0.235, 0.15, 0.15], "float32")},
        ((0.235, 0.15, 0.15), ZERO, "um"),
    ),
    "nanometres by custom beside micrometres": (
        write_zarr,
        {"resolution": [40, 4, 4], "offset": [80, 8, 8], "element_size_um": [0.04, 0.004, 0.004]},
        ((0.04, 0.004, 0.004), (0.08, 0.008, 0.008), "um"),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_dialect(tmp_path, name):
    write, attributes, expected = CASES[name]
    path = write(tmp_path, DATA, attributes)
    assert placement_of(path) == expected
    assert info_of(path).warnings == ()
    assert np.array_equal(voxels_of(path)[0], DATA)


def test_origins_are_named(tmp_path):
    origins = info_of(write_n5(tmp_path, DATA, {"transform": CELLMAP}), units="nm").origins
    assert origins == {
        "axes": "attribute `transform`",
        "voxel_size": "attribute `transform`",
        "offset": "attribute `transform`, less half a voxel",
        "units": "input.units",
    }


def test_no_metadata_is_said(tmp_path):
    info = info_of(write_zarr(tmp_path, DATA))
    assert (info.voxel_size, info.offset, info.origins["offset"]) == ((1, 1, 1), ZERO, "default")
    assert "no voxel size in its metadata, so 1 is used" in info.warnings[0]


@pytest.mark.parametrize(
    ("group", "own", "expected"),
    [
        (VIEWER | {"scales": [[1, 1, 1], [2, 2, 1]]}, {}, ((3, 4, 2), (-1.5, -1, -0.5), "um")),
        (
            {"resolution": [1, 2, 3], "offset": [10, 20, 30]},
            {"downsamplingFactors": [2, 2, 1]},
            ((3, 4, 2), (30, 20, 10), None),
        ),
        (
            {"multiscales": [{"datasets": [{"path": "s1", "transform": CELLMAP}]}]},
            {},
            CELLMAP_PLACE,
        ),
    ],
    ids=["viewer", "Paintera", "CellMap"],
)
def test_an_n5_level_finds_its_group(tmp_path, group, own, expected):
    assert placement_of(write_n5(tmp_path, DATA, own, "raw/s1", group)) == expected


def test_an_n5_level_without_factors_is_not_taken_for_the_finest(tmp_path):
    assert "no factors for level s1" in refusal_of(write_n5(tmp_path, DATA, {}, "raw/s1", VIEWER))


def test_doubtful_orders_in_n5(tmp_path):
    unnamed = write_n5(tmp_path, DATA, {"resolution": [40, 4, 4]}, "a")
    assert "may be in z, y, x. Fix it, or set input.voxel_size" in refusal_of(unnamed)
    assert info_of(unnamed, voxel_size=[40, 4, 4]).voxel_size == (40, 4, 4)
    named = write_n5(tmp_path, DATA, {"resolution": [40, 4, 4], "axes": list("zyx")}, "b")
    assert "Set input.axes" in refusal_of(named)
    assert info_of(named, axes=list("zyx")).voxel_size == (40, 4, 4)


def test_precomputed_scales(tmp_path):
    write_precomputed(tmp_path, DATA[:, :3, :4], (8, 10, 40), voxel_offset=[1, 2, 3], key="coarse")
    path = write_precomputed(tmp_path, DATA, (4, 5, 40), voxel_offset=[2, 4, 3])
    assert placement_of(path) == ((40, 5, 4), (120, 20, 8), "nm")
    assert placement_of(path / "coarse") == ((40, 10, 8), (120, 20, 8), "nm")
    assert np.array_equal(voxels_of(path / "coarse")[0], DATA[:, :3, :4])


@pytest.mark.parametrize("version", ["0.4", "0.5"])
@pytest.mark.parametrize("axes", ["yx", "xy", "cyx", "tyx", "xyz", "yzx", "zyxc", "tczyx", "xcytz"])
def test_ome_axes_in_any_order(tmp_path, version, axes):
    lengths = {"t": 2, "c": 3, "z": 4, "y": 5, "x": 6}
    sizes = {"t": 60, "c": 1, "z": 2, "y": 0.5, "x": 0.1}
    centres = {"t": 7, "c": 0, "z": 10, "y": 20, "x": 30}
    data = noise([lengths[axis] if axis in axes else 1 for axis in "tczyx"])
    stored = np.einsum(f"tczyx->{axes}", data)
    transforms = [scale(*map(sizes.get, axes)), translation(*map(centres.get, axes))]
    path = write_ome(tmp_path, {"0": (stored, transforms)}, axes, version)
    z, top = (2, 9) if "z" in axes else (1, 0)
    assert placement_of(path, time=0) == ((z, 0.5, 0.1), (top, 19.75, 29.95), "um")
    assert np.array_equal(voxels_of(path, time=len(data) - 1), data[-1])
    when = info_of(path, time=0).time_axis
    assert (when.start, when.step) == (7, 60) if "t" in axes else when is None


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_ome_levels(tmp_path, version):
    levels = {
        "coarse/image": (DATA[:, ::2, ::2], [scale(4, 2, 2), translation(0, 0.5, 0.5)]),
        "fine/image": (DATA, [scale(4, 1, 1)]),
    }
    outer = [scale(10, 10, 10), translation(100, 0, 0)]
    path = write_ome(tmp_path, levels, "zyx", version, coordinateTransformations=outer)
    assert placement_of(path) == ((40, 10, 10), (80, -5, -5), "um")
    (link := tmp_path / "link").symlink_to(path / "coarse/image")
    for level in (path / "coarse/image", link):
        assert placement_of(level) == ((40, 20, 20), (80, -5, -5), "um")


def test_ome_translation_before_scale_is_composed(tmp_path):
    path = write_ome(tmp_path, {"0": (DATA[0], [translation(10, 10), scale(2, 2)])}, "yx")
    assert info_of(path).offset == (0, 19, 19)


def test_ome_beside_a_corner_that_agrees(tmp_path):
    path = write_ome(tmp_path, {"0": (DATA, [scale(4, 2, 2), translation(10, 1, 1)])}, "zyx")
    write_zarr(tmp_path, DATA, {"resolution": [4, 2, 2], "offset": [8, 0, 0]}, "0", overwrite=True)
    assert placement_of(path) == ((4, 2, 2), (8, 0, 0), "um")


@pytest.mark.parametrize(
    ("attributes", "override", "values"),
    [
        (
            {"resolution": [8, 4, 2], "voxel_size": [8, 4, 4]},
            "voxel_size",
            ["[8, 4, 2]", "[8, 4, 4]"],
        ),
        ({"transform": CELLMAP} | VIEWER, "voxel_size", ["[8, 4, 2]", "[3000, 2000, 1000]"]),
        (
            {"transform": CELLMAP, "offset": [28, 30, 32]},
            "offset",
            ["[28, 30, 32]", "[24, 28, 31]"],
        ),
    ],
)
def test_contradictions_name_both_values_and_the_override(tmp_path, attributes, override, values):
    path = write_zarr(tmp_path, DATA, attributes)
    message = refusal_of(path)
    assert all(part in message for part in [*values, f"Set input.{override}"])
    assert getattr(info_of(path, **{override: [5, 6, 7]}), override) == (5, 6, 7)


@pytest.mark.parametrize(
    "attributes",
    [
        {"resolution": "8nm"},
        {"resolution": [0, 4, 4]},
        {"resolution": [1, 2, 3, 4, 5]},
        {"offset": [None, 0, 0]},
        {"transform": {"axes": list("zyx")}},
    ],
)
def test_malformed_metadata_is_refused_until_overridden(tmp_path, attributes):
    path = write_zarr(tmp_path, DATA, attributes)
    assert re.search(r"set (both )?input\.voxel_size", refusal_of(path))
    assert placement_of(path, voxel_size=[3, 2, 1], offset=[1, 2, 3])[:2] == ((3, 2, 1), (1, 2, 3))


def test_overrides_and_units(tmp_path):
    path = write_zarr(tmp_path, DATA, {"voxel_size": [4, 2, 2], "offset": [8, 0, 0], "units": "um"})
    in_nm = placement_of(path, voxel_size=[40, 4, 4], units="nanometer")
    assert in_nm == ((40, 4, 4), (8000, 0, 0), "nm")
    relabelled = info_of(path, units="nm")
    assert relabelled.voxel_size == (4, 2, 2) and "unconverted" in relabelled.warnings[0]
    assert "Give one number for each" in refusal_of(path, voxel_size=[4, 4])
    assert "unknown unit `furlong`" in refusal_of(path, units="furlong")


def test_units():
    for name, form in itertools.product(["µm", "micron", "micrometers"], [str, str.upper]):
        assert canonical_unit(form(name)) == "um"
    assert [canonical_unit(name) for name in ("pixels", None, "ms")] == [None, None, "ms"]
    assert (ome_unit("nm"), ome_unit(None)) == ("nanometer", None)
    assert (convert(0.0046, "um", "nm"), convert(3, None, "nm")) == (4.6, 3)
    with pytest.raises(VolumeError, match="can't be converted"):
        convert(1, "ms", "nm")
