import tracemalloc

import numpy as np
import pytest
import tifffile
from funlib.geometry import Roi
from PIL import Image

from tests.volumes.files import (
    info_of,
    noise,
    opened,
    placement_of,
    refusal_of,
    voxels_of,
    write_tiff,
)

DATA = noise((5, 20, 30))


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("TZCYX", {"imagej": True}),
        ("TZCYX", {"imagej": True, "truncate": True}),
        ("TCZYX", {"ome": True}),
        ("CZTYX", {"ome": True, "compression": "zlib"}),
        ("ZTCYX", {}),
        ("TZYXS", {"photometric": "rgb", "ome": True}),
        ("TZYXS", {"photometric": "rgb", "tile": (16, 16), "compression": "zlib"}),
        ("TZSYX", {"photometric": "rgb", "planarconfig": "separate"}),
        ("TZSYX", {"photometric": "rgb", "planarconfig": "separate", "compression": "zlib"}),
    ],
)
def test_hyperstacks(tmp_path, axes, options):
    data = noise((2, 3, 5, 20, 30))
    stored = data.transpose(["TCZYX".index(axis) for axis in axes.replace("S", "C")])
    path = write_tiff(tmp_path, stored, metadata={"axes": axes}, **options)
    with opened(path, time=1, channels=[2, 1]) as volume:
        voxels = volume.read(Roi((1, 2, 3), (3, 17, 20)))
    assert np.array_equal(voxels, data[1, [2, 1], 1:4, 2:19, 3:23])


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float16", "float32", "bool"])
def test_types(tmp_path, dtype):
    data = (DATA % 7).astype(dtype)
    voxels = voxels_of(write_tiff(tmp_path, data))[0]
    assert voxels.dtype == data.dtype and np.array_equal(voxels, data)


@pytest.mark.parametrize(("shape", "ndim"), [((20, 30), 2), ((1, 20, 30), 3), ((5, 1, 30), 3)])
def test_flat_shapes(tmp_path, shape, ndim):
    path = write_tiff(tmp_path, noise(shape))
    assert info_of(path).ndim == ndim
    assert np.array_equal(voxels_of(path).reshape(shape), noise(shape))


@pytest.mark.parametrize("compression", [None, "packbits", "tiff_lzw"])
def test_a_stack_that_pillow_wrote(tmp_path, compression):
    first, *rest = map(Image.fromarray, DATA)
    first.save(tmp_path / "a.tif", save_all=True, append_images=rest, compression=compression)
    assert np.array_equal(voxels_of(tmp_path / "a.tif")[0], DATA)


@pytest.mark.parametrize("metadata", [{}, None])
@pytest.mark.parametrize("count", [5, 12])
def test_pages_appended_one_by_one_in_several_encodings(tmp_path, metadata, count):
    data = noise((count, 20, 30))
    for number, page in enumerate(data):
        compression = "zlib" if number == 3 else None
        path = write_tiff(tmp_path, page, append=True, metadata=metadata, compression=compression)
    assert np.array_equal(voxels_of(path)[0], data)


def test_a_box_of_a_huge_file_takes_little_memory(tmp_path):
    path = tmp_path / "huge.tif"
    array = tifffile.memmap(path, shape=(5, 12_000, 12_000), dtype="uint16")  # a sparse file
    array[:, 9000:9020, 7000:7030] = DATA
    del array
    with opened(path) as volume:
        tracemalloc.start()
        voxels = volume.read(Roi((0, 9000, 7000), DATA.shape))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert np.array_equal(voxels[0], DATA) and peak < 200_000


def test_one_of_several_images(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "two.ome.tif") as writer:
        for size in (2, 3):
            metadata = {"axes": "ZYX", **{f"PhysicalSize{axis}": size for axis in "ZYX"}}
            writer.write(DATA * size, metadata=metadata)
    assert "holds 2 images. Add one of these to the path: 0 (shape [5, 20, 30])" in refusal_of(path)
    assert "does not exist" in refusal_of(path / "2")
    assert np.array_equal(voxels_of(path / "1")[0], DATA * 3)
    assert info_of(path / "1").voxel_size == (3, 3, 3)


def test_a_pyramid_means_its_finest_level(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "levels.ome.tif") as writer:
        writer.write(DATA, subifds=1, tile=(16, 16), metadata={"axes": "ZYX"})
        writer.write(DATA[:, ::2, ::2], subfiletype=1, tile=(16, 16))
    assert np.array_equal(voxels_of(path)[0], DATA)


