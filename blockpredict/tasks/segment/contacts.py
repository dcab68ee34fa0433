"""A hash table of contacts by their two pieces. Compiled, as is all that imports it."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from blockpredict.errors import import_extra
from blockpredict.tasks.segment.pieces import COUNT, NUMBER, ONE, OTHER, TOTAL, Integers

Function = TypeVar("Function", bound=Callable[..., Any])
_numba = import_extra("numba", "segment")


def compiled(function: Function) -> Function:
    """Compile a loop at its first call. Callers allocate, as that is slow to compile."""
    return cast(Function, _numba.njit(cache=True, nogil=True, no_cfunc_wrapper=True)(function))


def new_table(rows: int) -> Integers:
    """Return empty slots for so many contacts, each of which holds a row's number or -1."""
    return np.full(1 << (2 * rows + 8).bit_length(), -1, np.int64)


@compiled
def _home(one: int, other: int, size: int) -> int:
    low, high = np.uint64(min(one, other)), np.uint64(max(one, other))
    mixed = (low * np.uint64(0x9E3779B97F4A7C15) + high) * np.uint64(0xC2B2AE3D27D4EB4F)
    return np.int64((mixed >> np.uint64(24)) & np.uint64(size - 1))  # type: ignore[return-value]


@compiled
def slot_of(table: Integers, contacts: Integers, one: int, other: int) -> int:
    """Return the slot of the contact between two pieces, or the empty one where it belongs."""
    slot = _home(one, other, len(table))
    while table[slot] >= 0:
        a, b = contacts[table[slot], ONE], contacts[table[slot], OTHER]
        if (a == one and b == other) or (a == other and b == one):
            break
        slot = (slot + 1) & (len(table) - 1)
    return slot


@compiled
def remove(table: Integers, contacts: Integers, slot: int) -> None:
    """Empty a slot, and move up the entries that had passed it."""
    last, later = len(table) - 1, slot
    while True:
        later = (later + 1) & last
        if table[later] < 0:
            break
        home = _home(contacts[table[later], ONE], contacts[table[later], OTHER], len(table))
        if (later - home) & last >= (later - slot) & last:
            table[slot], slot = table[later], later
    table[slot] = -1


@compiled
def pool_into(contacts: Integers, row: int, total: int, count: int, number: int) -> None:
    contacts[row, TOTAL] += total
    contacts[row, COUNT] += count
    contacts[row, NUMBER] = min(contacts[row, NUMBER], number)


def pool(contacts: Integers) -> Integers:
    """Pool the rows that have the same two pieces, and drop those within one. In place."""
    return contacts[: _pool(contacts, new_table(len(contacts)))]


@compiled
def _pool(contacts: Integers, table: Integers) -> int:
    kept = 0
    for row in range(len(contacts)):
        if contacts[row, ONE] == contacts[row, OTHER]:
            continue
        slot = slot_of(table, contacts, contacts[row, ONE], contacts[row, OTHER])
        if table[slot] < 0:
            for column in range(5):
                contacts[kept, column] = contacts[row, column]
            table[slot] = kept
            kept += 1
        else:
            pool_into(
                contacts,
                table[slot],
                contacts[row, TOTAL],
                contacts[row, COUNT],
                contacts[row, NUMBER],
            )
    return kept
