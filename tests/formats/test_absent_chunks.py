"""What is out of reach never reads as the fill value without a word."""

import bz2
import gzip
import shutil

import h5py
import imagecodecs
import numpy as np
import pytest
from funlib.geometry import Roi

from blockpredict.formats.common import chunk_files
from tests.volumes import files
from tests.volumes.files import info_of, noise, opened, refusal_of, voxels_of, write_zarr

DATA = noise((3, 20, 30))
NESTED = {"name": "v2", "separator": "/"}
WRITERS = {
    "zarr 2": lambda folder: write_zarr(folder, DATA),
    "nested": lambda folder: write_zarr(folder, DATA, chunk_key_encoding=NESTED),
    "zarr 3": lambda folder: write_zarr(folder, DATA, zarr_format=3, fill_value=7),
    "sharded": lambda folder: write_zarr(folder, DATA, zarr_format=3, shards=(2, 16, 32)),
    "n5": lambda folder: files.write_n5(folder, DATA),
    "precomputed": lambda folder: files.write_precomputed(folder, DATA, voxel_offset=[5, -6, 7]),
}


def chunks_of(path):
    found = (file for file in path.rglob("*") if file.is_file())
    return sorted(file for file in found if file.name[0].isdigit())


def url_of(path, server):
    return f"{server.url}/{path.relative_to(server.root)}"


def seems_empty(path):
    return any("has no chunk" in warning for warning in info_of(path).warnings)


def dangle(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    path.symlink_to("/unmounted/chunk")


@pytest.mark.parametrize("kind", WRITERS)
def test_an_array_with_no_chunks_gets_a_warning(tmp_path, http, kind):
    path = WRITERS[kind](tmp_path)
    kept, *others = chunks_of(path)
    for chunk in others:
        chunk.unlink()
    assert not seems_empty(path) and not seems_empty(url_of(path, http))
    kept.unlink()
    assert seems_empty(path) and seems_empty(url_of(path, http))


@pytest.mark.parametrize("kind", WRITERS)
def test_a_dangling_link_fails_its_read_or_the_opening(tmp_path, kind):
    path = WRITERS[kind](tmp_path)
    first, *others = chunks_of(path)
    with opened(path) as volume:
        dangle(first)
        with pytest.raises(OSError, match="broken symbolic link"):
            volume.read(volume.roi)
    for chunk in others:
        dangle(chunk)
    assert "broken symbolic link" in refusal_of(path)


@pytest.mark.parametrize("name", ["1", ".zattrs"])
def test_a_dangling_folder_of_chunks_or_metadata_file(tmp_path, name):
    path = WRITERS["nested"](tmp_path)
    dangle(path / name)
    assert "broken symbolic link" in refusal_of(path)


def test_unannounced_nesting_in_a_sparse_remote_array(tmp_path, http, monkeypatch):
    data = np.zeros_like(DATA)
    data[:2, 16:, :16] = 9
    path = write_zarr(tmp_path, data, chunk_key_encoding=NESTED)
    files.edit_json(path / ".zarray", dimension_separator=None)
    assert np.array_equal(voxels_of(url_of(path, http))[0], data)
    monkeypatch.setattr(chunk_files, "_SAMPLED", 0)
    with pytest.raises(OSError, match="under the name 0/1/0"):
        voxels_of(url_of(path, http))


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [(".gz", gzip.compress), (".br", imagecodecs.brotli_encode), (".bz2", bz2.compress)],
)
def test_chunks_that_cloudvolume_compressed_as_files(tmp_path, http, suffix, pack):
    data = noise((2, 3, 20, 30))
    path = files.write_precomputed(tmp_path, data, voxel_offset=[5, -6, 7])
    for chunk in chunks_of(path)[1:]:
        chunk.with_suffix(suffix).write_bytes(pack(chunk.read_bytes()))
        chunk.unlink()
    for location in (path, url_of(path, http)):
        with opened(location) as volume:
            assert np.array_equal(volume.read(volume.roi), data)
            assert np.array_equal(volume.read(Roi((1, 9, 17), (2, 9, 5))), data[:, 1:, 9:18, 17:22])


def test_a_remote_gz_chunk_among_plain_ones_fails_its_read(tmp_path, http):
    path = files.write_precomputed(tmp_path, DATA)
    chunk = chunks_of(path)[0]
    chunk.rename(chunk.with_suffix(".gz"))
    with pytest.raises(OSError, match=r"under the name .*\.gz"):
        voxels_of(url_of(path, http))


def write_virtual(file, source, name, own="raw"):
    layout = h5py.VirtualLayout(DATA.shape, DATA.dtype)
    layout[...] = h5py.VirtualSource(source, name, DATA.shape)
    with h5py.File(file, "a") as handle:
        handle.create_virtual_dataset(own, layout)
    return file / own


def test_the_sources_of_virtual_datasets_are_opened(tmp_path):
    files.write_hdf5(tmp_path, DATA)
    write_virtual(tmp_path / "data.h5", ".", "volumes/raw")
    outer = write_virtual(tmp_path / "outer.h5", "data.h5", "raw")
    assert np.array_equal(voxels_of(outer)[0], DATA)
    with h5py.File(tmp_path / "data.h5", "a") as file:
        file.move("volumes/raw", "renamed")
    assert "source volumes/raw in" in refusal_of(outer)
    (tmp_path / "data.h5").write_text("half a download")
    assert "can't be opened" in refusal_of(outer)


@pytest.mark.parametrize("chunks", [None, (1, 8, 8)])
def test_hdf5_that_was_never_written_or_links_to_nothing(tmp_path, chunks):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("empty", DATA.shape, DATA.dtype, chunks=chunks)
        file.create_dataset("full", data=DATA, chunks=chunks)
        file["link"] = h5py.ExternalLink("gone.h5", "/raw")
    assert "never written" in " ".join(info_of(tmp_path / "data.h5/empty").warnings)
    assert "never written" not in " ".join(info_of(tmp_path / "data.h5/full").warnings)
    assert "link to gone.h5/raw" in refusal_of(tmp_path / "data.h5/link")
    assert "does not exist" in refusal_of(tmp_path / "data.h5/no/such/path")
