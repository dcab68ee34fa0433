import json

import numpy as np
import pytest
import tifffile
import zarr

import blockpredict
from blockpredict.errors import ConfigError, RefusedError
from tests.jobs import noise, write_volume

RAW = noise((4, 8, 8))
SEGMENT = {"method": "components"}
READER = """
import zarr
class Hidden:
    def __init__(self, array):
        self.shape, self.dtype, self.read = array.shape, array.dtype, array.__getitem__
    def __getitem__(self, key):
        return self.read(key)
def read(folder, name):
    return Hidden(zarr.open_array(f"{folder}/{name.format('w')}", mode="r"))
def read_plain(folder, name):
    return zarr.open_array(f"{folder}/{name.format('w')}", mode="r")
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "reader.py").write_text(READER)
    write_volume(tmp_path / "d.zarr/raw", RAW)

    def run(only=None, **settings):
        (tmp_path / "job.yaml").write_text(json.dumps({"segment": SEGMENT, **settings}))
        return blockpredict.run(tmp_path / "job.yaml", serial=True, overwrite=True, only=only)

    return run


def reader(tmp_path, name, function="read"):
    args = {"folder": str(tmp_path / "d.zarr"), "name": name}
    return {"factory": f"reader.py:{function}", "args": args}


def test_a_found_image_with_an_outputs_name_is_spared(run, tmp_path):
    for name in ("a", "a_2"):
        tifffile.imwrite(tmp_path / f"{name}.tif", RAW, photometric="minisblack")
    job = {"for_each": {"n": "found"}, "input": "{n}.tif"}
    job["output"] = {"path": "{n}_2.tif", "dtype": "uint16"}
    with pytest.raises(RefusedError, match="matches the pattern"):
        run(**job)
    assert np.array_equal(tifffile.imread(tmp_path / "a_2.tif"), RAW)
    (tmp_path / "a_2.tif").unlink()
    run(**job)
    run(**job, segment=SEGMENT | {"min_size": 1000})  # its own output is replaced
    assert not tifffile.imread(tmp_path / "a_2.tif").any()


@pytest.mark.parametrize(("name", "reason"), [("raw", "name it"), ("ra{}", "may read it")])
def test_what_a_factory_may_read_is_spared(run, tmp_path, name, reason):
    with pytest.raises(RefusedError, match=reason):
        run(input=reader(tmp_path, name), output="d.zarr/raw")
    assert np.array_equal(zarr.open_array(tmp_path / "d.zarr/raw")[:], RAW)


def test_another_runs_output_is_spared_where_a_factory_may_read_it(run, tmp_path):
    run(input="d.zarr/raw", output="d.zarr/new")
    with pytest.raises(RefusedError, match="may read it"):
        run(input=reader(tmp_path, "ne{}"), output="d.zarr/new")


def test_a_factorys_job_replaces_its_own_output_unless_it_reads_it(run, tmp_path):
    job = {"input": reader(tmp_path, "raw", "read_plain"), "output": "d.zarr/new"}
    run(**job)
    run(**job, segment=SEGMENT | {"min_size": 1000})
    assert not zarr.open_array(tmp_path / "d.zarr/new")[:].any()
    own_labels = reader(tmp_path, "ne{}", "read_plain") | {"normalize": "none"}
    with pytest.raises(RefusedError, match="this job reads it"):
        run(input=own_labels, output="d.zarr/new")


def test_what_a_job_outside_only_reads_is_spared(run, tmp_path):
    write_volume(tmp_path / "d.zarr/other", RAW)
    rows = [{"a": "raw", "b": "other"}, {"a": "other", "b": "cells"}]
    with pytest.raises(RefusedError, match="a job of this config reads it"):
        run({"a": "raw"}, for_each=rows, input="d.zarr/{a}", output="d.zarr/{b}")
    assert np.array_equal(zarr.open_array(tmp_path / "d.zarr/other")[:], RAW)


def test_a_table_does_not_replace_a_factorys_file(run, tmp_path):
    (tmp_path / "a.csv").write_text("mine")
    source = reader(tmp_path, "raw")
    with pytest.raises(RefusedError, match="csv is left alone"):
        run(input=source, output={"path": "d.zarr/cells", "table": "a.csv"})
    assert (tmp_path / "a.csv").read_text() == "mine"


def test_a_linked_section_is_spared(run, tmp_path):
    (tmp_path / "sections").mkdir()
    for z in range(2):
        tifffile.imwrite(tmp_path / f"{z}.tif", RAW[z])
        (tmp_path / f"sections/{z}.tif").symlink_to(tmp_path / f"{z}.tif")
    with pytest.raises(RefusedError, match="this job reads it"):
        run(input="sections", output={"path": "1.tif", "dtype": "uint16"})


@pytest.mark.parametrize("side", [400, 10**4])
@pytest.mark.parametrize("key", ["blocks.shape", "output.chunks"])
def test_too_many_blocks_or_chunks_are_refused(run, tmp_path, side, key):
    zarr.create_array(tmp_path / "large.zarr", shape=(side,) * 3, chunks=(64,) * 3, dtype="u1")
    blocks, chunks = ({"shape": [1] * 3}, None) if key == "blocks.shape" else ({}, [1] * 3)
    with pytest.raises(ConfigError, match=f"Raise {key}"):
        run(input="large.zarr", output={"path": "o.zarr/a", "chunks": chunks}, blocks=blocks)
