"""The hidden file in which a precomputed output holds the record of its run."""

from typing import Any

RUN_FILE = ".blockpredict.run.json"
RUN_KEY = "blockpredict_run"  # names it in `info`, so that other volumes are not searched for it


def includes(found: Any, own: Any) -> bool:
    """Whether an `info` says all that we wrote. Other tools may have added keys and scales."""
    if isinstance(own, dict):
        return isinstance(found, dict) and all(includes(found.get(k), v) for k, v in own.items())
    if isinstance(own, list):
        is_long_enough = isinstance(found, list) and len(found) >= len(own)
        return is_long_enough and all(map(includes, found, own))
    return bool(found == own)
