"""The policy for replacing jobs, against a launcher and a clock that the test controls."""

from pathlib import Path

import numpy as np
import pytest

from blockpredict.config.loading import load_config
from blockpredict.errors import LauncherError, StopRunError
from blockpredict.launchers import allocation_spec
from blockpredict.launchers.base import AllocationStatus
from blockpredict.scheduler import worker_pool, worker_registry
from blockpredict.scheduler.retry_tracker import RetryTracker
from blockpredict.scheduler.worker_pool import WorkerPool, end_allocations
from blockpredict.scheduler.worker_registry import WorkerRegistry, WorkerState
from blockpredict.tasks.task import record_of
from tests.jobs import draft_of

RUNNING = AllocationStatus("running")
PREEMPTED = AllocationStatus("ended", "PREEMPTED", "preempted")
CRASHED = AllocationStatus("ended", "FAILED, exit code 1")


class Cluster:
    """A launcher, with the pool that uses it. A job's id is its label."""

    is_remote = True

    def __init__(self, config, monkeypatch):
        self.jobs, self.polls, self.down, self.quota = {}, 0, False, 10**6
        self.now = 1000.0
        for module in (worker_pool, worker_registry):  # first, as a new pool reads the clock
            monkeypatch.setattr(module, "time", self)
        plan = draft_of(config)
        self.record, self.registry = record_of(plan), WorkerRegistry()
        self.tracker = self.registry.retry_trackers[0] = RetryTracker(self.record)
        spec = allocation_spec("blockpredict-a", config.workers, Path(config.run_folder))
        self.pool = WorkerPool(spec, self, self.registry)

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def submit(self, label, slot):
        if len(self.live) >= self.quota:
            raise LauncherError("QOSMaxSubmitJobPerUserLimit")
        self.jobs[label] = AllocationStatus("pending", "Priority")
        return label

    def poll(self, job_ids):
        self.polls += 1
        if self.down:
            raise LauncherError("Socket timed out")
        return {job: self.jobs[job] for job in job_ids if job in self.jobs}

    def cancel(self, job_ids):
        self.jobs |= dict.fromkeys(job_ids, PREEMPTED)

    def find(self):
        return [job for job in self.poll(self.jobs) if job in self.live]

    @property
    def live(self):
        return [job for job, status in self.jobs.items() if status.state != "ended"]

    def start(self, job, blocks=0):
        self.jobs[job] = RUNNING
        self.registry.record(job, {"kind": "hello", "cluster_job": job, "host": "node"})
        self.registry.record(job, {"kind": "ready", "device": "cpu"})
        for _ in range(blocks):
            self.registry.record(
                job, {"kind": "done", "job": 0, "stage": "s0", "index": 0, "counts": {}}
            )

    def wait(self, seconds, left=1000):
        for _ in range(seconds):
            self.now += 1
            for name, worker in self.registry.workers.items():
                if self.jobs.get(name) == RUNNING and not worker.gone:
                    self.registry.record(name, {"kind": "alive"})
            self.pool.tend(self.pool.poll(), left)


@pytest.fixture
def cluster_of(job, monkeypatch):
    def make(count):
        job.settings["workers"] |= {"launcher": "slurm", "count": count}
        return Cluster(load_config(job.config), monkeypatch)

    return make


def test_there_are_never_more_jobs_than_blocks_left(cluster_of):
    cluster = cluster_of(96)
    cluster.wait(30, left=40)
    assert len(cluster.jobs) == 40
    cluster.start(first := cluster.live[0])
    cluster.wait(1, left=3)
    assert len(cluster.live) == 3 and first in cluster.live


def test_preempted_jobs_are_replaced_for_as_long_as_blocks_get_done(cluster_of):
    cluster = cluster_of(1)
    for _ in range(100):
        cluster.wait(3)
        (job,) = cluster.live
        cluster.start(job, blocks=1)
        cluster.jobs[job] = PREEMPTED
    assert len(cluster.jobs) == 100


