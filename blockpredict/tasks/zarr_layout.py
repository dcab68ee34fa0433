"""The zarr format and the chunks that a config, or an array that exists, asks of each output."""

import math
from collections.abc import Sequence
from typing import Literal

from blockpredict.config import Config, key_of
from blockpredict.errors import ConfigError, OutputError
from blockpredict.geometry.blocks import Triple, triple
from blockpredict.outputs.existing import Existing, container_groups
from blockpredict.outputs.store import store_of
from blockpredict.plans import OutputPlan

CHUNK_BYTES = 5e6  # what a chunk of our choice should hold
_LARGEST_CHUNK_BYTES = 2e9


def in_3d(shape: Sequence[int] | None, key: str, ndim: int) -> Triple | None:
    if shape and len(shape) != ndim:
        raise ConfigError(
            f"{key} is {list(shape)}, but the volume is {ndim}D. Give {', '.join('zyx'[-ndim:])}."
        )
    return triple([1, *shape][-3:]) if shape else None


def chunks_asked_for(
    config: Config, outputs: Sequence[OutputPlan], adopted: Sequence[Existing | None], ndim: int
) -> list[Triple | None]:
    """Return each output's chunk shape, or None where it is ours to choose."""
    chunks = []
    for index, (output, found) in enumerate(zip(config.output, adopted, strict=True)):
        key = f"{key_of('output', index, len(outputs))}.chunks"
        if (
            output.chunks
            and math.prod(output.chunks) * outputs[index].voxel_bytes > _LARGEST_CHUNK_BYTES
        ):
            raise ConfigError(
                f"{key} is {list(output.chunks)}, which holds over 2 GB, more than codecs "
                "take. Lower it, or leave it out."
            )
        chunks.append(found.file_shape_in_3d(ndim) if found else in_3d(output.chunks, key, ndim))
    return chunks


def has_doubling_shards(output: OutputPlan) -> bool:
    """Whether its blocks must be laid out for the shards of `geometry.shards`."""
    return output.shard and store_of(output).has_doubling_shards


def zarr_formats(config: Config, adopted: Sequence[Existing | None]) -> list[Literal[2, 3]]:
    """Choose each output's zarr format.

    A group lists only members of its own format, so all outputs in one container get the same.
    """
    containers = [
        [output.blocks_path, *container_groups(output.blocks_path)][-1] for output in config.output
    ]
    demands: dict[str, dict[int, str]] = {container: {} for container in containers}
    for index, (output, found) in enumerate(zip(config.output, adopted, strict=True)):
        if not store_of(output).is_zarr:
            continue
        reasons = demands[containers[index]]
        if asked := output.zarr_format or (3 if output.shard else None):
            key = key_of("output", index, len(config.output))
            reasons[asked] = f"{key} asks for zarr format {asked}"
        around = {
            output.blocks_path: found and found.metadata,
            **container_groups(output.blocks_path),
        }
        for place, metadata in around.items():
            if metadata:
                reasons.setdefault(
                    metadata["zarr_format"], f"{place} has format {metadata['zarr_format']}"
                )
        if len(reasons) > 1:
            raise OutputError(
                f"{', but '.join(reasons.values())}, and a container has one format. "
                "Change zarr_format or shard, or write to a new container."
            )
    return [3 if 3 in demands[container] else 2 for container in containers]
