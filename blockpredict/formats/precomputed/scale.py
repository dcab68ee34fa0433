"""The files of one scale of a precomputed output: a file for each chunk, or for each shard."""

import contextlib
import gzip
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorstore as ts
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.config import is_url
from blockpredict.formats.precomputed.info import file_shape, info_of
from blockpredict.geometry.blocks import Flags, Triple, ceil_div
from blockpredict.outputs.existing import names_in
from blockpredict.outputs.store import StoredLevel
from blockpredict.plans import OutputPlan, Plan
from blockpredict.storage.folder import Folder, writing_context
from blockpredict.storage.kvstores import kvstore_spec

# Other tools compress the files afterwards.
_CHUNK_NAME = re.compile("_".join([r"(-?\d+)--?\d+"] * 3) + r"(?:\.gz|\.br)?")
_SHARD_NAME = re.compile(r"([0-9a-f]{1,15})\.shard")
_GZIP_LEVEL = 4


class Scale(StoredLevel):
    """One scale. Every chunk is stored, blank or not, since some readers fail at a missing one."""

    def __init__(self, plan: Plan, output: OutputPlan, level: int) -> None:
        super().__init__(plan, output, level)
        self.path, self._info = f"{output.path}/s{level}", info_of(plan, output)
        self._scale, self._sides = self._info["scales"][level], file_shape(plan, output, level)
        self._counts = tuple(map(ceil_div, plan.levels[level].shape, self._sides))
        self._offset, self._sharding = self._scale["voxel_offset"], self._scale.get("sharding")

    def open(self, time: int = 0, keeps_zeros: bool = True) -> ts.TensorStore:
        return self._open(self._scale, kvstore_spec(self.output.path))

    def _open(self, scale: dict[str, Any], kvstore: dict[str, Any]) -> ts.TensorStore:
        """It neither reads nor writes `info`."""
        scale = dict(scale)
        scale["chunk_size"] = scale.pop("chunk_sizes")[0]
        shared = {key: self._info[key] for key in ("type", "data_type", "num_channels")}
        spec = {
            "driver": "neuroglancer_precomputed",
            "kvstore": kvstore,
            "multiscale_metadata": shared,
            "scale_metadata": scale,
            "store_data_equal_to_fill_value": True,
        }
        store = ts.open(spec, open=True, assume_metadata=True, context=writing_context()).result()
        return store.T.translate_to[0]

    def pieces_of(self, slab: Roi) -> Triple:
        return self._sides

    def write(self, array: ts.TensorStore, piece: Roi, values: NDArray[Any]) -> "ts.Future[Any]":
        """A shard is put together in memory, since tensorstore's array leaves out blank chunks."""
        if not self._sharding:
            return super().write(array, piece, values)
        chunks = self._open(self._scale | {"sharding": None}, {"driver": "memory"})
        super().write(chunks, piece, values).result()
        assert chunks.kvstore is not None
        # Its own gzip takes several times as long.
        metadata = self._sharding | {"data_encoding": "raw"}
        spec = {"driver": "neuroglancer_uint64_sharded", "base": "memory://", "metadata": metadata}
        shard = ts.KvStore.open(spec, context=(context := ts.Context())).result()
        sides = self.output.chunks
        corners = list(itertools.product(*map(range, piece.begin, piece.end, sides)))
        numbers = self._numbers(np.floor_divide(corners, sides).T, sides).tolist()
        with ts.Transaction() as whole:
            for corner, number in zip(corners, numbers, strict=True):
                data = chunks.kvstore[f"s{self.level}/{self._chunk_name(corner)}"]
                data = (
                    gzip.compress(data, _GZIP_LEVEL, mtime=0)
                    if metadata != self._sharding
                    else data
                )
                shard.with_transaction(whole)[number.to_bytes(8, "big")] = data
        (name,) = self.file_names(piece, 0)
        content = ts.KvStore.open("memory://", context=context).result()[name]
        return self._folder.store.write(name, content)

    @cached_property
    def _folder(self) -> Folder:
        return Folder(self.path)

    def file_names(self, roi: Roi, time: int) -> Iterator[str]:
        for corner in itertools.product(*map(range, roi.begin, roi.end, self._sides)):
            if self._sharding:
                number = int(self._numbers(np.floor_divide(corner, self._sides), self._sides))
                yield f"{number:0{ceil_div(self._sharding['shard_bits'], 4)}x}.shard"
            else:
                yield self._chunk_name(corner)

    def _chunk_name(self, corner: Sequence[int]) -> str:
        rows = zip(
            corner[::-1], self.output.chunks[::-1], self._scale["size"], self._offset, strict=True
        )
        return "_".join(f"{at + begin}-{at + min(begin + side, n)}" for begin, side, n, at in rows)

    def _numbers(self, cells: NDArray[Any], sides: Triple) -> NDArray[Any]:
        """Number chunks or shards by interleaving the bits of their z, y and x in `cells`."""
        # For shards, the turns go on from where those of their chunks have ended.
        turns = sorted(
            (sides[axis] // self.output.chunks[axis] << bit, -axis, bit)
            for axis, length in enumerate(self.plan.levels[self.level].shape)
            for bit in range((ceil_div(length, sides[axis]) - 1).bit_length())
        )
        numbers = np.zeros(cells.shape[1:], np.int64)
        for place, (_, axis, bit) in enumerate(turns):
            numbers |= (cells[-axis] >> bit & 1) << place
        return numbers

    def _names(self) -> Iterator[str]:
        if is_url(self.path):
            yield from names_in(self.path)
            return
        with contextlib.suppress(FileNotFoundError), os.scandir(self.path) as entries:
            yield from (entry.name for entry in entries)

    def holds_data(self) -> bool:
        return any(map((_SHARD_NAME if self._sharding else _CHUNK_NAME).fullmatch, self._names()))

    def blocks_lacking_files(self, blocks: NDArray[Any], parts: NDArray[Any]) -> NDArray[Any]:
        return np.flatnonzero(self.blocks_of(~self.files_named(self._names())))

    def files_named(self, names: Iterable[str]) -> Flags:
        """Return which files have one of these names, as z, y, x."""
        if self._sharding:
            numbers = [int(match[1], 16) for match in map(_SHARD_NAME.fullmatch, names) if match]
            return np.isin(self._numbers(np.indices(self._counts), self._sides), numbers)
        named = np.zeros(self._counts, bool)
        matches = filter(None, map(_CHUNK_NAME.fullmatch, names))
        corners = np.fromiter((tuple(map(int, m.groups()[::-1])) for m in matches), (np.int64, 3))
        cells, rest = np.divmod(corners - self._offset[::-1], self._sides)
        named[*cells[((rest == 0) & (cells >= 0) & (cells < named.shape)).all(1)].T] = True
        return named

    def blocks_of(self, files: Flags) -> Flags:
        """Return the blocks that own any of these files."""
        grid = self.plan.grid(self.level)
        for axis, (block, side) in enumerate(zip(grid.block_shape, self._sides, strict=True)):
            firsts = np.arange(grid.counts[axis]) * block // side
            files = np.logical_or.reduceat(files, firsts, axis)
        return files.ravel()
