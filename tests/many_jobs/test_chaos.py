"""Random kills during a chain over several volumes. Set CHAOS_KILLS for a longer test."""

import json
import random
import subprocess
import time

import numpy as np
import pytest

from tests import nets
from tests.jobs import kill_tree, noise, write_volume
from tests.launchers.fixtures import wait_until
from tests.reference import whole_pass
from tests.scheduler.processes import finish
from tests.scheduler.test_chaos import KILLS, kill_a_child

pytestmark = pytest.mark.slow


def run_with_kills(job, faults, kill_a_worker):
    chance = random.Random(KILLS)
    volumes = {f"v{seed}": noise((6, 32, 16 * KILLS), seed) for seed in range(3)}
    volumes["v2"][-1, -1, -1] = 255  # holds up one job, so that the run outlasts the kills
    for name, raw in volumes.items():
        write_volume(job.folder / f"volumes.zarr/{name}", raw)
    second = {"factory": f"{nets.__file__}:unet", "args": {"inputs": 2, "seed": 1}}
    first = {"model": job.settings.pop("model"), "input": "volumes.zarr/{name}"}
    job.settings["for_each"] = {"name": "found"}
    job.settings["steps"] = {
        "first": first | {"output": "out.zarr/{name}/first"},
        "second": {
            "model": second,
            "input": "out.zarr/{name}/first",
            "output": "out.zarr/{name}/second",
        },
    }
    job.settings["blocks"]["retries"] = KILLS
    job.settings["workers"]["count"] = 2
    faults.set(delay=0.05, poison="wait")

    def done():
        return sum(each["done"] for each in json.loads(job.cli("status", "--json").out)["jobs"])

    process = job.start()
    for _ in range(KILLS):
        if chance.random() < 0.7 and (before := done()) < 6 * KILLS - 14:
            wait_until(lambda before=before: done() > before)
        time.sleep(chance.uniform(0, 0.3))
        assert process.poll() is None, process.log.read_text()
        target = chance.choice(["worker", "worker", "scheduler", "all"])
        if target == "worker":
            kill_a_worker(process, chance)
            continue
        if target == "all":
            kill_tree(process)
        process.kill()
        process.wait()
        process = job.start()
    faults.set(delay=0, poison="")
    finish(process)

    assert job.cli("verify", "--all", "--sample", 0).code == 0
    for name, raw in volumes.items():
        middle = whole_pass(nets.unet(), raw, (4, 6, 6), (1, 2, 2))
        net = nets.unet(inputs=2, seed=1)
        expected = whole_pass(net, middle, (4, 6, 6), (1, 2, 2), normalize=lambda x: x)
        found = job.stored(job.folder / f"out.zarr/{name}/second")
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)


def test_a_chain_is_exact_whatever_is_killed(job, faults):
    run_with_kills(job, faults, kill_a_child)


@pytest.mark.slurm
def test_a_chain_on_slurm_is_exact_whatever_is_killed(job, faults, slurm):
    def ours():
        rows = subprocess.check_output(["squeue", "-h", "-o", "%i %j"], text=True).splitlines()
        names = {path.name for path in job.folder.glob(".blockpredict-runs/*/*/journals/*")} | seen
        seen.update(names)
        return [row.split()[0] for row in rows if row.split()[-1] in names]

    def cancel_one(process, chance):
        subprocess.run(["scancel", "--signal=KILL", "--full", chance.choice(wait_until(ours))])

    seen = set()
    job.settings["workers"] |= {"launcher": "slurm", "cpus": 1}
    run_with_kills(job, faults, cancel_one)
    wait_until(lambda: not ours())
    assert seen
