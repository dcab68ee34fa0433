"""What must stay the same for a run to resume."""

import os
import re
from typing import Any

from blockpredict.config import NormalizeConfig, VolumeConfig, key_of
from blockpredict.credentials import without_credentials
from blockpredict.outputs.existing import is_same_place
from blockpredict.plan_file import Plan, SourcePlan

_MODEL_SETTINGS = {"args", "input_shape", "context", "step", "overlap", "precision"}
# An output is known by the run's id in it, so it may move. Its chunks are the stored plan's.
_FREE_OUTPUT_SETTINGS = {"path", "chunks"}


def fingerprint(plan: Plan) -> dict[str, Any]:
    """Named values rather than one hash, so that a refusal can say what changed."""
    config = plan.config
    entries = _prefixed("model", config.model.model_dump(include=_MODEL_SETTINGS))
    # Two classes of one file can share their weights, and so their hash. The file may move.
    entries["model.factory"] = config.model.factory and config.model.factory.rpartition(":")[2]
    entries["the hash of the model's weights and source"] = plan.model.digest
    entries["roi (offset and shape in output voxels)"] = [list(plan.begin), list(plan.shape)]
    entries["the number of inputs"] = len(plan.inputs)
    entries["the number of outputs"] = len(plan.outputs)
    for index, (setting, source) in enumerate(zip(config.input, plan.inputs, strict=True)):
        key, how = key_of("input", index, len(plan.inputs)), setting.normalize
        entries |= _source(key, setting, source)
        entries[f"{key}.pad"] = setting.pad
        # Statistics are taken once, so the request counts rather than its result.
        statistical = (
            how.percentiles if isinstance(how, NormalizeConfig) else how == "zscore" and how
        )
        linear = source.normalization
        entries[f"{key}.normalize"] = statistical or {"scale": linear.scale, "shift": linear.shift}
    entries["mask"] = plan.mask and "set"
    if config.mask and plan.mask:
        entries |= _source("mask", config.mask, plan.mask)
    for index, output in enumerate(plan.outputs):
        key = key_of("output", index, len(plan.outputs))
        entries |= _prefixed(key, output.model_dump(exclude=_FREE_OUTPUT_SETTINGS))
    return entries


def changes(stored: Plan, fresh: Plan) -> list[str]:
    old, new = fingerprint(stored), fingerprint(fresh)
    for key in old.keys() & new.keys():
        if re.fullmatch(r"(input|mask)[.\d]*\.path", key) and (
            is_same_place(old[key], new[key])
            or _seen_from_run(old[key], stored) == _seen_from_run(new[key], fresh)
        ):
            del old[key]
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
    found = [
        f"{key} was {_shown(old[key])}, and is now {_shown(new[key])}"
        for key in old
        if key in new and old[key] != new[key]
    ]
    sources = zip([*stored.inputs, stored.mask], [*fresh.inputs, fresh.mask], strict=False)
    for before, after in sources:
        if before and after and _voxels_differ(before, after):
            found.append(f"the voxels of {_shown(after.facts.location)} have changed")
    return found


def _seen_from_run(location: str, plan: Plan) -> str:
    """This stays the same when a job's folder is moved with its input."""
    return os.path.relpath(location, plan.config.run_folder) if location[0] == "/" else location


def _voxels_differ(before: SourcePlan, after: SourcePlan) -> bool:
    """A piece that was or is unreadable says nothing: mending it must not stop a resume."""
    pairs = zip(before.sample, after.sample, strict=False)
    return any(old and new and old != new for old, new in pairs)


def _source(key: str, setting: VolumeConfig, source: SourcePlan) -> dict[str, Any]:
    values = source.facts.identity | setting.model_dump(include={"channels", "time", "axes"})
    # A signed URL is signed anew for a resume.
    return _prefixed(key, {"path": without_credentials(source.facts.location), **values})


def _prefixed(key: str, values: dict[str, Any]) -> dict[str, Any]:
    return {f"{key}.{name}": value for name, value in values.items()}


def _shown(value: Any) -> str:
    return "not set" if value is None else str(without_credentials(value))
