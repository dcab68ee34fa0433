"""The block server's process. For each request on stdin it prints a port, and then `finished`."""

import base64
import contextlib
import json
import os
import queue
import sys
import threading
import time
from pathlib import Path
from typing import Any

import daisy.logging
import daisy.v2 as daisy_v2
import numpy as np
import psutil
from funlib.geometry import Roi

from blockpredict.blockserver.mark_copier import MarkCopier, MarkRange

_COPY_SECONDS = 0.05


class _PortReporter:
    """Prints the port, which daisy has no way to tell."""

    def on_start(self, *_: object) -> None:
        sockets = psutil.Process().net_connections("tcp")
        print(next(s.laddr.port for s in sockets if s.status == psutil.CONN_LISTEN), flush=True)

    def on_progress(self, *_: object) -> None:
        pass

    on_finish = on_progress


class _MarkKeeper:
    """Copies the marks of the round being served, here and not in the scheduler.

    So they reach their jobs while the scheduler is stalled, and after it was killed.
    """

    def __init__(self) -> None:
        self._copier: MarkCopier | None = None
        self._lock = threading.Lock()

    def follow(self, copier: MarkCopier | None) -> None:
        with self._lock:
            self._copier = copier

    def copy(self) -> None:
        # After a full disk, the scheduler's own last copy reports the error.
        with self._lock, contextlib.suppress(OSError):
            if self._copier:
                self._copier.copy()

    def keep_copying(self) -> None:
        while True:
            start = time.monotonic()
            self.copy()
            time.sleep(max(_COPY_SECONDS, 10 * (time.monotonic() - start)))


def _serve(request: dict[str, Any]) -> None:
    skip = np.frombuffer(base64.b64decode(request["skip"]), np.uint8)
    unit = Roi((0,), (1,))
    # Blocks are indices, so that daisy's marks line up with our grid. Retries are ours to count:
    # daisy would count a preempted job against its block.
    task = daisy_v2.Task(
        request["secret"],
        Roi((0,), (request["count"],)),
        unit,
        unit,
        process_function=None,
        max_worker_restarts=1,
        read_write_conflict=False,
        max_retries=0,
        tracking_path=request["tracking_path"],
        timeout=request["timeout"],
        skip_mask=np.unpackbits(skip, count=request["count"]).view(bool),
    )
    # daisy listens on every interface for any host but loopback. Workers never see this name.
    host = "127.0.0.1" if request["loopback"] else "scheduler.invalid"
    daisy_v2.Server().run_blockwise(task, progress=_PortReporter(), host=host, summary=False)


def _read_requests(requests: "queue.SimpleQueue[str]", keeper: _MarkKeeper) -> None:
    for line in sys.stdin:
        requests.put(line)
    keeper.copy()
    os._exit(0)  # the scheduler is gone


def main() -> None:
    daisy.logging.set_log_basedir(None)
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()
    keeper = _MarkKeeper()
    threading.Thread(target=_read_requests, args=(requests, keeper), daemon=True).start()
    threading.Thread(target=keeper.keep_copying, daemon=True).start()
    while True:
        request = json.loads(requests.get())
        ranges = [MarkRange(*each) for each in request["marks"]]
        keeper.follow(MarkCopier(Path(request["tracking_path"]), ranges))
        _serve(request)
        keeper.copy()
        keeper.follow(None)
        print("finished", flush=True)


if __name__ == "__main__":
    main()
