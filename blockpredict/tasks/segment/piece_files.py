"""The files in which a segmentation keeps its pieces and its objects between stages."""

import contextlib
import io
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import xxhash
from numpy.typing import NDArray

from blockpredict.errors import StopRunError, describe
from blockpredict.plans import Plan
from blockpredict.storage.files import replace_file, stopping_if_unwritable

_FILES_IN_A_FOLDER = 1000


class Tables(Mapping[str, NDArray[Any]]):
    """The named arrays of one file, each read on demand. The zip's checksums guard them."""

    def __init__(self, file: Path) -> None:
        self._file = file
        with self._opened() as archive:
            self._names = archive.namelist()

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._names:
            raise KeyError(name)
        with self._opened() as archive:
            packed = archive.read(name)
        array: NDArray[Any] = np.load(io.BytesIO(imagecodecs.zstd_decode(packed)))
        return array

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self._file) as archive:
                yield archive
        except (zipfile.BadZipFile, EOFError, FileNotFoundError) as error:
            self._file.unlink(missing_ok=True)
            raise StopRunError(
                f"{self._file} is missing or damaged ({describe(error)}). "
                "The same command makes it again."
            ) from error


def write_tables(file: Path, tables: Mapping[str, NDArray[Any]]) -> None:
    """Store named arrays durably. Equal arrays give equal bytes."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in tables.items():
            np.save(plain := io.BytesIO(), array)
            archive.writestr(
                zipfile.ZipInfo(name), imagecodecs.zstd_encode(plain.getvalue(), level=1)
            )
    with stopping_if_unwritable():
        file.parent.mkdir(parents=True, exist_ok=True)
        replace_file(file, content.getvalue(), durable=True)


def _is_made_from(file: Path, digest: NDArray[np.uint8]) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            is_whole = archive.testzip() is None
        return is_whole and np.array_equal(Tables(file)["input"], digest)
    except (OSError, zipfile.BadZipFile, StopRunError):
        return False


class PieceFiles:
    """A file for each block. Each has a hash of its input, so that a later run can reuse it."""

    def __init__(self, folder: Path, other: Path | None = None) -> None:
        self.folder = folder
        self._other = other  # the same folder of the job that `segment.reuse` names

    @classmethod
    def reusable(cls, run_folder: Path, plan: Plan) -> "PieceFiles":
        """Return the place for a plan's first pieces, which another threshold may share."""
        assert plan.config.segment
        source = plan.inputs[0]
        rule = {"firm_edges": True} if plan.edges and plan.firm_edges else {}
        settings = (
            plan.config.segment.for_pieces | {"smooth": plan.smooth} | rule,
            plan.edges,
            (source.facts.dtype, source.normalization.scale, source.normalization.shift),
            (plan.shape, plan.block_shape),
        )
        name = Path("pieces", xxhash.xxh3_64_hexdigest(repr(settings).encode()))
        if not (reuse := plan.config.segment.reuse):
            return cls(run_folder / name)
        within_output = Path(reuse, ".blockpredict")
        return cls(run_folder / name, (within_output if within_output.is_dir() else reuse) / name)

    def file(self, index: int) -> Path:
        return self.folder / str(index // _FILES_IN_A_FOLDER) / f"{index}.zip"

    def present(self, count: int) -> NDArray[np.bool_]:
        flags = np.zeros(count, bool)
        names = (file.stem for file in self.folder.glob("*/*.zip"))
        flags[[int(name) for name in names if name.isdecimal() and int(name) < count]] = True
        return flags

    def has(self, index: int, digest: NDArray[np.uint8]) -> bool:
        """Whether the block's file was made from the input with this hash."""
        return _is_made_from(self.file(index), digest)

    @property
    def tree_file(self) -> Path:
        """The place of the `MergeTree` of all blocks' fragments."""
        return self.folder / "tree.zip"

    def reuses(self, file: Path, digest: NDArray[np.uint8]) -> bool:
        """Whether one of these files was made from the input with this hash.

        If the other job has such a file, it is shared, and stays here if that job is deleted.
        """
        if _is_made_from(file, digest):
            return True
        if self._other is None:
            return False
        theirs = self._other / file.relative_to(self.folder)
        if not _is_made_from(theirs, digest):
            return False
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(f".{uuid.uuid4().hex}")
        try:
            os.link(theirs, draft)
        except OSError:  # another file system, or one without links
            replace_file(file, theirs.read_bytes(), durable=True)
        else:
            draft.replace(file)
        return _is_made_from(file, digest)  # the other job may just have replaced its own

    def forget_others(self) -> None:
        """Delete the pieces that other settings have left beside these."""
        for folder in self.folder.parent.glob("*"):
            if folder != self.folder:
                shutil.rmtree(folder, ignore_errors=True)
