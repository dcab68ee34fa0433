"""A segmentation as a job: its table, its fragments, resuming, and the commands around it."""

import json
import shutil

import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image
from scipy import ndimage

from blockpredict.tasks.segment.stages import Merger, Relabeller
from tests.jobs import files_in, write_volume
from tests.tasks.segment.segmenting import (
    BACKWARD,
    PLACEMENT,
    as_segment_job,
    blobs,
    expected,
    rows_of,
    run,
)

SHAPE = (12, 30, 40)


@pytest.fixture
def blob_job(job):
    return as_segment_job(job, blobs(SHAPE), method="components", threshold=0.7)


@pytest.fixture
def affinity_job(job):
    values = blobs(SHAPE, channels=3)
    return as_segment_job(job, values, method="agglomerate", threshold=0.6, neighborhood=BACKWARD)


def assert_right(job, inside=None, path=None):
    wanted = expected(job.raw, inside, **job.settings["segment"])
    assert wanted.max() > 3
    np.testing.assert_array_equal(job.stored(path), wanted)


def test_table_has_each_objects_size_and_place(blob_job):
    job = blob_job
    job.settings["output"]["table"] = "tables/objects.csv"
    job.settings["roi"] = {"offset": [1, 2, 3], "shape": [11, 28, 37], "units": "voxels"}
    run(job)
    labels, rows = job.stored().astype(int), rows_of(job.folder / "tables/objects.csv")
    size = np.array([40, 4, 4])
    corner = [80, 8, 12] + size * [1, 2, 3]
    assert [int(row["id"]) for row in rows] == list(range(1, labels.max() + 1))
    for row, box in zip(rows, ndimage.find_objects(labels), strict=True):
        voxels = np.argwhere(labels == int(row["id"]))
        assert (int(row["voxels"]), float(row["volume"])) == (len(voxels), 640 * len(voxels))
        places = voxels.mean(0) + 0.5, [s.start for s in box], [s.stop for s in box]
        for name, place in zip(("centroid", "begin", "end"), places, strict=True):
            found = [float(row[f"{name}_{axis}"]) for axis in "zyx"]
            np.testing.assert_allclose(found, corner + size * place, rtol=1e-10)
        assert row["units"] == "nm"


def test_units_that_look_like_a_formula_stay_text(blob_job):
    write_volume(blob_job.input, blob_job.raw, **PLACEMENT | {"units": ["=1+1"] * 3})
    blob_job.settings["output"]["table"] = "objects.csv"
    run(blob_job)
    assert {row["units"] for row in rows_of(blob_job.folder / "objects.csv")} == {"'=1+1"}


def test_a_table_is_added_and_remade_alone_and_another_file_is_spared(blob_job, cuts):
    job, table = blob_job, blob_job.folder / "objects.csv"
    run(job)
    shutil.rmtree(job.run_folder / "pieces")
    cuts.clear()
    job.settings["output"]["table"] = "objects.csv"
    table.write_text("mine")
    assert job.cli("run", "--serial").code == 2
    assert table.read_text() == "mine"
    for blocks in (12 + 1, 1):
        table.unlink()
        assert job.run().computed == blocks
        assert len(rows_of(table)) == job.stored().max()
    assert not cuts


def test_a_table_that_was_left_out_of_a_redo_is_not_taken_for_current(blob_job):
    job = blob_job
    job.settings["output"]["table"] = "objects.csv"
    run(job)
    del job.settings["output"]["table"]
    job.raw[:3] = zarr.open_array(job.input)[:3] = 0
    run(job, "--redo", "0:3,:,:")
    job.settings["output"]["table"] = "objects.csv"
    run(job)
    voxels = [int(row["voxels"]) for row in rows_of(job.folder / "objects.csv")]
    assert voxels == np.bincount(job.stored().ravel().astype(int))[1:].tolist()


def test_another_threshold_reuses_the_fragments(affinity_job, cuts, agglomerations):
    job = affinity_job
    run(job)
    first = job.stored()
    assert len(cuts) == 12
    job.settings["segment"]["threshold"] = 0.5
    assert "segment.threshold was 0.6" in job.cli("run", "--serial").err
    run(job, "--overwrite")
    assert_right(job)
    assert (job.stored() != first).any()
    job.settings["segment"] |= {"threshold": 0.7, "reuse": str(job.output)}
    job.settings["output"]["path"] = other = str(job.folder / "other.zarr")
    run(job)
    assert_right(job, path=other)
    assert (len(cuts), len(agglomerations)) == (12, 1)


