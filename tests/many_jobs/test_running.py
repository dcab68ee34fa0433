"""The commands and the Python API on a config of many jobs."""

import json
import shutil

import numpy as np
import pytest
import tifffile
import yaozarrs
import zarr
from PIL import Image
from pyarrow import parquet

import blockpredict
from blockpredict.cli import invoke
from blockpredict.engine.model_cache import CachedModel as ResidentModel
from blockpredict.jobs.planner import Planner
from blockpredict.tasks.predict import model_fit
from tests import nets
from tests.jobs import noise
from tests.reference import whole_pass

UNET = f"{nets.__file__}:unet"


def add_crop(job, name, seed):
    (job.folder / "crops").mkdir(exist_ok=True)
    tifffile.imwrite(
        job.folder / f"crops/{name}.tif", noise((6, 12, 14), seed), metadata={"axes": "ZYX"}
    )


@pytest.fixture
def crops(job):
    for seed, name in enumerate("abc"):
        add_crop(job, name, seed)
    job.settings |= {
        "for_each": {"crop": "found"},
        "input": "crops/{crop}.tif",
        "output": "out.zarr/{crop}",
        "blocks": {},
    }
    return job


def computed(results):
    return [result.values["crop"] for result in results if result.computed]


def test_each_job_gives_what_it_would_alone_after_one_probe(crops, monkeypatch):
    # As with a large model, the first job takes the model before the others are planned.
    monkeypatch.setattr("blockpredict.scheduler.job_queue._PLANNING_SECONDS", 0)
    probes, survey = [], model_fit.survey_model
    monkeypatch.setattr(model_fit, "survey_model", lambda *a: probes.append(1) or survey(*a))
    for seed, result in enumerate(crops.run()):
        expected = whole_pass(nets.unet(), noise((6, 12, 14), seed), (4, 6, 6), (1, 2, 2))
        np.testing.assert_allclose(result[0].array[:], expected, rtol=0, atol=1e-5)
    assert len(probes) == 1
    assert crops.cli("verify", "--all").code == 0


def test_only_what_is_new_or_changed_is_computed(crops, monkeypatch):
    crops.run()
    add_crop(crops, "d", 3)
    planned, decide = [], Planner.decide
    monkeypatch.setattr(Planner, "decide", lambda *a: planned.append(1) or decide(*a))
    assert (computed(crops.run()), len(planned)) == (["d"], 1)

    add_crop(crops, "b", 9)
    with pytest.raises(blockpredict.IncompleteError, match=r"(?s)1 of 4.*crop=b.*have changed"):
        crops.run()
    assert computed(crops.run(overwrite=True)) == ["b"]

    shutil.rmtree(crops.folder / "out.zarr/c/0")
    assert "3 complete" in crops.cli("status").out
    assert computed(crops.run()) == ["c"]


def test_a_broken_file_costs_only_its_own_job(crops):
    (crops.folder / "crops/b.tif").write_bytes(b"not a TIFF")
    reply = crops.cli("run", "--serial")
    assert (reply.code, "crop=b: input" in reply.err, "2 of 3 job(s)" in reply.out) == (
        1,
        True,
        True,
    )
    jobs = json.loads(crops.cli("status", "--json").out)["jobs"]
    assert [(job["values"]["crop"], job["complete"]) for job in jobs] == [
        ("a", True),
        ("b", False),
        ("c", True),
    ]
    assert crops.cli("run", "--serial", "--only", "crop=b").code == 2


def chain(job, second, roi, **reading):
    job.set_raw(noise((14, 60, 70)))
    early = {"path": "out.zarr/early", **reading}
    job.settings = {
        "workers": job.settings["workers"],
        "roi": roi,
        "steps": {
            "late": {"model": second, "input": early, "output": "out.zarr/late"},
            "early": {
                "model": {"factory": UNET},
                "input": str(job.input),
                "output": "out.zarr/early",
            },
        },
    }