def write_ome_set(folder):
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="z{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(5)
    )
    for z, section in enumerate(DATA):
        description = (
            '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="urn:uuid:{z}"><Image ID="Image:0"><Pixels ID="Pixels:0" Type="uint16" '
            'DimensionOrder="XYZCT" SizeX="30" SizeY="20" SizeZ="5" SizeC="1" SizeT="1" '
            'PhysicalSizeX="1" PhysicalSizeY="2" PhysicalSizeZ="3">'
            f'<Channel ID="Channel:0:0" SamplesPerPixel="1"/>{planes}</Pixels></Image></OME>'
        )
        write_tiff(folder, section, f"z{z}.ome.tif", description=description, metadata=None)


def test_an_ome_image_in_several_files(tmp_path):
    write_ome_set(tmp_path)
    for path in (tmp_path / "z2.ome.tif", tmp_path):
        assert np.array_equal(voxels_of(path)[0], DATA)
        assert placement_of(path) == ((3, 2, 1), (0, 0, 0), "um")
    (tmp_path / "z3.ome.tif").unlink()
    assert "lacks 1 of the 5 planes" in refusal_of(tmp_path / "z2.ome.tif")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"metadata": None},
        {"metadata": None, "compression": "zlib"},
        {"imagej": True},
        {"imagej": True, "truncate": True},
        {"ome": True},
    ],
)
def test_half_a_file_is_not_taken_for_fewer_sections(tmp_path, options):
    path = write_tiff(tmp_path, DATA, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "cut short" in refusal_of(path)


def test_a_sparse_page_is_read_but_one_that_was_never_written_raises(tmp_path):
    tile = noise((16, 16))
    options = {"dtype": "uint16", "tile": (16, 16), "compression": "zlib"}
    path = write_tiff(tmp_path, iter([tile, None]), shape=(16, 32), **options)
    assert np.array_equal(voxels_of(path)[0, 0], np.hstack([tile, 0 * tile]))
    path = write_tiff(tmp_path, iter([tile, tile, None, None]), shape=(2, 16, 32), **options)
    with pytest.raises(OSError, match="never written"):
        voxels_of(path)


def test_three_sections_stored_as_colours(tmp_path):
    path = write_tiff(tmp_path, DATA[:3], photometric="rgb", planarconfig="separate")
    assert "may be sections. Set input.axes" in refusal_of(path)
    assert np.array_equal(voxels_of(path, axes=list("zyx"))[0], DATA[:3])


def test_two_unnamed_axes_are_refused(tmp_path):
    assert "Set input.axes" in refusal_of(write_tiff(tmp_path, noise((2, 5, 20, 30))))


def imagej(folder, resolution, **metadata):
    metadata["axes"] = "ZYX"
    return write_tiff(folder, DATA, imagej=True, resolution=resolution, metadata=metadata)


def test_imagej_calibration(tmp_path):
    path = imagej(tmp_path, (1 / 0.108, 1 / 0.2), spacing=0.3, unit="micron", xorigin=-10)
    assert placement_of(path) == ((0.3, 0.2, 0.108), (0, 0, 1.08), "um")


def test_imagej_cuts_its_resolution_to_six_places(tmp_path):
    path = imagej(tmp_path, [(9259259, 10**6)] * 2, spacing=300, unit="\\u00B5m", zunit="nm")
    assert placement_of(path) == ((0.3, 0.108, 0.108), (0, 0, 0), "um")


@pytest.mark.parametrize(
    ("resolution", "unit", "size", "warning"),
    [((2, 2), "um", (1, 0.5, 0.5), "no `spacing`"), ((72, 72), "inch", (1, 1, 1), "72 dpi")],
)
def test_doubtful_imagej_calibration(tmp_path, resolution, unit, size, warning):
    info = info_of(imagej(tmp_path, resolution, unit=unit))
    assert info.voxel_size == size and warning in info.warnings[0]


def test_ome_sizes_in_several_units(tmp_path):
    sizes = {"PhysicalSizeX": 0.1, "PhysicalSizeY": 0.2, "PhysicalSizeZ": 500}
    metadata = {"axes": "ZYX", "PhysicalSizeZUnit": "nm", **sizes}
    path = write_tiff(tmp_path, DATA, ome=True, metadata=metadata)
    assert placement_of(path) == ((0.5, 0.2, 0.1), (0, 0, 0), "um")
