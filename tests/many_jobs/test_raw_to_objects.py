"""From raw voxels to what each kind of lab takes away, on SLURM and with kills."""

import itertools
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tifffile

from blockpredict.storage.folder import Folder
from blockpredict.tools import demo
from tests.formats.test_precomputed_output import cloud_volume
from tests.jobs import kill_tree
from tests.launchers.fixtures import wait_until
from tests.models.loaders.cellpose_files import cones, write_cone_finder
from tests.scheduler.processes import finish
from tests.tasks.segment.mesh_reading import assert_browser_shows_mesh, is_closed, public_address
from tests.tasks.segment.segmenting import blobs, expected, rows_of
from tests.tools.test_view import page  # noqa: F401
from tests.volumes.servers import s3  # noqa: F401

pytestmark = pytest.mark.slow


def slurm_jobs_of(job):
    names = {path.name for path in job.folder.rglob("journals/*")}
    rows = subprocess.check_output(["squeue", "-h", "-o", "%i %j"], text=True).splitlines()
    return [row.split()[0] for row in rows if row.split()[-1] in names]


def run_with_kills(job, stages):
    """Once each of these stages has a block, kill the workers, or else everything."""

    def has_begun(name):
        jobs = json.loads(job.cli("status", "--json").out)["jobs"]
        return any(s["done"] for each in jobs for s in each["stages"] if s["name"] == name)

    job.settings["workers"] |= {"launcher": "slurm", "cpus": 1, "count": 2}
    job.settings.setdefault("blocks", {})["retries"] = len(stages)
    process, kills = job.start(), 0
    for name, with_scheduler in zip(stages, itertools.cycle([False, True])):
        wait_until(lambda n=name, p=process: p.poll() is not None or has_begun(n), 300)
        if process.poll() is not None:
            break
        kills, victims = kills + 1, slurm_jobs_of(job)
        if with_scheduler:
            kill_tree(process)
        subprocess.run(["scancel", "--signal=KILL", "--full", *victims], capture_output=True)
        if with_scheduler:
            process = job.start()
    finish(process)
    assert kills
    assert job.cli("verify", "--all", "--sample", 0).code == 0
    return kills


def cells_of_a_time_lapse(job, movie, model, block, stages=("s0", "merge")):
    """Return the table's rows. `movie` is t, c, y, x."""
    pixel = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    tifffile.imwrite(job.folder / "movie.ome.tif", movie, metadata={"axes": "TCYX", **pixel})
    raw = {"path": "movie.ome.tif", "time": "all"}

    def steps(name):
        table = {"path": f"{name}.csv", "intensity": {"raw": raw}}
        return {
            "flows": {"model": model, "input": raw | {"channels": [0]}, "output": f"{name}.zarr"},
            "cells": {
                "segment": {"method": "flows"},
                "input": f"{name}.zarr",
                "output": {"path": f"{name}.ome.tif", "table": table},
            },
        }

    workers = job.settings["workers"]
    job.settings = {"steps": steps("whole"), "blocks": {"shape": movie.shape[2:]}}
    job.run()
    job.settings = {"steps": steps("cut"), "blocks": {"shape": block}, "workers": workers}
    run_with_kills(job, stages)

    whole, cut = (tifffile.imread(job.folder / f"{name}.ome.tif") for name in ("whole", "cut"))
    np.testing.assert_array_equal(cut, whole)
    assert (job.folder / "cut.csv").read_bytes() == (job.folder / "whole.csv").read_bytes()
    rows = rows_of(job.folder / "cut.csv")
    for row in rows[:: len(rows) // 10]:
        time = int(row["t"])
        values = movie[time, 1][cut[time] == int(row["id"])]
        assert float(row["raw_c1_mean"]) == pytest.approx(values.mean())
    return rows


def test_cells_of_a_time_lapse(job, slurm):
    write_cone_finder(job.folder / "net")
    images, centres = zip(*(cones((120, 260), seed) for seed in range(2)), strict=True)
    movie = np.stack([[image, image[::-1]] for image in images])
    rows = cells_of_a_time_lapse(job, movie, {"file": "net"}, [64, 96])
    assert len(rows) == sum(map(len, centres))


def neurons_in_a_bucket(job, url, browser, prediction, segment, stages=("s0", "merge")):
    """Return the labels. The prediction's first channel is boundaries."""
    from cloudfiles.paths import add_alias

    segment = segment | {"method": "agglomerate", "boundaries": True}
    output = {"path": f"precomputed://{url}", "shard": True, "levels": 2, "meshes": True}
    job.settings["steps"] = {
        "boundaries": prediction | {"output": {"path": "b.zarr", "dtype": "uint8", "channels": 0}},
        "neurons": {
            "segment": segment | {"memory": "100kB"},
            "input": "b.zarr",
            "output": output,
            "run_dir": "neurons",
        },
    }
    job.settings = {key: job.settings[key] for key in ("steps", "blocks", "workers")}
    run_with_kills(job, stages)

    wanted = expected(job.stored(job.folder / "b.zarr")[0], **segment)
    assert json.loads(Folder(url).read("info"))["scales"][0]["sharding"]
    add_alias(alias := f"mock{os.getpid()}", f"s3://{os.environ['AWS_ENDPOINT_URL']}")
    theirs = cloud_volume(url.replace("s3://", f"{alias}://"))
    np.testing.assert_array_equal(theirs[:].T[0], wanted)
    largest = int(np.bincount(wanted.ravel().astype(int))[1:].argmax() + 1)
    mesh = theirs.mesh.get(largest)[largest]
    assert is_closed(mesh.vertices[mesh.faces])
    assert_browser_shows_mesh(browser, public_address(url), largest)
    return wanted


def test_neurons_in_a_bucket(job, slurm, s3, page, monkeypatch):  # noqa: F811
    monkeypatch.setenv("AWS_SESSION_TOKEN", "testing")
    job.set_raw(blobs((32, 64, 64), blur=2), resolution=[8, 8, 8], offset=[0, 0, 0])
    files = Path(demo.__file__).parent
    model = {"factory": f"{files}/unet.py:UNet", "weights": f"{files}/unet.safetensors"}
    prediction = {"model": model | {"activation": "sigmoid"}, "input": str(job.input)}
    job.settings["blocks"] = {"shape": [16, 32, 32]}
    labels = neurons_in_a_bucket(job, f"{s3}/neurons", page, prediction, {"threshold": 0.7})
    assert labels.max() > 3