def reader(**args):
    return {"factory": UNET, "args": {"inputs": 2, "seed": 1, **args}}


SECOND_STEPS = {
    "valid": (reader(pooling=[[1, 3, 3]]), {}),
    "padded": (
        reader(padded=True, pooling=[[1, 2, 2], [1, 2, 2]], kernel=[1, 3, 3]),
        {"pad": "reflect"},
    ),
    "blended": (reader(padded=True) | {"input_shape": [4, 8, 8], "overlap": 0.25}, {}),
    "zscore": (reader(), {"normalize": "zscore"}),
}


@pytest.mark.parametrize("kind", SECOND_STEPS)
def test_a_chain_on_a_roi_equals_the_chain_on_the_whole_volume(job, kind):
    second, reading = SECOND_STEPS[kind]
    chain(job, second, {"offset": [6, 29, 35], "shape": [3, 7, 9], "units": "voxels"}, **reading)
    plans = blockpredict.plan(job.config)
    early, late = (result[0] for result in job.run())
    assert [plan.output.shape for plan in plans] == [early.array.shape, late.array.shape]
    assert (early.array.shape[1:] == job.raw.shape) == (kind == "zscore")
    assert late.offset == (320, 124, 152)
    part = late.array[:]

    del job.settings["roi"]
    whole = job.run(overwrite=True)[1][0].array[:]
    np.testing.assert_allclose(part, whole[:, 6:9, 29:36, 35:44], rtol=0, atol=1e-5)


def test_a_changed_step_makes_what_follows_it_stale(job):
    chain(job, reader(), None)
    assert "2 job(s)" in job.cli("plan").out and not (job.folder / "out.zarr").exists()
    before = job.run()[1][0].array[:]
    job.settings["steps"]["early"]["model"]["args"] = {"seed": 5}
    assert job.cli("run", "--serial").code == 2
    assert job.cli("run", "--serial", "--overwrite", "--only", "step=early").code == 0

    assert "stale" in job.cli("status").out
    assert job.cli("run", "--serial").code == 1
    results = job.run(overwrite=True)
    assert [bool(result.computed) for result in results] == [False, True]
    assert np.abs(results[1][0].array[:] - before).max() > 1e-3


def test_a_contact_sheet_has_a_cell_for_each_job(crops):
    (crops.folder / "crops/b.tif").write_bytes(b"not a TIFF")
    reply = crops.cli("preview", "-o", crops.folder / "sheet.png")
    assert (reply.code, "crop=b: input" in reply.out, "3 of 3" in reply.out) == (0, True, True)
    sheet = np.asarray(Image.open(crops.folder / "sheet.png").convert("L"))
    left, middle, below = sheet[40:190, 20:190], sheet[80:190, 620:790], sheet[292:442, 20:190]
    assert (left.std() > 30, middle.std() == 0, below.std() > 30) == (True, True, True)