@pytest.mark.parametrize(
    ("name", "channels", "settings"),
    [
        ("cd70fe0a284cba59", 1, {"method": "components", "threshold": 0.7}),
        ("4150044bd1896adc", 1, {"method": "components", "boundaries": True, "smooth": 0}),
        ("367e68aa33af55f7", 3, {"method": "agglomerate", "neighborhood": BACKWARD, "steps": 16}),
        ("0bfc194b852358a1", 2, {"method": "seeded", "seed_below": 0.4, "steps": 4}),
    ],
)
def test_fragments_are_where_stored_runs_have_them(job, name, channels, settings):
    """Stored configs also have the keys of other methods, at their defaults."""
    run(as_segment_job(job, blobs(SHAPE, channels=channels), **settings))
    assert [folder.name for folder in job.run_folder.glob("pieces/*")] == [name]


@pytest.mark.parametrize("kept_bytes", [0, 100, -30])
def test_a_damaged_merge_tree_is_made_again(affinity_job, agglomerations, kept_bytes):
    job = affinity_job
    run(job)
    (file,) = job.run_folder.glob("pieces/*/tree/0.zip")
    file.write_bytes(file.read_bytes()[:kept_bytes])
    job.settings["segment"]["threshold"] = 0.5
    run(job, "--overwrite")
    assert_right(job)
    assert len(agglomerations) == 2


def test_fragments_of_other_voxels_are_not_reused(affinity_job, cuts, agglomerations):
    job = affinity_job
    run(job)
    job.raw[:, 0, 0, :4] = zarr.open_array(job.input)[:, 0, 0, :4] = 7
    run(job, "--overwrite")
    assert_right(job)
    assert (len(cuts), len(agglomerations)) == (13, 2)


@pytest.mark.parametrize("method", ["agglomerate", "seeded"])
def test_redo_of_an_edit_and_of_the_mask(job, method):
    own = {"neighborhood": BACKWARD} if method == "agglomerate" else {"seed_below": 0.3}
    values = blobs(SHAPE, channels=2 + (method == "agglomerate"))
    as_segment_job(job, values, method=method, threshold=0.55, **own)
    inside = np.ones(SHAPE, bool)
    inside[:, :, 32:] = False
    job.settings["mask"] = write_volume(job.folder / "mask.zarr", inside.astype("u1"), **PLACEMENT)
    run(job)
    values[:, 5, 8:16] = zarr.open_array(job.input)[:, 5, 8:16] = 0  # up to a face of the blocks
    assert job.cli("run", "--serial").code == 2
    run(job, "--redo", "5:6,8:16,:")
    assert_right(job, inside)
    inside[:6, :16, :16], inside[6:, 16:, 32:] = False, True
    zarr.open_array(job.settings["mask"])[:] = inside
    run(job, "--redo", "mask")
    assert_right(job, inside)
    record = zarr.open_array(job.output).attrs["blockpredict"]
    assert [box["begin"] for box in record["redone"]].count(
        [6, 16, 32]
    ) == 2  # any label may change


@pytest.mark.parametrize("harm", ["none", "delete", "truncate"])
@pytest.mark.parametrize("stopped", [Merger, Relabeller])
def test_a_stopped_run_resumes_and_remakes_only_lost_fragments(
    affinity_job, cuts, monkeypatch, stopped, harm
):
    job = affinity_job
    with monkeypatch.context() as patch:
        patch.setattr(stopped, "write", lambda *_: 1 / 0)
        assert job.cli("run", "--serial").code == 1
    assert not job.status()["complete"]
    (file,) = job.run_folder.glob("pieces/*/0/5.zip")
    if harm == "delete":
        file.unlink()
    if harm == "truncate":
        file.write_bytes(file.read_bytes()[:200])
        assert "The same command makes it again" in job.cli("run", "--serial").err
    run(job)
    assert_right(job)
    assert len(cuts) == 12 + (harm != "none")


def test_verify_finds_a_lost_chunk_and_ignores_fragments_that_nothing_needs(affinity_job):
    job = affinity_job
    run(job)
    assert job.cli("verify", "--all").code == 0
    (job.output / "0/0/0").unlink()
    next(job.run_folder.glob("pieces/*/0/5.zip")).write_bytes(b"")
    assert "1 block(s) are damaged" in job.cli("verify", "--all").out
    assert job.cli("verify", "--repair", "--sample", 1).code == 1
    run(job)
    assert_right(job)
    assert job.cli("verify", "--all", "--sample", 12).code == 0


