"""What is particular to CZI, ND2 and LIF files."""

import sys
import tracemalloc

import liffile
import nd2
import numpy as np
import pytest
from funlib.geometry import Roi
from pylibCZIrw import czi

from blockpredict.errors import MissingExtraError
from tests.formats.vendor_files import write_czi, write_lif, write_nd2
from tests.volumes.files import info_of, noise, opened, placement_of, refusal_of, voxels_of

DATA = noise((2, 3, 4, 7, 9))  # t, c, z, y, x
WRITERS = {
    "pylibCZIrw.czi": write_czi,
    "nd2": lambda folder, data, **more: write_nd2(
        folder, np.moveaxis(data, 1, -1).copy(), loops="tz", **more
    ),
    "liffile": lambda folder, data, **more: write_lif(
        folder, data.swapaxes(1, 2), axes="tzcyx", **more
    ),
}
each_format = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


@each_format
def test_times_channels_and_voxel_size(tmp_path, write):
    path = write(tmp_path, DATA, voxel_size=(1.5, 0.207, 0.207))
    assert placement_of(path, time=0) == ((1.5, 0.207, 0.207), (0, 0, 0), "um")
    assert np.array_equal(voxels_of(path, time=1), DATA[1])
    assert np.array_equal(voxels_of(path / "0", time=0, channels=[1, 2, 0]), DATA[0, [1, 2, 0]])
    assert "holds the images: 0 (" in refusal_of(path / "1", time=0)


@each_format
def test_a_single_section_is_2d(tmp_path, write):
    path = write(tmp_path, DATA[:, :, :1], voxel_size=(0, 0.5, 0.5))
    info = info_of(path, time=0)
    assert (info.ndim, info.voxel_size[1:]) == (2, (0.5, 0.5))
    assert np.array_equal(voxels_of(path, time=1), DATA[1, :, :1])


@each_format
def test_no_voxel_size_is_made_up(tmp_path, write):
    assert "voxel size" in " ".join(info_of(write(tmp_path, DATA), time=0).warnings)
    path = write(tmp_path, DATA, voxel_size=(0, 0.5, 0.5))
    assert "input.voxel_size" in refusal_of(path, time=0)
    assert info_of(path, time=0, voxel_size=[3, 1, 1]).voxel_size == (3, 1, 1)


@each_format
def test_a_box_is_read_without_the_rest(tmp_path, write):
    with opened(write(tmp_path, np.ones((1, 1, 4, 1024, 1024), "uint16"))) as volume:
        tracemalloc.start()
        voxels = volume.read(Roi((0, 500, 500), (4, 16, 16)))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert voxels.all() and peak < 500_000  # a section has 2 MB


@each_format
def test_a_job_over_all_time_points(job, write):
    job.settings |= {"model": {"factory": "torch.nn:Identity"}, "blocks": {"shape": [2, 4, 9]}}
    path = write(job.folder, DATA, voxel_size=(2, 1, 1))
    job.settings["input"] = {"path": str(path), "normalize": "none", "time": "all"}
    job.run()
    assert np.array_equal(job.stored(), DATA)


@pytest.mark.parametrize("library", WRITERS)
def test_a_missing_library_names_the_extra(tmp_path, monkeypatch, library):
    path = WRITERS[library](tmp_path, DATA)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(MissingExtraError, match="`vendors` extra"):
        info_of(path)


@each_format
def test_a_file_of_another_kind_is_refused(tmp_path, write):
    path = write(tmp_path, DATA)
    path.write_bytes(b"not an image" * 100)
    assert "can't be opened" in refusal_of(path)


def test_czi_scenes_have_their_own_place_and_planes(tmp_path):
    first, second, path = DATA[0, 0], DATA[1, 0, :2, :5], tmp_path / "scenes.czi"
    with czi.create_czi(str(path)) as file:
        for z, section in enumerate(first):
            file.write(section, (0, 0), {"Z": z + 1}, scene=1)
        for z, section in enumerate(second):
            file.write(section, (3, -2), {"Z": z + 2}, scene=4)  # it overlaps the first
        file.write_metadata(scale_x=1e-7, scale_y=2e-7, scale_z=3e-7)
    assert "holds 2 images" in refusal_of(path)
    assert np.array_equal(voxels_of(path / "0")[0], first)
    assert np.array_equal(voxels_of(path / "1")[0], second)
    assert info_of(path / "1").voxel_size == (0.3, 0.2, 0.1)


def test_czi_tiles_that_disagree_are_the_same_in_any_box(tmp_path):
    path, expected = tmp_path / "tiles.czi", np.zeros((15, 17), "uint16")
    with czi.create_czi(str(path)) as file:
        for tile, (y, x) in zip(DATA[0, 0], [(0, 0), (0, 8), (8, 1), (4, 4)], strict=True):
            file.write(tile, (x, y))
            expected[y : y + 7, x : x + 9] = tile
    with opened(path) as volume:
        for y, x in np.ndindex(13, 15):
            found = volume.read(Roi((0, y, x), (1, 3, 3)))
            assert np.array_equal(found[0, 0], expected[y : y + 3, x : x + 3])


