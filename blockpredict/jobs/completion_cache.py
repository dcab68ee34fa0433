"""A quick proof that a small job is complete and that nothing about it has changed since.

Checking a job in full opens its volumes and takes tens of milliseconds, which is minutes for ten
thousand. A receipt needs only the sizes and times of their files. Any doubt means the full check.
"""

import contextlib
import os
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path

import xxhash

from blockpredict.config import Config, is_url
from blockpredict.config.export_paths import export_path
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


class Receipt(Record):
    """Hashes of what a complete job was made from, and of what it left."""

    settings: str  # its config, its model's digest and its volumes' files
    results: str  # its outputs' and its run folder's files
    stages: tuple[tuple[str, int, int, bool], ...]  # name, blocks, masked, whether it is a level


def settings_stamp(config: Config, model_digest: str) -> str | None:
    """Return the hash for `Receipt.settings`, or None if a volume is too large or out of sight."""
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
    return _stamp(paths, [config.model_dump_json(exclude={"workers"}), model_digest])


def valid_receipt(config: Config) -> Receipt | None:
    """Return a job's receipt, if its outputs and its run folder are as they were then."""
    receipt = read_record(config.run_folder / _FILE, Receipt)
    return receipt if receipt and receipt.results == _results_stamp(config) else None


def write_receipt(
    config: Config, settings: str, stages: Sequence[tuple[str, int, int, bool]]
) -> None:
    """Store a receipt. The caller holds the job's locks."""
    if results := _results_stamp(config):
        receipt = Receipt(settings=settings, results=results, stages=tuple(stages))
        with contextlib.suppress(OSError):  # the job is complete without it
            write_record(config.run_folder / _FILE, receipt)


def _results_stamp(config: Config) -> str | None:
    paths = [output.path for output in config.output]
    if any(map(is_url, paths)):
        return None
    paths += list(filter(None, [*map(export_path, paths), config.output[0].table]))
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
