"""The `blockpredict` attribute of outputs that earlier releases wrote."""

from typing import Any

_BLOCKS = ".blockpredict"


def recorded_config(record: dict[str, Any]) -> dict[str, Any]:
    """Return the config in an output's attribute, as it would be written today."""
    config: dict[str, Any] = record["config"]
    if "recipe" in record:  # since version 3
        return config
    outputs = [output | {"path": output_path(output["path"])} for output in config["output"]]
    return config | {"output": outputs}


def output_path(stored: str) -> str:
    """Return the path that the user wrote. Version 2 stored that of an export's blocks."""
    export = stored.removesuffix(_BLOCKS)
    if export == stored or not stored.startswith("/"):
        return stored
    if export.endswith(".precomputed"):
        return f"precomputed://{export.removesuffix('.precomputed')}"
    return export if export.lower().endswith((".tif", ".tiff")) else stored
