"""Decoded strips, tiles and sections, kept because neighbouring blocks need the same ones."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable

import numpy as np

from blockpredict.volumes.stored import CACHE_BYTES


class PieceCache:
    """Thread-safe. It drops what was used least recently, and always keeps the last piece."""

    def __init__(self, most_bytes: int = CACHE_BYTES) -> None:
        self._free = most_bytes
        self._pieces: OrderedDict[Hashable, np.ndarray] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, decode: Callable[[], np.ndarray]) -> np.ndarray:
        """The piece itself: copy what you hand on."""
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
