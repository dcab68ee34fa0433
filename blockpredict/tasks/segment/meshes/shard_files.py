"""Writing one shard of meshes, an object at a time."""

from array import array
from collections.abc import Iterable
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from blockpredict.stages.small_files import SmallFiles
from blockpredict.tasks.segment.meshes.layout import MINISHARD_BITS, Layout, largest
from blockpredict.tasks.segment.meshes.octree import write_object
from blockpredict.tasks.segment.meshes.piece_files import PIECE, hashed, mesh_of, rows_of_shard
from blockpredict.tasks.segment.ranges import Ranges, Scratch, first_of_each


def write_shard(
    file: IO[bytes],
    shard: int,
    layout: Layout,
    files: SmallFiles,
    blocks: Iterable[int],
    scratch: Scratch,
) -> list[list[int]]:
    """Write a shard from the pieces of these blocks, and return its `largest` objects."""
    rows = Ranges(PIECE, "label", scratch)
    for block in blocks:
        scratch.check()
        rows.add(rows_of_shard(files, block, shard))
    index = np.zeros((1 << MINISHARD_BITS, 2), "<u8")
    minishards = [array("Q") for _ in index]  # the label, start and size of each manifest
    file.write(index.tobytes())

    def read(row: Any) -> bytes:
        scratch.check()
        return mesh_of(files, row)

    def write(pieces: NDArray[Any]) -> list[int]:
        label = int(pieces["label"][0])
        manifest = write_object(file, layout, pieces[pieces["size"] > 0], read, scratch.folder)
        entry = label, file.tell() - index.nbytes, len(manifest)
        minishards[hashed(label) % len(index)].extend(entry)
        file.write(manifest)
        return [label, int(pieces["voxels"].sum())]

    objects = (each for some in rows for each in np.split(some, first_of_each(some["label"])[1:]))
    sizes = largest(map(write, objects))
    for span, entries in zip(index, minishards, strict=True):
        labels, starts, lengths = table = np.array(entries, "<u8").reshape(-1, 3).T.copy()
        starts[1:] -= (starts + lengths)[:-1]
        labels[1:] = np.diff(labels)
        span[:] = (start := file.tell() - index.nbytes), start + table.nbytes
        file.write(table.tobytes())
    file.seek(0)
    file.write(index.tobytes())
    return sizes
