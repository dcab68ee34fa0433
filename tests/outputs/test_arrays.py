"""What a plain output holds, and how others open it."""

import json
from importlib.metadata import version

import numpy as np
import pytest
import zarr
from funlib.persistence import open_ds

from blockpredict.config.credentials import without_credentials
from tests.jobs import noise, write_volume
from tests.outputs.shades import assert_close, shades, unfinish, use

STORAGE = [{"zarr_format": 2}, {"zarr_format": 3}, {"shard": True, "chunks": [3, 8, 8]}]


@pytest.mark.parametrize("storage", STORAGE, ids=str)
def test_funlib_opens_an_output_at_the_position_of_its_roi(job, storage):
    use(job, path=str(job.folder / "out.zarr/deep/affs"), **storage)
    job.settings["roi"] = {"offset": [160, 20, 32], "shape": [320, 80, 120], "units": "world"}
    (output,) = job.run()

    array = open_ds(output.path)
    assert (array.roi.offset, array.roi.shape) == ((160, 20, 32), (320, 80, 120))
    assert array.voxel_size == (40, 4, 4)
    assert_close(array[array.roi], shades(job.raw[2:10, 3:23, 5:35]))
    attributes = zarr.open_group(job.folder / "out.zarr", mode="r")["deep"]["affs"].attrs.asdict()
    assert attributes.pop("blockpredict")["complete"] is True
    assert attributes == {
        "offset": [160, 20, 32],
        "resolution": [40, 4, 4],
        "axes": ["c", "z", "y", "x"],
        "voxel_size": [40, 4, 4],
        "axis_names": ["c^", "z", "y", "x"],
        "types": ["channel", "space", "space", "space"],
        "units": ["nm"] * 3,
    }


def test_fractions_are_stored_whole_and_plan_warns_of_funlib(job):
    use(job)
    job.set_raw(job.raw, resolution=[50, 4.6, 4.6], offset=[0, 0.1, -9.2])
    job.settings["roi"] = {"offset": [1, 3, 7], "shape": [2, 2, 2], "units": "voxels"}
    assert "funlib.persistence" in job.cli("plan").out
    attributes = job.run()[0].array.attrs
    assert (attributes["resolution"], attributes["offset"]) == ([50, 4.6, 4.6], [50, 13.9, 23])


@pytest.mark.parametrize("storage", STORAGE, ids=str)
@pytest.mark.parametrize("compression", ["zstd", "blosc", "gzip", "none"])
def test_torn_files_of_unfinished_blocks_are_rewritten(job, storage, compression):
    use(job, compression=compression, **storage)
    job.settings["blocks"]["shape"] = [9, 32, 32]
    array = job.run()[0].array
    names = [
        json.dumps(c.get_config() if hasattr(c, "get_config") else c.to_dict())
        for c in array.compressors
    ]
    assert [compression in name for name in names] == [True] * (compression != "none")
    assert array.shards == ((3, 9, 32, 32) if "shard" in storage else None)

    files = [f for f in job.output.glob("[c0]/**/*") if f.is_file()]
    assert len(files) == 4
    for count, file in enumerate(files):
        file.write_bytes(file.read_bytes()[: count * 30])
    unfinish(job, range(4))
    job.run()
    assert_close(job.stored(), shades(job.raw))


