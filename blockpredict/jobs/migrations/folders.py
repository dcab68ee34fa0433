"""A run folder of version 1 or 2: its records in today's form, as a view or in place."""

import contextlib
import functools
import io
import os
import re
import shutil
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockpredict.geometry.blocks import Flags
from blockpredict.jobs.migrations.checksums import SLAB_PART
from blockpredict.jobs.migrations.samples import MASK_FILE, SAMPLES_FILE, Samples
from blockpredict.jobs.migrations.stored_plans import (
    FIRST_WITH_TASKS,
    as_version_3,
    is_old,
    stage_names,
)
from blockpredict.jobs.settings import short_hash
from blockpredict.plans import Plan
from blockpredict.runfolder import stored_plan
from blockpredict.runfolder.block_record import ENTRY, MASK_PART, UNKNOWN
from blockpredict.runfolder.folder import RunFolder
from blockpredict.stages.file_export import OneFile
from blockpredict.stages.stage import Stage
from blockpredict.storage.files import replace_file
from blockpredict.tasks.task import stages_of
from blockpredict.volumes.mask import UNREAD, Digests

_CHECKSUM = np.dtype([("stage", "<u4"), ("index", "<u4"), ("checksum", "<u8")])
_MASK_ENTRY = np.dtype([("index", "<u8"), ("digest", "<u8")])
_DISPUTED_MASK = 2  # even, so that no mask has it
_OBSOLETE = re.compile(r"checksums|mask|s\d+(\.serial)?")
_view_lock = threading.Lock()
_viewed: dict[Path, object] = {}  # for each view, the sizes and times of what it was made from


def read_plan(folder: RunFolder) -> Plan | None:
    """Read a plan of any version. That of an old folder has a `state_view`. Nothing is written."""
    plan, old = _read(folder)
    return old.plan.model_copy(update={"state_view": str(old.view())}) if old else plan


def upgrade(folder: RunFolder) -> None:
    """Bring a run folder to the present version. The caller holds its locks.

    Until plan.json is replaced, files are only added, so the folder is whole after any kill.
    """
    plan, old = _read(folder)
    if old:
        old.write_records(old.state)
        folder.write_plan(old.plan)
    if plan and is_old(plan):
        for entry in list((folder.path / f"run-{plan.run_id}").glob("*")):
            if _OBSOLETE.fullmatch(entry.name):
                _remove(entry)


def _read(folder: RunFolder) -> tuple[Plan | None, "_OldFolder | None"]:
    found: list[Samples] = []

    def migrated(fields: stored_plan.PlanFields) -> stored_plan.PlanFields:
        if fields["version"] < FIRST_WITH_TASKS:
            found.append(Samples.in_plan(fields))
            return as_version_3(fields)
        return fields

    plan = stored_plan.read_plan(folder, migrated)
    if plan is None or not found:
        return plan, None
    return plan, _OldFolder(plan, folder.path / f"run-{plan.run_id}", found[0])


