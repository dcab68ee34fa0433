"""The `faults` fixture: a model whose failures a test switches on."""

from pathlib import Path

import pytest

from tests import nets
from tests.launchers.fixtures import wait_until


class Faults:
    """The switches of `tests.faulty`. Only block 1 of the job sees the poisoned voxel."""

    def __init__(self, job):
        self._job, self._folder = job, job.folder / "switches"
        self._folder.mkdir()
        factory = f"{Path(nets.__file__).with_name('faulty.py')}:Faulty"
        job.settings["model"] = {"factory": factory, "args": {"switches": str(self._folder)}}
        job.raw[0, 8, 24] = 255
        job.set_raw(job.raw)

    def set(self, **settings):
        for name, value in settings.items():
            (self._folder / "draft").write_text(str(value))
            (self._folder / "draft").replace(self._folder / name)

    def pids(self, state):
        return {int(file.name.partition("-")[2]) for file in self._folder.glob(f"{state}-*")}

    def waiting_worker(self, other_than=()):
        """The id of a process that is held up in the poisoned block."""
        return wait_until(lambda: self.pids("waiting") - set(other_than)).pop()

    def start_and_hold(self, *arguments, **options):
        """The real command, and its worker, once that has done block 0 and is inside block 1."""
        self.set(poison="wait")
        process = self._job.start("run", *arguments, **options)
        worker = self.waiting_worker()
        wait_until(lambda: self._job.status()["done"])
        return process, worker


@pytest.fixture
def faults(job):
    made = Faults(job)
    yield made
    made.set(poison="")
