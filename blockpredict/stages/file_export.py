"""The stages that write one file, and put it in place whole."""

import glob
import os
import uuid
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import xxhash

from blockpredict.errors import OutputError, StopRunError, describe
from blockpredict.outputs.arrays import Outputs
from blockpredict.plans import Plan
from blockpredict.runfolder.block_record import BlockRecord
from blockpredict.runfolder.folder import state_folder
from blockpredict.stages.product import Obstacle, Product
from blockpredict.stages.stage import AnyPlan, BlockProcessor, Stage, StageContext, Written
from blockpredict.storage.files import sync
from blockpredict.storage.records import Record, read_record, write_record


class _Signature(Record):
    """What tells the file that a run wrote from any other."""

    size: int
    modified_ns: int
    digest: str

    @property
    def checksum(self) -> int:
        return xxhash.xxh3_64_intdigest(bytes.fromhex(self.digest))

    @classmethod
    def of(cls, file: Path) -> "_Signature":
        found, digest = file.stat(), xxhash.xxh3_128()
        with file.open("rb") as stream:
            while piece := stream.read(1 << 20):
                digest.update(piece)
        return cls(size=found.st_size, modified_ns=found.st_mtime_ns, digest=digest.hexdigest())

    def matches(self, file: Path) -> bool:
        """Whether a file is the one that was signed. A copy of it is read in full."""
        try:
            found = file.stat()
            return found.st_size == self.size and (
                found.st_mtime_ns == self.modified_ns or self.of(file).digest == self.digest
            )
        except OSError:
            return False


class OneFile(Product):
    """A file for the user, which the run can tell from any other at that path."""

    has_checksums = True

    def __init__(self, file: str, plan: Plan, stage: str) -> None:
        self.file, self._signature_file = Path(file), state_folder(plan) / f"{stage}.json"

    @property
    def path(self) -> str:
        return str(self.file)

    def ours(self) -> _Signature | None:
        """Return its signature if this run wrote it."""
        written = read_record(self._signature_file, _Signature)
        return written if written and written.matches(self.file) else None

    def has_written(self, path: str) -> bool:
        written = read_record(self._signature_file, _Signature)
        return written is not None and written.matches(Path(path))

    def missing(self, record: BlockRecord, thorough: bool) -> bool:
        return not self.ours()

    def obstacle(self) -> Obstacle | None:
        if self.file.is_dir():
            raise OutputError(f"{self.file} is a folder. Give the path of a file.")
        if os.path.lexists(self.file) and not self.ours():
            return Obstacle(self.path, "exists, and is not the file that this run wrote")
        return None

    def remove_obstacle(self) -> None:
        self.file.unlink(missing_ok=True)

    def prepare(self) -> None:
        if self.ours():
            self.file.unlink()

    def read_back(self, index: int) -> Iterator[tuple[int, int]]:
        yield 0, _Signature.of(self.file).checksum

    def write(self, fill: Callable[[Path], None]) -> int:
        """Have a hidden file filled, rename it once it is durable, and return its checksum."""
        if written := self._written_by_another_worker():
            return written.checksum
        for left_by_a_kill in self.file.parent.glob(f".{glob.escape(self.file.name)}.??????.part"):
            left_by_a_kill.unlink(missing_ok=True)
        draft = self.file.with_name(f".{self.file.name}.{uuid.uuid4().hex[:6]}.part")
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            fill(draft)
            sync(draft)
            own = _Signature.of(draft)
            if written := self._written_by_another_worker():
                return written.checksum
            # Before it has its name, so that a kill can't leave it unknown.
            write_record(self._signature_file, own, durable=True)
            draft.rename(self.file)
            sync(self.file.parent)
            return own.checksum
        finally:
            draft.unlink(missing_ok=True)

    def _written_by_another_worker(self) -> _Signature | None:
        if not os.path.lexists(self.file):
            return None
        if written := self.ours():
            return written
        raise StopRunError(
            f"{self.file} appeared during the run, and is left alone. Move it away, and the same "
            "command writes the file from what is stored."
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class FileExport(Stage[AnyPlan]):
    """Writes one file as a single block."""

    product: OneFile

    @abstractmethod
    def write_file(self, draft: Path, check: Callable[[], None]) -> None:
        """Write the content to `draft`. Call `check` now and then: it raises to cancel."""

    def describe_block(self, index: int) -> str:
        return self.product.path

    def open(self, context: StageContext) -> BlockProcessor:
        return _Exporter(self)


class _Exporter(BlockProcessor):
    def __init__(self, stage: FileExport[Plan]) -> None:
        self._stage = stage

    def compute(self, block: int, before_pass: Callable[[int], None]) -> int:
        stage, outputs = self._stage, Outputs(self._stage.plan)

        def fill(draft: Path) -> None:
            stage.write_file(draft, lambda: before_pass(0))
            outputs.check_run_id()  # the chunks of a deleted array read as zeros

        try:
            return stage.product.write(fill)
        except OSError as error:
            raise StopRunError(
                f"Can't write {stage.product.path}: {describe(error)}\n"
                "Free some space or fix the permissions. The same command then writes it from "
                "what is stored."
            ) from error

    def write(self, index: int, result: int) -> Written:
        return Written({0: result})
