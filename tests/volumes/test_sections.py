import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from funlib.geometry import Roi
from PIL import Image

from blockpredict.volumes.opening import storage_root
from blockpredict.volumes.readers.piece_cache import PieceCache
from tests.volumes.files import (
    facts_of,
    noise,
    opened,
    refusal_of,
    voxels_of,
    write_sections,
    write_tiff,
)

DATA = noise((4, 20, 30), "uint8")


def warnings_of(path):
    return " ".join(facts_of(path, voxel_size=[1, 1, 1]).warnings)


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
    ("numbers", "warning"),
    [
        ([1, 2, 4, 5], "gap in its numbers between s2.tif and s4.tif"),
        (["1_c1", "1_c2", "2_c1", "2_c2"], "numbers repeat"),
        ([50, 100, 150, 200], ""),
        (["0901_1", "0930_2", "1002_3", "1031_4"], ""),
        ("abcd", ""),
    ],
)
def test_numbering(tmp_path, numbers, warning):
    path = write_sections(tmp_path, DATA, numbers=numbers)
    assert warning in warnings_of(path) if warning else not warnings_of(path)
    assert np.array_equal(voxels_of(path)[0], DATA)


def test_negative_numbers_are_not_guessed_at(tmp_path):
    path = write_sections(tmp_path, DATA, "z_{}.tif", numbers=[-2, -1, 0, 1])
    assert "several series" in refusal_of(path)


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
    assert facts_of(path).voxel_size == (1, 4, 4)
    assert "no `spacing`" in facts_of(path).warnings[0]


@pytest.mark.parametrize("image", [DATA[0], DATA[0] > 99, noise((20, 30))])
def test_a_single_png_is_2d(tmp_path, image):
    Image.fromarray(image).save(path := tmp_path / "a.png")
    assert facts_of(path).ndim == 2
    assert voxels_of(path).dtype == image.dtype and np.array_equal(voxels_of(path)[0, 0], image)


@pytest.mark.parametrize("grey", [True, False])
def test_a_palette_gives_its_indices(tmp_path, grey):
    image = Image.fromarray(DATA[0])
    image.putpalette([value if grey else 255 - value for value in range(256) for _ in "rgb"])
    image.save(path := tmp_path / "a.png")
    assert np.array_equal(voxels_of(path)[0, 0], DATA[0])
    assert any("palette" in warning for warning in facts_of(path).warnings) != grey


def test_16_bit_colours_are_not_cut_to_8(tmp_path):
    imagecodecs = pytest.importorskip("imagecodecs")
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(noise((20, 30, 3))))
    assert "16-bit colours" in refusal_of(tmp_path / "a.png")


def test_a_png_above_the_size_limit_of_pillow(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert np.array_equal(voxels_of(write_sections(tmp_path, DATA, "{}.png"))[0], DATA)


def test_the_cache_drops_what_was_used_least_recently():
    cache, decoded = PieceCache(most_bytes=20), []
    for key in "abacab":
        cache.get(key, lambda key=key: decoded.append(key) or np.zeros(10, "uint8"))
    assert decoded == list("abcb")


def test_threads_that_want_one_piece_share_its_decode():
    cache, decodes, together = PieceCache(), [], threading.Barrier(4)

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
    cache = PieceCache()
    with pytest.raises(ZeroDivisionError):
        cache.get("piece", lambda: 1 / 0)
    assert cache.get("piece", lambda: np.arange(3)).tolist() == [0, 1, 2]
