"""Tables with intensities, regions and points, against a loop over the objects."""

import shutil

import numpy as np
import pytest
import tifffile
import zarr
from pyarrow import parquet

from blockpredict.cli import invoke
from blockpredict.tasks.segment import method
from blockpredict.volumes import measured
from tests.jobs import noise, write_volume
from tests.tasks.segment.segmenting import PLACEMENT, as_segment_job, blobs, rows_of, run

SHAPE, SIZE, CORNER = (12, 30, 40), np.array([40, 4, 4]), np.array([80, 8, 12])
STATISTICS = {"mean": np.mean, "std": np.std, "min": np.min, "max": np.max}


@pytest.fixture
def cells(job, monkeypatch):
    monkeypatch.setattr(method, "_BLOCK_VOXELS", 4000)  # 4 blocks for intensities
    as_segment_job(job, blobs(SHAPE), method="components", threshold=0.6)
    job.settings["blocks"]["shape"] = [12, 16, 16]
    return job


def volume(job, name, values, **placement):
    return write_volume(job.folder / f"{name}.zarr", values, **PLACEMENT | placement)


def columns_of(job, name="objects.parquet"):
    return parquet.read_table(job.folder / name).to_pydict()


def assert_intensities(found, name, labels, image):
    for statistic, function in STATISTICS.items():
        wanted = [function(image[labels == each].astype(float)) for each in np.unique(labels)[1:]]
        np.testing.assert_allclose(found[f"{name}_{statistic}"], wanted, rtol=1e-7)


