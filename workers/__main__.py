"""`python -m blockpredict.workers SESSION RUN_FOLDER [LABEL]`, as launchers start it.

With no label it stands by: it imports what takes long, and follows orders from stdin, a JSON line
each. One may name a model to load ahead. The last is its assignment.
"""

import contextlib
import importlib
import json
import os
import queue
import sys
import threading
from pathlib import Path
from typing import Any

from blockpredict.machine.process import end_child_processes, lasting_objects, set_up_for_tiles

_SLOW_IMPORTS = ("worker.worker", "formats.zarr")


def _stand_by() -> tuple[str, int]:
    """Do what takes long, and then wait for a label and a slot."""
    orders: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_read_orders, args=(orders,), daemon=True).start()
    with contextlib.suppress(Exception), lasting_objects():  # raised again once there is a log
        for module in _SLOW_IMPORTS:
            importlib.import_module(f"blockpredict.{module}")
    while True:
        order = orders.get()
        # A factory may be in a package that only the scheduler's program has made importable.
        sys.path += [entry for entry in order["sys_path"] if entry not in sys.path]
        if "label" in order:
            break
        with contextlib.suppress(Exception):  # likewise
            _load_ahead(order["model"])
    log = os.open(order["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    for stream in (1, 2):
        os.dup2(log, stream)
    return order["label"], order["slot"]


def _load_ahead(model: str | None) -> None:
    """Import torch, and load the model if this process is given one."""
    with lasting_objects():
        importlib.import_module("blockpredict.tasks.predict.processor")
    from blockpredict.config import ModelConfig
    from blockpredict.models.loaders import load_ahead

    if model:
        load_ahead(ModelConfig.model_validate_json(model))


def _read_orders(orders: queue.SimpleQueue[dict[str, Any]]) -> None:
    """Pass on each order, and exit when the scheduler has gone."""
    # Unbuffered: a child that the user's code forks would wait for a buffer's lock for ever.
    for line in os.fdopen(0, "rb", buffering=0, closefd=False):
        with contextlib.suppress(ValueError):  # cut off by the scheduler's death
            orders.put(json.loads(line))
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
