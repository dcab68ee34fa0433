"""Removing secrets from messages and stored attributes."""

import re
from typing import Any

_SECRET_NAME = re.compile(
    r"token|secret|passw|credential|auth(?!ors?$)|(api|access|private)[-_]?key", re.I
)
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(\w://[^?\s]*)\?\S*")


def without_credentials(value: Any, secret: bool = False) -> Any:
    """Return a copy without the login and query of URLs, or text under keys such as `token`."""
    if isinstance(value, dict):
        return {
            key: without_credentials(item, secret or bool(_SECRET_NAME.search(key)))
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [without_credentials(item, secret) for item in value]
    if isinstance(value, str):
        return "(withheld)" if secret else _QUERY.sub(r"\1", _LOGIN.sub("", value))
    return value