def test_an_output_stands_for_its_config_also_after_a_move(job, capsys):
    job.run()
    moved = shutil.move(job.folder / "out.zarr", job.folder / "moved.zarr")
    assert invoke(["status", f"{moved}/affs/", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["complete"]
    assert invoke(["verify", f"{moved}/affs", "--all"]) == 0
    assert "4 block(s) against the model" in capsys.readouterr().out
    assert invoke(["status", str(job.input)]) == 2


def write_plate(path, fields):
    axes = [{"name": name, "type": "space"} for name in "zyx"]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [2, 1, 1]}]}
    image = {"multiscales": [{"version": "0.4", "axes": axes, "datasets": [level]}]}
    wells = [{"path": f"{row}/1", "rowIndex": i, "columnIndex": 0} for i, row in enumerate("AB")]
    plate = {
        "version": "0.4",
        "rows": [{"name": "A"}, {"name": "B"}],
        "columns": [{"name": "1"}],
        "wells": wells,
    }
    root = zarr.create_group(path, zarr_format=2, attributes={"plate": plate})
    for well in ("A/1", "B/1"):
        images = [{"path": name[-1]} for name in fields if name.startswith(well)]
        root.create_group(well, attributes={"well": {"version": "0.4", "images": images}})
    for name, raw in fields.items():
        root.create_group(name, attributes=image).create_array("0", data=raw)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_plate_gives_a_plate(job, zarr_format):
    fields = {
        name: noise((6, 12, 14), seed) for seed, name in enumerate(["A/1/0", "A/1/1", "B/1/0"])
    }
    write_plate(job.folder / "in.zarr", fields)
    output = {"path": "cells.zarr", "zarr_format": zarr_format}
    job.settings |= {"input": "in.zarr", "output": output, "blocks": {}}
    assert len(job.run(only={"well": "B/1"})) == 1
    assert [result.computed for result in job.run()] == [1, 1, 0]
    yaozarrs.validate_zarr_store(str(job.folder / "cells.zarr"))
    plate = zarr.open_group(job.folder / "cells.zarr", mode="r")
    assert [well["path"] for well in plate.attrs.get("ome", plate.attrs)["plate"]["wells"]] == [
        "A/1",
        "B/1",
    ]
    for name, raw in fields.items():
        expected = whole_pass(nets.unet(), raw, (4, 6, 6), (1, 2, 2))
        np.testing.assert_allclose(plate[f"{name}/s0"][:], expected, rtol=0, atol=1e-5)


def test_a_part_of_a_plate_is_not_taken_for_the_whole(job):
    write_plate(
        job.folder / "in.zarr", {f: noise((6, 12, 14)) for f in ("A/1/0", "A/1/1", "B/1/0")}
    )
    first = job.settings | {"input": "in.zarr", "output": "values.zarr", "blocks": {}}
    second = first | {"model": reader(), "input": "values.zarr", "output": "last.zarr"}
    job.settings = first
    job.run(only={"field": "0"})
    yaozarrs.validate_zarr_store(str(job.folder / "values.zarr"))
    job.settings = second
    assert len(job.run(only={"well": "B/1"})) == 1
    with pytest.raises(blockpredict.IncompleteError, match=r"(?s)1 of 3.*well=A/1 field=1"):
        job.run()
    for job.settings in (first, second):
        assert [result.computed for result in job.run()] == [0, 1, 0]
    assert list(zarr.open_group(job.folder / "last.zarr").attrs) == ["plate"]


def test_the_engine_loads_a_model_once_for_all_its_jobs(crops, monkeypatch):
    loads, load = [], ResidentModel.load
    monkeypatch.setattr(ResidentModel, "load", lambda *a: loads.append(1) or load(*a))
    crops.settings["for_each"]["seed"] = [0, 1]
    crops.settings["model"]["args"] = {"seed": "{seed}"}
    crops.settings["output"] = "out.zarr/{crop}-{seed}"
    for result in crops.run():
        raw = noise((6, 12, 14), "abc".index(result.values["crop"]))
        expected = whole_pass(nets.unet(seed=result.values["seed"]), raw, (4, 6, 6), (1, 2, 2))
        np.testing.assert_allclose(result[0].array[:], expected, rtol=0, atol=1e-5)
    assert len(loads) == 2


def test_each_field_of_a_plate_has_a_table_of_its_own_intensities(job):
    fields = {name: noise((2, 6, 6), seed) for seed, name in enumerate(["A/1/0", "B/1/0"])}
    write_plate(job.folder / "in.zarr", fields)
    table = {"path": "cells.parquet", "intensity": {"raw": "in.zarr"}}
    output = {"path": "cells.zarr", "table": table}
    job.settings = {"segment": {"method": "components"}, "input": "in.zarr", "output": output}
    job.run()
    for name, raw in fields.items():
        found = parquet.read_table(job.folder / f"cells-{name.replace('/', '-')}.parquet")
        assert max(found["raw_max"].to_pylist()) == raw.max()
    assert "m-B-1-0" in job.cli("plan", "--json", "--set", "output.meshes=m").out
