"""The files in which a segmentation keeps its fragments and its objects between stages."""

import contextlib
import io
import itertools
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import xxhash
from numpy.typing import NDArray

from blockpredict.errors import StopRunError, describe
from blockpredict.geometry.blocks import BlockGrid, Flags
from blockpredict.plans import Plan
from blockpredict.runfolder.block_record import BlockRecord
from blockpredict.runfolder.folder import state_folder
from blockpredict.stages.product import Product
from blockpredict.storage.files import replace_file, replacing, stopping_if_unwritable
from blockpredict.tasks.segment.plan import SegmentPlan

_FILES_IN_A_FOLDER = 1000
_MOST_FILES_AT_A_GLANCE = 100_000
# Stored fragments are found by a hash that has these keys in this order, whatever the method.
_ALWAYS_HASHED = {
    "boundaries": False,
    "neighborhood": (),
    "smooth": 0,
    "per_section": False,
    "seed_below": 0.3,
}


class StoredTables(Mapping[str, NDArray[Any]]):
    """The named arrays of one open file, each read on demand. The zip's checksums guard them."""

    def __init__(self, file: Path) -> None:
        self._file = file
        with self._stopping_at_damage():
            self._archive = zipfile.ZipFile(file)
        self._names = dict.fromkeys(self._archive.namelist())

    def __getitem__(self, name: str) -> NDArray[Any]:
        with self._stopping_at_damage():
            content = self._archive.read(name)
        array: NDArray[Any] = np.load(io.BytesIO(imagecodecs.zstd_decode(content)))
        return array

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    @contextlib.contextmanager
    def _stopping_at_damage(self) -> Iterator[None]:
        try:
            yield
        except (zipfile.BadZipFile, EOFError, FileNotFoundError) as error:
            self._file.unlink(missing_ok=True)
            raise StopRunError(
                f"{self._file} is missing or damaged ({describe(error)}). "
                "The same command makes it again."
            ) from error


def write_tables(
    file: Path, tables: Mapping[str, NDArray[Any]] | Iterator[tuple[str, NDArray[Any]]]
) -> None:
    """Store named arrays durably, one after another. Equal arrays give equal bytes."""
    with stopping_if_unwritable():
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file, durable=True) as stream, zipfile.ZipFile(stream, "w") as archive:
            for name, array in tables.items() if isinstance(tables, Mapping) else tables:
                archive.writestr(zipfile.ZipInfo(name), packed(array))


def packed(array: NDArray[Any]) -> bytes:
    np.save(plain := io.BytesIO(), array)
    return bytes(imagecodecs.zstd_encode(plain.getvalue(), level=1))


def _is_made_from(file: Path, digest: NDArray[np.uint8]) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            is_whole = archive.testzip() is None
        return is_whole and np.array_equal(StoredTables(file)["input"], digest)
    except (OSError, zipfile.BadZipFile, StopRunError):
        return False


