"""Deciding when an I/O thread may take a block, and accounting for the device's time."""

import math
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

_BY_PRIORITY = ("compute", "read", "write", "start-up")


class Clock:
    """Counts each moment once: as computing, or else as what the device waits for."""

    def __init__(self, start_up: float) -> None:
        self._lock = threading.Lock()
        self._seconds = {"idle": 0.0, **dict.fromkeys(_BY_PRIORITY, 0.0), "start-up": start_up}
        self._active: Counter[str] = Counter()
        self._since = time.perf_counter()

    @contextmanager
    def doing(self, activity: str) -> Iterator[None]:
        self._change(activity, 1)
        try:
            yield
        finally:
            self._change(activity, -1)

    def seconds(self) -> dict[str, float]:
        self._change("idle", 0)
        return {name: round(value, 3) for name, value in self._seconds.items()}

    def _change(self, activity: str, step: int) -> None:
        with self._lock:
            now = time.perf_counter()
            current = next((name for name in _BY_PRIORITY if self._active[name]), "idle")
            self._seconds[current] += now - self._since
            self._since = now
            self._active[activity] += step


class Gate:
    """Opens when the work in hand would run out before another block could be read.

    A block taken any earlier would be kept from a worker that has nothing to do.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting = 0  # blocks taken, or being taken, whose computing has not begun
        self._ahead = 0.0  # seconds left of the block being computed, after the present pass
        self._read_seconds = 0.0
        self._block_seconds = math.inf
        self._closed = False

    def enter(self) -> bool:
        """Wait until a block may be taken. Each True must be followed by one `leave`."""
        with self._changed:
            self._changed.wait_for(self._is_open)
            self._waiting += not self._closed
            return not self._closed

    def leave(self, ahead: float | None = None) -> None:
        with self._changed:
            self._waiting -= 1
            self._ahead = self._ahead if ahead is None else ahead
            self._changed.notify_all()

    def expect(self, ahead: float) -> None:
        with self._changed:
            self._ahead = ahead
            self._changed.notify_all()

    def measured(self, read: float | None = None, block: float | None = None) -> None:
        with self._changed:
            self._read_seconds = max(read or 0, 0.9 * self._read_seconds)
            self._block_seconds = block or self._block_seconds
            self._changed.notify_all()

    def set_closed(self, closed: bool) -> None:
        with self._changed:
            self._closed = closed
            self._changed.notify_all()

    def _is_open(self) -> bool:
        backlog = self._ahead + (self._waiting * self._block_seconds if self._waiting else 0)
        return self._closed or backlog <= 2 * self._read_seconds


class Ticket:
    """One I/O thread's place in the gate, from before it takes a block until that is computed."""

    def __init__(self, gate: Gate) -> None:
        self._gate, self._is_held = gate, False

    def take(self) -> bool:
        self._is_held = self._gate.enter()
        return self._is_held

    def give_back(self, ahead: float | None = None) -> None:
        if self._is_held:
            self._is_held = False
            self._gate.leave(ahead)


class BlockTimer:
    """Times the passes of one block, and tells the gate how much of it is left."""

    def __init__(self, gate: Gate) -> None:
        self._gate, self._start, self._passes = gate, time.perf_counter(), 0

    def before_pass(self, following: int) -> None:
        each = (time.perf_counter() - self._start) / self._passes if self._passes else math.inf
        self._gate.expect(following and following * each)
        self._passes += 1

    def finish(self) -> None:
        self._gate.measured(block=time.perf_counter() - self._start)
