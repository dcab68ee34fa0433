"""A cache of decoded strips, tiles and sections, which neighbouring blocks share."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future

import numpy as np

from blockpredict.volumes.stored import CACHE_BYTES


class ChunkCache:
    """A thread-safe LRU cache of arrays, limited in bytes. It always keeps the newest one."""

    def __init__(self, most_bytes: int = CACHE_BYTES) -> None:
        self._free = most_bytes
        self._chunks: OrderedDict[Hashable, np.ndarray] = OrderedDict()
        self._decoding: dict[Hashable, Future[np.ndarray]] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, decode: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the cached chunk, decoding it if needed. It is shared, so copy it before use.

        Threads that ask for a chunk at the same time share one decode, or its error.
        """
        with self._lock:
            if key in self._chunks:
                self._chunks.move_to_end(key)
                return self._chunks[key]
            is_first = key not in self._decoding
            decoded = self._decoding.setdefault(key, Future())
        if is_first:
            try:
                decoded.set_result(self._keep(key, decode()))
            except BaseException as error:
                decoded.set_exception(error)
            finally:
                with self._lock:
                    del self._decoding[key]
        return decoded.result()

    def _keep(self, key: Hashable, chunk: np.ndarray) -> np.ndarray:
        with self._lock:
            self._chunks[key] = chunk
            self._free -= chunk.nbytes
            while self._free < 0 and len(self._chunks) > 1:
                self._free += self._chunks.popitem(last=False)[1].nbytes
        return chunk
