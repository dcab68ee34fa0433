"""The facts about daisy that the design leans on."""

import threading

import numpy as np
import pytest

from blockpredict.blockserver.client import take_blocks
from blockpredict.blockserver.mark_copier import MarkCopier, MarkRange
from blockpredict.blockserver.server import BlockServer, host_to_dial
from blockpredict.config import WorkersConfig
from blockpredict.runfolder.block_record import BlockRecord
from tests.launchers.fixtures import wait_until


class Served:
    """A server whose rounds are of one stage with 12 blocks."""

    def __init__(self, folder):
        self.folder, self.marks, self.rounds = folder, BlockRecord(folder, "s0", 12), 0
        self.server = BlockServer(WorkersConfig(), folder / "server.log")

    def open(self, indices, ranges=None):
        self.rounds += 1
        ranges = ranges or [MarkRange(str(self.marks.marks_file), 0, 12)]
        self.tracking, self.ranges = self.folder / str(self.rounds), ranges
        self.server.serve(self.rounds, np.isin(np.arange(12), indices), self.tracking, ranges, 600)
        wait_until(lambda: self.server.wait(0.1) and self.server.address)
        return self.server.address

    def end(self):
        return wait_until(lambda: (state := self.server.wait(0.1)) != "serving" and state)

    @property
    def done(self):
        return np.flatnonzero(self.marks.done()).tolist()


@pytest.fixture
def served(tmp_path):
    made = Served(tmp_path)
    yield made
    made.server.stop()


def test_only_blocks_that_succeed_are_marked_and_the_rest_come_once_per_round(served):
    taken = []
    take_blocks(served.open([1, 4, 5, 11]), lambda: True, lambda i: taken.append(i) or i != 4)
    assert (served.end(), taken, served.done) == ("finished", [1, 4, 5, 11], [1, 5, 11])
    take_blocks(served.open([4]), lambda: True, lambda _: True)
    assert (served.end(), served.done) == ("finished", [1, 4, 5, 11])


def test_marks_outlive_a_killed_server_and_a_held_block_is_not_marked(served):
    def kill_the_server_at_block_2(index):
        if index == 2:
            served.server.stop()
        return True

    take_blocks(served.open(range(12)), lambda: True, kill_the_server_at_block_2)
    MarkCopier(served.tracking, served.ranges).copy()
    assert served.done == [0, 1]


def test_the_marks_of_a_round_go_to_the_stage_of_each_block(served):
    other = BlockRecord(served.folder, "other", 7)
    other.mark(1)
    ranges = [MarkRange(str(served.marks.marks_file), 0, 5), MarkRange(str(other.marks_file), 5, 7)]
    take_blocks(served.open([0, 4, 5, 8, 11], ranges), lambda: True, lambda i: i != 8)
    assert (served.end(), served.done) == ("finished", [0, 4])
    assert np.flatnonzero(other.done()).tolist() == [0, 1, 6]


def test_a_client_with_another_secret_gets_no_block_and_kills_the_server(served):
    stranger = served.open(range(12)).model_copy(update={"secret": "another"})
    take_blocks(stranger, lambda: True, lambda _: pytest.fail("it got a block"))
    assert (served.end(), served.done) == ("died", [])


def test_threads_hold_blocks_at_the_same_time(served):
    address, all_holding = served.open([0, 1, 2]), threading.Barrier(3, timeout=30)
    arguments = (address, lambda: True, lambda _: all_holding.wait() >= 0)
    for _ in range(3):
        threading.Thread(target=take_blocks, args=arguments).start()
    assert (served.end(), served.done) == ("finished", [0, 1, 2])


@pytest.mark.parametrize(
    ("settings", "host"),
    [
        ({}, "127.0.0.1"),
        ({"launcher": "slurm", "host": "localhost"}, "127.0.0.1"),
        ({"launcher": "none", "host": "::1"}, "127.0.0.1"),
        ({"host": "login1"}, "login1"),
        ({"launcher": "lsf"}, "this-host"),
    ],
)
def test_the_address_that_workers_dial(monkeypatch, settings, host):
    monkeypatch.setattr("socket.gethostname", lambda: "this-host")
    assert host_to_dial(WorkersConfig(**settings)) == host


def test_a_job_whose_marks_cannot_be_written_does_not_cost_later_jobs_theirs(tmp_path):
    (tmp_path / "done/c").mkdir(parents=True)
    (tmp_path / "done/c/0").write_bytes(bytes([1, 1, 0, 1]))
    sound = BlockRecord(tmp_path, "s0", 2)
    ranges = [
        MarkRange(str(tmp_path / "deleted/s0.done"), 0, 2),
        MarkRange(str(sound.marks_file), 2, 2),
    ]
    assert list(MarkCopier(tmp_path, ranges).copy()) == [ranges[0].file]
    assert sound.done().tolist() == [False, True]
