"""The `blockpredict` attribute: which run made an output, from what, and whether it is whole."""

import re
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from blockpredict.plan_file import OutputPlan, Plan

ATTRIBUTE = "blockpredict"
_SECRET_NAME = re.compile(r"token|secret|passw|credential|auth|(api|access|private)_?key", re.I)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def without_credentials(value: Any) -> Any:
    """Drops the user, password and query of URLs, and text under names such as `token`."""
    if isinstance(value, dict):
        return {
            key: "(withheld)" if isinstance(item, str) and _SECRET_NAME.search(key) else without_credentials(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [without_credentials(item) for item in value]
    if isinstance(value, str):
        return re.sub(r"^(\w+://)(?:[^/]*@)?([^?]*).*", r"\1\2", value)
    return value


def provenance(plan: Plan, output: OutputPlan) -> dict[str, Any]:
    # `workers` is left out: its shell lines may export secrets.
    config = plan.config.model_dump(mode="json", exclude={"workers"}, exclude_none=True)
    record: dict[str, Any] = without_credentials(
        {
            "run_id": plan.run_id,
            "complete": False,
            "started": plan.created,
            "finished": None,
            "range": output.range,
            "exact": not plan.model.inexact,
            "precision": plan.config.model.precision,
            "weights_hash": f"xxh3-128:{plan.model.digest}",
            "inputs": [
                {"path": source.facts.location, **source.facts.identity}
                | {"normalization": source.normalization.model_dump()}
                for source in plan.inputs
            ],
            "versions": {name: version(name) for name in ("blockpredict", "torch", "tensorstore")},
            "config": config,
        }
    )
    return record
