"""The file that says which blocks of one stage are done."""

import contextlib
import os
import shutil
from pathlib import Path

import numpy as np

from blockpredict.geometry.blocks import Flags
from blockpredict.storage.files import replace_file


class DoneMarks:
    """A byte for each block. Only the holder of the job's locks, or its block server, writes."""

    def __init__(self, state: Path, stage_name: str, count: int) -> None:
        self.file, self.count = state / f"{stage_name}.done", count
        # Version 1 had daisy's own folder, and a file for runs in one process.
        self._old_folder, self._old_file = state / stage_name, state / f"{stage_name}.serial"
        self._files = (self._old_folder / "done/c/0", self._old_file, self.file)

    def exist(self) -> bool:
        return any(file.exists() for file in self._files)

    def read(self) -> Flags:
        done = np.zeros(self.count, bool)
        for file in self._files:  # the old ones first: marks only ever move out of them
            with contextlib.suppress(FileNotFoundError):
                stored = np.fromfile(file, np.uint8, self.count)
                done[: len(stored)] |= stored != 0
        return done

    def mark(self, index: int) -> None:
        descriptor = os.open(self.file, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            os.pwrite(descriptor, b"\1", index)
        finally:
            os.close(descriptor)

    def replace(self, done: Flags) -> None:
        replace_file(self.file, done.tobytes(), durable=True)
        self._old_file.unlink(missing_ok=True)
        if self._old_folder.exists():
            shutil.rmtree(self._old_folder)
