"""Keeping secrets out of what others can read."""

import re
from typing import Any

_SECRET_NAME = re.compile(r"token|secret|passw|credential|auth|(api|access|private)_?key", re.I)


def without_credentials(value: Any) -> Any:
    """Drops the user, password and query of URLs, and text under names such as `token`."""
    if isinstance(value, dict):
        return {
            key: "(withheld)"
            if isinstance(item, str) and _SECRET_NAME.search(key)
            else without_credentials(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [without_credentials(item) for item in value]
    if isinstance(value, str):
        return re.sub(r"^(\w+://)(?:[^/]*@)?([^?]*).*", r"\1\2", value)
    return value
