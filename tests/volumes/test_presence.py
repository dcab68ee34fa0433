import shutil
from dataclasses import replace

import numpy as np
import pytest
import zarr

from blockpredict.errors import StopRunError
from blockpredict.volumes.presence import WatchedArray
from blockpredict.volumes.reading import open_stored
from tests.volumes import files
from tests.volumes.files import noise, opened, wrapped, write_zarr

DATA = noise((5, 40, 40))
CHUNKED = {
    "zarr 2": write_zarr,
    "zarr 3": lambda folder, data: write_zarr(folder, data, zarr_format=3),
    "zarr with a fill value": lambda folder, data: write_zarr(folder, data, fill_value=7),
    "n5": files.write_n5,
    "precomputed": lambda folder, data: files.write_precomputed(folder, data[None]),
}
FORMATS = CHUNKED | {
    "hdf5": files.write_hdf5,
    "tiff": files.write_tiff,
    "sections": files.write_sections,
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.mark.parametrize("name", FORMATS)
def test_a_replaced_array_is_not_read(folder, name):
    volume = opened(FORMATS[name](folder, DATA))
    folder.rename(folder.with_name("old"))
    folder.mkdir()
    FORMATS[name](folder, DATA[::-1].copy())
    with pytest.raises(StopRunError, match="replaced"):
        volume.read(volume.roi)


@pytest.mark.parametrize("name", CHUNKED)
def test_a_moved_array_is_not_blank_and_leaves_no_blanks_in_the_cache(folder, name):
    volume = opened(CHUNKED[name](folder, DATA))
    away = folder.rename(folder.with_name("away"))
    with pytest.raises(StopRunError, match="moved or deleted"):
        volume.read(volume.roi)
    away.rename(folder)
    assert np.array_equal(volume.read(volume.roi)[0], DATA)


@pytest.mark.parametrize("during", ["read", "reread"])
@pytest.mark.parametrize("name", CHUNKED)
def test_an_array_that_is_away_for_one_read_gives_its_voxels(folder, name, during):
    data = DATA.copy()
    data[:, 10:35] = 7 if "fill" in name else 0
    stored, absences = open_stored(str(CHUNKED[name](folder, data))), [folder.with_name("away")]
    whole = tuple(slice(0, length) for length in stored.shape)
    stored.reread(tuple(slice(0, 1) for _ in whole))

    def read(slices):
        if not absences:
            return getattr(stored, during)(slices)
        away = folder.rename(absences.pop())
        try:
            return getattr(stored, during)(slices)
        finally:
            away.rename(folder)

    voxels = WatchedArray(replace(stored, **{during: read}), "input").read(whole)
    assert not absences and np.array_equal(voxels.reshape(data.shape), data)


def test_a_live_zarr_array_is_watched_too(folder):
    volume = wrapped(zarr.open_array(write_zarr(folder, DATA), mode="r"))
    shutil.rmtree(folder)
    with pytest.raises(StopRunError, match="moved or deleted"):
        volume.read(volume.roi)


@pytest.mark.parametrize("layout", ["array", "ome"])
def test_an_output_that_its_run_begins_to_replace_is_not_read(job, layout):
    job.settings["output"] = {"path": str(job.folder / "first.zarr"), "layout": layout}
    job.run()
    volume = opened(job.folder / "first.zarr")
    zarr.open(job.folder / "first.zarr").attrs["blockpredict"] = {"run_id": None}
    with pytest.raises(StopRunError, match="replaced"):
        volume.read(volume.roi)


@pytest.mark.parametrize("name", CHUNKED)
def test_a_remote_array_that_is_gone_is_not_blank(folder, http, name):
    volume = opened(f"{http.url}/{CHUNKED[name](folder, DATA).relative_to(http.root)}")
    away = folder.rename(folder.with_name("away"))
    with pytest.raises(StopRunError, match="moved or deleted"):
        volume.read(volume.roi)
    away.rename(folder)
    assert np.array_equal(volume.read(volume.roi)[0], DATA)
