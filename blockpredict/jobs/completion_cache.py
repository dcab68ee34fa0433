"""A quick proof that a small job is complete and that nothing about it has changed since.

Checking a job in full opens its volumes and takes tens of milliseconds, which is minutes for ten
thousand. A receipt needs only the sizes and times of their files. Any doubt means the full check.
"""

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

import xxhash

from blockpredict.config import Config, is_url
from blockpredict.jobs.settings import code_of
from blockpredict.plans import Code
from blockpredict.stages.job_record import JobRecord
from blockpredict.storage.locations import split_at_file
from blockpredict.storage.records import Record, read_record, write_record

_FILE = ".receipt.json"
_MOST_FILES = 256
# These change with no change to the result.
_PASSING = {_FILE, "progress.json", "session.json", "server.json", "journals", "logs"}
# Those of the groups above an array can place it.
_GROUP_FILES = (".zattrs", "zarr.json", "attributes.json")
# HDF5 and XML can point to other files, whose changes we would miss.
_SELF_CONTAINED = (".tif", ".tiff", ".png", ".npy", ".mrc", ".nii")


class StageCount(Record):
    """The blocks of one stage of a complete job."""

    name: str
    total: int
    masked: int
    level: int | None
    is_main: bool


class Completion(Record):
    """Hashes of what a complete job was made from, and of what it left."""

    settings: str  # its config and its volumes' files
    code: Code
    results: str  # its outputs' and its run folder's files
    stages: tuple[StageCount, ...]

    @property
    def total(self) -> int:
        return sum(stage.total for stage in self.stages)

    @property
    def masked(self) -> int:
        return sum(stage.masked for stage in self.stages)


class CompletionCache:
    """Knows the jobs whose files have the sizes and times that they had when it was complete."""

    def __init__(self) -> None:
        self._settings: dict[Path, str | None] = {}

    def look_up(self, config: Config) -> Completion | None:
        """Ask before the job is planned, so that a later edit can't get into what `store` writes."""
        settings = self._settings[config.run_folder] = _settings_signature(config)
        known = read_record(config.run_folder / _FILE, Completion)
        is_valid = known and known.settings == settings and known.code == code_of(known.code.files)
        return known if is_valid and known and known.results == _results_stamp(config) else None

    def store(self, config: Config, record: JobRecord) -> None:
        """Remember a complete job that was looked up. The caller holds its locks."""
        settings, code = self._settings.pop(config.run_folder, None), record.plan.code
        if settings and code.signature and (results := _results_stamp(config)):
            stages = tuple(
                StageCount(
                    name=name,
                    total=len(stage.blocks),
                    masked=int(record.masked(name).sum()),
                    level=stage.level,
                    is_main=stage is record.main,
                )
                for name, stage in record.stages.items()
            )
            known = Completion(settings=settings, code=code, results=results, stages=stages)
            with contextlib.suppress(OSError):  # the job is complete without it
                write_record(config.run_folder / _FILE, known)


def _settings_signature(config: Config) -> str | None:
    """Return the hash for `Completion.settings`, or None if a volume is too large or out of sight."""
    paths = []
    volumes = filter(None, [*config.input, config.mask])
    for path in (path for volume in volumes for path in volume.paths or [None]):
        if path is None or is_url(path):
            return None
        file, _ = split_at_file(path)
        if file and (file.suffix.lower() not in _SELF_CONTAINED or ".ome." in file.name.lower()):
            return None
        groups = [] if file else list(Path(path).parents[:3])
        above = (str(group / name) for group in groups for name in _GROUP_FILES)
        paths += [str(file or path), *filter(os.path.exists, above)]
    return _stamp(paths, [config.model_dump_json(exclude={"workers"})])


def _results_stamp(config: Config) -> str | None:
    paths = [output.blocks_path for output in config.output]
    if any(map(is_url, paths)):
        return None
    paths += list(
        filter(
            None, [*(o.path for o in config.output if o.path not in paths), config.output[0].table]
        )
    )
    return _stamp([*paths, *([config.run_dir] if config.run_dir else [])], [])


def _stamp(paths: Iterable[str], texts: list[str]) -> str | None:
    pending, lines = list(paths), list(texts)
    try:
        while pending:
            path = pending.pop()
            found = os.stat(path)  # noqa: PTH116 (Path is several times slower)
            if stat.S_ISDIR(found.st_mode):
                with os.scandir(path) as entries:
                    for entry in entries:
                        pending += [] if entry.name in _PASSING else [entry.path]
                        if len(pending) + len(lines) > _MOST_FILES:
                            return None
            else:
                lines.append(f"{path} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}")
    except OSError:
        return None
    return xxhash.xxh3_128_hexdigest("\n".join(sorted(lines)).encode(errors="surrogateescape"))
