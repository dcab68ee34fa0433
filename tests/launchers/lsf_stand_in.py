"""Stand-ins for bsub, bjobs and bkill that run jobs on this machine, after LSF 10.1's manuals.

Usage: lsf_stand_in.py STATE_FOLDER bsub|bjobs|bkill ARGUMENT...

Each job has a folder, and a process that watches over it and alone writes its `job.json`. Other
files there and in the state folder are requests, from bkill or from a test.
"""

import contextlib
import fnmatch
import itertools
import json
import os
import signal
import sys
import time
from pathlib import Path

QUEUES = ("normal", "short", "gpu")
SWITCHES = {"-r", "-rn", "-x", "-H", "-a", "-noheader"}
SECONDS_BETWEEN_SIGNALS = 1.0  # LSF leaves 10 s
SIGNALS = {
    "TERM_OWNER": (signal.SIGINT, signal.SIGTERM, signal.SIGKILL),
    "TERM_PREEMPT": (signal.SIGINT, signal.SIGTERM, signal.SIGKILL),
    "TERM_RUNLIMIT": (signal.SIGUSR2, None, None, signal.SIGKILL),
}
PENDING_REASON = "Job slot limit reached;"


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(text)
    draft.replace(path)


def read_jobs(state: Path) -> dict[str, dict]:
    jobs = [json.loads(path.read_text()) for path in sorted(state.glob("jobs/*/job.json"))]
    return {job["jobid"]: job for job in jobs}


def is_live(job: dict) -> bool:
    return job["stat"] in ("PEND", "RUN")


def request_end(state: Path, job_id: str, reason: str) -> None:
    write_atomically(state / "jobs" / job_id / "end", reason)


def split_options(arguments: list[str]) -> tuple[dict[str, str], list[str]]:
    options, rest = {}, list(arguments)
    while rest and rest[0].startswith("-"):
        option = rest.pop(0)
        options[option] = "" if option in SWITCHES else rest.pop(0)
    return options, rest


def complain(message: str) -> int:
    print(message, file=sys.stderr, flush=True)
    return 255


def bsub(state: Path, arguments: list[str]) -> int:
    options, command = split_options(arguments)
    if command:
        return complain(f"{command[0]}: Illegal option. Job not submitted.")
    if options.get("-q", "normal") not in QUEUES:
        return complain(f"{options['-q']}: No such queue. Job not submitted.")
    for number in itertools.count(1001):
        with contextlib.suppress(FileExistsError):
            folder = state / "jobs" / str(number)
            folder.mkdir(parents=True)
            break
    (folder / "script").write_bytes(sys.stdin.buffer.read())
    (folder / "script").chmod(0o700)
    job = {
        "jobid": folder.name,
        "job_name": options.get("-J", "script"),
        "stat": "PEND",
        "pend_reason": PENDING_REASON,
        "arguments": arguments,
    }
    write_atomically(folder / "job.json", json.dumps(job))
    if os.fork() == 0:
        os.setsid()
        for stream in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        watch_over(state, folder, job, options)
        return 0
    while (state / "stall").exists():
        complain("Batch system daemon not responding ... still trying")
        time.sleep(0.2)
    queue = f"queue <{options['-q']}>" if "-q" in options else "default queue <normal>"
    print("This job will be billed to project <1234>.")
    if "BSUB_QUIET" not in os.environ:
        print(f"Job <{folder.name}> is submitted to {queue}.")
    return 0


