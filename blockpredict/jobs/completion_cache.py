"""A quick proof that a small job is complete and that nothing about it has changed since.

`find_changes` opens a job's volumes and takes tens of milliseconds, which is minutes for ten
thousand jobs. This needs only the sizes and times of their files. Any doubt means the full check.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from blockpredict.config import Config, is_url
from blockpredict.jobs.changes import lost_blocks
from blockpredict.jobs.completion_record import completion_record
from blockpredict.jobs.edits import WatchedVolume
from blockpredict.jobs.effort import RUNNING
from blockpredict.jobs.pending_redo import has_pending_redo
from blockpredict.jobs.settings import code_of, config_hash
from blockpredict.plans import Code
from blockpredict.runfolder.folder import RunFolder
from blockpredict.stages.job_record import JobRecord
from blockpredict.storage.listing import Listing
from blockpredict.storage.records import Record, read_record, write_record

_FILE = ".completion.json"
_MOST_FILES = 4096  # of a volume, or of the results. Beyond that, the full check costs little more.


class _TooManyFilesError(Exception):
    """Ends a listing."""


class Files(Record):
    """The files below some roots, by the hash of their listing."""

    roots: tuple[str, ...]
    digest: str


class StageCount(Record):
    """The blocks of one stage of a complete job."""

    name: str
    total: int
    masked: int
    level: int | None
    is_main: bool


class Completion(Record):
    """What a complete job was made from, and what it left."""

    config_hash: str
    code: Code
    volumes: tuple[Files, ...]  # all that it reads, as listed before they were read
    results: Files  # its products, its plan and its records
    stages: tuple[StageCount, ...]

    @property
    def total(self) -> int:
        return sum(stage.total for stage in self.stages)

    @property
    def masked(self) -> int:
        return sum(stage.masked for stage in self.stages)


class CompletionCache:
    """Knows the jobs whose files have the sizes and times that they had when it was complete."""

    def look_up(self, config: Config) -> Completion | None:
        known = read_record(_file_of(config), Completion)
        if known is None or known.config_hash != config_hash(config) or has_pending_redo(config):
            return None
        is_valid = (
            code_of(known.code.files) == known.code
            and all(_digest(files.roots) == files.digest for files in known.volumes)
            and _digest(known.results.roots, are_results=True) == known.results.digest
        )
        return known if is_valid else None

    def store(self, config: Config, record: JobRecord, watched: Sequence[WatchedVolume]) -> None:
        """Remember a job that is complete, with its volumes as the search or the run saw them."""
        plan, file = record.plan, _file_of(config)
        volumes = tuple(filter(None, map(_files_of, watched)))
        is_listed = len(volumes) == len(config.volumes)
        if not (is_listed and plan.code.signature) or any(is_url(o.path) for o in config.output):
            return
        paths = [p for o in config.output for p in (o.path, o.blocks_path, *o.extra_paths.values())]
        paths += [str(RunFolder(file.parent).plan_file), str(record.folder)]
        roots = tuple(dict.fromkeys(paths))
        # A chunk may have been lost during the run, and is then not in the listing.
        if (digest := _digest(roots, are_results=True)) and not lost_blocks(record, RUNNING):
            known = Completion(
                config_hash=config_hash(config),
                code=plan.code,
                volumes=volumes,
                results=Files(roots=roots, digest=digest),
                stages=tuple(_count(record, name) for name in record.stages),
            )
            with contextlib.suppress(OSError):  # the job is complete without it
                write_record(file, known)


def _file_of(config: Config) -> Path:
    """Return its place: in the run folder, or once that is gone in the completion record."""
    folder = RunFolder(config.run_folder)
    if not folder.plan_file.exists():
        folder = completion_record(config) or folder
    return folder.path / _FILE


def _count(record: JobRecord, name: str) -> StageCount:
    stage = record.stages[name]
    return StageCount(
        name=name,
        total=len(stage.blocks),
        masked=int(record.masked(name).sum()),
        level=stage.level,
        is_main=stage is record.main,
    )


def _files_of(volume: WatchedVolume) -> Files | None:
    files, listing = volume.files, volume.listing
    if not (files and listing and listing.digest and len(listing.signatures) < _MOST_FILES):
        return None
    return Files(roots=(*files.roots, *files.metadata_files), digest=listing.digest)


def _digest(roots: Sequence[str], are_results: bool = False) -> str | None:
    """Hash the listing of some files. None proves nothing.

    Results are listed as soon as they are written. That they might be written again within their
    clock's tick is no loss: the full check does not read them either.
    """

    def counted(files: int) -> None:
        if files >= _MOST_FILES:
            raise _TooManyFilesError

    try:
        return Listing.of(roots, counted=counted, trusts_young=are_results).digest
    except (_TooManyFilesError, OSError):
        return None
