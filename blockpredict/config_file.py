"""Reading a config as people type it, and saying on which line it is wrong."""

import copy
import difflib
import os
import typing
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from blockpredict.config import Config
from blockpredict.errors import ConfigError

ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str]
Keys = tuple[str | int, ...]

MOST_BYTES = 1_000_000
_MOST_VALUES = 100_000
_MOST_DEPTH = 32
_MOST_FAULTS_SHOWN = 6


def load_config(source: ConfigLike, overrides: Sequence[str] = ()) -> Config:
    """`overrides` are `key.path=value`, as `--set` takes them."""
    if isinstance(source, Config):
        return source
    if isinstance(source, Mapping):
        return _validate(copy.deepcopy(dict(source)), overrides, None, None)
    path = Path(os.path.expanduser(source)).absolute()  # noqa: PTH111
    try:
        with path.open("rb") as file:
            text = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Can't read the config {path}: {error.strerror}.") from error
    if len(text) > MOST_BYTES:
        raise ConfigError(f"{path} is over 1 MB, so it is not a config. Give the YAML file.")
    data, root = _parse(text, str(path))
    if not isinstance(data, dict):
        raise ConfigError(f"{path} must be a mapping with the keys model, input and output.")
    return _validate(data, overrides, path, root)


def _parse(text: bytes | str, name: str) -> tuple[Any, Node | None]:
    yaml = YAML(typ="safe", pure=True)
    try:
        with warnings.catch_warnings(action="ignore"):
            root = yaml.compose(text)
            if root is None:
                return None, None
            # Aliases are still shared here, so one that multiplies has cost nothing yet.
            for count, _ in enumerate(_walk(root, 0)):
                if count > _MOST_VALUES:
                    raise RecursionError
            return yaml.constructor.construct_document(root), root
    except RecursionError:
        raise ConfigError(
            f"{name} is nested or expands without bound. Write its values out, without aliases."
        ) from None
    except MarkedYAMLError as error:
        mark = error.problem_mark
        problem = " ".join(filter(None, [error.context, error.problem]))
        advice = " Indent with spaces." if "'\\t'" in problem else ""
        raise ConfigError(f"{name}, line {mark.line + 1}: {problem}.{advice}") from None
    except (YAMLError, ValueError, TypeError) as error:
        raise ConfigError(f"{name} is not YAML in UTF-8: {error}") from None


def _walk(node: Node, depth: int) -> Iterator[Node]:
    if depth > _MOST_DEPTH:
        raise RecursionError
    yield node
    if not isinstance(node, ScalarNode):
        for child in node.value:
            for part in child if isinstance(child, tuple) else [child]:
                yield from _walk(part, depth + 1)


def _apply(data: dict[str, Any], override: str) -> None:
    dotted, equals, text = override.partition("=")
    keys = dotted.strip().split(".")
    if not equals or not all(keys):
        raise ConfigError(f"--set {override}: write it as key.path=value, e.g. workers.count=4.")
    # A path stays as typed, though it may hold `#` or `: `.
    is_path = keys[-1] in ("path", "file", "factory", "run_dir", "input", "output", "weights")
    plain = is_path and text != "null" and not text.startswith(("[", "{", '"', "'"))
    value = text if plain else _parse(text, f"--set {dotted}")[0]
    _assign(data, keys, value, dotted)


def _assign(node: Any, keys: list[str], value: Any, dotted: str) -> Any:
    if not keys:
        return value
    key, rest = keys[0], keys[1:]
    if isinstance(node, list | tuple) and not key.isdecimal() and len(node) == 1:
        node = node[0]
    if isinstance(node, list | tuple) or key.isdecimal():
        items = list(node) if isinstance(node, list | tuple) else [node]
        if not key.isdecimal() or int(key) >= len(items):
            raise ConfigError(
                f"--set {dotted}: `{key}` must be a position in a list of {len(items)}, "
                "counted from 0, as in output.0.dtype."
            )
        items[int(key)] = _assign(copy.copy(items[int(key)]), rest, value, dotted)
        return items
    if not isinstance(node, dict):
        is_short_form = (
            isinstance(node, str | os.PathLike)
            and "normalize" not in dotted.split(".")[: -len(keys)]
        )
        node = {"path": node} if is_short_form else {}
    node[key] = _assign(copy.copy(node.get(key)), rest, value, dotted)
    return node


