"""What must stay the same for a run to resume.

A change to what would be computed or stored is refused, and the message names it. `--overwrite`
starts again with the change. Block and chunk shapes stay those of the first run. Another
`input.replace_sections` counts as an edit of the input.

- A model is known by a hash of its weights and source files, and by the factory's name and `args`.
  Its files may move.
- An input or mask is known by its path, its metadata, and a hash of the voxels under each block.
  One that keeps its place relative to the run folder is the same, so a job's folder may be moved
  or copied as a whole.
- An output is known by the run's id in its attributes. It may move.

A run also resumes if an input's file now shows a unit that it lacked, as OME-Zarr 0.6 did in the
first release; the output keeps its metadata. BigDataViewer data that the first release read as
int16 is read through once, and the run resumes if no value is above 32767.
"""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import xxhash

from blockpredict import tables
from blockpredict.config import Config, NormalizeConfig, OutputConfig, key_of
from blockpredict.config.credentials import without_credentials
from blockpredict.geometry.volume_info import VolumeInfo
from blockpredict.outputs.existing import is_same_place
from blockpredict.plans import Code, Plan, SourcePlan
from blockpredict.storage.listing import Listing

# A key that is in neither table must keep its value, so a new key is covered from the start.
# These can't change a voxel. The keys of `tables.EXTRA_STAGES` are free too.
FREE_KEYS = {
    "workers",
    "run_dir",
    "input.assume_unchanged",
    "mask.assume_unchanged",
    "segment.reuse",
    "segment.workdir",
    "segment.memory",
    "segment.floor",
    "blocks.retries",
    "blocks.timeout",
    "model.compile",
    "model.sweep",
    "model.trust_pickle",
    "model.workdir",
}
_PLACEMENT = ("path", "factory", "voxel_size", "offset", "units")
# These are compared by what they resolve to, so that another spelling still resumes.
RESOLVED_KEYS = {
    "roi",
    "blocks.shape",
    "segment.smooth",
    "segment.factory",
    "segment.fill",
    "segment.reach",
    "model.neighborhood",
    *(f"model.{name}" for name in ("file", "factory", "weights", "folds", "activation")),
    "model.vectors",
    "input.replace_sections",  # by the voxels under each block, as an edit is
    *(f"input.{name}" for name in (*_PLACEMENT, "normalize")),
    *(f"mask.{name}" for name in _PLACEMENT),
    *(f"output.{name}" for name in OutputConfig.model_fields.keys() - {"grid"}),
}


def fingerprint(plan: Plan) -> dict[str, Any]:
    """Return what must not change, as named values, so that a refusal can say which did."""
    config = plan.config
    entries = {"the kind of job": plan.task, **_settings(config), **plan.fingerprint()}
    entries["roi (offset and shape in output voxels)"] = [list(plan.begin), list(plan.shape)]
    entries["the number of inputs"] = len(plan.inputs)
    entries["the number of time points"] = plan.time_count
    entries["the number of outputs"] = len(plan.outputs)
    for index, (setting, source) in enumerate(zip(config.input, plan.inputs, strict=True)):
        key, how = key_of("input", index, len(plan.inputs)), setting.normalize
        entries |= _source(key, source)
        # Statistics are taken once, so the request counts rather than its result.
        statistical = (
            how.percentiles if isinstance(how, NormalizeConfig) else how == "zscore" and how
        )
        linear = source.normalization
        fixed = {"scale": linear.scale, "shift": linear.shift}
        entries[f"{key}.normalize"] = "as trained" if linear.is_measured else statistical or fixed
        entries[f"{key}.normalize.clip"] = linear.clip
    entries["mask"] = plan.mask and "set"
    if plan.mask:
        entries |= _source("mask", plan.mask)
    for index, output in enumerate(plan.outputs):
        key = key_of("output", index, len(plan.outputs))
        entries |= _prefixed(
            key, output.model_dump(exclude={"path", "blocks_path", "values", "chunks"})
        )
        entries[f"{key}.neighborhood"] = plan.neighborhood_of(output)
    return entries


def recipe_of(plan: Plan) -> str:
    """Return a hash of the settings that decide a job's voxels, wherever its files are."""
    settings = {key: value for key, value in fingerprint(plan).items() if not _is_path(key)}
    earlier = [source.recipe for source in (*plan.inputs, plan.mask) if source]
    return short_hash((sorted(settings.items()), earlier))


def config_hash(config: Config) -> str:
    return short_hash(config.model_dump_json(exclude={"workers"}))


def code_of(files: Sequence[Path | str] | None) -> Code:
    """Return the present sizes and times of a model's files."""
    if files is None:
        return Code()
    names = tuple(map(str, files))
    # A folder stands for the names in it. Its own time changes also when Python caches a module.
    folders = [
        sorted({e.name for e in Path(n).iterdir()} - {"__pycache__"})
        for n in names
        if Path(n).is_dir()
    ]
    signature = Listing.of([name for name in names if not Path(name).is_dir()]).digest
    return Code(files=names, signature=signature and short_hash((signature, folders)))