def test_jobs_that_never_finish_a_block_are_not_replaced_without_end(cluster_of):
    cluster = cluster_of(1)
    with pytest.raises(StopRunError, match=r"before they finished a block\. Raise workers\.time"):
        for _ in range(20):
            cluster.wait(3)
            cluster.start(job := cluster.live[0])
            cluster.jobs[job] = PREEMPTED


def test_sixty_jobs_that_cannot_start_are_not_submitted_again(cluster_of):
    cluster = cluster_of(60)
    cluster.wait(10)
    cluster.jobs = dict.fromkeys(cluster.jobs, CRASHED)
    with pytest.raises(StopRunError, match="exit code 1"):
        cluster.wait(40)
    assert len(cluster.jobs) == 60


def test_a_node_that_swallows_jobs_does_not_end_a_run_whose_other_jobs_are_starting(cluster_of):
    cluster = cluster_of(60)
    cluster.wait(10)
    good, *bad = cluster.live
    cluster.jobs |= {good: RUNNING, **dict.fromkeys(bad, CRASHED)}
    cluster.wait(40)
    cluster.start(good, blocks=1)
    cluster.wait(10)
    assert len(cluster.live) == 60


def test_a_slot_that_keeps_failing_closes_and_is_tried_again_much_later(cluster_of):
    cluster = cluster_of(2)
    cluster.wait(1)
    cluster.start(good := cluster.live[0], blocks=1)
    for _ in range(10):
        cluster.jobs |= {job: CRASHED for job in cluster.live if job != good}
        cluster.wait(5)
    assert (len(cluster.jobs), cluster.live) == (4, [good])
    cluster.wait(1800)
    cluster.start(good, blocks=1)
    cluster.wait(1)
    assert len(cluster.live) == 2


@pytest.mark.parametrize(
    ("cause", "advice"),
    [
        ("memory", r"ran out of memory.*Raise workers\.memory"),
        ("killed", r"runs out of memory\. If so: Raise workers\.memory"),
        ("timeout", r"took longer than blocks\.timeout"),
    ],
)
def test_the_cause_of_an_end_is_named_with_its_setting(cluster_of, cause, advice):
    cluster = cluster_of(1)
    with pytest.raises(StopRunError, match=advice):
        for _ in range(8):
            cluster.wait(3)
            cluster.start(job := cluster.live[0])
            cluster.jobs[job] = AllocationStatus("ended", "in any words", cause)


def test_a_failed_poll_is_not_a_dead_job_and_polls_back_off(cluster_of):
    cluster = cluster_of(3)
    cluster.wait(1)
    for _ in range(3):
        cluster.down = True
        cluster.wait(280)
        cluster.down = False
        cluster.wait(40)
    assert len(cluster.jobs) == 3
    assert cluster.polls < 50
    assert sum("Socket timed out" in note for note in cluster.registry.notes) == 1


@pytest.mark.parametrize(("at_work", "seconds"), [(False, 300), (True, 3600)])
def test_polls_that_go_on_failing_end_the_run_with_the_reason(cluster_of, at_work, seconds):
    cluster = cluster_of(1)
    cluster.wait(1)
    if at_work:
        cluster.start(cluster.live[0])
    cluster.down = True
    cluster.wait(seconds)
    with pytest.raises(StopRunError, match=r"has failed for .*Socket timed out"):
        cluster.wait(40)


def test_a_stuck_job_that_cannot_be_cancelled_ends_the_run(cluster_of):
    def refuse(_):
        raise LauncherError("Access denied")

    cluster = cluster_of(1)
    cluster.wait(1)
    cluster.jobs[cluster.live[0]], cluster.cancel = RUNNING, refuse
    with pytest.raises(StopRunError, match="cancelling it keeps failing"):
        cluster.wait(7200)
    assert any("Access denied" in note for note in cluster.registry.notes)