@dataclass(frozen=True)
class _OldFolder:
    plan: Plan
    state: Path
    samples: Samples

    def view(self) -> Path:
        """Return a temporary folder with the converted records, and links to all other files."""
        view = Path(_temporary_folder().name, short_hash(self.state.resolve()))
        patterns = ("*", "checksums/*", "mask/*", "s*/done/c/0")
        with _view_lock:
            files = sorted(file for each in patterns for file in self.state.glob(each))
            signature = self.plan, self.samples, list(map(_size_and_time, files))
            if _viewed.get(view) != signature:
                view.mkdir(exist_ok=True)
                for entry in list(view.iterdir()):
                    _remove(entry)
                self.write_records(view)
                for entry in self.state.glob("*"):
                    is_converted = entry.suffix == ".entries" or (view / entry.name).exists()
                    if not (is_converted or _OBSOLETE.fullmatch(entry.name)):
                        (view / entry.name).symlink_to(entry.absolute())
                _viewed[view] = signature
        return view

    def write_records(self, target: Path) -> None:
        """Write all that version 3 holds otherwise. No file that an old release reads is lost."""
        stages, names = {s.name: s for s in stages_of(self.plan)}, stage_names(self.plan)
        # Marks come first, since a live run adds a block's checksums before its mark.
        marks = {name: self._marks(name, len(stages[name].blocks)) for name in names}
        checksums, digests = self._checksums(), self._mask_digests()
        target.mkdir(exist_ok=True)
        for left_by_a_kill in list(target.glob("*.entries")):
            _remove(left_by_a_kill)
        for number, name in enumerate(names):
            stage, done = stages[name], marks[name]
            if done is not None:
                replace_file(target / f"{name}.done", done.tobytes(), durable=True)
            entries = {
                device: _checksum_entries(stage, each[each["stage"] == number], done)
                for device, each in checksums.items()
            }
            if stage.reads_input:
                entries["none"] = _made_from(stage, digests, done, list(entries.values()))
            for device, own in entries.items():
                if len(own):
                    (folder := target / f"{name}.entries").mkdir(exist_ok=True)
                    replace_file(folder / f"0-{device}-old.bin", own.tobytes(), durable=True)
        samples = self.samples.with_boxes_of(self.plan).model_dump_json()
        replace_file(target / SAMPLES_FILE, samples.encode(), durable=True)
        if digests is not None:
            np.save(packed := io.BytesIO(), digests)
            replace_file(target / MASK_FILE, packed.getvalue(), durable=True)

    def _marks(self, stage: str, count: int) -> Flags | None:
        """Return None if they are lost. Version 1 had daisy's file, and one for serial runs."""
        done = None
        for name in (f"{stage}/done/c/0", f"{stage}.serial", f"{stage}.done"):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                stored = np.fromfile(self.state / name, np.uint8, count)
                done = np.zeros(count, bool) if done is None else done
                done[: len(stored)] |= stored != 0
        return done

    def _checksums(self) -> dict[str, NDArray[np.void]]:
        """Return the entries of all stages, by the kind of device that wrote them."""
        folder = self.state / "checksums"
        devices = {file.name.partition("-")[0] for file in folder.glob("*-*.bin")}
        return {each: _entries_in(folder, f"{each}-*.bin", _CHECKSUM) for each in devices}

    def _mask_digests(self) -> Digests | None:
        """Return the hash of the mask in each block, from planning or from a worker."""
        folder, digests = self.state / "mask", np.full(len(self.plan.grid()), UNREAD, np.uint64)
        with contextlib.suppress(OSError, ValueError, EOFError):
            digests[:] = np.load(folder / "planned.npy").reshape(len(digests))
        entries = _entries_in(folder, "*.bin", _MASK_ENTRY)
        entries = entries[(entries["digest"] != UNREAD) & (entries["index"] < len(digests))]
        digests[entries["index"]] = entries["digest"]
        digests[entries["index"][digests[entries["index"]] != entries["digest"]]] = _DISPUTED_MASK
        return digests if self.plan.mask and (digests != UNREAD).any() else None


def _checksum_entries(
    stage: Stage[Plan], old: NDArray[np.void], done: Flags | None
) -> NDArray[np.void]:
    """A checksum was stored before its slab, and outlived a `--redo`. So the marks decide."""
    old = old[old["index"] < len(stage.blocks)]
    old = old if done is None else old[done[old["index"]]]
    part = 0 if isinstance(stage.product, OneFile) else SLAB_PART  # a file's is as it was
    return _entries(old["index"], part, old["checksum"])


def _made_from(
    stage: Stage[Plan], mask: Digests | None, done: Flags | None, checksums: list[NDArray[np.void]]
) -> NDArray[np.void]:
    """Return an entry for each block that may have been made, with its mask's hash if known."""
    if done is None:
        done = np.full(len(stage.blocks), not stage.product.has_checksums)
        for each in checksums:
            done[each["block"]] = True
    hashes = np.full(len(done), UNKNOWN, np.uint64)
    ends = map(stage.blocks.roi, (0, len(done) - 1))
    if mask is not None and all(stage.mask_region(block) == block for block in ends):
        hashes = np.tile(mask, stage.blocks.times)
    return _entries(np.flatnonzero(done), MASK_PART, hashes[done])


def _entries(blocks: NDArray[Any], part: int, hashes: NDArray[Any]) -> NDArray[np.void]:
    entries = np.empty(len(blocks), ENTRY)
    entries["block"], entries["part"], entries["hash"] = blocks, part, hashes
    return entries


def _entries_in(folder: Path, pattern: str, dtype: np.dtype[np.void]) -> NDArray[np.void]:
    """Read the whole entries of some files. A kill may have left a part of one."""
    files = sorted(folder.glob(pattern))
    parts = [np.fromfile(file, dtype, file.stat().st_size // dtype.itemsize) for file in files]
    return np.concatenate([np.empty(0, dtype), *parts])


def _size_and_time(file: Path) -> tuple[str, int, int] | None:
    with contextlib.suppress(FileNotFoundError):  # a live run's draft
        found = os.lstat(file)
        return str(file), found.st_size, found.st_mtime_ns
    return None


def _remove(entry: Path) -> None:
    if entry.is_dir() and not entry.is_symlink():
        shutil.rmtree(entry, ignore_errors=True)  # an old worker may still add a checksum
    else:
        entry.unlink(missing_ok=True)


@functools.cache
def _temporary_folder() -> "tempfile.TemporaryDirectory[str]":
    """It is deleted when the process exits."""
    return tempfile.TemporaryDirectory(prefix="blockpredict-", ignore_cleanup_errors=True)
