"""Loading and validating a config, with errors that name the line or the override."""

import copy
import difflib
import os
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from ruamel.yaml.nodes import Node

from blockpredict import tables
from blockpredict.config import Config, Section
from blockpredict.config.yaml_text import Keys, line_of, parse_yaml
from blockpredict.errors import ConfigError

ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str]

MOST_BYTES = 1_000_000
_MAX_ERRORS_SHOWN = 6
# `--set` takes these as typed, though they may hold `#` or `: `, or look like a number.
_TEXT_KEYS = re.compile(
    r"run_dir|(input|output|mask)(\.path|\.factory)?|model\.(file|factory|weights)"
    r"|segment\.(reuse|factory)|workers\.(queue|account|host|setup|prefix|extra_args)"
)


@dataclass(frozen=True)
class ConfigText:
    """A config that is read, with `--set` applied, but not validated."""

    data: dict[str, Any]
    written: dict[str, Any]  # without the overrides
    overrides: Sequence[str] = ()
    path: Path | None = None
    root: Node | None = None  # has the line of each key

    @property
    def folder(self) -> Path:
        """Where relative paths start."""
        return self.path.parent if self.path else Path.cwd()

    def validate(self) -> Config:
        """Return the config of one job. Each error names its line in the file, or `--set`."""
        faults = self._faults(self.data)
        if isinstance(faults, Config):
            return faults
        # Blame the file if it has the error without overrides, and none replaced that value.
        as_written = self._faults(self.written)
        in_file = set() if isinstance(as_written, Config) else set(map(_comparable, as_written))
        lines = [
            self._placed(keys, message, _comparable(keys) in in_file)
            for keys, message in list(faults.items())[:_MAX_ERRORS_SHOWN]
        ]
        raise ConfigError("\n".join(lines))

    def validate_job(self, settings: dict[str, Any], step: str | None, name: str) -> Config:
        """Return the config of one of several jobs, from its own settings."""
        faults = self._faults(settings)
        if isinstance(faults, Config):
            return faults
        lines = []
        for keys, message in list(faults.items())[:_MAX_ERRORS_SHOWN]:
            own = ("steps", step or "", *keys)
            is_default = not step or _depth(self.data, keys) > _depth(self.data, own) - 2
            lines.append(self._placed(keys if is_default else own, f"for {name}, {message}"))
        raise ConfigError("\n".join(lines))

    def _faults(self, data: dict[str, Any]) -> Config | dict[Keys, str]:
        try:
            return Config.model_validate(data, context={"folder": self.path and self.path.parent})
        except ValidationError as error:
            return _explain(error, data)

    def _placed(self, keys: Keys, message: str, is_in_file: bool = True) -> str:
        replaced = (_comparable(o.partition("=")[0].strip().split(".")) for o in self.overrides)
        if not is_in_file or _comparable(keys).startswith(tuple(replaced)):
            return f"--set: {message}"
        return f"{self.path}, line {line_of(self.root, keys)}: {message}" if self.path else message


def load_config(source: ConfigLike, overrides: Sequence[str] = ()) -> Config:
    """Load and validate the config of one job, from a file, a mapping or a `Config`.

    `overrides` are `key.path=value`, as `--set` takes them.
    """
    if isinstance(source, Config) and not overrides:
        return source
    return read_config(source, overrides).validate()


def read_config(source: ConfigLike, overrides: Sequence[str] = ()) -> ConfigText:
    """Read a config and apply the overrides."""
    path, root = None, None
    if isinstance(source, Config):
        written = source.model_dump(exclude_unset=True)
    elif isinstance(source, Mapping):
        written = copy.deepcopy(dict(source))
    else:
        path = Path(os.path.expanduser(source)).absolute()  # noqa: PTH111
        written, root = _read_file(path)
    data = dict(written)
    for override in overrides:
        _apply_override(data, override)
    return ConfigText(data, written, overrides, path, root)


def _read_file(path: Path) -> tuple[dict[str, Any], Node | None]:
    try:
        with path.open("rb") as file:
            text = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Can't read the config {path}: {error.strerror}.") from error
    if len(text) > MOST_BYTES:
        raise ConfigError(f"{path} is over 1 MB, so it is not a config. Give the YAML file.")
    data, root = parse_yaml(text, str(path))
    if not isinstance(data, dict):
        raise ConfigError(f"{path} must be a mapping with the keys model, input and output.")
    return data, root


