"""Settings for a process that is ours alone, and so not for the caller of the Python API."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import platform
from collections.abc import Iterator
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_USUAL_THRESHOLDS, _SELDOM = gc.get_threshold(), 250_000  # new objects between two collections


def collect_garbage_seldom() -> None:
    """Spare a short command the tenth of its time that Python's collector takes during imports."""
    gc.set_threshold(_SELDOM)


@contextlib.contextmanager
def lasting_objects() -> Iterator[None]:
    """Keep the garbage collector away from what is made here, now and later. It is for imports."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def set_up_for_tiles() -> None:
    """Tune the allocator and OpenMP. Call it before torch is imported, which reads them once."""
    gc.set_threshold(*_USUAL_THRESHOLDS)  # a few objects in a cycle can hold gigabytes
    # Idle OpenMP threads would spin on cores that compression needs.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    # oneDNN keeps a kernel for each shape, and blank space brings ever new ones.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "256")
    if platform.libc_ver()[0] == "glibc":
        # It would give each large tensor back to the kernel, which zeroes it again for the next.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_ARENA_MAX, 1)  # the heaps of other threads shrink regardless
        if Path("/sys/kernel/mm/transparent_hugepage").exists():
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def end_child_processes() -> None:
    """End what the user's code started with multiprocessing. `os._exit` would leave it running."""
    for child in multiprocessing.active_children():
        child.kill()  # a forked child has our handler for SIGTERM


def release_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