def _validate(
    data: dict[str, Any], overrides: Sequence[str], path: Path | None, root: Node | None
) -> Config:
    for override in overrides:
        _apply(data, override)
    try:
        return Config.model_validate(data, context={"folder": path and path.parent})
    except ValidationError as error:
        faults = _explain(error, data)
    lines = []
    for keys, message in list(faults.items())[:_MOST_FAULTS_SHOWN]:
        dotted = ".".join(map(str, keys))
        if any(f"{o.partition('=')[0]}.".startswith(f"{dotted}.") for o in overrides):
            lines.append(f"--set: {message}")
        else:
            lines.append(f"{path}, line {_line_of(root, keys)}: {message}" if path else message)
    raise ConfigError("\n".join(lines))


def _explain(error: ValidationError, data: Any) -> dict[Keys, str]:
    faults: dict[Keys, str] = {}
    # A misspelt key also shows as a missing one, so it comes first.
    for fault in sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden"):
        kind, value = fault["type"], fault["input"]
        keys, known = _locate(fault["loc"], data)
        dotted = ".".join(map(str, keys)) or "the config"
        if any(other[: len(keys)] == keys for other in faults):
            continue  # follows from a fault inside it, or is another branch of a union
        if kind == "extra_forbidden":
            message = f"unknown key `{dotted}`. {_suggest(str(keys[-1]), known)}"
        elif kind == "missing" and isinstance(keys[-1], str):
            advice = (
                " Add `units: voxels` or `units: world`." if keys[-1] == "units" else " Add it."
            )
            message = f"{dotted} is missing.{advice}"
        elif keys and keys[-1] == "normalize" and not isinstance(value, dict):
            message = (
                f"{dotted} is {value!r}. It takes zscore, none, {{from: [0, 255], to: [0, 1]}}, "
                "{mean: 128, std: 33} or {percentiles: [1, 99.8]}."
            )
        elif kind == "value_error":
            shown = "" if isinstance(value, dict) else f" ({value!r:.80})"
            message = f"{dotted}{shown} {fault['ctx']['error']}."
        else:
            message = f"{dotted} is {value!r:.80}. It {_in_plain_words(kind, fault['msg'])}."
        faults[keys] = message
    return faults


def _in_plain_words(kind: str, message: str) -> str:
    if kind == "string_type":
        return "should be text: put it in quotes"
    if kind in ("tuple_type", "missing"):
        return "should be a full list, such as [1, 2]"
    if kind in ("model_type", "dict_type"):
        return "should be a mapping of keys to values"
    return message.partition(" ")[2].replace(" after validation", "")


def _locate(location: Keys, data: Any) -> tuple[Keys, list[str]]:
    """The keys as the user wrote them, and the keys that are allowed beside the last."""
    keys: list[str | int] = []
    section: type[BaseModel] | None = Config
    known: list[str] = []
    for position, key in enumerate(location):
        fields = _fields(section)
        if isinstance(key, int):
            if isinstance(data, list | tuple) and key < len(data):
                keys.append(key)
                data = data[key]
        elif key in fields or (
            position == len(location) - 1 and isinstance(data, dict) and key in data
        ):  # anything else names a branch of a union
            keys.append(key)
            known, section = list(fields), fields.get(key)
            data = data.get(key) if isinstance(data, dict) else None
    return tuple(keys), known


def _fields(section: type[BaseModel] | None) -> dict[str, type[BaseModel] | None]:
    fields = section.model_fields if section else {}
    return {field.alias or name: _section_in(field.annotation) for name, field in fields.items()}


def _section_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_in, typing.get_args(annotation))), None)


def config_keys(section: type[BaseModel] = Config, prefix: str = "") -> Iterator[str]:
    """Every key of the schema, dotted."""
    for name, inner in _fields(section).items():
        yield prefix + name
        if inner:
            yield from config_keys(inner, f"{prefix}{name}.")


def _suggest(key: str, known: list[str]) -> str:
    elsewhere = [dotted for dotted in config_keys() if dotted.endswith(f".{key}")]
    if near := difflib.get_close_matches(key.lower(), known, n=1) or elsewhere:
        return f"Did you mean `{near[0]}`?"
    return f"The keys here are: {', '.join(known)}."


def _line_of(node: Node | None, keys: Keys) -> int:
    line = 0
    for key in keys:
        if isinstance(node, SequenceNode) and isinstance(key, int) and key < len(node.value):
            node = node.value[key]
            line = node.start_mark.line
        elif isinstance(node, MappingNode):
            name, node = next(((k, v) for k, v in node.value if k.value == key), (None, None))
            line = name.start_mark.line if name else line
    return line + 1