class BlockFiles(Product):
    """A file of tables for each block, in a folder for each time point."""

    is_scratch = True

    def __init__(self, folders: Sequence[Path], per_time: int) -> None:
        self.folders, self._per_time = folders, per_time

    @classmethod
    def of_run(cls, plan: Plan, name: str, blocks: BlockGrid) -> "BlockFiles":
        """Return files that go with the run's records."""
        names = (name + _time_suffix(plan, time) for time in range(plan.time_count))
        return cls([state_folder(plan) / each for each in names], blocks.per_time)

    @property
    def path(self) -> str:
        return os.path.commonpath(self.folders)

    def file(self, index: int) -> Path:
        time, number = divmod(index, self._per_time)
        return self.folders[time] / str(number // _FILES_IN_A_FOLDER) / f"{number}.zip"

    def missing(self, record: BlockRecord, thorough: bool) -> Flags | bool:
        if not thorough and record.count > _MOST_FILES_AT_A_GLANCE:
            return False
        missing = np.ones((len(self.folders), self._per_time), bool)
        for flags, folder in zip(missing, self.folders, strict=True):
            numbers = (
                int(file.stem) for file in folder.glob("[0-9]*/*.zip") if file.stem.isdecimal()
            )
            flags[[number for number in numbers if number < len(flags)]] = False
        return missing.ravel()


class ReusableFiles(BlockFiles):
    """The first fragments of a job. Each file has a hash of its input, so other runs can use it."""

    def __init__(self, plan: SegmentPlan, settings: Mapping[str, Any]) -> None:
        """`settings` are those on which the fragments depend."""
        self._root, self._reuse = plan.config.run_folder / "pieces", plan.settings.reuse
        names = (_folder_name(plan, settings, time) for time in range(plan.time_count))
        super().__init__([self._root / name for name in names], plan.grid().per_time)

    def has(self, index: int, digest: NDArray[np.uint8]) -> bool:
        """Whether the block's file was made from the input with this hash."""
        return _is_made_from(self.file(index), digest)

    def reuses(self, file: Path, digest: NDArray[np.uint8]) -> bool:
        """Whether a file in these folders was made from the input with this hash.

        If the job that `segment.reuse` names has such a file, it is shared, and stays here if that
        job is deleted.
        """
        if _is_made_from(file, digest):
            return True
        if self._reuse is None:
            return False
        within_output = Path(self._reuse, ".blockpredict")
        other = within_output if within_output.is_dir() else Path(self._reuse)
        theirs = other / file.relative_to(self._root.parent)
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
        """Delete the fragments that other settings have left beside these."""
        for folder in set(self._root.glob("*")).difference(self.folders):
            shutil.rmtree(folder, ignore_errors=True)


class KeptSeries:
    """Tables that are kept with the fragments, as files in a row.

    Each has a hash of the fragments and of all the files before it. So whichever runs wrote them,
    the row ends at the first that is lost, damaged or made from something else.
    """

    def __init__(self, files: ReusableFiles, time: int, digest: NDArray[np.uint8]) -> None:
        self._folder, self._digests = files.folders[time] / "tree", [digest]
        while files.reuses(file := self._file(len(self._digests) - 1), self._digests[-1]):
            self._digests.append(StoredTables(file)["output"])

    def __iter__(self) -> Iterator[Mapping[str, NDArray[Any]]]:
        for number, ends in enumerate(itertools.pairwise(self._digests)):
            tables = StoredTables(file := self._file(number))
            if not np.array_equal([tables["input"], tables["output"]], ends):
                raise OSError(f"Another worker has replaced {file}.")
            yield tables

    def append(self, tables: Mapping[str, NDArray[Any]]) -> None:
        hashed = xxhash.xxh3_128(self._digests[-1].data)
        for array in tables.values():
            hashed.update(array.tobytes())
        ends = {"input": self._digests[-1], "output": np.frombuffer(hashed.digest(), np.uint8)}
        write_tables(self._file(len(self._digests) - 1), {**ends, **tables})
        self._digests.append(ends["output"])

    def _file(self, number: int) -> Path:
        return self._folder / f"{number}.zip"


class MergeFiles(Product):
    """A file with the objects of each time point."""

    is_scratch = True

    def __init__(self, plan: Plan, name: str) -> None:
        self._plan, self._name = plan, name

    @property
    def path(self) -> str:
        return str(
            state_folder(self._plan) / f"{self._name}{'-t*' * bool(self._plan.time_points)}.zip"
        )

    def file(self, time: int) -> Path:
        return state_folder(self._plan) / f"{self._name}{_time_suffix(self._plan, time)}.zip"

    def missing(self, record: BlockRecord, thorough: bool) -> Flags:
        return np.array([not self.file(time).exists() for time in range(record.count)])

    def prepare(self) -> None:
        for left_by_a_kill in state_folder(self._plan).glob(f".{self._name}*.zip.*"):
            left_by_a_kill.unlink(missing_ok=True)


def _time_suffix(plan: Plan, time: int) -> str:
    """Name a time point as the input does, so that jobs on other lists of them share files."""
    return f"-t{plan.time_points[time].times[0]}" if plan.time_points else ""


def _folder_name(plan: SegmentPlan, settings: Mapping[str, Any], time: int) -> str:
    """Return a hash of all that a time point's fragments depend on, other than its voxels."""
    leading = {key: settings[key] for key in ("method", "threshold") if key in settings}
    (linear,) = plan.normalizations(time)
    hashed = (
        {**leading, **_ALWAYS_HASHED, **settings},
        plan.edges,
        (plan.inputs[0].info.dtype, linear.scale, linear.shift),
        (plan.shape, plan.block_shape),
    )
    return xxhash.xxh3_64_hexdigest(repr(hashed).encode()) + _time_suffix(plan, time)