def test_known_jobs_are_cancelled_though_they_cannot_be_listed(cluster_of):
    cluster = cluster_of(2)
    cluster.wait(1)
    cluster.down = True
    with pytest.raises(LauncherError):
        end_allocations(cluster, cluster.pool.ids())
    assert (len(cluster.jobs), cluster.live) == (2, [])


def test_with_no_count_the_tracker_allows_for_a_job_on_each_gpu(job, monkeypatch):
    config = load_config(job.config)
    plan = draft_of(config)
    plan = plan.model_copy(update={"config": load_config(job.config, ["workers.device=cuda"])})
    monkeypatch.setattr("blockpredict.machine.devices.visible_gpus", lambda: list("0123"))
    record = record_of(plan)
    record.set_outside(np.zeros(12, bool))
    tracker = RetryTracker(record)
    tracker.next_batch()
    for index in range(12):
        assert not tracker.needs_canary
        tracker.lose(WorkerState(str(index)), [("s0", index)])
    assert tracker.needs_canary


def test_a_worker_that_winds_up_does_not_make_polls_frequent(cluster_of):
    cluster = cluster_of(1)
    cluster.wait(1)
    cluster.start(job := cluster.live[0])
    cluster.registry.record(job, {"kind": "interrupted"})
    cluster.wait(300)
    assert cluster.polls < 30


def test_a_job_that_the_cluster_has_forgotten_is_replaced_but_not_at_once(cluster_of):
    cluster = cluster_of(1)
    cluster.wait(1)
    cluster.jobs.clear()
    cluster.wait(30)
    assert not cluster.jobs
    cluster.wait(90)
    assert len(cluster.jobs) == 1


def test_a_long_wait_is_told_with_the_clusters_reason(cluster_of):
    cluster = cluster_of(2)
    cluster.wait(100)
    assert cluster.registry.notes == ["Jobs are waiting in the queue. Its reason: Priority"]
    assert cluster.pool.pending == {"Priority": 2}


def test_a_quota_on_jobs_only_limits_their_number(cluster_of):
    cluster = cluster_of(10)
    cluster.quota = 4
    cluster.wait(600)
    assert len(cluster.live) == 4
    cluster.quota = 20
    cluster.wait(40)
    assert len(cluster.live) == 10


def test_a_job_that_hangs_before_its_worker_starts_is_replaced(cluster_of):
    cluster = cluster_of(1)
    cluster.wait(1)
    cluster.jobs[first := cluster.live[0]] = RUNNING
    cluster.wait(1700)
    assert cluster.live == [first]
    cluster.wait(200)
    assert len(cluster.live) == 1 and first not in cluster.live


def test_jobs_that_may_be_left_are_an_error(cluster_of):
    cluster = cluster_of(2)
    cluster.wait(1)
    cluster.down = True
    with pytest.raises(LauncherError):
        end_allocations(cluster)
    cluster.down = False
    end_allocations(cluster)
    assert cluster.live == []


def test_a_region_that_kills_workers_leaves_the_rest_of_the_volume_to_be_done(cluster_of, job):
    job.settings["blocks"]["shape"] = [2, 6, 4]
    cluster = cluster_of(1)
    tracker, record = cluster.tracker, cluster.record
    record.set_outside(np.zeros(300, bool))
    while blocks := tracker.next_batch():
        for index in map(int, np.flatnonzero(blocks.flags)):
            if tracker.needs_canary and not blocks.canary:
                break
            cluster.wait(3)
            cluster.start(worker := cluster.live[0])
            cluster.registry.record(
                worker, {"kind": "taken", "job": 0, "stage": "s0", "index": index}
            )
            if index < 20:
                cluster.jobs[worker] = AllocationStatus("ended", "FAILED, killed by signal 11")
                cluster.wait(35)
            else:
                cluster.registry.record(
                    worker, {"kind": "done", "job": 0, "stage": "s0", "index": index, "counts": {}}
                )
                record.of["s0"].mark(index)
        cluster.registry.end_round(finished=True)
        tracker.end_batch()
    assert list(tracker.failures()) == [("s0", index) for index in range(20)]
    assert record.done("s0").sum() == 280