def test_levels_take_the_mode(blob_job):
    job = blob_job
    job.settings["output"] |= {"layout": "ome", "levels": 2, "dtype": "uint32"}
    run(job)
    assert_right(job, path=job.output / "s0")
    groups = job.stored(job.output / "s0").reshape(12, 15, 2, 20, 2).transpose(0, 1, 3, 2, 4)
    groups, coarse = groups.reshape(-1, 4), job.stored(job.output / "s1").reshape(-1, 1)
    most = (groups[:, :, None] == groups[:, None]).sum(2).max(1)
    np.testing.assert_array_equal((groups == coarse).sum(1), most)
    assert [stage["name"] for stage in job.status()["stages"]] == ["pieces", "merge", "s0", "s1"]


def test_labels_as_a_tiff(blob_job):
    blob_job.settings["output"] = {"path": "objects.tif", "dtype": "uint16"}
    run(blob_job)
    wanted = expected(blob_job.raw, **blob_job.settings["segment"])
    np.testing.assert_array_equal(tifffile.imread(blob_job.folder / "objects.tif"), wanted)


def test_too_many_objects_for_the_dtype_stop_the_run(job):
    checkers = (np.indices((2, 260, 260)).sum(0) % 2 * 255).astype(np.uint8)
    as_segment_job(job, checkers, method="components")
    job.settings["output"]["dtype"], job.settings["blocks"] = "uint16", {}
    reply = job.cli("run", "--serial")
    assert (reply.code, "67,600 objects, too many" in reply.err) == (1, True)


@pytest.mark.parametrize(
    ("dtype", "scale", "normalize"),
    [
        ("float32", 1 / 255, None),
        ("uint16", 257, None),
        ("int16", -1, {"from": [0, -255], "to": [0, 1]}),
    ],
)
@pytest.mark.parametrize("fixture", ["blob_job", "affinity_job"])
def test_other_types_mean_the_same(request, fixture, dtype, scale, normalize):
    job = request.getfixturevalue(fixture)
    write_volume(job.input, (job.raw.astype(float) * scale).astype(dtype), **PLACEMENT)
    job.settings["input"]["normalize"] = normalize
    run(job)
    assert_right(job)


def test_sections_stay_apart_without_an_offset_along_z(job):
    settings = {"method": "agglomerate", "threshold": 0.5, "boundaries": True}
    in_plane = {"per_section": True, "neighborhood": [[0, -1, 0], [0, 0, -1]]}
    run(as_segment_job(job, blobs(SHAPE), **settings, **in_plane))
    before = 0
    for values, labels in zip(job.raw, job.stored(), strict=True):
        wanted = expected(values, **settings)
        np.testing.assert_array_equal(labels, wanted + before * (wanted > 0).astype(np.uint64))
        before = labels.max()


def test_offsets_come_from_the_attribute_of_the_chosen_channels(affinity_job):
    job = affinity_job
    stored = np.stack([job.raw[2], job.raw[0], job.raw[0], job.raw[1]])
    write_volume(
        job.input, stored, **PLACEMENT, neighborhood=[[0, 0, 1], [3, 0, 0], [1, 0, 0], [0, 1, 0]]
    )
    job.settings["input"]["channels"] = [3, 2, 1, 0]
    assert "the input's attribute says" in job.cli("plan").err
    del job.settings["segment"]["neighborhood"]
    run(job)
    job.settings["segment"]["neighborhood"] = np.eye(3, dtype=int).tolist()
    assert_right(job)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("segment.neighborhood=null", "offsets of the input's affinities are unknown"),
        ("segment.neighborhood=[[-1, 0, 0], [0, -1, 0], [0, 0, -3]]", "along x"),
        ("segment={method: components}", "takes one channel, but the input has 3"),
        ("segment.threshold=102", "from 0 to 1"),
        ("segment.floor=0.7", "above its `threshold`"),
        ("segment.memory=99kB", "at least 100kB"),
        ("segment.memory=48", "a size with its unit"),
        ("segment.min_seed=3", "which agglomerate does not use"),
        ("input.normalize=none", "needs 0 to 1"),
        ("input.normalize={clip: [0, 9]}", "has `normalize.clip`"),
        ("output.argmax=true", "has `argmax`, which `segment` does not use"),
        ("input.pad=edge", "which `segment` does not use"),
        ("model.file=unet.pt2", "make them two `steps`"),
        ("output.dtype=uint8", "labels take uint64"),
        ("output.table=objects.xlsx", "ends in .csv"),
        ("output.table=raw.zarr/raw/objects.csv", "the input"),
    ],
)
def test_refusals_write_nothing(affinity_job, override, words):
    assert affinity_job.config
    before = files_in(affinity_job.folder)
    reply = affinity_job.cli("run", "--serial", "--set", override)
    assert (reply.code, words in reply.err) == (2, True), reply.text
    assert files_in(affinity_job.folder) == before


