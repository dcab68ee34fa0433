"""The facts about daisy that the design leans on."""

import threading

import numpy as np
import pytest

from blockpredict.blockserver.client import take_blocks
from blockpredict.blockserver.server import BlockServer, host_to_dial
from blockpredict.config import WorkersConfig
from blockpredict.config.loading import load_config
from blockpredict.engine.sources import Sources
from blockpredict.planning.planner import Planner
from blockpredict.runfolder.folder import RunFolder
from blockpredict.scheduler.ledger import Round
from blockpredict.stages.marks import Marks
from tests.launchers.fixtures import wait_until


class Served:
    def __init__(self, job):
        config = load_config(job.config)
        self.marks = Marks(RunFolder(config.run_folder), Planner(config, Sources(config)).draft)
        self.marks.start(np.zeros(12, bool))
        self.server = BlockServer(WorkersConfig(), 600, job.folder / "server.log")

    def open(self, indices):
        self.server.serve(Round(0, np.isin(np.arange(12), indices)), self.marks.tracking_path(0))
        wait_until(lambda: self.server.wait(0.1) and self.server.address)
        return self.server.address

    def end(self):
        return wait_until(lambda: (state := self.server.wait(0.1)) != "serving" and state)

    @property
    def done(self):
        return np.flatnonzero(self.marks.done(0)).tolist()


@pytest.fixture
def served(job):
    made = Served(job)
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
    assert served.done == [0, 1]


def test_a_client_with_another_secret_gets_no_block_and_kills_the_server(served):
    stranger = served.open(range(12)).model_copy(update={"secret": "another"})
    take_blocks(stranger, lambda: True, lambda _: pytest.fail("it got a block"))
    assert (served.end(), served.done) == ("died", [])


def test_lanes_hold_blocks_at_the_same_time(served):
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