def _depth(data: Any, keys: Keys) -> int:
    """Return how many of the keys lead to something."""
    for depth, key in enumerate(keys):
        try:
            data = data[key]
        except (LookupError, TypeError):
            return depth
    return len(keys)


def _apply_override(data: dict[str, Any], override: str) -> None:
    """Apply one `key.path=value` override to `data`, in place."""
    dotted, equals, text = override.partition("=")
    keys = dotted.strip().split(".")
    if not equals or not all(keys) or not text.strip():
        raise ConfigError(
            f"--set {override}: write it as key.path=value, e.g. workers.count=4. "
            "The value `null` removes a key."
        )
    step = keys[:2] if keys[0] == "steps" and len(keys) > 2 else []
    name = ".".join(key for key in keys[len(step) :] if not key.isdecimal())
    is_extra = name in (f"output.{key}" for key in tables.EXTRA_STAGES)
    is_text = _TEXT_KEYS.fullmatch(name) or (is_extra and text.lower() not in ("true", "false"))
    as_typed = is_text and text != "null" and text[0] not in "[{\"'"
    value = text if as_typed else parse_yaml(text, f"--set {dotted}")[0]
    if step:
        steps = data.get("steps")
        if not (isinstance(steps, dict) and isinstance(steps.get(step[1]), dict)):
            raise ConfigError(f"--set {dotted}: the config has no step `{step[1]}`.")
        data["steps"] = steps | {step[1]: dict(steps[step[1]])}
        data = data["steps"][step[1]]
    _assign(data, [], keys[len(step) :], value)


def _assign(node: Any, passed: list[str], keys: list[str], value: Any) -> Any:
    """Set the value at `keys` below `node`, and return the node. `passed` is the path so far."""
    if not keys:
        return value
    key, rest = keys[0], keys[1:]
    if passed[-1:] == ["replace_sections"] and key.isdecimal() and isinstance(node, dict | None):
        others = {z: other for z, other in (node or {}).items() if str(z) != key}
        return others if value is None else others | {int(key): value}
    if isinstance(node, list | tuple) and not key.isdecimal() and len(node) == 1:
        node = node[0]
    if isinstance(node, list | tuple) or (passed and key.isdecimal()):
        items = list(node) if isinstance(node, list | tuple) else [node]
        if not key.isdecimal() or int(key) >= len(items):
            raise ConfigError(
                f"--set {'.'.join(passed + keys)}: `{key}` must be a position in a list of "
                f"{len(items)}, counted from 0, as in output.0.dtype."
            )
        items[int(key)] = _assign(copy.copy(items[int(key)]), [*passed, key], rest, value)
        return items
    if not isinstance(node, dict):
        names = [key for key in passed[1:] if not key.isdecimal()]
        is_path = passed[0] in ("input", "output", "mask") and (
            not names or (names[0] in tables.EXTRA_STAGES and isinstance(node, str))
        )
        node = {"path": node} if is_path and node is not None else {}
    is_argument = passed[1:2] == ["args"] and passed[0] in tables.TASKS  # it may take None
    if value is None and not rest and key in node and not is_argument:
        del node[key]
    else:
        node[key] = _assign(copy.copy(node.get(key)), [*passed, key], rest, value)
    return node


def _comparable(keys: Sequence[str | int]) -> str:
    """Join keys so that an outer one is a prefix. The first of a list needs no number."""
    return "".join(f"{key}." for key in keys if str(key) != "0")


