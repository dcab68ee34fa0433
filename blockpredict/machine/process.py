"""Settings for a process that is ours alone, and so not for the caller of the Python API."""

import ctypes
import multiprocessing
import os
import platform
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def set_up_for_tiles() -> None:
    """Tune the allocator and OpenMP. Call it before torch is imported, which reads them once."""
    # Idle OpenMP threads would spin on cores that compression needs.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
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
