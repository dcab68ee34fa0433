"""The block server's process. For each request on stdin it prints a port, and then `finished`."""

import base64
import json
import os
import queue
import sys
import threading
from typing import Any

import daisy.logging
import daisy.v2 as daisy_v2
import numpy as np
import psutil
from funlib.geometry import Roi


class _PortReporter:
    """daisy has no way to give its port."""

    def on_start(self, *_: object) -> None:
        sockets = psutil.Process().net_connections("tcp")
        print(next(s.laddr.port for s in sockets if s.status == psutil.CONN_LISTEN), flush=True)

    def on_progress(self, *_: object) -> None:
        pass

    on_finish = on_progress


def _serve(request: dict[str, Any]) -> None:
    skip = np.frombuffer(base64.b64decode(request["skip"]), np.uint8)
    unit = Roi((0,), (1,))
    # Blocks are indices, so that daisy's marks line up with our grid. Retries are ours to count:
    # daisy would charge a block for a preempted job.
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


def _read_requests(requests: "queue.SimpleQueue[str]") -> None:
    for line in sys.stdin:
        requests.put(line)
    os._exit(0)  # the scheduler is gone


def main() -> None:
    daisy.logging.set_log_basedir(None)
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_read_requests, args=(requests,), daemon=True).start()
    while True:
        _serve(json.loads(requests.get()))
        print("finished", flush=True)


if __name__ == "__main__":
    main()
