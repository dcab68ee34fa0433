"""`python -m blockpredict.workers SESSION RUN_FOLDER [LABEL]`, as launchers start it.

With no label it stands by: it imports what takes long, and reads its assignment from stdin.
"""

import contextlib
import importlib
import json
import os
import sys
import threading
from pathlib import Path

from blockpredict.machine.process import end_child_processes, set_up_for_tiles

_SLOW_IMPORTS = (
    "worker.worker",
    "stages.predict_processor",
    "models.loaders",
    "volumes.readers.zarr_arrays",
)


def _stand_by() -> tuple[str, int]:
    """Import what takes long, and then wait for a label and a slot."""
    with contextlib.suppress(Exception):  # it is raised again once there is a log
        for module in _SLOW_IMPORTS:
            importlib.import_module(f"blockpredict.{module}")
    line = sys.stdin.readline()
    if not line:
        os._exit(0)
    assignment = json.loads(line)
    log = os.open(assignment["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    for stream in (1, 2):
        os.dup2(log, stream)
    # A factory may be in a package that only the scheduler's program has made importable.
    sys.path += [entry for entry in assignment["sys_path"] if entry not in sys.path]
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    return assignment["label"], assignment["slot"]


def _exit_with_parent() -> None:
    while os.read(0, 1):
        pass
    os._exit(1)


def main() -> None:
    set_up_for_tiles()
    session, folder, *given = sys.argv[1:]
    label, slot = (given[0], None) if given else _stand_by()

    from .job import run_cluster_job

    code = run_cluster_job(Path(folder), session, label, slot)
    end_child_processes()
    sys.stdout.flush()
    os._exit(code)  # tearing torch down takes a second, and a thread may be waiting on the server


if __name__ == "__main__":
    main()