def test_czi_colours_are_red_green_blue(tmp_path):
    path, blue_first = tmp_path / "slide.czi", noise((7, 9, 3))
    with czi.create_czi(str(path)) as file:
        file.write(blue_first)
    assert np.array_equal(voxels_of(path)[:, 0], np.moveaxis(blue_first, -1, 0)[::-1])
    assert np.array_equal(voxels_of(path, channels=[1, 2])[1, 0], blue_first[..., 0])


def test_czi_refusals(tmp_path, monkeypatch):
    path = tmp_path / "mixed.czi"
    with czi.create_czi(str(path)) as file:
        file.write(DATA[0, 0, 0])
        file.write(DATA[0, 0, 0].astype("uint8"), plane={"C": 1})
    assert "Gray16 and Gray8" in refusal_of(path)
    # The writer's interface has no other axes, but the library under it has.
    monkeypatch.setattr(czi.CziWriter, "_create_plane", staticmethod(lambda plane, _: plane))
    with czi.create_czi(str(path), exist_ok=True) as file:
        for phase in range(3):
            file.write(DATA[0, 0, phase], plane={"C": 0, "H": phase})
    assert "3 steps along phase" in refusal_of(path)


def test_an_absent_czi_plane_is_not_read_as_zeros(tmp_path):
    path = write_czi(tmp_path, DATA, absent=[(1, 2, 3)])
    assert "lacks 1 of its planes" in " ".join(info_of(path, time=0).warnings)
    assert np.array_equal(voxels_of(path, time=0), DATA[0])
    with pytest.raises(ValueError, match=r"no plane at t, c, z = \[1, 2, 3\]"):
        voxels_of(path, time=1)


@pytest.mark.parametrize("loops", ["tpz", "zpt"])
def test_nd2_positions_in_any_order_of_loops(tmp_path, loops):
    data = noise((2, 3, 4, 7, 9, 2))
    path = write_nd2(tmp_path, data, loops=loops)
    whole = nd2.imread(path)
    assert np.array_equal(whole, np.moveaxis(data, -1, 3))
    assert "2 (well 2)" in refusal_of(path)
    stack = whole[1, 2] if loops == "tpz" else whole[:, 2, 1]
    assert np.array_equal(voxels_of(path / "2", time=1), stack.swapaxes(0, 1))


@pytest.mark.parametrize("compressed", [False, True])
def test_an_absent_nd2_frame_is_not_read_as_zeros(tmp_path, compressed):
    dark = np.zeros((2, 4, 7, 8), "uint16")
    path = write_nd2(tmp_path, dark, loops="tz", frames=7, compressed=compressed)
    assert np.array_equal(voxels_of(path, time=0)[0], dark[0])
    with pytest.raises(ValueError, match="no frame 7"):
        voxels_of(path, time=1)


def test_nd2_time_step(tmp_path):
    when = info_of(write_nd2(tmp_path, DATA[:, 0, 0], loops="t"), time=0).time_axis
    assert (when.step, when.units) == (0.001, "s")


def test_nd2_colours_and_refusals(tmp_path):
    colours = noise((7, 9, 6), "uint8")
    path = write_nd2(tmp_path, colours[..., :3].copy(), loops="", rgb=True)
    assert "whether red or blue is first. Set input.channels" in refusal_of(path)
    voxels = voxels_of(path, channels=[0, 1, 2])
    assert np.array_equal(voxels[:, 0], np.moveaxis(colours[..., :3], -1, 0))
    assert "each in colour" in refusal_of(write_nd2(tmp_path, colours, loops="", rgb=True))
    assert "4 steps along a custom loop" in refusal_of(write_nd2(tmp_path, DATA[0, 0], loops="?"))


@pytest.mark.parametrize("axes", ["tczyx", "tzcyx", "cztyx", "tzyxc"])
def test_lif_images_in_any_order_of_axes(tmp_path, axes):
    stored = np.einsum(f"tczyx->{axes}", DATA)
    path = write_lif(tmp_path, stored // 2, stored, axes=axes, voxel_size=(-3, 0.2, 0.1))
    assert np.array_equal(liffile.imread(path, 1), stored)
    assert "1 (Series1)" in refusal_of(path, time=0)
    assert np.array_equal(voxels_of(path / "1", time=1), DATA[1])
    assert info_of(path / "1", time=0).voxel_size == (3, 0.2, 0.1)


def test_lif_colours_and_mosaics(tmp_path):
    path = write_lif(tmp_path, noise((7, 9, 3)), axes="yxc", tags=(3, 2, 1))
    assert np.array_equal(voxels_of(path)[:, 0], np.moveaxis(liffile.imread(path), -1, 0))
    assert "tiles of a mosaic" in refusal_of(write_lif(tmp_path, DATA[0], axes="mzyx"))


def test_a_lif_image_that_is_cut_short_is_refused(tmp_path):
    path = write_lif(tmp_path, DATA[0, 0])
    path.write_bytes(path.read_bytes()[:-2])
    assert "too few bytes" in refusal_of(path)
