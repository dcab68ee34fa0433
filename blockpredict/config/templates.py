"""Putting the values of `for_each` into a config, and the keys at its top into its steps."""

import re
from collections.abc import Collection, Container, Iterator, Mapping
from typing import Any

from blockpredict.errors import ConfigError
from blockpredict.tables import TASKS

PLACEHOLDER = re.compile(r"\{([^\W\d]\w*)(?::([^{}]*))?\}")  # {name}, or {name:03d}
KEYS_OF_MANY_JOBS = {
    "for_each": 'Repeats the job, with each value in place of "{name}": `{name: [a, b]}`, or '
    "`{name: found}` for all whose input exists. A list of mappings gives just those combinations. "
    "Without this key, braces are ordinary characters.",
    "steps": "A chain of jobs, by name. The keys at the top are defaults for every step.",
}
_VOLUMES = ("input", "output", "mask")
VolumeKey = tuple[str, int]  # `input` or `mask`, and the place in its list


def names_in(settings: Mapping[str, Any], known: Collection[str], where: str = "") -> set[str]:
    """Return the `for_each` names that a job's settings use. Refuses any other name."""
    used = set()
    for key, value in _leaves({k: v for k, v in settings.items() if k != "workers"}, where):
        if value is None and (name := key.rpartition(".")[2]) in known and "." in key:
            raise ConfigError(
                f"{key.rpartition('.')[0]} is {{{name}}} without quotes, which YAML takes for a "
                f'mapping. Write "{{{name}}}".'
            )
        for match in PLACEHOLDER.finditer(value) if isinstance(value, str) else ():
            if match[1] not in known:
                raise ConfigError(
                    f"{key} has {match[0]}, but for_each has no name `{match[1]}`. "
                    f"Its names are: {', '.join(known)}."
                )
            used.add(match[1])
    return used


def filled(settings: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a job's settings with its values put in. `workers` is left as it is."""
    return {k: v if k == "workers" else fill(v, values) for k, v in settings.items()}


def fill(template: Any, values: Mapping[str, Any]) -> Any:
    """Put values into each string. One that is "{name}" alone takes the value with its type."""
    if isinstance(template, Mapping):
        return {key: fill(item, values) for key, item in template.items()}
    if isinstance(template, list | tuple):
        return [fill(item, values) for item in template]
    if not isinstance(template, str):
        return template
    whole = PLACEHOLDER.fullmatch(template)
    if whole and whole[2] is None and whole[1] in values:
        return values[whole[1]]
    return PLACEHOLDER.sub(lambda match: as_text(match, values), template)


def as_text(placeholder: re.Match[str], values: Mapping[str, Any]) -> str:
    """Return what a placeholder stands for inside a longer string."""
    if placeholder[1] not in values:
        return placeholder[0]
    value = values[placeholder[1]]
    try:
        if not isinstance(value, str | int | float):
            raise ValueError("only text and numbers can be part of a string")
        return format(value, placeholder[2] or "")
    except ValueError as error:
        raise ConfigError(
            f"{value!r:.60} can't be put into {placeholder[0]} of {placeholder.string!r}: {error}."
        ) from error


def with_defaults(
    step: Mapping[str, Any], defaults: Mapping[str, Any], outputs: Container[VolumeKey] = ()
) -> dict[str, Any]:
    """Return a step's settings. Within a section, each of its keys replaces that at the top.

    `outputs` are those of its volumes that other steps write. They take no keys from the top.
    """
    other_tasks = TASKS.keys() - step.keys() if TASKS.keys() & step.keys() else ()
    merged = {**{k: v for k, v in defaults.items() if k not in other_tasks}, **step}
    for key in (step.keys() & defaults.keys()) - {"roi"}:
        default, own = defaults[key], step[key]
        if not isinstance(default, Mapping):
            continue
        is_list = isinstance(own, list | tuple) and key in _VOLUMES
        items = [
            item if (key, index) in outputs else _merged(key, default, item)
            for index, item in enumerate(own if is_list else [own])
        ]
        merged[key] = items if is_list else items[0]
    return merged


def open_to_raw_keys(step: Mapping[str, Any], defaults: Mapping[str, Any]) -> set[VolumeKey]:
    """Return the volumes that a step names itself, where keys at the top describe raw data."""
    found: set[VolumeKey] = set()
    for key in ("input", "mask"):
        default, own = defaults.get(key), step.get(key)
        keys = default.keys() if isinstance(default, Mapping) else set()
        # A mask's keys at the top describe its file, if there is one, and else every step's mask.
        if keys - {"path"} and (key == "input" or keys & {"path", "factory"}):
            items = own if isinstance(own, list | tuple) else [own]
            found |= {(key, index) for index, item in enumerate(items) if first_path(item)}
    return found


def first_path(section: Any) -> str | None:
    """Return the first path of an `input` or `output` section that is not validated yet."""
    if isinstance(section, list | tuple):
        return first_path(section[0]) if section else None
    if isinstance(section, Mapping):
        return first_path(section.get("path"))
    return None if section is None else str(section)


def _merged(key: str, default: Mapping[str, Any], own: Any) -> Any:
    own = {"path": own} if key in _VOLUMES and isinstance(own, str) else own
    return {**default, **own} if isinstance(own, Mapping) else own


def _leaves(node: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(node, Mapping | list | tuple):
        for name, item in node.items() if isinstance(node, Mapping) else enumerate(node):
            # Only a mapping of one empty key looks like an unquoted placeholder.
            if item is not None or len(node) == 1:
                yield from _leaves(item, f"{key}.{name}".lstrip("."))
    else:
        yield key, node
