"""What workers tell the scheduler: JSON lines, in parts that are deleted once they are read."""

import contextlib
import json
import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from blockpredict.runfolder.events import Event

_PART_BYTES = 2**16
_PART_NAME = re.compile(r"(?P<worker>.+)\.jsonl(\.(?P<number>\d+))?")
# No signal handler writes these. One that ended a part could do so under a write in progress.
_MAY_END_A_PART = ("done", "alive")


class Journal:
    """One worker's journal. Any thread may write to it, and so may a signal handler.

    A part is never written to once the next exists.
    """

    def __init__(self, folder: Path, worker: str) -> None:
        self._folder, self._worker = folder, worker
        self._lock = threading.RLock()
        self._part = 0
        with contextlib.suppress(FileNotFoundError):  # the session has ended
            # A requeued cluster job has the name that it had before.
            self._part = max(_parts(folder)[worker], default=0)

    def write(self, event: Event) -> None:
        with self._lock:
            file = _part_file(self._folder, self._worker, self._part)
            # Closed each time: that is when a network file system shows it to other hosts.
            descriptor = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            try:
                os.write(descriptor, f"{json.dumps(event)}\n".encode())
                size = os.lseek(descriptor, 0, os.SEEK_CUR)
            finally:
                os.close(descriptor)
            if size >= _PART_BYTES and event["kind"] in _MAY_END_A_PART:
                self._part += 1


class JournalReader:
    """Follows the journals of a session, and deletes all but the last part of each."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._positions: dict[str, tuple[int, int]] = {}  # each worker's part, and offset in it
        self._closed: set[str] = set()

    def close(self, worker: str) -> None:
        """Stop looking at the journal of a worker that is gone."""
        self._closed.add(worker)

    def news(self) -> Iterator[tuple[str, Event]]:
        """Yield each event since the last call, with its worker."""
        for worker, parts in _parts(self._folder).items():
            if worker in self._closed:
                continue
            for line in self._new_lines(worker, parts):
                try:
                    event = json.loads(line)
                except ValueError:
                    continue  # torn by a full disk
                yield worker, event

    def _new_lines(self, worker: str, parts: list[int]) -> Iterator[bytes]:
        first, offset = self._positions.get(worker, (min(parts), 0))
        last = max(parts)
        # By number, since a listing may miss a part that was made while it was taken.
        for part in range(first, last + 1):
            file = _part_file(self._folder, worker, part)
            with file.open("rb") as opened:
                opened.seek(offset)
                *lines, _unfinished = opened.read().split(b"\n")
            if part < last:
                offset = 0
                self._positions[worker] = part + 1, 0
                file.unlink()
            else:
                self._positions[worker] = part, offset + sum(len(line) + 1 for line in lines)
            yield from lines


def _part_file(folder: Path, worker: str, part: int) -> Path:
    return folder / (f"{worker}.jsonl.{part}" if part else f"{worker}.jsonl")


def _parts(folder: Path) -> defaultdict[str, list[int]]:
    """Return the numbers of each worker's parts."""
    parts = defaultdict(list)
    for file in folder.iterdir():
        if name := _PART_NAME.fullmatch(file.name):
            parts[name["worker"]].append(int(name["number"] or 0))
    return parts
