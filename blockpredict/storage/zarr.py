"""Reading zarr's metadata, for inputs and outputs alike: chunks' keys, and OME-Zarr's images."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any


def chunk_keys(metadata: Mapping[str, Any]) -> Callable[[Sequence[int]], str]:
    """Return the function that names the file of a chunk or shard, in format 2 or 3."""
    encoding = metadata.get("chunk_key_encoding", "v2")
    encoding = encoding if isinstance(encoding, dict) else {"name": encoding}
    prefix, separator = ([], ".") if encoding["name"] == "v2" else (["c"], "/")
    separator = encoding.get("configuration", {}).get("separator", separator)
    separator = metadata.get("dimension_separator") or separator
    return lambda cell: separator.join([*prefix, *map(str, cell)]) or "0"


def ome_of(attributes: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a group's OME metadata, which is under the key `ome` from version 0.5 on."""
    holder = attributes.get("ome")
    return holder if isinstance(holder, dict) else attributes


def multiscales_of(attributes: Mapping[str, Any]) -> list[Any]:
    found = ome_of(attributes).get("multiscales")
    return [entry for entry in found if isinstance(entry, dict)] if isinstance(found, list) else []