def watch_over(state: Path, folder: Path, job: dict, options: dict[str, str]) -> None:
    def record(**changes: object) -> None:
        job.update(changes, pend_reason=None)
        write_atomically(folder / "job.json", json.dumps(job))

    def end_reason() -> str | None:
        return (folder / "end").read_text() if (folder / "end").exists() else None

    while ("-H" in options or (state / "hold").exists()) and folder.exists() and not end_reason():
        time.sleep(0.02)
    exit_code = None
    if not end_reason():
        pid = start_script(folder, options)
        record(stat="RUN", pid=pid)
        signals, next_signal_at = None, 0.0
        while not (waited := os.waitpid(pid, os.WNOHANG))[0]:
            if (reason := end_reason()) and time.monotonic() >= next_signal_at:
                signals = signals or iter(SIGNALS.get(reason, ()))
                next_signal_at = time.monotonic() + SECONDS_BETWEEN_SIGNALS
                signal_group(pid, next(signals, signal.SIGKILL))
            time.sleep(0.02)
        signal_group(pid, signal.SIGKILL)
        exit_code = os.waitstatus_to_exitcode(waited[1])
        exit_code = 128 - exit_code if exit_code < 0 else exit_code
    reason = end_reason()
    record(
        stat="EXIT" if reason or exit_code else "DONE",
        exit_code=exit_code,
        exit_reason=reason and f"{reason}: job killed",
    )


def start_script(folder: Path, options: dict[str, str]) -> int:
    environment = {**os.environ, "LSB_JOBID": folder.name, "LSB_DJOB_NUMPROC": options["-n"]}
    if "-gpu" in options:
        count = int(options["-gpu"].removeprefix("num=").partition(":")[0])
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(count)))
    output = Path(options.get("-o", "mail/none").replace("%J", folder.name))
    if not output.parent.is_dir():
        output = folder / "mail"
    return os.posix_spawn(
        folder / "script",
        [folder / "script"],
        environment,
        file_actions=[
            (os.POSIX_SPAWN_OPEN, 1, output, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ],
        setsid=True,
        setsigdef=(signal.SIGINT, signal.SIGHUP, signal.SIGPIPE),
    )


def signal_group(pid: int, number: int | None) -> None:
    if number:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, number)


def bjobs(state: Path, arguments: list[str]) -> int:
    for failure in state.glob("fail-*"):
        failure.unlink(missing_ok=True)
        return complain("Failed in an LSF library call: LIM is down; try later")
    options, job_ids = split_options(arguments)
    jobs = {} if (state / "hide").exists() else read_jobs(state)
    if job_ids:
        shown = [jobs[key] for key in job_ids if key in jobs and polled_before(state, key)]
        missing = [key for key in job_ids if jobs.get(key) not in shown]
    else:
        name = options.get("-J", "*")
        shown = [job for job in jobs.values() if fnmatch.fnmatchcase(job["job_name"], name)]
        shown = [job for job in shown if is_live(job) or "-a" in options]
        missing = [] if shown else [name]
    columns, _, delimiter = options["-o"].partition(" delimiter=")
    separator = delimiter.strip("'\"") or " "
    if "-noheader" not in options and shown:
        print(separator.join(columns.upper().split()))
    for job in shown:
        print(separator.join(str(job.get(column) or "-") for column in columns.split()))
    for key in missing:
        complain(f"Job <{key}> is not found")
    return 255 if missing and len(job_ids) > 1 else 0


def polled_before(state: Path, job_id: str) -> bool:
    """A new job takes a poll to appear."""
    mark = state / "jobs" / job_id / "polled"
    polled = mark.exists()
    mark.touch()
    return polled


def bkill(state: Path, arguments: list[str]) -> int:
    _, job_ids = split_options(arguments)
    jobs = read_jobs(state)
    if "0" in job_ids:
        job_ids = [job_id for job_id, job in jobs.items() if is_live(job)]
    exit_code = 0
    for job_id in job_ids:
        if job_id not in jobs:
            exit_code = complain(f"Job <{job_id}>: No matching job found")
        elif not is_live(jobs[job_id]):
            exit_code = complain(f"Job <{job_id}>: Job has already finished")
        else:
            request_end(state, job_id, "TERM_OWNER")
            print(f"Job <{job_id}> is being terminated")
    return exit_code


if __name__ == "__main__":
    program = {"bsub": bsub, "bjobs": bjobs, "bkill": bkill}[sys.argv[2]]
    sys.exit(program(Path(sys.argv[1]), sys.argv[3:]))
