"""Scheduler and workers on two hosts: network namespaces that the test makes."""

import os
import subprocess

import pytest

from tests.scheduler.privileges import require_root
from tests.scheduler.processes import finish

pytestmark = pytest.mark.slow


@pytest.fixture
def hosts():
    """The command prefixes of a login node at 10.77.0.1, and of a compute node beside it."""
    require_root("ip")
    login, node = (f"blockpredict-{role}-{os.getpid()}" for role in ("login", "node"))

    def ip(line):
        subprocess.run(["ip", *line.split()], check=True)

    try:
        ip(f"netns add {login}")
        ip(f"netns add {node}")
        ip(f"link add eth0 netns {login} type veth peer name eth0 netns {node}")
        for number, name in enumerate((login, node), 1):
            ip(f"-n {name} address add 10.77.0.{number}/24 dev eth0")
            ip(f"-n {name} link set eth0 up")
            ip(f"-n {name} link set lo up")
        yield [["ip", "netns", "exec", name] for name in (login, node)]
    finally:
        for name in (login, node):
            subprocess.run(["ip", "netns", "delete", name], check=False)


def test_a_job_on_another_host_dials_the_scheduler(hosts, lsf, job):
    login, node = hosts
    job.settings["workers"] |= {"launcher": "lsf", "gpus": 0, "host": "10.77.0.1", "prefix": node}
    finish(job.start(prefix=login))
    job.assert_exact()


def test_a_worker_that_cannot_reach_the_scheduler_names_the_address(hosts, job):
    login, node = hosts
    job.settings["workers"]["launcher"] = "none"  # and its port is on loopback
    scheduler = job.start(prefix=login)
    text = finish(job.start("worker", prefix=node), 1)
    assert "Can't reach the scheduler at 127.0.0.1:" in text and "workers.host" in text
    scheduler.terminate()
    assert "Can't reach the scheduler" in finish(scheduler, 143)
