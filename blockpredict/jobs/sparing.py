"""Keeping `--overwrite` away from all that a config reads, or may read.

`safety.py` refuses a job whose own paths overlap. Here are the reads that those do not show: of
factories, of other jobs, and of the inputs that a pattern finds.
"""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from blockpredict.config import Config, VolumeConfig, is_url
from blockpredict.config.arguments import as_location, texts_in
from blockpredict.errors import OutputError
from blockpredict.jobs.safety import places_of
from blockpredict.jobs.stored import Stored
from blockpredict.outputs.existing import holds_data, is_same_place, parents_of
from blockpredict.plans import Plan
from blockpredict.stages.product import Obstacle, Product
from blockpredict.tables import file_format
from blockpredict.tasks.task import stages_of

_IN_MEMORY = "memory://"  # how the Python API names an array whose files it does not know
_MOST_PAIRED = 8


class _Places:
    """Paths, for finding quickly whether another path holds one of them."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._own = set(map(_identity, paths))
        above = {parent for path in paths for parent in _parents(path)}
        self._above = set(map(_identity, above))

    def any_within(self, path: str) -> bool:
        return (place := _identity(path)) in self._own or place in self._above

    def any_overlap(self, path: str) -> bool:
        return self.any_within(path) or any(_identity(p) in self._own for p in _parents(path))


@dataclass(frozen=True)
class Reads:
    """What some jobs read. `found` has further paths that their pattern matches."""

    configs: Sequence[Config] = ()
    found: Sequence[str] = ()

    @cached_property
    def volumes(self) -> _Places:
        paths = {path for config in self.configs for v in config.volumes for path in v.paths}
        return _Places([place for path in paths for place in _with_linked_files(path)])

    @cached_property
    def matches(self) -> _Places:
        return _Places([place for path in self.found for place in _with_linked_files(path)])

    @cached_property
    def named(self) -> _Places:
        """The models' files, and whatever the arguments of a factory name."""
        return _Places(list({path for config in self.configs for path in _named(config)}))

    @cached_property
    def hidden_reader(self) -> str | None:
        """A volume whose files are unknown, if there is one."""
        return next((v.location for c in self.configs for v in c.volumes if _is_hidden(v)), None)


NO_READS = Reads()


@dataclass(frozen=True)
class _Doomed:
    """Something that a run would delete or replace."""

    path: str
    is_output: bool  # blockpredict wrote it, and so a later step may be meant to read it
    is_own: bool  # this job wrote it, from the inputs that it has now


def check_inputs_spared(
    plan: Plan, stored: Stored, replaced: Sequence[Obstacle], resumes: bool, others: Reads
) -> None:
    """Refuse a run that would destroy an input. `replaced` has the exports that are in its way."""
    own = Reads([plan.config])
    for each in _doomed(plan, stored, replaced, resumes):
        if reason := _reason_to_spare(each, plan, stored, own, others):
            raise OutputError(
                f"{each.path} is left alone, with --overwrite too: {reason}.\n"
                "Give another output path, or delete it yourself if nothing reads it."
            )


def _reason_to_spare(
    doomed: _Doomed, plan: Plan, stored: Stored, own: Reads, others: Reads
) -> str | None:
    path = doomed.path
    if own.named.any_within(path):
        return "the model or a factory's `args` name it"
    if own.volumes.any_within(path) or _factory_returns_output(plan, stored):
        return "this job reads it"
    if doomed.is_own:
        return None
    if others.matches.any_overlap(path):
        return "it matches the pattern of the input, and this job did not write it"
    if own.hidden_reader:
        return f"this job did not write it, and {own.hidden_reader} may read it"
    if doomed.is_output:
        return None
    if others.volumes.any_overlap(path) or others.named.any_within(path):
        return "a job of this config reads it, and blockpredict did not write it"
    if others.hidden_reader:
        return f"blockpredict did not write it, and {others.hidden_reader} may read it"
    if first := _tiff_set_beside(path, [plan.config, *others.configs]):
        return f"it may hold a part of {first}"
    return None


