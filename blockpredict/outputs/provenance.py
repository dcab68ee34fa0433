"""The `blockpredict` attribute: which run made an output, from what, and if it is complete."""

import functools
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from blockpredict.config.credentials import without_credentials
from blockpredict.plans import OutputPlan, Plan

ATTRIBUTE = "blockpredict"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def level_record(plan: Plan, output: OutputPlan, level: int) -> dict[str, Any]:
    """Build the attribute that tells an OME-Zarr level from an array put in its place."""
    return {"level_of": plan.run_id, "output": plan.outputs.index(output), "level": level}


def raw_grid(plan: Plan) -> dict[str, Any]:
    """Describe the grid of the raw data, by which later jobs place volumes with no origin."""
    first = plan.inputs[0].info.as_given
    return (first.raw_grid or first.grid).model_dump(mode="json")


def raw_header(plan: Plan) -> dict[str, Any]:
    """Return the entry by which later jobs get the raw data's header, if it has one."""
    return {"header": plan.base.header.model_dump(mode="json")} if plan.base.header else {}


@functools.cache  # finding them takes longer than creating a small output
def _versions() -> dict[str, str]:
    return {name: version(name) for name in ("blockpredict", "torch", "tensorstore")}


def provenance(plan: Plan, output: OutputPlan) -> dict[str, Any]:
    """Build the `blockpredict` attribute of a new output, without credentials."""
    # `workers` is left out: its shell lines may export secrets.
    config = plan.config.model_dump(mode="json", exclude={"workers"}, exclude_none=True)
    record: dict[str, Any] = without_credentials(
        {
            "run_id": plan.run_id,
            "output": plan.outputs.index(output),
            "complete": False,
            "started": plan.created,
            "finished": None,
            "range": output.range,
            "raw_grid": raw_grid(plan),
            **raw_header(plan),
            "exact": not plan.why_inexact,
            "recipe": plan.recipe,
            **plan.provenance(),
            "inputs": [
                {"path": source.info.location, **source.info.identity}
                | {"normalization": source.normalization.model_dump()}
                for source in plan.inputs
            ],
            "versions": _versions(),
            "config": config,
        }
    )
    return record
