import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from funlib.geometry import Roi
from PIL import Image

from blockpredict.volumes.chunk_cache import ChunkCache
from blockpredict.volumes.opening import storage_root
from tests.volumes.files import (
    info_of,
    noise,
    opened,
    refusal_of,
    voxels_of,
    write_sections,
    write_tiff,
)

DATA = noise((4, 20, 30), "uint8")


def warnings_of(path):
    return " ".join(info_of(path, voxel_size=[1, 1, 1]).warnings)


def test_stray_files_are_left_out(tmp_path):
    path = write_sections(tmp_path, DATA)
    for name in ("._s8.tif", ".DS_Store", "Thumbs.db", "notes.txt", "info", "s12.tif.bak"):
        (path / name).write_text("stray")
    (path / "s13.tif").mkdir()
    assert warnings_of(path) == ""
    write_tiff(path, DATA[0], "projection.tif")
    Image.fromarray(DATA[0, :5]).save(path / "overview_10x.png")
    assert "left out: overview_10x.png, projection.tif" in warnings_of(path)
    assert np.array_equal(voxels_of(path)[0], DATA)


def test_two_series_need_a_pattern(tmp_path):
    write_sections(tmp_path, DATA, "raw_{}.png")
    path = write_sections(tmp_path, DATA[:2] // 2, "labels_{}.png")
    assert "such as raw_*.png" in refusal_of(path)
    assert np.array_equal(voxels_of(path / "raw_*.png")[0], DATA)
    assert storage_root(str(path / "raw_*.png")) == path
    assert "matches no TIFF or PNG file" in refusal_of(path / "mask_*.png")


def test_a_section_with_an_odd_name_is_not_dropped(tmp_path):
    path = write_sections(tmp_path, DATA, numbers=["1", "2_redo", "3", "4"])
    assert "s2_redo.tif" in refusal_of(path)
    assert np.array_equal(voxels_of(path / "*")[0], DATA)


@pytest.mark.parametrize(
    "names",
    [
        ["s50", "s100", "s150", "s200"],
        ["s0901_1", "s0930_2", "s1002_3", "s1031_4"],
        ["b7_z1", "b3_z2", "b9_z3", "b1_z4"],
        ["20240131T235958_1", "20240131T235958_2", "20240131T235959_3", "20240131T235959_4"],
        ["sample_C_1", "sample_C_2", "sample_C_3", "sample_C_4"],
        ["sa", "sb", "sc", "sd"],
        ["z0um", "z2.25um", "z4.5um", "z6.75um"],
        ["z0.25", "z0.5", "z0.75", "z1"],
        ["z0.33", "z0.67", "z1.00", "z1.33"],
        ["z-20", "z-10", "z0", "z10"],
        ["z_-4", "z_-3", "z_-2", "z_-1"],
        ["z-1.5", "z-0.5", "z+0.5", "z+1.5"],
        ["s-8", "s-9", "s-10", "s-11"],
        ["z-1", "z-2", "z-3", "z-4"],
        ["z-010", "z-020", "z-030", "z-040"],
        ["v1.8", "v1.9", "v1.10", "v1.11"],
        ["run2.001", "run2.002", "run2.003", "run2.004"],
        ["t0_z1_c2", "t0_z2_c2", "t0_z3_c2", "t0_z4_c2"],
    ],
    ids=lambda names: names[1],
)
def test_sections_are_in_the_order_of_their_numbers(tmp_path, names):
    path = write_sections(tmp_path, DATA, "{}.tif", names)
    assert not warnings_of(path)
    assert np.array_equal(voxels_of(path), DATA[np.newaxis])


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["s1", "s2", "s4", "s5"], "gap in its numbers between s2.tif and s4.tif"),
        (["s10", "s30", "s40", "s50"], "between s10.tif and s30.tif"),
        (["z0", "z0.5", "z1.5", "z2"], "between z0.5.tif and z1.5.tif"),
        (["s1", "s3", "s6", "s8"], "4 missing"),
        (["s0", "s17", "s60", "s200"], "uneven steps"),
        (["s1_1", "s1_2", "s2_1", "s2_2"], "numbers repeat"),
        (["x0_z1", "x0_z2", "x1_z1", "x1_z2"], "numbers repeat"),
        (["z-10", "z-20", "z-30", "z-40"], "may be a minus sign"),
    ],
)
def test_unclear_numbers_are_refused_until_gaps_is_set(tmp_path, names, cause):
    path = write_sections(tmp_path, DATA, "{}.tif", names)
    assert cause in refusal_of(path) and "input.gaps" in refusal_of(path)
    assert np.array_equal(voxels_of(path, gaps="ignore")[0], DATA)


@pytest.mark.parametrize("double", ["s02", "s2 (1)", "s2_redo"])
@pytest.mark.parametrize("gaps", [None, "zeros", "ignore"])
def test_a_doubled_section_is_refused(tmp_path, double, gaps):
    path = write_sections(tmp_path, DATA, "{}.tif", ["s1", "s2", double, "s3"])
    assert "doubled section" in refusal_of(path / "*", gaps=gaps)


def test_a_first_section_with_no_number_is_not_dropped(tmp_path):
    path = write_sections(tmp_path, DATA, "scan{}.tif", ["", "_1", "_2", "_3"])
    assert "1 like scan.tif" in refusal_of(path)
    assert np.array_equal(voxels_of(path / "*", gaps="ignore")[0], DATA)


def test_gaps_are_filled(tmp_path):
    path = write_sections(tmp_path, DATA, numbers=[5, 10, 25, 30])
    repeated = DATA[[0, 1, 1, 1, 2, 3]]
    assert np.array_equal(voxels_of(path, gaps="repeat")[0], repeated)
    repeated[2:4] = 0
    assert np.array_equal(voxels_of(path, gaps="zeros")[0], repeated)


