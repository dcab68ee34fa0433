"""The config of the job that made an output, from the output's own attributes."""

import os
from pathlib import Path
from typing import Any

from blockpredict import tables
from blockpredict.config import Config, OutputConfig, is_url
from blockpredict.config.fields import without_scheme
from blockpredict.config.loading import load_config
from blockpredict.errors import ConfigError
from blockpredict.jobs.completion_record import read_completion_record, record_beside
from blockpredict.jobs.migrations.attributes import recorded_config
from blockpredict.outputs.existing import LEVEL_NAME


def is_output(location: str) -> bool:
    """Whether a command's argument names an output, and not a config file."""
    return "://" in location or Path(location).is_dir() or tables.output_format(location) != "zarr"


def config_of_output(location: str, overrides: tuple[str, ...] = ()) -> Config:
    """Return the config that an output has recorded, with its paths as they are now."""
    path = without_scheme(location).rstrip("/")
    path = path if is_url(path) else os.path.abspath(path)  # noqa: PTH100 (links stay)
    above, _, name = path.rpartition("/")
    rows = tables.FORMATS.values()
    suffixes = [""] if is_url(path) else sorted({row.blocks_suffix for row in rows})
    stores = [tables.load(row.store) for row in rows if row.store]
    for blocks in [path + end for end in suffixes] + [above] * bool(LEVEL_NAME.fullmatch(name)):
        for record in (store(blocks).record() for store in stores):
            if "config" in record:
                settings = _as_moved(recorded_config(record), record["output"], blocks)
                return load_config(settings, overrides)
    if not is_url(path) and (plan := read_completion_record(record_beside(path))):
        number = next(i for i, output in enumerate(plan.outputs) if output.is_exported)
        settings = plan.config.model_dump(mode="json", exclude={"workers"}, exclude_none=True)
        return load_config(_as_moved(settings, number, path), overrides)
    raise ConfigError(
        f"{location} is neither a config file nor an output of blockpredict. Give the YAML "
        "file, or the output's own folder, such as prediction.zarr/affs."
    )


def _as_moved(settings: dict[str, Any], number: int, blocks: str) -> dict[str, Any]:
    """Return a recorded config, given where the blocks of one of its outputs are now."""
    outputs = [OutputConfig.model_validate({"path": o["path"]}) for o in settings["output"]]
    place = blocks.removesuffix(tables.FORMATS[outputs[number].format].blocks_suffix)
    old, new = _differing_starts(outputs[number].path, place)
    moved = []
    for index, (written, output) in enumerate(zip(settings["output"], outputs, strict=True)):
        row = tables.FORMATS[output.format]
        # An export may lack its blocks, or have only those.
        ends = (row.blocks_suffix, "")
        paths = (_moved(output.path + end, old, new).removesuffix(end) for end in ends)
        path = next((each for each in paths if each != output.path), output.path)
        path = place if index == number else path
        moved.append(_moved(written, old, new) | {"path": (row.scheme or "") + path})
    return {**_moved(settings, old, new), "output": moved}


def _differing_starts(old: str, new: str) -> tuple[str, str]:
    """Return the folder that was moved or copied, and where it is now."""
    before, after = old.split("/"), new.split("/")
    while len(before) > 1 and len(after) > 1 and before[-1] == after[-1]:
        before, after = before[:-1], after[:-1]
    return "/".join(before) + "/", "/".join(after) + "/"


def _moved(value: Any, old: str, new: str) -> Any:
    """Point each path below `old` to `new`, if it has come along."""
    if isinstance(value, dict):
        return {k: item if k == "args" else _moved(item, old, new) for k, item in value.items()}
    if isinstance(value, list):
        return [_moved(item, old, new) for item in value]
    if isinstance(value, str) and value.startswith(old):
        moved = new + value.removeprefix(old)
        top = new + value.removeprefix(old).partition("/")[0].partition(":")[0]
        return moved if os.path.lexists(top) else value
    return value