def test_several_outputs_come_from_one_pass(job):
    use(job)
    job.settings["model"]["args"] = {"heads": True}
    job.settings["output"] = [
        {"path": "out.zarr/two", "select": "shades", "channels": [2, 0], "dtype": "float16"},
        {"path": "out.zarr/classes", "select": "shades", "argmax": True},
        {"path": "out.zarr/copy", "select": "copy", "dtype": "uint8", "chunks": [4, 4, 4]},
        {"path": "other.zarr", "select": "copy", "activation": "tanh", "dtype": "uint16"},
    ]
    two, classes, copy, squashed = (output.array for output in job.run())
    assert [a.dtype.name for a in (two, classes, copy, squashed)] == [
        "float16",
        "uint8",
        "uint8",
        "uint16",
    ]
    assert_close(two[:], shades(job.raw)[[2, 0]], 1e-3)
    assert_close(classes[:], shades(job.raw).argmax(0))
    assert_close(copy[:], job.raw[np.newaxis])
    assert_close(squashed[:], np.tanh(job.raw[np.newaxis] / 255) * 65535, 0.51)
    assert open_ds(str(job.folder / "out.zarr/classes")).roi.offset == (80, 8, 12)


def test_outputs_in_one_container_share_its_format_and_resume(job):
    use(job)
    job.settings["output"] = ["out.zarr/plain", {"path": "out.zarr/sharded", "shard": True}]
    job.run()
    assert sorted(zarr.open_group(job.folder / "out.zarr", mode="r").keys()) == ["plain", "sharded"]
    assert job.run().computed == 0


@pytest.mark.parametrize("argmax", [False, True])
def test_a_2d_input_gives_a_2d_output(job, argmax):
    use(job, argmax=argmax)
    image = noise((30, 40))
    write_volume(job.input, image, resolution=[4, 2], offset=[8, 6])
    job.settings["blocks"]["shape"] = [16, 16]
    job.settings["roi"] = {"offset": [12, 6], "shape": [100, 80], "units": "world"}
    job.run()
    wanted = shades(image[1:26])
    array = open_ds(str(job.output))
    assert (array.roi.offset, array.roi.shape) == ((12, 6), (100, 80))
    assert_close(array[array.roi], wanted.argmax(0) if argmax else wanted)


def test_a_job_runs_in_a_folder_with_any_name(job):
    use(job, path="Ergebnis ü/𠮷 #1 50%?.zarr/a b")
    job.run()
    assert_close(job.stored(job.folder / job.settings["output"]["path"]), shades(job.raw))
    assert job.run().computed == 0


def test_provenance_names_the_run_and_holds_no_credentials(job, http):
    use(job, dtype="uint8")
    address = f"{http.url}/raw.zarr/raw"
    job.settings["input"] = f"zarr://{address}?token=hunter2"
    job.settings["workers"]["setup"] = ["export KEY=hunter2"]
    assert "hunter2" not in job.cli("plan", "--json").text + job.cli("run", "--serial").text

    record = zarr.open_array(job.output, mode="r").attrs["blockpredict"]
    plan = job.run_folder / "plan.json"
    assert record["run_id"] == json.loads(plan.read_text())["run_id"]
    assert record["inputs"][0]["path"] == f"zarr://{address}"
    assert (record["range"], record["exact"]) == ([0, 1], True)
    assert record["versions"]["blockpredict"] == version("blockpredict")
    assert record["started"] <= record["finished"]
    telling = [f for f in job.output.rglob("*") if f.is_file() and b"hunter2" in f.read_bytes()]
    assert telling == [plan]
    assert plan.stat().st_mode & 0o077 == 0

    job.settings["input"] = f"zarr://{address}?token=renewed"
    assert job.run().computed == 0
    job.settings["input"] = f"{address}-absent?token=hunter2"
    assert "hunter2" not in job.cli("plan").text


@pytest.mark.parametrize(
    ("value", "public"),
    [
        ("n5://https://me:pw@host/a?sig=1", "n5://https://host/a"),
        ({"source": "see https://me:pw@host/a now"}, {"source": "see https://host/a now"}),
        (
            {"api-keys": ["a"], "auth": {"user": "b"}},
            {"api-keys": ["(withheld)"], "auth": {"user": "(withheld)"}},
        ),
        ({"author": "me", "tokens": 16, "path": "/a@b/c?"},) * 2,
    ],
)
def test_what_counts_as_a_credential(value, public):
    assert without_credentials(value) == public
