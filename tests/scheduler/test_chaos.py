"""Random kills of workers, block server and scheduler. Set CHAOS_KILLS for a longer test."""

import os
import random
import signal
import time

import psutil
import pytest

from tests.jobs import kill_tree, noise
from tests.launchers.fixtures import wait_until
from tests.scheduler.processes import family, finish

KILLS = int(os.environ.get("CHAOS_KILLS", "6"))


@pytest.mark.slow
def test_the_output_is_exact_whatever_is_killed(job, faults):
    chance = random.Random(KILLS)
    raw = noise((12, 64, 48 * KILLS))
    raw[-1, -1, -1] = 255  # holds up the last block, so that the run outlasts the kills
    job.set_raw(raw)
    job.settings["blocks"]["retries"] = KILLS
    job.settings["workers"]["count"] = 2
    job.settings["output"] |= {"layout": "ome", "levels": 2}
    faults.set(delay=0.05, poison="wait")
    process = job.start()
    for _ in range(KILLS):
        done = job.status()["done"]
        # Otherwise the kill may come during start-up.
        if chance.random() < 0.7 and done < 24 * KILLS - 20:
            wait_until(lambda done=done: job.status()["done"] > done)
        time.sleep(chance.uniform(0, 0.3))
        assert process.poll() is None, process.log.read_text()
        target = chance.choice(["child", "child", "child", "scheduler", "all"])
        if target == "child":
            kill_a_child(process, chance)
            continue
        if target == "all":
            kill_tree(process)
        process.kill()
        process.wait()
        process = job.start()
    faults.set(delay=0, poison="")
    finish(process)

    assert job.cli("verify", "--all").code == 0
    job.output /= "s0"
    job.assert_exact()


def kill_a_child(process, chance):
    while True:
        try:
            victim = psutil.Process(chance.choice(wait_until(lambda: family(process))))
            return victim.send_signal(
                chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
            )
        except psutil.NoSuchProcess:
            continue