@pytest.mark.parametrize(
    "pattern", ["a_t{t}_z{z:03}_c{c}", "C{c}-Z{z}-T{t}", "img_channel{c:03}_time{t:03}_{z}"]
)
def test_a_file_for_each_time_point_channel_and_plane(tmp_path, pattern):
    data = noise((2, 2, 3, 20, 30))
    names = [pattern.format(t=t, c=488 + 73 * c, z=z + 1) for t, c, z in np.ndindex(2, 2, 3)]
    path = write_sections(tmp_path, data.reshape(-1, 20, 30), "{}.tif", names)
    assert "has 2 time points. Set input.time" in refusal_of(path)
    assert np.array_equal(voxels_of(path, time=1), data[1])

    (path / f"{names[-1]}.tif").unlink()
    assert "at t 1, c 1, z 2" in refusal_of(path, time=1, gaps="ignore")
    data[1, 1, 2] = data[1, 1, 1]
    assert np.array_equal(voxels_of(path, time=1, gaps="repeat"), data[1])


def test_a_file_for_each_time_point(tmp_path):
    path = write_sections(tmp_path, DATA, "t{:03}.tif")
    assert np.array_equal(voxels_of(path, time=2)[0, 0], DATA[2])
    assert np.array_equal(voxels_of(path, axes="zyx")[0], DATA)


@pytest.mark.parametrize("odd", [DATA[0, 1:], DATA[0].astype("uint16")])
def test_sections_that_differ_are_refused(tmp_path, odd):
    path = write_sections(tmp_path, [DATA[0], odd, DATA[2]])
    assert f"but s9.tif is {odd.dtype} of shape {list(odd.shape)}" in refusal_of(path)


def test_of_many_sections_each_is_checked_when_it_is_read(tmp_path):
    path = write_sections(tmp_path, noise((130, 6, 6), "uint8"), "{}.png", range(130))
    Image.fromarray(DATA[0]).save(path / "1.png")
    with opened(path) as volume, pytest.raises(OSError, match=r"1\.png is uint8 of shape"):
        volume.read(Roi((0, 0, 0), (2, 2, 2)))


def test_a_broken_section_is_named(tmp_path):
    path = write_sections(tmp_path, DATA)
    (path / "s10.tif").write_bytes(b"")
    assert "section s10.tif that can't be opened" in refusal_of(path)


def test_a_folder_of_stacks_lists_them(tmp_path):
    for name in ("t1.tif", "t2.tif"):
        write_tiff(tmp_path, DATA, name)
    assert "Add one of these to the path: t1.tif, t2.tif" in refusal_of(tmp_path)


@pytest.mark.parametrize("pattern", ["{}.png", "{}.tif"])
def test_colours_are_channels(tmp_path, pattern):
    data = noise((4, 20, 30, 3), "uint8")
    assert np.array_equal(
        voxels_of(write_sections(tmp_path, data, pattern)), data.transpose(3, 0, 1, 2)
    )


def test_imagej_sections_with_channels_and_calibration(tmp_path):
    data = noise((4, 2, 20, 30))
    metadata = {"axes": "CYX", "unit": "nm"}
    path = write_sections(tmp_path, data, imagej=True, resolution=(0.25, 0.25), metadata=metadata)
    assert np.array_equal(voxels_of(path), data.swapaxes(0, 1))
    assert info_of(path).voxel_size == (1, 4, 4)
    assert "no `spacing`" in info_of(path).warnings[0]


@pytest.mark.parametrize("image", [DATA[0], DATA[0] > 99, noise((20, 30))])
def test_a_single_png_is_2d(tmp_path, image):
    Image.fromarray(image).save(path := tmp_path / "a.png")
    assert info_of(path).ndim == 2
    assert voxels_of(path).dtype == image.dtype and np.array_equal(voxels_of(path)[0, 0], image)


@pytest.mark.parametrize("grey", [True, False])
def test_a_palette_gives_its_indices(tmp_path, grey):
    image = Image.fromarray(DATA[0])
    image.putpalette([value if grey else 255 - value for value in range(256) for _ in "rgb"])
    image.save(path := tmp_path / "a.png")
    assert np.array_equal(voxels_of(path, normalize=None if grey else "none")[0, 0], DATA[0])
    assert grey or "indices and not colours. Set input.normalize" in refusal_of(path)


def test_16_bit_colours_are_not_cut_to_8(tmp_path):
    imagecodecs = pytest.importorskip("imagecodecs")
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(noise((20, 30, 3))))
    assert "16-bit colours" in refusal_of(tmp_path / "a.png")


def test_a_png_above_the_size_limit_of_pillow(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert np.array_equal(voxels_of(write_sections(tmp_path, DATA, "{}.png"))[0], DATA)


def test_the_cache_drops_what_was_used_least_recently():
    cache, decoded = ChunkCache(most_bytes=20), []
    for key in "abacab":
        cache.get(key, lambda key=key: decoded.append(key) or np.zeros(10, "uint8"))
    assert decoded == list("abcb")


def test_threads_that_want_one_piece_share_its_decode():
    cache, decodes, together = ChunkCache(), [], threading.Barrier(4)

    def decode():
        decodes.append(1)
        time.sleep(0.05)
        return np.arange(3)

    def get(_):
        together.wait()
        return cache.get("piece", decode).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(get, range(4))) == [[0, 1, 2]] * 4
    assert len(decodes) == 1


def test_a_piece_that_failed_is_decoded_again():
    cache = ChunkCache()
    with pytest.raises(ZeroDivisionError):
        cache.get("piece", lambda: 1 / 0)
    assert cache.get("piece", lambda: np.arange(3)).tolist() == [0, 1, 2]
