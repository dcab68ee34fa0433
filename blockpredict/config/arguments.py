"""The paths that a factory's `args` may name."""

import os
from collections.abc import Iterator
from typing import Any

from blockpredict.storage.locations import is_url


def texts_in(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield each text in nested arguments, after the key that it is under."""
    if isinstance(value, dict):
        for name in sorted(value):
            yield from texts_in(value[name], name)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from texts_in(item, key)
    elif isinstance(value, str) and value and "\0" not in value:
        yield key, value


def as_location(text: str, workdir: str | None = None) -> str:
    """Return the URL or the absolute path that a text is, if a factory opens it."""
    local = text.removeprefix("file://")
    if is_url(local):
        return local.rstrip("/")
    return os.path.realpath(os.path.join(workdir or "", os.path.expanduser(local)))  # noqa: PTH111, PTH118 (Path's raise on odd text)
