"""What workers tell the scheduler: a file of JSON lines for each."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from blockpredict.runfolder.events import Event


class Journal:
    """One worker's journal. Any thread may write to it, and so may a signal handler."""

    def __init__(self, folder: Path, worker: str) -> None:
        self._file = folder / f"{worker}.jsonl"

    def write(self, event: Event) -> None:
        # Closed each time: that is when a network file system shows it to other hosts.
        descriptor = os.open(self._file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        try:
            os.write(descriptor, f"{json.dumps(event)}\n".encode())
        finally:
            os.close(descriptor)


class JournalReader:
    """Follows the journals of a session."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets: dict[str, int] = {}
        self._closed: set[str] = set()

    def close(self, worker: str) -> None:
        """Stop looking at the journal of a worker that is gone."""
        self._closed.add(worker)

    def news(self) -> Iterator[tuple[str, Event]]:
        """Yield each event since the last call, with its worker."""
        for file in self._folder.iterdir():
            if file.suffix != ".jsonl" or file.stem in self._closed:
                continue
            offset = self._offsets.get(file.stem, 0)
            with file.open("rb") as opened:
                opened.seek(offset)
                *lines, _unfinished = opened.read().split(b"\n")
            self._offsets[file.stem] = offset + sum(len(line) + 1 for line in lines)
            for line in lines:
                try:
                    event = json.loads(line)
                except ValueError:
                    continue  # torn by a full disk
                yield file.stem, event
