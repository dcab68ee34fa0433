"""Runs of earlier releases: copies of the frozen ones, and new ones made to pass for old."""

import contextlib
import io
import json
import shutil
from pathlib import Path

import numpy as np
import tifffile
import zarr

import blockpredict
from blockpredict.cli import invoke
from blockpredict.jobs.migrations.samples import SAMPLES_FILE, Sample, Samples
from blockpredict.runfolder.block_record import ENTRY, input_part
from blockpredict.runfolder.folder import RunFolder, state_folder
from blockpredict.runfolder.stored_plan import read_plan
from blockpredict.tasks.task import sources_of
from blockpredict.volumes.reading import open_stored
from tests.jobs import Reply

STORED = Path(__file__).parents[1] / "stored"


def read_zarr(path):
    return zarr.open_array(path, mode="r")[:]


def read_precomputed(path):
    return open_stored(str(path)).read((slice(None),) * 4)


def read_table(path):
    return np.genfromtxt(path, delimiter=",", skip_header=1)


_PYRAMID = {f"out.zarr/{name}": read_zarr for name in ("image/s0", "image/s1", "values")}
_CELLS = {"out.zarr/cells": read_zarr, "cells.csv": read_table}
# How to read the results of each kind of frozen run.
RESULTS = {
    "": _PYRAMID,
    "bioimageio": {"out.zarr/values": read_zarr},
    "calibrated": {"out.zarr/values": read_zarr},
    "components": _CELLS,
    "agglomeration": _CELLS,
    "finished-agglomeration": _CELLS,
    "seeded": {"out.zarr/cells": read_zarr},
    "tiff": {"values.ome.tif": tifffile.imread},
    "precomputed": {"values": read_precomputed},
    "time-lapse": {"out.zarr/s0": read_zarr},
    "chain": _CELLS | {"out.zarr/values": read_zarr},
    "nnunet": {"out.zarr/labels": read_zarr},
}


class StoredRun:
    """A copy of a folder of `tests/stored`."""

    def __init__(self, tmp_path, name):
        self.folder, self._name = shutil.copytree(STORED / name, tmp_path / "job"), name
        self.config = self.folder / "job.yaml"

    def run(self, **options):
        """Return how many blocks were computed."""
        result = blockpredict.run(self.config, serial=True, **options)
        return sum(job.computed for job in (result if isinstance(result, list) else [result]))

    def cli(self, command, *arguments):
        out, err, serial = io.StringIO(), io.StringIO(), ["--serial"] * (command == "run")
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            code = invoke([command, str(self.config), *serial, *map(str, arguments)])
        return Reply(code, out.getvalue(), err.getvalue())

    def edit(self, array, place, value):
        zarr.open_array(self.folder / array)[place] = value

    def delete(self, pattern):
        paths = list(self.folder.glob(pattern))
        assert paths
        for path in paths:
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def assert_equals_a_fresh_run(self):
        results = shutil.ignore_patterns("out.zarr", "values*", "cells.csv", ".blockpredict*")
        fresh = shutil.copytree(self.folder, self.folder.with_name("fresh"), ignore=results)
        blockpredict.run(fresh / "job.yaml", serial=True)
        for path, read in RESULTS[self._name[len("version-1-") :]].items():
            np.testing.assert_allclose(read(self.folder / path), read(fresh / path), 0, 1e-5)
        assert self.cli("verify", "--all").code == 0


def as_begun_earlier(run_folder, **fields):
    """Make a run of today look like one of version 2 whose folder has just been upgraded."""
    plan = read_plan(RunFolder(run_folder))
    state, stored = state_folder(plan), json.loads(plan.to_json())
    for name in ("recipe", "config_hash", "code", "statistics_seen"):
        del stored[name]
    (run_folder / "plan.json").write_text(json.dumps(stored | {"first_version": 2} | fields))
    for file in state.glob("*.listing"):
        file.unlink()
    for file in state.glob("*.entries/*"):
        entries = np.fromfile(file, ENTRY)
        entries[~np.isin(entries["part"], [*map(input_part, range(len(plan.inputs)))])].tofile(file)
    with contextlib.closing(sources_of(plan.config)) as sources:
        *inputs, mask = (
            volume and Sample(whole=volume.digests(volume.sample_pieces()))
            for volume in [*sources.inputs, sources.mask]
        )
    (state / SAMPLES_FILE).write_text(Samples(inputs=inputs, mask=mask).model_dump_json())
