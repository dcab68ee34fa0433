"""The base of the stages that write one file, and put it in place whole."""

import glob
import os
import uuid
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.errors import StopRunError, describe
from blockpredict.outputs.arrays import Outputs, checksum
from blockpredict.runfolder.checksums import Checksums
from blockpredict.runfolder.folder import RunFolder
from blockpredict.stages.stage import BlockProcessor, Stage, StageContext, StoredReader
from blockpredict.storage.records import Record, read_record, write_record


class _Written(Record):
    """What tells the file that a run wrote from any other."""

    size: int
    modified_ns: int
    digest: str


@dataclass(frozen=True, eq=False, kw_only=True)
class FileExport(Stage):
    """Writes one file as a single block, and can tell it from any other at that path."""

    file: Path

    @abstractmethod
    def write_file(self, draft: Path, folder: RunFolder, check: Callable[[], None]) -> None:
        """Write the content to `draft`. Call `check` now and then: it raises to cancel."""

    @property
    def count(self) -> int:
        return 1

    def describe_block(self, index: int) -> str:
        return str(self.file)

    def is_intact(self, folder: RunFolder) -> bool:
        """Whether the file is the one that this run last wrote. A copy of it is read in full."""
        written = read_record(self.record_file(folder), _Written)
        try:
            found = self.file.stat()
            if written is None or found.st_size != written.size:
                return False
            return found.st_mtime_ns == written.modified_ns or _digest(self.file) == written.digest
        except OSError:
            return False

    def prepare(self, folder: RunFolder) -> None:
        if self.is_intact(folder):
            self.file.unlink()

    def record_file(self, folder: RunFolder) -> Path:
        return folder.state(self.plan) / f"{self.name}.json"

    def new_draft(self) -> Path:
        """Return a hidden name to write under, after deleting what killed workers left."""
        for draft in self.file.parent.glob(f".{glob.escape(self.file.name)}.??????.part"):
            draft.unlink(missing_ok=True)
        return self.file.with_name(f".{self.file.name}.{uuid.uuid4().hex[:6]}.part")

    def stored_reader(self, folder: RunFolder) -> StoredReader:
        def read(index: int) -> Iterator[tuple[Roi, list[NDArray[Any]]]]:
            yield self.grid.roi(index), _as_slab(_digest(self.file))

        return read

    def open(self, context: StageContext) -> BlockProcessor:
        return _Exporter(self, context.folder)


class _Exporter(BlockProcessor):
    """Writes the file under a hidden name, and renames it once it is whole and durable."""

    def __init__(self, stage: FileExport, folder: RunFolder) -> None:
        self._stage, self._folder = stage, folder

    def read(self, index: int) -> None:
        return None

    def compute(self, block: None, before_pass: Callable[[int], None]) -> None:
        stage = self._stage
        if self._is_in_place():
            return
        outputs, draft = Outputs(stage.plan), stage.new_draft()
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            stage.write_file(draft, self._folder, lambda: before_pass(0))
            outputs.check_run_id()  # the chunks of a deleted array read as zeros
            self._put_in_place(draft)
        except OSError as error:
            raise StopRunError(
                f"Can't write {stage.file}: {describe(error)}\n"
                "Free some space or fix the permissions. The same command then writes it from "
                "what is stored."
            ) from error
        finally:
            draft.unlink(missing_ok=True)

    def write(self, index: int, result: None) -> list[int]:
        return []

    def _is_in_place(self) -> bool:
        """Whether another worker has written the file. Stop if someone else has."""
        file = self._stage.file
        exists = os.path.lexists(file)
        if exists and not self._stage.is_intact(self._folder):
            raise StopRunError(
                f"{file} appeared during the run, and is left alone. Move it away, and the same "
                "command writes the file from what is stored."
            )
        return exists

    def _put_in_place(self, draft: Path) -> None:
        """Record the file before it has its name, so that a kill can't leave it unknown."""
        stage = self._stage
        _sync(draft)
        found, digest = draft.stat(), _digest(draft)
        if self._is_in_place():
            return
        written = _Written(size=found.st_size, modified_ns=found.st_mtime_ns, digest=digest)
        Checksums(self._folder, stage.plan).record(stage.number, 0, checksum(_as_slab(digest)))
        write_record(stage.record_file(self._folder), written, durable=True)
        draft.rename(stage.file)
        _sync(stage.file.parent)


def _digest(file: Path) -> str:
    digest = xxhash.xxh3_128()
    with file.open("rb") as stream:
        while piece := stream.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()


def _as_slab(digest: str) -> list[NDArray[Any]]:
    """Return a file's digest as the values that stand for it in the run's checksums."""
    return [np.frombuffer(bytes.fromhex(digest), np.uint8)]


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
