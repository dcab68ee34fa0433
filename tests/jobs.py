"""A small job in a folder, to run in this process or through the real command."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import zarr

import blockpredict
from blockpredict.cli import invoke
from blockpredict.config.loading import load_config
from blockpredict.jobs.drafts import Drafts
from blockpredict.jobs.expanding import load_jobs
from blockpredict.jobs.job import Jobs
from blockpredict.tasks.task import record_of, sources_of
from blockpredict.tools.preview import make_preview
from blockpredict.tools.status import read_statuses
from tests import nets
from tests.reference import whole_pass

COMMAND = [sys.executable, "-m", "blockpredict"]


def noise(shape, seed=0):
    """It never holds 255, which marks a voxel as poison to `tests.faulty`."""
    return np.random.default_rng(seed).integers(0, 255, shape, np.uint8)


def write_volume(path, values, chunks=None, zarr_format=2, **attributes):
    chunks = chunks or (*values.shape[:-3], *(16,) * min(values.ndim, 3))
    zarr.create_array(
        str(path),
        data=values,
        chunks=chunks,
        zarr_format=zarr_format,
        attributes=attributes,
        overwrite=True,
    )
    return str(path)


def draft_of(config):
    """The plan of a new run."""
    return Drafts(sources_of(config)).for_new_run()


def preview_of(config, at=None):
    jobs = Jobs.of_one(config)
    return make_preview(jobs, jobs.selected[0], at)


def blocks_seeing(plan, roi):
    """Which blocks are made from a voxel of a box."""
    stage = record_of(plan).main
    return stage.blocks.reaching([roi], lambda block: stage.input_region(block, 0))


def files_in(folder):
    """Every name with its content, to show that nothing was changed."""
    entries = Path(folder).rglob("*")
    return {entry: entry.is_file() and entry.read_bytes() for entry in entries}


@dataclass
class Reply:
    """The exit code and output of a command."""

    code: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err


class Job:
    """`nets.unet()` on noise, in 12 blocks. Change `settings` before a call to change the job."""

    def __init__(self, folder, capsys):
        self.folder, self._capsys, self._processes = Path(folder), capsys, []
        self.folder.mkdir(parents=True, exist_ok=True)
        self.input, self.output = self.folder / "raw.zarr/raw", self.folder / "out.zarr/affs"
        self.set_raw(noise((12, 30, 40)))
        self.settings = {
            "model": {"factory": f"{nets.__file__}:unet"},
            "input": {"path": str(self.input)},
            "output": {"path": str(self.output)},
            "blocks": {"shape": [6, 16, 16]},
            "workers": {"device": "cpu", "host": "127.0.0.1"},
        }

    def set_raw(self, raw, **attributes):
        self.raw = raw
        placement = {"resolution": [40, 4, 4], "offset": [80, 8, 12], "units": ["nm"] * 3}
        write_volume(self.input, raw, **placement | attributes)

    @property
    def config(self):
        """The path of a file that holds the present settings."""
        path, text = self.folder / "job.yaml", json.dumps(self.settings)
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
        return str(path)

    @property
    def run_folder(self):
        return load_config(self.config).run_folder

    def run(self, serial=True, **options):
        return blockpredict.run(self.config, serial=serial, **options)

    def cli(self, command, *arguments):
        """The command line, in this process."""
        self._capsys.readouterr()
        code = invoke([command, self.config, *map(str, arguments)])
        return Reply(code, *self._capsys.readouterr())

    def start(self, command="run", *arguments, prefix=(), **options):
        """The real command. Its output goes to `process.log`."""
        log = self.folder / f"command-{len(self._processes)}.log"
        with log.open("w") as file:
            line = [*prefix, *COMMAND, command, self.config, *arguments]
            process = subprocess.Popen(line, stdout=file, stderr=file, **options)
        process.log = log
        self._processes.append(process)
        return process

    def status(self):
        [(_, status)] = read_statuses(load_jobs(self.config))
        return status.as_json()

    def stored(self, path=None):
        return zarr.open_array(str(path or self.output), mode="r")[:]

    def expected(self):
        return whole_pass(nets.unet(), self.raw, (4, 6, 6), (1, 2, 2))

    def assert_exact(self):
        np.testing.assert_allclose(self.stored(), self.expected(), rtol=0, atol=1e-5)

    def end_processes(self):
        for process in self._processes:
            if process.poll() is None:
                process.terminate()
                try:
                    process.wait(20)
                except subprocess.TimeoutExpired:
                    kill_tree(process)


def kill_tree(process):
    """SIGKILL for a process that a test started, and for its children."""
    for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]:
        try:
            member.kill()
        except psutil.NoSuchProcess:
            continue
    process.wait()
