"""What a cluster job runs: one worker, or one on each of its GPUs."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from blockpredict.config import WorkersConfig
from blockpredict.machine.devices import (
    Slot,
    job_count,
    planned_device,
    usable_cores,
    workers_per_job,
)
from blockpredict.runfolder.folder import RunFolder
from blockpredict.storage.records import read_record
from blockpredict.worker.worker import SIGNALS, WORKER_FAILED, Worker

# Set for each of the workers of a job with several GPUs.
_MEMBER = "BLOCKPREDICT_JOB_MEMBER"


def run_cluster_job(session_folder: Path, session: str, label: str, index: int | None) -> int:
    """Work, and return the exit code. `index` numbers a local process, and is None on a cluster."""
    folder = RunFolder(session_folder)
    workers = read_record(folder.workers_file(session), WorkersConfig)
    if workers is None and session_folder.is_dir():
        print("The run has ended.")
        return 0
    if workers is None:
        print(f"There is no run folder {session_folder}. Check that this host sees that folder.")
        return 1
    if index is not None:
        name, count = label, job_count(workers)
        slot = Slot(workers.device, index, count, max(1, usable_cores() // count))
    else:
        count, member = workers_per_job(workers), os.environ.get(_MEMBER)
        if count > 1 and member is None:
            return _supervise(count)
        name = f"{label}-gpu{member}" if member else label
        threads = max(1, min(workers.cpus, usable_cores()) // count)
        slot = Slot(planned_device(workers), int(member or 0), count, threads)
    return Worker(folder, session, name, label, slot).work()


def _supervise(count: int) -> int:
    """Run a worker on each GPU. One that retires leaves the others; one that dies ends all."""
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
        deaths = [m.returncode for m in members if m.poll() not in (None, 0, WORKER_FAILED)]
        if deaths and not worst:
            worst = deaths[0]
            forward(signal.SIGUSR2)
        time.sleep(0.2)
    worst = worst or max((member.returncode for member in members), key=abs)
    return 128 - worst if worst < 0 else worst
