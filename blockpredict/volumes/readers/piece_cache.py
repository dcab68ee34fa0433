"""A cache of decoded strips, tiles and sections, which neighbouring blocks share."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable

import numpy as np

from blockpredict.volumes.stored import CACHE_BYTES


class PieceCache:
    """A thread-safe LRU cache of arrays, limited in bytes. It always keeps the newest one."""

    def __init__(self, most_bytes: int = CACHE_BYTES) -> None:
        self._free = most_bytes
        self._pieces: OrderedDict[Hashable, np.ndarray] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, decode: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the cached piece, decoding it if needed. It is shared, so copy it before use."""
        with self._lock:
            if key in self._pieces:
                self._pieces.move_to_end(key)
                return self._pieces[key]
        piece = decode()
        with self._lock:
            if key not in self._pieces:
                self._pieces[key] = piece
                self._free -= piece.nbytes
            while self._free < 0 and len(self._pieces) > 1:
                self._free += self._pieces.popitem(last=False)[1].nbytes
        return piece