def test_a_prediction_is_not_resumed_as_a_segmentation(job):
    job.settings["output"] |= {"argmax": True, "dtype": "uint16"}
    run(job)
    job.settings["output"].pop("argmax")
    as_segment_job(job, job.raw, method="components")
    assert "the kind of job was" in job.cli("run", "--serial").err


def test_plan_asks_for_no_gpu(affinity_job):
    job = affinity_job
    job.settings["workers"] = {"launcher": "slurm", "gpus": 4, "device": "cuda", "memory": "1GB"}
    plan = json.loads(job.cli("plan", "--json").out)
    assert "gpu" not in plan["job_script"].replace(str(job.folder), "")
    assert any("within 537 MB (segment.memory)" in note for note in plan["notes"])


def test_preview_draws_each_threshold_and_tune_refuses(affinity_job):
    picture = affinity_job.folder / "preview.png"
    reply = affinity_job.cli("preview", "-o", picture)
    assert all(f"threshold {value}" in reply.out for value in (0.6, 0.4, 0.8))
    colours = np.asarray(Image.open(picture)).reshape(-1, 3).astype(int)
    assert (np.ptp(colours, axis=1) > 50).mean() > 0.01
    assert not affinity_job.output.exists()
    assert affinity_job.cli("tune").code == 2


def test_a_sweep_of_thresholds_shares_its_prediction_and_its_fragments(job, cuts):
    settings = job.settings
    model = {"activation": "sigmoid"}
    del settings["model"]
    model |= {"factory": "torch.nn:Identity", "input_shape": [4, 4, 4], "neighborhood": BACKWARD}
    job.set_raw(blobs(SHAPE, channels=3))
    settings["input"]["normalize"] = {"from": [0, 255], "to": [-1, 1]}
    settings["for_each"] = {"size": [0, 30]}
    settings["output"] = {"dtype": "uint16", "range": [0.2, 0.8], "layout": "ome"}
    settings["steps"] = {
        "affs": {"model": model, "input": settings.pop("input"), "output": str(job.output)},
        "neurons": {
            "segment": {"method": "agglomerate", "threshold": 0.5, "min_size": "{size}"},
            "input": str(job.output),
            "output": {"path": "out.zarr/{size}", "table": "{size}.csv", "range": [0, 1]},
        },
    }
    assert job.cli("plan").code == 0
    run(job)
    affinities = np.rint((job.stored(job.output / "s0") / 65535 * 0.6 + 0.2) * 255).astype(np.uint8)
    for size in (0, 30):
        wanted = expected(affinities, method="agglomerate", threshold=0.5, min_size=size)
        np.testing.assert_array_equal(job.stored(job.folder / f"out.zarr/{size}/s0"), wanted)
    assert len(cuts) == 12
    assert "0 block(s) computed" in run(job).out
    settings["steps"]["neurons"]["output"]["table"] = "same.csv"
    assert "both write to the table" in job.cli("plan").err
    settings["steps"]["neurons"]["output"] |= {"table": None, "graph": "same.csv"}
    assert "both write to the graph" in job.cli("plan").err


def test_workers_and_the_scheduler_do_not_import_torch(affinity_job, monkeypatch):
    job = affinity_job
    (job.folder / "torch.py").write_text(
        f"open({str(job.folder / 'imported')!r}, 'w')\nraise SystemExit(9)"
    )
    monkeypatch.setenv("PYTHONPATH", str(job.folder))
    job.settings["workers"] = {"count": 2, "host": "127.0.0.1"}
    job.settings["output"]["table"] = "objects.csv"
    process = job.start()
    assert process.wait(600) == 0, process.log.read_text()
    assert_right(job)
    assert not (job.folder / "imported").exists()
