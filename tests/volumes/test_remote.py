import subprocess
import sys

import numpy as np
import pytest
import tensorstore as ts
from funlib.geometry import Roi

from blockpredict.errors import VolumeError
from blockpredict.storage import kvstores
from blockpredict.storage.kvstores import kvstore_spec, storage_context
from tests.volumes import files
from tests.volumes.files import info_of, noise, opened, refusal_of, voxels_of, write_zarr

DATA = noise((3, 20, 30))
FIRST_CHUNK = "data.zarr/raw/0.0.0"
WRITERS = {
    "zarr 2": lambda folder: write_zarr(folder, DATA, {"resolution": [40, 4, 4]}),
    "sharded": lambda folder: write_zarr(
        folder, DATA, {"resolution": [40, 4, 4]}, zarr_format=3, shards=(4, 32, 32)
    ),
    "ome level": lambda folder: (
        files.write_ome(folder, {"s0": (DATA, [files.scale(40, 4, 4)])}, "zyx") / "s0"
    ),
    "n5": lambda folder: files.write_n5(folder, DATA, {"resolution": [4, 4, 40]}),
    "precomputed": lambda folder: files.write_precomputed(folder, DATA),
}


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    back_off = {"max_retries": 3, "initial_delay": "1ms", "max_delay": "2ms"}
    monkeypatch.setattr(kvstores, "RETRIES", dict.fromkeys(kvstores.RETRIES, back_off))


def url_of(path, server):
    return f"{server.url}/{path.relative_to(server.root)}"


def upload(folder, url):
    store = ts.KvStore.open(kvstore_spec(url), context=storage_context()).result()
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        store.write(str(file.relative_to(folder)), file.read_bytes()).result()


def test_s3_serves_every_chunked_format(tmp_path, s3):
    for number, write in enumerate(WRITERS.values()):
        folder = tmp_path / str(number)
        path = write(folder).relative_to(folder)
        upload(folder, f"{s3}/{number}")
        with opened(f"{s3}/{number}/{path}") as volume:
            assert volume.info.voxel_size == (40, 4, 4)
            assert np.array_equal(volume.read(volume.roi)[0], DATA)
    assert "holds no zarr, N5 or precomputed array" in refusal_of(f"{s3}/0/data.zarr/typo")


def test_s3_works_in_a_child_process(tmp_path, s3):
    write_zarr(tmp_path, DATA)
    upload(tmp_path, s3)
    script = (
        "import sys\n"
        "from blockpredict.config import InputConfig\n"
        "from blockpredict.volumes.opening import open_volume\n"
        "volume = open_volume(InputConfig(path=sys.argv[1]), 'input')\n"
        "print(volume.read(volume.roi).sum())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, f"{s3}/data.zarr/raw"])
    assert int(printed) == DATA.sum()


@pytest.mark.parametrize("kind", WRITERS)
def test_http_with_every_first_request_failing(tmp_path, http, kind):
    url = url_of(WRITERS[kind](tmp_path), http)
    http.fault = lambda path, attempt: 503 if attempt == 1 else None
    with opened(url) as volume:
        assert volume.info.voxel_size == (40, 4, 4)
        assert np.array_equal(volume.read(volume.roi)[0], DATA)


@pytest.mark.parametrize("fault", [408, 429, 500, 502, 503, 504, "drop", "cut"])
def test_a_passing_fault_is_retried(tmp_path, http, fault):
    url = url_of(write_zarr(tmp_path, DATA), http)
    with opened(url) as volume:
        http.requests.clear()
        http.fault = lambda path, attempt: fault if attempt <= 2 else None
        assert np.array_equal(volume.read(volume.roi)[0], DATA)
    assert http.requests[FIRST_CHUNK] == 3


@pytest.mark.parametrize("fault", [400, 401, 403, 429, 500, 503, 520, "drop", "cut"])
def test_a_lasting_fault_is_no_missing_chunk_and_is_not_remembered(tmp_path, http, fault):
    with opened(url_of(write_zarr(tmp_path, DATA), http)) as volume:
        http.fault = lambda path, attempt: fault if path == FIRST_CHUNK else None
        with pytest.raises((ValueError, OSError), match=r"0\.0\.0"):
            volume.read(volume.roi)
        http.fault = lambda path, attempt: None
        assert np.array_equal(volume.read(volume.roi)[0], DATA)


@pytest.mark.parametrize("failing", ["data.zarr/.zattrs", "data.zarr/s0/.zattrs"])
def test_a_lasting_fault_is_no_missing_metadata(tmp_path, http, failing):
    url = url_of(WRITERS["ome level"](tmp_path), http)
    http.fault = lambda path, attempt: 503 if path == failing else None
    assert "503" in refusal_of(url)


def test_an_absent_chunk_is_the_fill_value(tmp_path, http):
    url = url_of(write_zarr(tmp_path, DATA, fill_value=7), http)
    (tmp_path / FIRST_CHUNK).unlink()
    assert (voxels_of(url)[0, :2, :16, :16] == 7).all()


def test_only_the_needed_chunks_are_fetched_and_only_once(tmp_path, http):
    with opened(url_of(write_zarr(tmp_path, DATA), http)) as volume:
        http.requests.clear()
        volume.read(Roi((0, 0, 0), (1, 4, 4)))
        volume.read(Roi((1, 4, 4), (1, 4, 4)))
    assert http.requests == {FIRST_CHUNK: 1, "data.zarr/raw/.zarray": 2}  # is it still there?


def test_a_server_that_forbids_what_is_absent(tmp_path, http):
    url = url_of(WRITERS["zarr 2"](tmp_path), http)
    http.absent = 403
    assert info_of(url).voxel_size == (40, 4, 4)
    assert "access is denied" in refusal_of(f"{url}2")


def test_nested_chunks_that_the_metadata_does_not_announce(tmp_path, http):
    path = write_zarr(tmp_path, DATA, chunk_key_encoding={"name": "v2", "separator": "/"})
    files.edit_json(path / ".zarray", dimension_separator=None)
    assert np.array_equal(voxels_of(url_of(path, http))[0], DATA)
    assert np.array_equal(voxels_of(path)[0], DATA)


def test_a_token_in_the_address_goes_with_every_request(tmp_path, http):
    url = url_of(WRITERS["ome level"](tmp_path), http) + "?token=a"
    assert info_of(url).voxel_size == (40, 4, 4)
    assert np.array_equal(voxels_of(url)[0], DATA)
    assert http.queries == {"token=a"}


def test_an_address_copied_from_neuroglancer(tmp_path, http):
    url = "precomputed://" + url_of(WRITERS["precomputed"](tmp_path), http)
    assert np.array_equal(voxels_of(url)[0], DATA)


def test_specs_of_stores(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:9000/")
    assert kvstore_spec("s3://lab/a.zarr")["endpoint"] == "http://127.0.0.1:9000"
    assert kvstore_spec("gs://lab/a.zarr") == {"driver": "gcs", "bucket": "lab", "path": "a.zarr/"}
    with pytest.raises(VolumeError, match="ftp:// is not supported"):
        kvstore_spec("ftp://127.0.0.1/a.zarr")
