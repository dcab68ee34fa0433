"""Reading precomputed chunks that are compressed as whole files, as CloudVolume writes them."""

import bz2
import gzip
import json
import lzma
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import imagecodecs
import numpy as np
import tensorstore as ts

from blockpredict.formats.common.chunk_files import Cell, ChunkFiles
from blockpredict.volumes.stored import Slices

UNPACKERS: dict[str, Callable[[bytes], Any]] = {
    "": bytes,
    ".gz": gzip.decompress,
    ".br": lambda data: imagecodecs.brotli_decode(data),
    ".zstd": lambda data: imagecodecs.zstd_decode(data),
    ".xz": lzma.decompress,
    ".bz2": bz2.decompress,
}
_AT_ONCE = 8


def read_packed(files: ChunkFiles, info: dict[str, Any], suffix: str, slices: Slices) -> np.ndarray:
    """Unpack the chunks into memory, and decode them there. `info` lists the one scale.

    Each chunk is looked for with `suffix` first.
    """
    memory = ts.KvStore.open("memory://").result()
    scale = info["scales"][0]
    memory["info"] = json.dumps(info | {"scales": [scale | {"key": "scale"}]})

    def unpack(cell: Cell) -> None:
        name = files.name(cell)
        for ending in dict.fromkeys((suffix, *UNPACKERS)):
            if (data := files.folder.fetch(name + ending)) is not None:
                try:
                    memory[f"scale/{name.rpartition('/')[2]}"] = bytes(UNPACKERS[ending](data))
                except Exception as error:  # Each codec has its own errors; none names the file.
                    raise OSError(f"{name}{ending} can't be decompressed: {error}") from error
                return

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(unpack, files.cells_in(slices)))
    array = ts.open({"driver": "neuroglancer_precomputed"}, kvstore=memory, read=True).result()
    voxels: np.ndarray = array.translate_to[0].T[slices].read().result()
    return voxels
