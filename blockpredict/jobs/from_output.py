"""The config of the job that made an output, from the output's own attributes."""

import os
from typing import Any

from blockpredict.config import Config, is_url
from blockpredict.config.loading import load_config
from blockpredict.errors import ConfigError
from blockpredict.outputs.existing import Existing, read_metadata


def config_of_output(location: str, overrides: tuple[str, ...] = ()) -> Config:
    """Return the config that an output has recorded, with its paths as they are now."""
    path = location.rstrip("/") if is_url(location) else os.path.abspath(location)  # noqa: PTH100
    record = Existing("array", read_metadata(path)).record
    if "level_of" in record:
        path = path.rpartition("/")[0]
        record = Existing("array", read_metadata(path)).record
    if "config" not in record:
        raise ConfigError(
            f"{location} is neither a config file nor an output of blockpredict. Give the YAML "
            "file, or the output's own folder, such as prediction.zarr/affs."
        )
    settings = record["config"]
    old, new = _differing_starts(settings["output"][record["output"]]["path"], path)
    outputs = [o | {"path": _moved(o["path"], old, new)} for o in settings["output"]]
    outputs[record["output"]]["path"] = path
    return load_config(_moved(settings, old, new) | {"output": outputs}, overrides)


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
