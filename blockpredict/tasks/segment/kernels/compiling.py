"""Compiling loops with numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from blockpredict.errors import import_extra

Function = TypeVar("Function", bound=Callable[..., Any])
_numba = import_extra("numba", "segment")


def compiled(function: Function) -> Function:
    """Compile a loop at its first call. Callers allocate, as that is slow to compile."""
    return cast(Function, _numba.njit(cache=True, nogil=True, no_cfunc_wrapper=True)(function))