def is_plainly_unchanged(plan: Plan, config: Config) -> bool:
    """Whether the config and the model's files are as they were. If not, `differences` tells."""
    is_same_config = config_hash(config) in (plan.config_hash, config_hash(plan.config))
    return is_same_config and bool(plan.code.signature) and code_of(plan.code.files) == plan.code


def short_hash(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode(errors="surrogateescape"))


def _is_path(key: str) -> bool:
    return bool(re.fullmatch(r"(input|mask)[.\d]*\.path", key))


def _settings(config: Config) -> dict[str, Any]:
    """Every key that is compared as it is written, named as `--set` spells it."""
    entries: dict[str, Any] = {}
    skipped = FREE_KEYS | RESOLVED_KEYS | {f"output.{key}" for key in tables.EXTRA_STAGES}
    for section, content in config.model_dump(exclude=skipped, serialize_as_any=True).items():
        items = content if isinstance(content, tuple) else [content]
        for index, item in enumerate(items):
            key = key_of(section, index, len(items))
            if isinstance(item, dict):
                kept = {name: v for name, v in item.items() if f"{section}.{name}" not in skipped}
                entries |= _prefixed(key, kept)
            else:
                entries[key] = item
    return entries


def differences(stored: Plan, fresh: Plan) -> list[str]:
    """Describe each difference that keeps `stored` from resuming as `fresh`."""
    old, new = fingerprint(stored), fingerprint(fresh)
    for key in old.keys() & new.keys():
        if _is_path(key) and (
            is_same_place(old[key], new[key])
            or _seen_from_run(old[key], stored) == _seen_from_run(new[key], fresh)
        ):
            del old[key]
    for key in _settled_as_run(stored, fresh):
        old.pop(key, None)
    # The shapes are the stored plan's, unless the config now asks for others.
    asked = [
        (
            "blocks.shape",
            stored.config.blocks.shape,
            fresh.config.blocks.shape,
            stored.block_shape,
            fresh.block_shape,
        )
    ]
    for index, (was, now) in enumerate(zip(stored.outputs, fresh.outputs, strict=False)):
        key = f"{key_of('output', index, len(fresh.outputs))}.chunks"
        settings = stored.config.output[index].chunks, fresh.config.output[index].chunks
        asked.append((key, *settings, was.chunks, now.chunks))
    for key, old_setting, new_setting, old_shape, new_shape in asked:
        if new_setting not in (None, old_setting, old_shape[-fresh.ndim :]):
            old[key], new[key] = old_shape, new_shape
    return [
        f"{key} was {_shown(old[key])}, and is now {_shown(new[key])}"
        for key in old
        if key in new and old[key] != new[key]
    ]


def _settled_as_run(stored: Plan, fresh: Plan) -> Iterator[str]:
    """Yield the keys that a volume has gained, with the value that it ran with."""
    keys = [*(key_of("input", i, len(fresh.inputs)) for i in range(len(fresh.inputs))), "mask"]
    for key, was, now, source in zip(
        keys,
        [*stored.config.input, stored.config.mask],
        [*fresh.config.input, fresh.config.mask],
        [*fresh.inputs, fresh.mask],
        strict=False,
    ):
        if was and now and source:
            info = source.info.as_given
            is_same = {
                "time": now.time == 0,
                "gaps": now.gaps == "ignore",
                "axes": info.axes_as_guessed,
                "channels": now.channels == tuple(range(info.channels)),  # their count is compared
            }
            yield from (f"{key}.{n}" for n in is_same if is_same[n] and getattr(was, n) is None)


def _seen_from_run(location: str, plan: Plan) -> str:
    """Return a path from the run folder, which stays the same if both are moved together."""
    return os.path.relpath(location, plan.config.run_folder) if location[0] == "/" else location


def place_and_type(info: VolumeInfo) -> dict[str, Any]:
    """Return a volume's identity without the run that wrote it: its voxels say if that matters."""
    values: dict[str, Any] = info.identity
    for each in (values, values.get("resampled_from", {})):
        each.pop("run_id", None)
    return values


def _source(key: str, source: SourcePlan) -> dict[str, Any]:
    values = place_and_type(source.info)
    del values["channels"]  # their number; the key of that name says which
    values["channel count"] = source.info.channels
    values["order of sections"] = (
        "by position" if "by position" in source.info.as_read.format else "by name"
    )
    # A signed URL is signed again for a resume.
    return _prefixed(key, {"path": without_credentials(source.info.location), **values})


def _prefixed(key: str, values: dict[str, Any]) -> dict[str, Any]:
    return {f"{key}.{name}": value for name, value in values.items()}


def _shown(value: Any) -> str:
    return "not set" if value is None else str(without_credentials(value))
