"""A job: one worker, or one on each of its GPUs."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from blockpredict.machine.devices import job_count, planned_device, usable_cores, workers_per_job
from blockpredict.runfolder.folder import RunFolder
from blockpredict.worker.worker import RETIRED, SIGNALS, Seat, Worker

# Set for each of the workers of a job with several GPUs.
_MEMBER = "BLOCKPREDICT_JOB_MEMBER"


def run_job(run_folder: Path, session: str, label: str, slot: int | None) -> int:
    """`slot` is set for a local process, and None for a cluster's job. Gives the exit code."""
    folder = RunFolder(run_folder)
    plan = folder.read_plan()
    if plan is None:
        print(f"There is no plan in {run_folder}. Check that this host sees that folder.")
        return 1
    workers = plan.config.workers
    if slot is not None:
        count = job_count(workers)
        seat = Seat(label, label, workers.device, slot, count, max(1, usable_cores() // count))
    else:
        count, member = workers_per_job(workers), os.environ.get(_MEMBER)
        if count > 1 and member is None:
            return _supervise(count)
        name = f"{label}-gpu{member}" if member else label
        threads = max(1, min(workers.cpus, usable_cores()) // count)
        seat = Seat(name, label, planned_device(workers), int(member or 0), count, threads)
    return Worker(folder, plan, session, seat).work()


def _supervise(count: int) -> int:
    """A worker that retires leaves the others at work. One that dies ends the whole job."""
    command = [sys.executable, "-P", "-m", "blockpredict.workers", *sys.argv[1:]]
    members = [
        subprocess.Popen(command, env=os.environ | {_MEMBER: str(index)}) for index in range(count)
    ]

    def forward(number: int, _: object = None) -> None:
        for member in members:
            member.send_signal(number)

    for number in SIGNALS:
        signal.signal(number, forward)
    worst = 0
    while any(member.poll() is None for member in members):
        deaths = [m.returncode for m in members if m.poll() not in (None, 0, RETIRED)]
        if deaths and not worst:
            worst = deaths[0]
            forward(signal.SIGUSR2)
        time.sleep(0.2)
    worst = worst or max((member.returncode for member in members), key=abs)
    return 128 - worst if worst < 0 else worst
