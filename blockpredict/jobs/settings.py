"""What must stay the same for a run to resume."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from blockpredict.config import Config, NormalizeConfig, key_of
from blockpredict.config.credentials import without_credentials
from blockpredict.outputs.existing import is_same_place
from blockpredict.plans import OutputPlan, Plan, SourcePlan
from blockpredict.stages import stages_of

# A key that is in neither table must keep its value, so a new key is covered from the start.
# These can't change a voxel. An output is known by the run's id in it, so it may move.
FREE_KEYS = {
    "workers",
    "run_dir",
    "output.table",
    "segment.reuse",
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
    "model.neighborhood",
    "output.neighborhood",
    *(f"model.{name}" for name in ("file", "factory", "weights", "folds", "activation")),
    "model.vectors",
    *(f"input.{name}" for name in (*_PLACEMENT, "normalize")),
    *(f"mask.{name}" for name in _PLACEMENT),
    *(f"output.{name}" for name in OutputPlan.model_fields),
}


def fingerprint(plan: Plan) -> dict[str, Any]:
    """Return what must not change, as named values, so that a refusal can say which did."""
    config = plan.config
    entries = {"the kind of job": "segment" if config.segment else "model", **_settings(config)}
    for stage in stages_of(plan):
        entries |= stage.fingerprint()
    entries["roi (offset and shape in output voxels)"] = [list(plan.begin), list(plan.shape)]
    entries["model.vectors"] = config.model.vectors or None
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
        entries |= _prefixed(key, output.model_dump(exclude={"path", "chunks"}))
        entries[f"{key}.neighborhood"] = plan.neighborhood_of(output)
    return entries


def _settings(config: Config) -> dict[str, Any]:
    """Every key that is compared as it is written, named as `--set` spells it."""
    entries: dict[str, Any] = {}
    skipped = FREE_KEYS | RESOLVED_KEYS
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


def changes(stored: Plan, fresh: Plan) -> list[str]:
    """Describe each difference that keeps `stored` from resuming as `fresh`."""
    old, new = fingerprint(stored), fingerprint(fresh)
    for key in old.keys() & new.keys():
        if re.fullmatch(r"(input|mask)[.\d]*\.path", key) and (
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
    found = [
        f"{key} was {_shown(old[key])}, and is now {_shown(new[key])}"
        for key in old
        if key in new and old[key] != new[key]
    ]
    sources = zip([*stored.inputs, stored.mask], [*fresh.inputs, fresh.mask], strict=False)
    for before, after in sources:
        if before and after and _is_read_differently(before, after):
            found.append(
                f"{_shown(after.facts.location)} has the same bytes where it was sampled. If an "
                "earlier release began this run, it may have misread the file: use --overwrite"
            )
        if before and after and _voxels_differ(before, after):
            found.append(f"the voxels of {_shown(after.facts.location)} have changed")
    return found + _changed_time_points(stored, fresh)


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
            facts = source.facts.as_given
            is_same = {
                "time": now.time == 0,
                "gaps": now.gaps == "ignore",
                "axes": facts.axes_as_guessed,
                "channels": now.channels == tuple(range(facts.channels)),  # their count is compared
            }
            yield from (f"{key}.{n}" for n in is_same if is_same[n] and getattr(was, n) is None)


def _changed_time_points(stored: Plan, fresh: Plan) -> list[str]:
    return [
        f"the voxels of {_shown(source.facts.location)} have changed at time {time}"
        for was, now in zip(stored.time_points, fresh.time_points, strict=False)
        for source, time, old, new in zip(
            fresh.inputs, now.times, was.samples, now.samples, strict=False
        )
        if was.times == now.times and _samples_differ(old, new)
    ]


def _seen_from_run(location: str, plan: Plan) -> str:
    """Return a path from the run folder, which stays the same if both are moved together."""
    return os.path.relpath(location, plan.config.run_folder) if location[0] == "/" else location


def _is_read_differently(before: SourcePlan, after: SourcePlan) -> bool:
    """Whether the same bytes now have another type, or a placement that they lacked."""
    origins = after.facts.origins
    return not _voxels_differ(before, after) and any(
        getattr(before.facts, name) != getattr(after.facts, name)
        and (name == "dtype" or before.facts.origins[name] == "default" != origins[name])
        and not origins.get(name, "").endswith(f".{name}")
        for name in ("dtype", "voxel_size", "offset", "units")
    )


def _voxels_differ(before: SourcePlan, after: SourcePlan) -> bool:
    return _samples_differ(before.sample, after.sample) or _samples_differ(
        before.roi_sample, after.roi_sample
    )


def _samples_differ(before: Sequence[str | None], after: Sequence[str | None]) -> bool:
    """Compare two samples. An unreadable piece is skipped, so that fixing it allows a resume."""
    return any(old and new and old != new for old, new in zip(before, after, strict=False))


def _source(key: str, source: SourcePlan) -> dict[str, Any]:
    values = source.facts.identity
    del values["channels"]  # their number; the key of that name says which
    values["channel count"] = source.facts.channels
    values["order of sections"] = (
        "by position" if "by position" in source.facts.as_read.format else "by name"
    )
    # A signed URL is signed again for a resume.
    return _prefixed(key, {"path": without_credentials(source.facts.location), **values})


def _prefixed(key: str, values: dict[str, Any]) -> dict[str, Any]:
    return {f"{key}.{name}": value for name, value in values.items()}


def _shown(value: Any) -> str:
    return "not set" if value is None else str(without_credentials(value))
