"""The groups of objects that some contacts connect, in a hash table of the objects' names."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockpredict.tasks.segment.contacts import U, V
from blockpredict.tasks.segment.fragments import Integers
from blockpredict.tasks.segment.kernels.compiling import compiled

Places = NDArray[np.int32]  # in an array of names, or -1
_MIXER = 0x2545F4914F6CDD1D


class Groups:
    """Stands for each group by the name of one of its objects. Any other name stands for itself."""

    def __init__(self, contacts: Integers) -> None:
        ends = np.empty((len(contacts), 2), np.int32)
        self._table, self._names = _numbered(contacts, ends)
        roots = np.arange(len(self._names), dtype=np.int32)
        _unite(ends, roots)
        self._chosen = self._names[roots]

    def rename(self, contacts: Integers) -> Integers:
        """Replace the ends of contacts by their groups, in place."""
        _look_up(self._table, self._names, self._chosen, contacts, contacts)
        return contacts

    def are_within(self, contacts: Integers) -> NDArray[np.bool_]:
        ends = self._of(contacts)
        return np.equal(ends[:, U], ends[:, V])

    def split(self, contacts: Integers, size: int) -> list[NDArray[np.intp]]:
        """Share out the contacts within groups into parts of whole groups, of about this size."""
        count = min(1 + len(contacts) // size, 2**16)
        mixed = self._of(contacts)[:, U] * _MIXER >> 32
        part = (mixed % count).astype(np.uint16)
        return np.split(part.argsort(kind="stable"), np.bincount(part).cumsum()[:-1])

    def _of(self, contacts: Integers) -> Integers:
        ends = np.empty((len(contacts), 2), np.int64)
        _look_up(self._table, self._names, self._chosen, contacts, ends)
        return ends


def renumber(contacts: Integers) -> Integers:
    """Number the objects from 0, in place. Return their names."""
    ends = np.empty((len(contacts), 2), np.int32)
    names = _numbered(contacts, ends)[1]
    contacts[:, : V + 1] = ends
    return names


def with_names(names: Integers, contacts: Integers) -> Integers:
    """Undo `renumber`, in place."""
    for side in (U, V):
        contacts[:, side] = names[contacts[:, side]]
    return contacts


def _numbered(contacts: Integers, ends: Places) -> tuple[Places, Integers]:
    # It is sparse, since most names that are looked up are absent, and a collision is slow.
    table = np.full(1 << (6 * len(contacts)).bit_length(), -1, np.int32)
    names = np.empty(2 * len(contacts), np.int64)
    return table, names[: _number(table, names, contacts, ends)].copy()


@compiled
def _slot(table: Places, names: Integers, name: int) -> int:
    slot: Any = (name ^ name >> 29) * _MIXER >> 32 & (len(table) - 1)
    while table[slot] >= 0 and names[table[slot]] != name:
        slot = (slot + 1) & (len(table) - 1)
    return slot  # type: ignore[no-any-return]


@compiled
def _number(table: Places, names: Integers, contacts: Integers, ends: Places) -> int:
    count = 0
    for row in range(len(contacts)):
        for side in range(2):
            slot = _slot(table, names, contacts[row, side])
            if table[slot] < 0:
                table[slot], names[count] = count, contacts[row, side]
                count += 1
            ends[row, side] = table[slot]
    return count


@compiled
def _look_up(
    table: Places, names: Integers, chosen: Integers, contacts: Integers, ends: Integers
) -> None:
    for row in range(len(contacts)):
        for side in range(2):
            place = table[_slot(table, names, contacts[row, side])]
            ends[row, side] = contacts[row, side] if place < 0 else chosen[place]


@compiled
def root_of(parents: NDArray[Any], node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@compiled
def _unite(ends: Places, roots: Places) -> None:
    for row in range(len(ends)):
        one, two = root_of(roots, ends[row, U]), root_of(roots, ends[row, V])
        roots[max(one, two)] = min(one, two)
    for node in range(len(roots)):  # a parent comes first, so it has its root already
        roots[node] = roots[roots[node]]
