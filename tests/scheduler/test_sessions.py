"""Sessions in this process, with mocks for the workers and the cluster."""

from contextlib import ExitStack
from pathlib import Path
from unittest.mock import Mock

import pytest

from blockpredict import tables
from blockpredict.config.fields import Location
from blockpredict.errors import LauncherError
from blockpredict.jobs.job import Jobs
from blockpredict.launchers.base import Launcher
from blockpredict.machine.devices import Slot
from blockpredict.runfolder.folder import RunFolder, Session
from blockpredict.runfolder.heartbeat import Heartbeat
from blockpredict.runfolder.round_listing import ListedBatch, RoundListing
from blockpredict.scheduler import cancelling, joining, scheduler, session
from blockpredict.scheduler.observer import Observer
from blockpredict.stages.extra import Extra
from blockpredict.stages.product import Product
from blockpredict.stages.stage import BlockProcessor, Stage, Written, same_blocks
from blockpredict.worker.open_stages import OpenStages
from blockpredict.worker.pacing import Clock
from blockpredict.worker.pipeline import Pipeline
from tests.scheduler.test_many_jobs import job_for, run


class Unreachable(Launcher):
    """A launcher that has a job, and can't cancel it until `is_down` is cleared."""

    def __init__(self):
        self.is_down, self.jobs = True, ["7"]

    submit = poll = None  # no round is served

    def find(self):
        return list(self.jobs)

    def cancel(self, _):
        if self.is_down:
            raise LauncherError("The controller is down.")
        self.jobs.clear()


def test_cancel_finds_the_cluster_jobs_that_a_session_of_several_jobs_could_not_end(
    job, monkeypatch
):
    launcher = Unreachable()

    def fail(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(scheduler, "make_launcher", lambda _: launcher)
    monkeypatch.setattr(cancelling, "make_launcher", lambda _: launcher)
    monkeypatch.setattr(session, "end_allocations", lambda launcher, ids: launcher.cancel(ids))
    monkeypatch.setattr(session.ServedRounds, "run", fail)
    jobs = [job_for(job, "a.zarr"), job_for(job, "b.zarr")]
    with pytest.raises(KeyboardInterrupt):
        run(job, jobs, serial=False)

    launcher.is_down = False
    assert "Ended 1 " in cancelling.cancel_run(jobs[0].config.run_folder)
    assert not launcher.jobs and not RunFolder(job.folder / "home").read_session()


def test_a_block_is_counted_again_when_its_failure_proves_to_be_a_preemption(job, monkeypatch):
    counts = []

    def serve(executor, blocks):
        if counts:
            monkeypatch.setattr(session.Reporter, "is_due", True)
            counts.append(executor._attend(blocks))
            raise KeyboardInterrupt
        for active, _ in blocks.batches:  # as counted while every block seemed to have failed
            stale = executor._attend.__self__._reporter._counts
            stale[active.number] = stale[active.number].model_copy(update={"done": 12})
        counts.append(executor._attend.__self__._reporter.blocks_to_try)
        executor._registry.changed_jobs.clear()
        return True

    monkeypatch.setattr("blockpredict.scheduler.job_queue._PLANNING_SECONDS", 1e9)
    monkeypatch.setattr(session.ServedRounds, "run", serve)
    workers = {"launcher": "none", "host": "127.0.0.1"}
    jobs = [job_for(job, name, workers=workers) for name in ("a.zarr", "b.zarr")]
    with pytest.raises(KeyboardInterrupt):
        scheduler.run_jobs(Jobs(jobs, job.folder / "home", True), Observer(), False, False)
    assert counts == [0, 24]


def test_a_worker_that_sees_no_job_retires_before_it_takes_a_block(tmp_path):
    place = {
        "run_folder": str(tmp_path / "unmounted"),
        "run_id": "",
        "stage": "s0",
        "block_bytes": 1,
    }
    batches = tuple(ListedBatch(job=number, first=100 * number, **place) for number in range(2))
    events = []
    pipeline = Pipeline(OpenStages(Slot("cpu"), print), events.append, Clock(0), print)
    with pytest.raises(FileNotFoundError, match="sees that folder"):
        pipeline.run(lambda _, do: do(0), RoundListing(number=0, batches=batches, isolated=True))
    assert [event["kind"] for event in events] == ["unable"]  # the second job ends the worker


def test_a_worker_started_by_hand_waits_for_a_scheduler_that_is_still_planning(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(joining, "_PATIENCE_SECONDS", 1e9)
    monkeypatch.setattr(joining, "Worker", worker := Mock())
    folder, planned = RunFolder(tmp_path), Session.of_this_process("blockpredict-a", "none")
    with ExitStack() as stack:

        def is_complete():  # only asked while no session is live
            stack.enter_context(Heartbeat(folder, planned))
            return False

        joining.join(tmp_path, "cpu", is_complete)
    assert worker.call_args.args[1] == planned.name
    worker.return_value.work.assert_called_once()


class Touches(Extra):
    """A toy key of `output`: a folder with an empty file for each block."""

    Setting, task, purpose = Location, "model", "names blocks"

    def stages(self, setting, earlier):
        first = earlier["s0"]
        own = {"product": Touched(setting), "needs": (same_blocks(first),)}
        return [Touch(plan=first.plan, name="touch", title="Touch", blocks=first.blocks, **own)]


class Touch(Stage):
    """Makes the files."""

    def open(self, context):
        return self.product


class Touched(Product, BlockProcessor):
    """The folder. It misses nothing, so only the stage's marks say that there is work."""

    path = None

    def __init__(self, path):
        self.path = path

    def missing(self, record, thorough):
        return False

    def write(self, index, result):
        Path(self.path).mkdir(exist_ok=True)
        Path(self.path, str(index)).touch()
        return Written()


def test_complete_outputs_do_not_mark_a_stage_done_that_never_ran(job, monkeypatch):
    job.run()
    monkeypatch.setitem(tables.EXTRA_STAGES, "touches", f"{__name__}:Touches")
    job.settings["output"]["touches"] = "touched"
    job.run()
    assert len(list((job.folder / "touched").iterdir())) == 12