def _explain(error: ValidationError, data: Any) -> dict[Keys, str]:
    """Turn pydantic's errors into one plain message for each key."""
    faults: dict[Keys, str] = {}
    # A misspelt key also shows as a missing one, so it comes first.
    for fault in sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden"):
        kind, value = fault["type"], fault["input"]
        keys, known = _locate(fault["loc"], data)
        dotted = ".".join(map(str, keys)) or "the config"
        if any(other[: len(keys)] == keys for other in faults):
            continue  # follows from a fault inside it, or is another branch of a union
        if kind in ("extra_forbidden", "invalid_key"):
            message = f"unknown key `{dotted}`. {_suggest(str(keys[-1]), known)}"
        elif kind == "missing" and isinstance(fault["loc"][-1], str):
            advice = (
                " Add `units: voxels` or `units: world`." if keys[-1] == "units" else " Add it."
            )
            message = f"{dotted} is missing.{advice}"
        elif value is None:
            message = f"{dotted} has no value. Give it one, or remove it."
        elif keys and keys[-1] == "normalize" and not isinstance(value, dict):
            message = (
                f"{dotted} is {value!r}. It takes zscore, none, {{from: [0, 255], to: [0, 1]}}, "
                "{mean: 128, std: 33} or {percentiles: [1, 99.8]}."
            )
        elif kind == "value_error":
            shown = "" if _holds_sections(value) else f" ({value!r:.80})"
            message = f"{dotted}{shown} {fault['ctx']['error']}."
        else:
            message = f"{dotted} is {value!r:.80}. It {_in_plain_words(kind, fault['msg'])}."
        faults[keys] = message
    return faults


def _holds_sections(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(item, dict) for item in items)


def _in_plain_words(kind: str, message: str) -> str:
    if kind == "string_type":
        return "should be text: put it in quotes"
    if kind == "tuple_type":
        return "should be a list, in square brackets and with commas"
    if kind == "missing":
        return "should have two numbers, such as [0, 1]"
    if kind in ("int_parsing", "int_type", "int_from_float"):
        return "should be a whole number"
    if kind in ("float_parsing", "float_type"):
        return "should be a number, such as 4.6, with no unit"
    if kind in ("model_type", "dict_type"):
        return "should be a mapping of keys to values"
    return message.partition(" ")[2].replace(" after validation", "")


def _locate(location: Keys, data: Any) -> tuple[Keys, list[str]]:
    """Return an error's keys as the user wrote them, and the keys allowed beside the last."""
    keys: list[str | int] = []
    section: type[Section] | None = Config
    known: list[str] = []
    is_name = False  # whether the user chose the next key
    for position, key in enumerate(location):
        fields = _fields(section)
        is_stray = position == len(location) - 1 and isinstance(data, dict) and key in data
        if isinstance(key, int) and isinstance(data, list | tuple) and key < len(data):
            keys.append(key)
            data = data[key]
        elif is_name:
            keys.append(key)
            is_name, data = False, data.get(key) if isinstance(data, dict) else None
        elif key in fields or is_stray:  # anything else names a branch of a union
            keys.append(key)
            own = section.all_fields().get(str(key)) if section else None
            is_name = own is not None and _has_named_sections(own)
            known, section = list(fields), fields.get(str(key))
            data = data.get(key) if isinstance(data, dict) else None
    return tuple(keys), known


def _fields(section: type[Section] | None) -> dict[str, type[Section] | None]:
    fields = section.all_fields() if section else {}
    return {field.alias or name: _section_in(field.annotation) for name, field in fields.items()}


def _has_named_sections(field: FieldInfo) -> bool:
    return typing.get_origin(field.annotation) is dict and bool(_section_in(field.annotation))


def _section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, typing.get_args(annotation))), None)


def config_fields(
    section: type[Section] = Config, prefix: str = ""
) -> Iterator[tuple[str, FieldInfo]]:
    """Yield every key of the schema in dotted form, with its field."""
    for name, field in section.all_fields().items():
        dotted = prefix + (field.alias or name)
        yield dotted, field
        if (inner := _section_in(field.annotation)) and not _has_named_sections(field):
            yield from config_fields(inner, f"{dotted}.")


def _suggest(key: str, known: list[str]) -> str:
    if ":" in key or "=" in key:
        return "Write `key: value`, with a space after the colon."
    if not key.isprintable():
        return f"It holds an invisible character ({key!a}): type the line again."
    of_many = ["for_each", "steps"] if "run_dir" in known else []
    elsewhere = [dotted for dotted, _ in config_fields() if dotted.endswith(f".{key}")]
    if near := difflib.get_close_matches(key.lower(), known + of_many, n=1) or elsewhere:
        return f"Did you mean `{near[0]}`?"
    return f"The keys here are: {', '.join(known)}."