def _doomed(
    plan: Plan, stored: Stored, replaced: Sequence[Obstacle], resumes: bool
) -> Iterator[_Doomed]:
    old = stored.plan
    is_same_job = old is not None and _has_same_input(old.config, plan.config)
    for output, found in zip(plan.outputs, stored.outputs, strict=True):
        path = output.blocks_path
        if not resumes and (found.record or (found.kind == "array" and holds_data(path))):
            yield _Doomed(path, bool(found.record), is_same_job and stored.is_ours(found))
    products = _products_of(old, plan.config) if old and replaced else []
    for each in replaced:
        is_ours = any(product.has_written(each.path) for product in products)
        yield _Doomed(each.path, is_ours or each.is_output, is_ours and is_same_job)


def _products_of(old: Plan, config: Config) -> list[Product]:
    """Return the products of the run that was in a config's run folder, wherever that was then."""
    moved = old.config.model_copy(update={"run_dir": str(config.run_folder)})
    return [stage.product for stage in stages_of(old.model_copy(update={"config": moved}))]


def _has_same_input(old: Config, new: Config) -> bool:
    """Whether two configs read one first input and the same factories, though they have moved."""

    def seen_from_run(volume: VolumeConfig, config: Config) -> str:
        location = volume.location
        return os.path.relpath(location, config.run_folder) if location[0] == "/" else location

    def had(volume: VolumeConfig) -> bool:
        return any(
            is_same_place(before.location, volume.location)
            or seen_from_run(before, old) == seen_from_run(volume, new)
            for before in old.volumes
        )

    return all(map(had, [new.input[0], *filter(_is_hidden, new.volumes)]))


def _factory_returns_output(plan: Plan, stored: Stored) -> bool:
    runs = {found.run_id for found in stored.outputs if found.run_id}
    sources = zip([*plan.config.input, plan.config.mask], [*plan.inputs, plan.mask], strict=True)
    return any(v and s and _is_hidden(v) and s.info.run_id in runs for v, s in sources)


def _tiff_set_beside(path: str, configs: Sequence[Config]) -> str | None:
    """Return a TIFF input that may continue in the file at `path`, as sets of OME-TIFFs do."""
    target = Path(path)
    if file_format(target) != "tiff":
        return None
    read = (p for c in configs for v in c.volumes for each in v.paths for p in places_of(each))
    beside = (file for file in map(Path, read) if is_same_place(file.parent, target.parent))
    return next((str(file) for file in beside if _may_continue_in(file, target.name)), None)


def _may_continue_in(file: Path, name: str) -> bool:
    import tifffile

    try:
        with tifffile.TiffFile(file) as tiff:
            xml = tiff.ome_metadata or ""
            return name in xml or "BinaryOnly" in xml or (tiff.is_micromanager and "Stack" in name)
    except (OSError, ValueError):  # not a TIFF
        return False


def _is_hidden(volume: VolumeConfig) -> bool:
    is_object = volume.location.startswith(_IN_MEMORY) and volume.location != f"{_IN_MEMORY}ndarray"
    return bool(volume.factory) or is_object


def _named(config: Config) -> Iterator[str]:
    if model := config.model:
        yield from filter(None, [model.file, *model.weights])
        yield from (as_location(text, model.workdir) for _, text in texts_in(model.args))
    if config.segment and config.segment.runs_code:
        args, workdir = (getattr(config.segment, key) for key in ("args", "workdir"))
        yield from (as_location(text, workdir) for _, text in texts_in(args))
    for volume in config.volumes:
        texts = [text for _, text in texts_in(volume.args)]
        yield from map(as_location, texts)
        # A container and an array in it are often two arguments.
        pairs = itertools.permutations(texts[:_MOST_PAIRED], 2)
        yield from (as_location(f"{folder}/{name}") for folder, name in pairs)


def _with_linked_files(location: str) -> list[str]:
    """Return the places of a volume, and the sections that it links to."""
    places = places_of(location)
    folder = Path(places[0])
    if is_url(places[0]) or not os.access(folder, os.R_OK) or not folder.is_dir():
        return places
    entries = () if (folder / ".zarray").exists() else os.scandir(folder)
    return places + [entry.path for entry in entries if entry.is_symlink() and entry.is_file()]


def _parents(path: str) -> list[str]:
    return parents_of(path if is_url(path) else os.path.realpath(path))


def _identity(path: str) -> object:
    """Return what is equal for two paths of one file, through links, mounts or letter case."""
    try:
        found = Path(path).stat()
    except (OSError, ValueError):
        return path
    return found.st_dev, found.st_ino
