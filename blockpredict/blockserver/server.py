"""daisy's server, in a child process: it can't be stopped in any other way, and it may panic."""

import base64
import ipaddress
import json
import queue
import secrets
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from blockpredict.blockserver.mark_copier import MarkRange
from blockpredict.config import WorkersConfig
from blockpredict.geometry.blocks import Flags
from blockpredict.runfolder.folder import Address

LOOPBACK = "127.0.0.1"


def host_to_dial(workers: WorkersConfig) -> str:
    """Return the address at which workers reach the block server."""
    if workers.host is None:
        return LOOPBACK if workers.launcher == "local" else socket.gethostname()
    try:
        return LOOPBACK if ipaddress.ip_address(workers.host).is_loopback else workers.host
    except ValueError:
        return LOOPBACK if workers.host.lower() == "localhost" else workers.host


class BlockServer:
    """Serves one round at a time, each with a new port and a new secret."""

    def __init__(self, workers: WorkersConfig, log: Path) -> None:
        self._host, self._log = host_to_dial(workers), log
        self._process: subprocess.Popen[bytes] | None = None
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._unbound: Address | None = None
        self.address: Address | None = None

    def serve(
        self, number: int, flags: Flags, tracking: Path, marks: Sequence[MarkRange], timeout: float
    ) -> None:
        """Start round `number`, of the flagged blocks. daisy keeps its own marks in `tracking`."""
        self._process = self._process or self._start()
        secret = secrets.token_hex(16)
        self._unbound = Address(host=self._host, port=0, secret=secret, round=number)
        request = {
            "secret": secret,
            "count": len(flags),
            "skip": base64.b64encode(np.packbits(~flags).data).decode(),
            "tracking_path": str(tracking),
            "marks": marks,
            "timeout": timeout,
            "loopback": self._host == LOOPBACK,
        }
        assert self._process.stdin
        try:
            self._process.stdin.write(f"{json.dumps(request)}\n".encode())
            self._process.stdin.flush()
        except BrokenPipeError:
            pass  # `wait` reports its death

    def wait(self, seconds: float) -> Literal["serving", "finished", "died"]:
        """Wait for news of the server, and update `address`."""
        try:
            reply = self._replies.get(timeout=seconds)
        except queue.Empty:
            return "serving"
        if reply.strip().isdigit() and self._unbound:
            self.address = self._unbound.model_copy(update={"port": int(reply)})
            return "serving"
        self.address = None
        if reply:
            return "finished"
        self.stop()
        return "died"

    def stop(self) -> None:
        self.address = None
        if process := self._process:
            process.kill()
            process.wait()
            assert process.stdin
            process.stdin.raw.close()  # type: ignore[attr-defined]
            self._process = None

    def _start(self) -> "subprocess.Popen[bytes]":
        with self._log.open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "blockpredict.blockserver.server_process"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )
        replies = self._replies = queue.SimpleQueue()

        def forward() -> None:
            assert process.stdout
            with process.stdout:
                for line in process.stdout:
                    replies.put(line)
            replies.put(b"")

        threading.Thread(target=forward, daemon=True).start()
        return process
