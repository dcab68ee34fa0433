"""What is at the output's path already is adopted, refused or replaced, and never lost."""

import shutil

import numcodecs
import numpy as np
import pytest
import zarr
from funlib.persistence import prepare_ds

import blockpredict
from tests.jobs import files_in, noise, write_volume
from tests.outputs.shades import assert_close, shades, unfinish, use

PLACED = {"resolution": [40, 4, 4], "offset": [80, 8, 12]}


@pytest.fixture(autouse=True)
def _shades(job):
    use(job)


def empty_array(job, **changes):
    settings = {"shape": (3, 12, 30, 40), "dtype": "f4", "chunks": (1, 5, 20, 25), "zarr_format": 2}
    attributes = PLACED | {"note": "mine"} | changes.pop("attributes", {})
    return zarr.create_array(job.output, attributes=attributes, **settings | changes)


def assert_refused(job, *words, options=()):
    assert job.config
    before = files_in(job.folder)
    reply = job.cli("run", "--serial", *options)
    assert reply.code == 2
    assert [word for word in words if word not in reply.err] == []
    assert files_in(job.folder) == before


@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"order": "F", "dtype": ">f4"},
        {"zarr_format": 3, "chunks": (1, 5, 10, 5), "shards": (3, 5, 20, 25)},
    ],
    ids=str,
)
def test_a_matching_empty_array_is_adopted_and_blocks_follow_its_chunks(job, storage):
    chunks = empty_array(job, **storage).chunks
    plan = blockpredict.plan(job.config)
    assert plan.block_shape == (10, 20, 25)
    assert "is adopted" in plan.notes[0]
    array = job.run()[0].array
    assert (array.chunks, array.attrs["note"]) == (chunks, "mine")

    unfinish(job, [7])
    (job.output / ("c/0/2/1/1" if "shards" in storage else "0.2.1.1")).write_bytes(b"torn")
    assert job.run().computed == 1
    assert_close(job.stored(), shades(job.raw))


def test_an_array_from_funlibs_prepare_ds_is_adopted(job):
    prepare_ds(str(job.output), (3, 12, 30, 40), (80, 8, 12), (40, 4, 4), dtype="float32")
    job.run()
    assert_close(job.stored(), shades(job.raw))


@pytest.mark.parametrize(
    ("changes", "theirs", "ours"),
    [
        ({"attributes": {"offset": [0, 8, 12]}}, "offset is [0, 8, 12]", "[80, 8, 12]"),
        ({"attributes": {"resolution": [40, 4, 4.6]}}, "[40, 4, 4.6]", "[40, 4, 4]"),
        ({"attributes": {"voxel_size": 4}}, "voxel_size is 4", "[40, 4, 4]"),
        ({"attributes": {"axes": list("cxyz")}}, "'x', 'y', 'z'", "'z', 'y', 'x'"),
        ({"attributes": {"units": ["um"] * 3}}, "'um'", "'nm'"),
        ({"shape": (2, 12, 30, 40)}, "[2, 12, 30, 40]", "[3, 12, 30, 40]"),
        ({"dtype": "u1"}, "uint8", "float32"),
        ({"fill_value": 7}, "fill value is 7", "needs 0"),
        ({"filters": [numcodecs.Delta("f4")]}, "can't be written", "filters"),
    ],
)
def test_a_mismatch_is_refused_with_both_values(job, changes, theirs, ours):
    empty_array(job, **changes)
    assert_refused(job, theirs, ours, "--overwrite")


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_data_of_unknown_origin_needs_overwrite_which_spares_all_else(job, zarr_format):
    empty_array(job, zarr_format=zarr_format)[:] = 9
    neighbour = write_volume(job.output.with_name("labels"), job.raw)
    (job.output / "notes.txt").write_text("mine")
    assert_refused(job, "unknown origin", "--overwrite")

    mask = np.zeros_like(job.raw)
    mask[0, 0, 0] = 1
    job.settings["mask"] = write_volume(job.folder / "mask.zarr", mask, **PLACED)
    job.run(overwrite=True)
    assert_close(job.stored(), shades(job.raw) * mask)
    assert_close(job.stored(neighbour), job.raw)
    assert (job.output / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    "target",
    [
        ".",
        "..",
        "raw.zarr/raw",
        "raw.zarr/raw/inside",
        "raw.zarr",
        "mask.zarr",
        "to-input",
        "to-container/raw",
        "to-container",
        "to-mask",
        "thesis",
        "thesis/0/chapter.txt",
        "others.zarr",
        "others.zarr/labels/inside",
    ],
)
def test_overwrite_aimed_at_anything_but_an_output_deletes_nothing(job, target):
    job.settings["mask"] = write_volume(job.folder / "mask.zarr", noise((12, 30, 40)), **PLACED)
    zarr.open_group(job.folder / "others.zarr").create_array("labels", data=job.raw)
    (job.folder / "thesis/0").mkdir(parents=True)
    (job.folder / "thesis/0/chapter.txt").write_text("mine")
    for name, to in {"input": "raw.zarr/raw", "container": "raw.zarr", "mask": "mask.zarr"}.items():
        (job.folder / f"to-{name}").symlink_to(to)
    use(job, path=target)
    assert_refused(job, options=["--overwrite"])


def test_overwrite_spares_an_input_that_is_read_through_a_link(job):
    (job.folder / "link").symlink_to(job.input)
    job.settings |= {"input": "link", "output": str(job.input)}
    assert_refused(job, "overlaps the input", options=["--overwrite"])


def test_overwrite_spares_the_level_that_an_image_links_to(job):
    image = zarr.open_group(job.folder / "image.zarr", zarr_format=2)
    image.attrs["multiscales"] = [{"axes": list("zyx"), "datasets": [{"path": "s0"}]}]
    (job.folder / "image.zarr/s0").symlink_to(job.input)
    job.settings |= {"input": "image.zarr", "output": str(job.input)}
    assert_refused(job, "overlaps the input", options=["--overwrite"])


def test_an_output_may_lie_beside_its_input(job):
    use(job, path="raw.zarr/affs")
    job.run(overwrite=True)
    assert_close(job.stored(job.input), job.raw)


def test_an_output_without_its_run_folder_says_so(job):
    job.run()
    shutil.rmtree(job.run_folder)
    assert_refused(job, "was written by run", "run_dir")


@pytest.mark.parametrize("content", ["{", "[]", '{"node_type": "array"}'])
def test_damaged_metadata_is_refused(job, content):
    job.output.mkdir(parents=True)
    (job.output / "zarr.json").write_text(content)
    assert_refused(job, str(job.output))
