"""One scheduler over several jobs."""

import numpy as np
import pytest
import zarr

from blockpredict.config.loading import load_config
from blockpredict.errors import IncompleteError, VolumeError
from blockpredict.jobs.job import Job, Jobs
from blockpredict.jobs.planner import Planner
from blockpredict.machine.devices import Slot
from blockpredict.outputs.expected import expected_arrays
from blockpredict.runfolder.block_record import BlockRecord
from blockpredict.runfolder.folder import RunFolder
from blockpredict.runfolder.round_listing import ListedBatch, RoundListing
from blockpredict.runfolder.stored_plan import read_plan
from blockpredict.scheduler.observer import Observer
from blockpredict.scheduler.retry_tracker import RetryTracker
from blockpredict.scheduler.scheduler import run_jobs
from blockpredict.scheduler.worker_registry import WorkerRegistry
from blockpredict.tasks.task import record_of, sources_of
from blockpredict.worker.open_stages import OpenStages
from blockpredict.worker.pacing import Clock
from blockpredict.worker.pipeline import Pipeline
from tests import nets
from tests.jobs import draft_of
from tests.reference import whole_pass

SECOND_NET = {"factory": f"{nets.__file__}:unet", "args": {"inputs": 2, "seed": 1}}
EITHER_WAY = pytest.mark.parametrize("serial", [True, pytest.param(False, marks=pytest.mark.slow)])


def job_for(base, name, after=(), **settings):
    config = load_config(base.settings | {"output": str(base.folder / name)} | settings)
    made = Job({}, config, earlier=list(after))
    for earlier in after:
        earlier.readers.append(made)
    return made


def second_net(base, name, first):
    return job_for(base, name, [first], model=SECOND_NET, input=first.config.output[0].path)


def run(base, jobs, serial):
    runs = run_jobs(Jobs(jobs, base.folder / "home", True), Observer(), serial, overwrite=False)
    return {each.job: each for each in runs}


@EITHER_WAY
def test_one_worker_does_every_job_and_a_reader_follows_its_source(job, serial):
    first, other = job_for(job, "a.zarr"), job_for(job, "b.zarr")
    ended = run(job, [reader := second_net(job, "c.zarr", first), first, other], serial)

    expected = job.expected()
    net = nets.unet(inputs=2, seed=1)
    chained = whole_pass(net, expected, (4, 6, 6), (1, 2, 2), normalize=lambda x: x)
    for each, values in [(first, expected), (other, expected), (reader, chained)]:
        array = zarr.open_array(each.config.output[0].path, mode="r")
        np.testing.assert_allclose(array[:], values, rtol=0, atol=1e-5)
        assert array.attrs["blockpredict"]["complete"] and ended[each].progress.computed == 12
    assert len(list((job.folder / "home").glob("journals/*/*.jsonl"))) == (not serial)
    assert not list(job.folder.rglob("session.json"))


@EITHER_WAY
def test_a_job_that_fails_stops_only_those_that_read_it(job, faults, serial):
    faults.set(poison="raise")
    sound_net = {"factory": f"{nets.__file__}:unet"}
    refused = job_for(job, "a.zarr", input=str(job.folder / "absent.zarr"))
    failing, sound = job_for(job, "b.zarr"), job_for(job, "c.zarr", model=sound_net)
    reader = second_net(job, "d.zarr", failing)
    ended = run(job, [refused, failing, reader, sound], serial)
    refused, failing, reader, sound = ended.values()

    assert isinstance(refused.error, VolumeError)
    assert isinstance(failing.error, IncompleteError) and "block 1 " in str(failing.error)
    assert "b.zarr, which is not complete" in str(reader.error)
    assert sound.progress and not (job.folder / "d.zarr").exists()


def test_a_job_is_planned_from_an_input_that_does_not_exist_yet(job):
    first = job_for(
        job, "a.zarr", roi={"offset": [2, 4, 6], "shape": [8, 20, 30], "units": "voxels"}
    )
    source = {"path": first.config.output[0].path, "normalize": "zscore"}
    config = job_for(job, "b.zarr", model=SECOND_NET, input=source).config
    expected = expected_arrays(draft_of(first.config))
    early = Planner(sources_of(config, expected=expected)).decide().plan
    assert not (job.folder / "a.zarr").exists()

    run(job, [first], serial=True)
    late = Planner(sources_of(config)).decide().plan
    fields = {"begin", "offset", "levels", "block_shape", "outputs", "model"}
    assert early.model_dump(include=fields) == late.model_dump(include=fields)
    assert early.offset == (160, 24, 36)


def test_a_worker_hands_back_the_blocks_of_a_job_that_it_cannot_open(job, tmp_path):
    job.run()
    plan, events = read_plan(RunFolder(job.run_folder)), []
    folders = [job.run_folder, tmp_path / "unmounted"]
    same = {"run_id": plan.run_id, "stage": "s0", "block_bytes": 1}
    batches = tuple(
        ListedBatch(job=n, first=12 * n, run_folder=str(each), **same)
        for n, each in enumerate(folders)
    )
    pipeline = Pipeline(OpenStages(Slot("cpu"), print), events.append, Clock(0), print)
    listing = RoundListing(number=0, batches=batches, isolated=True)
    pipeline.run(lambda _, do: [do(number) for number in (12, 13, 0)], listing)
    outcomes = [event["kind"] for event in events if event["kind"] not in ("ready", "taken")]
    assert outcomes == ["unable", "returned", "returned", "done"]


def test_a_job_stops_only_once_no_live_worker_can_open_it(job):
    registry = WorkerRegistry()
    tracker = registry.retry_trackers[0] = RetryTracker(
        record_of(draft_of(load_config(job.config)))
    )
    for name in "ab":
        registry.record(name, {"kind": "hello", "cluster_job": "", "host": name})
    registry.record("a", {"kind": "unable", "job": 0, "text": "not mounted"})
    assert tracker.fatal_error is None
    registry.record("b", {"kind": "bye"})
    assert "No worker can open this job: not mounted" in str(tracker.fatal_error)


def test_a_run_folder_that_cannot_be_written_stops_only_its_own_job(job, monkeypatch):
    closed, sound, mark = job_for(job, "a.zarr"), job_for(job, "b.zarr"), BlockRecord.mark

    def refusing(self, index):
        if "a.zarr" in str(self.marks_file):
            raise PermissionError(13, "Permission denied")
        mark(self, index)

    monkeypatch.setattr(BlockRecord, "mark", refusing)
    ended = run(job, [closed, sound], serial=True)
    assert "Permission denied" in str(ended[closed].error) and ended[sound].progress
