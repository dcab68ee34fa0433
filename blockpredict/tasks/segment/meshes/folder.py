"""The folder of a job's meshes, on disk or in a bucket, and the products in it."""

import contextlib
import os
import re
import uuid
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np
import xxhash

from blockpredict.errors import OutputError, StopRunError
from blockpredict.geometry.blocks import Flags
from blockpredict.outputs.existing import names_in
from blockpredict.plans import Plan
from blockpredict.runfolder.block_record import BlockRecord
from blockpredict.runfolder.folder import state_folder
from blockpredict.stages.product import Obstacle, Product
from blockpredict.storage.files import sync
from blockpredict.storage.folder import Folder
from blockpredict.storage.locations import is_url
from blockpredict.storage.records import Record, read_record, write_record
from blockpredict.tasks.segment.meshes.layout import Layout

PROPERTIES = "segment_properties"
_SHARD_FILE = re.compile(r"[0-9a-f]+\.(shard|largest)")
_RECORD = ".blockpredict.json"
_LEFT_BY_A_KILL = re.compile(rf"{re.escape(_RECORD)}.*|\.[0-9a-f]+\.part")


class _Owner(Record):
    """Stands in the folder and in the run folder. A folder that the run has left may be stale."""

    meshes_of_run: str
    token: str


class MeshFolder:
    """Holds `info`, the segment properties, and each shard with a list of its largest objects."""

    def __init__(self, location: str, plan: Plan, layout: Layout) -> None:
        self.location, self.plan, self.layout = location, plan, layout
        self.is_in_volume = location.startswith(f"{plan.outputs[0].path}/")
        self._own_file = state_folder(plan) / "meshes.json"

    @cached_property
    def files(self) -> Folder:
        return Folder(self.location)

    def files_of(self, shard: int) -> tuple[str, str]:
        name = self.layout.shard_name(shard)
        return f"{name}.shard", f"{name}.largest"

    def owner(self) -> _Owner | None:
        with contextlib.suppress(ValueError, OSError):
            return _Owner.model_validate_json(self.files.read(_RECORD) or b"")
        return None

    def is_current(self) -> bool:
        return (owner := self.owner()) is not None and owner == read_record(self._own_file, _Owner)

    def check_is_current(self) -> None:
        if not self.is_current():
            raise StopRunError(f"{self.location} was deleted or replaced during the run.")

    def start(self) -> None:
        """Delete `info`, and whatever is not current. The caller holds the locks."""
        store = self.files.store
        if self.owner():
            store.write("info", None).result()
        if not self.is_current():
            old = filter(_SHARD_FILE.fullmatch, names_in(self.location))
            for deleting in [store.write(name, None) for name in old]:
                deleting.result()
            owner = _Owner(meshes_of_run=self.plan.run_id, token=uuid.uuid4().hex)
            self.files.write_json(_RECORD, owner.model_dump())
            write_record(self._own_file, owner, durable=True)
        for left_by_a_kill in Path(self.location).glob(".*.part"):
            left_by_a_kill.unlink(missing_ok=True)

    def write(self, name: str, file: IO[bytes]) -> int:
        """Copy a file into place whole, and return its checksum. A bucket takes it from memory."""
        self.check_is_current()
        file.seek(0)
        if is_url(self.location):
            self.files.store.write(name, content := file.read()).result()
            return xxhash.xxh3_64_intdigest(content)
        draft, digest = Path(self.location, f".{uuid.uuid4().hex}.part"), xxhash.xxh3_64()
        (path := Path(self.location, name)).parent.mkdir(exist_ok=True)
        with draft.open("wb") as copy:
            while piece := file.read(1 << 20):
                copy.write(piece)
                digest.update(piece)
            copy.flush()
            os.fsync(copy.fileno())
        sync(draft.replace(path).parent)
        return digest.intdigest()

    def checksum(self, name: str) -> int:
        if is_url(self.location):
            return xxhash.xxh3_64_intdigest(self.files.read(name) or b"")
        digest = xxhash.xxh3_64()
        with Path(self.location, name).open("rb") as file:
            while piece := file.read(1 << 20):
                digest.update(piece)
        return digest.intdigest()


class Shards(Product):
    """Each block is a shard."""

    has_checksums = True

    def __init__(self, folder: MeshFolder) -> None:
        self.folder = folder

    @property
    def path(self) -> str:
        return self.folder.location

    def missing(self, record: BlockRecord, thorough: bool) -> Flags | bool:
        if not self.folder.is_current():
            return True
        names = names_in(self.path)
        return np.array([not names >= {*self.folder.files_of(n)} for n in range(record.count)])

    def obstacle(self) -> Obstacle | None:
        if owner := self.folder.owner():
            if self.folder.is_in_volume or owner.meshes_of_run == self.folder.plan.run_id:
                return None
            return Obstacle(self.path, "holds the meshes of another run", is_output=True)
        names = [name for name in names_in(self.path) if not _LEFT_BY_A_KILL.fullmatch(name)]
        if names or os.path.isfile(self.path):  # noqa: PTH113 (it may be a URL)
            raise OutputError(
                f"{self.path} exists, and blockpredict did not write it as meshes, so it is left "
                "alone, with --overwrite too. Move it away, or give output.meshes another folder."
            )
        return None

    def prepare(self) -> None:
        self.folder.start()  # which also removes an obstacle

    def read_back(self, index: int) -> Iterator[tuple[int, int]]:
        return enumerate(map(self.folder.checksum, self.folder.files_of(index)))


class MeshInfo(Product):
    """The segment properties, and the `info` without which readers can't open the meshes."""

    has_checksums = True
    NAMES = (f"{PROPERTIES}/info", "info")

    def __init__(self, folder: MeshFolder) -> None:
        self.folder = folder

    @property
    def path(self) -> str:
        return f"{self.folder.location}/info"

    def missing(self, record: BlockRecord, thorough: bool) -> bool:
        return not (self.folder.is_current() and all(map(self.folder.files.read, self.NAMES)))

    def prepare(self) -> None:
        self.folder.start()

    def read_back(self, index: int) -> Iterator[tuple[int, int]]:
        return enumerate(map(self.folder.checksum, self.NAMES))
