"""A block's pieces in one file: where each shard's rows are, the rows, and the encoded meshes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mmh3
import numpy as np
from numpy.typing import NDArray

from blockpredict.errors import StopRunError
from blockpredict.stages.small_files import SmallFiles
from blockpredict.tasks.segment.meshes.layout import MINISHARD_BITS

_SPAN = [("start", "<i8"), ("size", "<u4"), ("checksum", "<u4")]
SPAN = np.dtype(_SPAN)
PIECE = np.dtype(
    [("label", "<u8"), ("cell", "<i4", 3), ("voxels", "<u4"), ("block", "<u4"), *_SPAN]
)
Piece = tuple[Sequence[int], int, int, bytes]  # its cell as x, y, z, label, voxels and mesh


def hashed(label: int) -> int:
    """Return the hash whose lowest bits are a label's minishard, and the next ones its shard."""
    return int(mmh3.hash64(label.to_bytes(8, "little"), x64arch=False, signed=False)[0])


def packed(block: int, pieces: Sequence[Piece], shards: int) -> bytes:
    """Return the content of a block's file."""
    rows = np.zeros(len(pieces), PIECE)
    start = shards * SPAN.itemsize + rows.nbytes
    for number, (cell, label, voxels, mesh) in enumerate(pieces):
        rows[number] = label, cell, voxels, block, start, len(mesh), _checksum(mesh)
        start += len(mesh)
    shard = np.array([(hashed(n) >> MINISHARD_BITS) % shards for n in rows["label"].tolist()], int)
    ends = np.bincount(shard, minlength=shards).cumsum()
    shares = [each.tobytes() for each in np.split(rows[shard.argsort(kind="stable")], ends[:-1])]
    spans = np.array([(0, len(share), _checksum(share)) for share in shares], SPAN)
    spans["start"] = spans.nbytes + spans["size"].cumsum() - spans["size"]
    return b"".join([spans.tobytes(), *shares, *(piece[-1] for piece in pieces)])


def rows_of_shard(files: SmallFiles, block: int, shard: int) -> NDArray[Any]:
    span = _read(files.file(block), shard * SPAN.itemsize, SPAN.itemsize)
    return np.frombuffer(_read(files.file(block), *np.frombuffer(span, SPAN).item()), PIECE)


def mesh_of(files: SmallFiles, row: Any) -> bytes:
    *_, block, start, size, checksum = row.item()
    return _read(files.file(block), start, size, checksum)


def _checksum(data: bytes) -> int:
    return int(mmh3.hash(data, 1, signed=False))  # with this seed, zeroed bytes match nothing


def _read(path: Path, start: int, size: int, checksum: int | None = None) -> bytes:
    try:
        with path.open("rb", buffering=0) as file:
            is_inside = 0 <= start <= os.fstat(file.fileno()).st_size - size
            data = os.pread(file.fileno(), size, start) if is_inside else None
    except FileNotFoundError:
        data = None
    if data is None or checksum not in (None, _checksum(data)):
        path.unlink(missing_ok=True)
        raise StopRunError(f"{path} is missing or damaged. The same command makes it again.")
    return data