def test_scattered_objects_of_any_id_have_the_same_bytes_in_any_blocks_and_memory(cells):
    ids = np.array([0, 0, 3, 70_000, 2**63, 2**64 - 1, *range(100, 140)], np.uint64)
    labels = ids[blobs(SHAPE, levels=len(ids)).astype(int) * (len(ids) - 1) // 255]
    image = np.stack([1e6 + noise(SHAPE, 1) / 7e3, np.full(SHAPE, 0.1)])  # squares would cancel
    atlas = noise((6, 8, 5), 2).astype(np.int16) % 4 - 1
    table = {
        "path": "objects.parquet",
        "intensity": {"raw": volume(cells, "image", image)},
        "within": {"region": volume(cells, "atlas", atlas, resolution=[80, 16, 32])},
    }
    cells.settings |= {"input": volume(cells, "ids", labels), "segment": {"method": "labels"}}

    def made(setting, *options):
        cells.settings["output"]["table"] = setting
        run(cells, *options)
        return (cells.folder / "objects.parquet").read_bytes(), columns_of(cells)

    first, found = made(table)
    cells.settings["blocks"]["shape"], cells.settings["segment"]["memory"] = (7, 17, 15), "100kB"
    (second, _), (_, plain) = made(table, "--overwrite"), made(table | {"intensity": {}})
    assert first == second
    assert plain.items() <= found.items()
    assert found["id"] == np.unique(labels)[1:].tolist()
    assert_intensities(found, "raw_c0", labels, image[0])
    assert (set(found["raw_c1_mean"]), set(found["raw_c1_std"])) == ({0.1}, {0})
    regions = atlas.repeat(2, 0).repeat(4, 1).repeat(8, 2)[:, :30]
    for row, label in enumerate(found["id"]):
        names, counts = np.unique(regions[labels == label], return_counts=True)
        assert found["region"][row] == names[counts.argmax()]
        assert found["region_share"][row] == counts.max() / counts.sum()
        voxels = np.argwhere(labels == label)
        nearest = voxels[(((voxels * len(voxels) - voxels.sum(0)) * SIZE) ** 2).sum(1).argmin()]
        assert [found[f"point_{a}"][row] for a in "zyx"] == list(CORNER + (nearest + 0.5) * SIZE)


def test_a_finer_image_that_ends_early_is_measured_where_it_is(cells, monkeypatch):
    monkeypatch.setattr(measured, "_PIECE_BYTES", 3000)
    image = noise((12, 90, 60), 1)
    path = volume(cells, "fine", image, resolution=[40, 4 / 3, 4 / 3])
    cells.settings["output"]["table"] = {"path": "objects.parquet", "intensity": {488: path}}
    cells.settings["roi"] = {"offset": [1, 2, 3], "shape": [11, 28, 34], "units": "voxels"}
    assert "covers 50.0% of the output" in run(cells).text
    found, covered = columns_of(cells), cells.stored()[..., :17]
    is_seen = np.isin(found["id"], covered)
    assert np.isnan(found["488_min"]).tolist() == (~is_seen).tolist() and not is_seen.all()
    seen = {name: np.array(values)[is_seen] for name, values in found.items()}
    assert_intensities(seen, "488", covered, image[1:, 7::3, 10::3])


def test_a_table_follows_its_keys_and_its_volumes_without_segmenting_again(cells):
    def assert_follows(image, computed, name="raw"):
        assert not cells.status()["complete"]
        assert cells.run().computed == computed
        assert_intensities(columns_of(cells), name, cells.stored(), image)
        assert cells.status()["complete"] and cells.run().computed == 0

    run(cells)
    shutil.rmtree(cells.run_folder / "pieces")
    image = noise((2, *SHAPE), 1)
    raw = {"path": volume(cells, "image", image), "channels": [0]}
    table = cells.settings["output"]["table"] = {"path": "objects.parquet"}
    run(cells)
    table["intensity"] = {"raw": raw}
    assert_follows(image[0], 4 + 1)
    image[0, :3, :9, :9] = zarr.open_array(raw["path"])[0, :3, :9, :9] = 7
    assert "intensity.raw" in cells.status()["changes"][0]
    assert_follows(image[0], 1 + 1)
    raw |= {"channels": [1], "assume_unchanged": True}
    assert cells.run().computed == 4 + 1
    table["intensity"] = {"other": raw | {"channels": [0]}}
    assert_follows(image[0], 4 + 1, "other")
    assert cells.cli("verify", "--all").code == invoke(["verify", str(cells.output)]) == 0
    assert len(list(cells.run_folder.glob("run-*/parts/*"))) == 1


def test_steps_measure_each_others_outputs_and_the_raw_time_points_that_they_stem_from(cells):
    frames = np.stack([blobs(SHAPE, seed) for seed in range(3)])
    tifffile.imwrite(cells.folder / "a.tif", frames, photometric="minisblack")
    table = {
        "path": "{name}.parquet",
        "intensity": {"raw": "{name}.tif"},
        "within": {"core": "out/{name}-cores.zarr"},
    }
    cells.settings = {
        "for_each": {"name": ["a"]},
        "input": {"path": "{name}.tif", "axes": "tzyx", "time": [2, 0], "voxel_size": [3, 2, 2]},
        "steps": {
            "cells": {
                "segment": {"method": "labels"},
                "input": "out/{name}-objects.zarr",
                "output": {"table": table},
            },
            **{
                step: {
                    "segment": {"method": "components", "threshold": threshold},
                    "output": f"out/{{name}}-{step}.zarr",
                }
                for step, threshold in [("objects", 0.6), ("cores", 0.7)]
            },
        },
    }
    assert cells.cli("plan").code == 0
    run(cells)
    found = {name: np.array(values) for name, values in columns_of(cells, "a.parquet").items()}
    objects, cores = (cells.stored(cells.folder / f"out/a-{s}.zarr") for s in ("objects", "cores"))
    for time, frame in enumerate(frames[[2, 0]]):
        own = {name: values[found["t"] == time] for name, values in found.items()}
        assert_intensities(own, "raw", objects[time], frame)
        inside = (cores[time][objects[time] == each].astype(int) for each in own["id"])
        assert own["core"].tolist() == [np.bincount(each).argmax() for each in inside]
    cells.settings["steps"]["cores"]["segment"]["threshold"] = 0.6
    run(cells, "--overwrite")
    found = columns_of(cells, "a.parquet")
    assert found["core"] == found["id"] and set(found["core_share"]) == {1}


def test_names_stay_text_and_a_table_of_nothing_has_its_columns(cells):
    names = {"=A1": str(cells.input), 'a,"b': str(cells.input)}
    cells.settings["output"]["table"] = {"path": "objects.csv", "within": names}
    run(cells)
    (*_, last) = rows_of(cells.folder / "objects.csv")
    assert list(last)[-4:] == ["'=A1", "'=A1_share", 'a,"b', 'a,"b_share']
    cells.settings["segment"]["min_size"] = 10**6
    run(cells, "--overwrite")
    assert (cells.folder / "objects.csv").read_text().count("\n") == 1


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"within": {"id": "two.zarr"}}, "two columns `id`"),
        ({"intensity": {"a": "two.zarr", "a_c1": "two.zarr"}}, "two columns `a_c1_mean`"),
        ({"intensity": "two.zarr"}, "give each volume a name"),
        ({"intensity": {"a": {"path": "two.zarr", "chanels": 0}}}, "table.intensity.a.chanels"),
        ({"intensity": {"a": "none.zarr"}}, "does not exist"),
        ({"intensity": {"a": "far.zarr"}}, "does not overlap"),
        ({"intensity": {"a": "times.zarr"}}, "Set output.table.intensity.a.time"),
        ({"within": {"a": "two.zarr"}}, "Set output.table.within.a.channels"),
        ({"within": {"a": "out.zarr/affs"}}, "overlaps the output.table.within.a"),
    ],
)
def test_a_table_that_cannot_be_right_is_refused_before_any_block(cells, keys, words):
    volume(cells, "two", noise((2, 2, 4, 4)))
    volume(cells, "times", noise((2, 2, 4, 4)), axis_names=list("tzyx"))
    volume(cells, "far", noise((2, 4, 4)), offset=[8000, 0, 0])
    cells.settings["output"]["table"] = {"path": "objects.csv", **keys}
    reply = cells.cli("run", "--serial")
    assert (reply.code, words in reply.err, cells.output.exists()) == (2, True, False), reply.text
