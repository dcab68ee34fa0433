"""Merging fragments, always across the contact of highest mean."""

import numpy as np
from numpy.typing import NDArray

from blockpredict.tasks.segment.contacts import compiled, new_table, pool_into, remove, slot_of
from blockpredict.tasks.segment.pieces import COUNT, NUMBER, ONE, OTHER, TOTAL, Integers

# The rows of contacts in heap order; their rounded means, which spare most looks at the rows; and
# each row's place in that order, or -1.
Heap = tuple[Integers, NDArray[np.float32], Integers]
_CLEAR_LEAD = 1e-4  # more than float32 can round off two means of up to 255


@compiled
def _compare(total: int, count: int, other_total: int, other_count: int) -> int:
    """Return the sign of the difference of two means, exactly."""
    rough = float(total) * float(other_count) - float(other_total) * float(count)
    if abs(rough) > 2.0**60:
        return 1 if rough > 0 else -1
    exact = total * other_count - other_total * count  # may wrap around, but the difference fits
    return 1 if exact > 0 else -1 if exact < 0 else 0


@compiled
def _goes_first(contacts: Integers, a: int, mean_a: float, b: int, mean_b: float) -> bool:
    if abs(mean_a - mean_b) > _CLEAR_LEAD:
        return mean_a > mean_b
    sign = _compare(contacts[a, TOTAL], contacts[a, COUNT], contacts[b, TOTAL], contacts[b, COUNT])
    return bool(sign > 0 or (sign == 0 and contacts[a, NUMBER] < contacts[b, NUMBER]))


@compiled
def _settle(contacts: Integers, heap: Heap, size: int, place: int, row: int) -> None:
    """Put a contact into the heap at `place`, and move it up or down to where it belongs."""
    rows, means, places = heap
    mean = contacts[row, TOTAL] / contacts[row, COUNT]
    while place > 0:
        parent = (place - 1) // 2
        if not _goes_first(contacts, row, mean, rows[parent], means[parent]):
            break
        rows[place], means[place] = rows[parent], means[parent]
        places[rows[place]], place = place, parent
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size and _goes_first(
            contacts, rows[child + 1], means[child + 1], rows[child], means[child]
        ):
            child += 1
        if not _goes_first(contacts, rows[child], means[child], row, mean):
            break
        rows[place], means[place] = rows[child], means[child]
        places[rows[place]], place = place, child
    rows[place], means[place], places[row] = row, mean, place


@compiled
def _withdraw(contacts: Integers, heap: Heap, size: int, row: int) -> int:
    """Take a contact out of the heap if it is in it. Return the heap's size."""
    rows, _, places = heap
    place = places[row]
    if place < 0:
        return size
    places[row] = -1
    if place < size - 1:
        _settle(contacts, heap, size - 1, place, rows[size - 1])
    return size - 1


def agglomerate(contacts: Integers, fragments: int) -> Integers:
    """Return the merges of a `MergeTree`. `contacts` is used up, and must have each pair once."""
    rows, merges = len(contacts), np.empty((fragments, COUNT + 1), np.int64)
    heap = np.empty(rows, np.int64), np.empty(rows, np.float32), np.full(rows, -1)
    lists = np.full(fragments, -1), np.empty(2 * rows, np.int64), np.zeros(fragments, np.int64)
    return merges[: _merge(contacts, new_table(rows), heap, *lists, merges)]


@compiled
def _merge(
    contacts: Integers,
    table: Integers,
    heap: Heap,
    heads: Integers,
    following: Integers,
    lengths: Integers,
    merges: Integers,
) -> int:
    """Fill in `merges`, and return how many there are.

    `heads`, `following` and `lengths` are each object's linked list of its contacts' ends. An end
    is 2 * row + the column that names the object.
    """
    size = done = 0
    for row in range(len(contacts)):
        table[slot_of(table, contacts, contacts[row, ONE], contacts[row, OTHER])] = row
        for side in (ONE, OTHER):
            owner = contacts[row, side]
            following[2 * row + side], heads[owner] = heads[owner], 2 * row + side
            lengths[owner] += 1
        if contacts[row, TOTAL]:
            size += 1
            _settle(contacts, heap, size, size - 1, row)
    while size:
        best = heap[0][0]
        kept, gone = contacts[best, ONE], contacts[best, OTHER]
        if lengths[kept] < lengths[gone]:  # only for speed
            kept, gone = gone, kept
        merges[done, ONE], merges[done, OTHER] = gone, kept
        merges[done, TOTAL], merges[done, COUNT] = contacts[best, TOTAL], contacts[best, COUNT]
        done, upcoming = done + 1, heads[gone]
        while upcoming >= 0:
            end, upcoming = upcoming, following[upcoming]
            row, side = end // 2, end % 2
            if contacts[row, COUNT] == 0:
                continue
            neighbour = contacts[row, 1 - side]
            remove(table, contacts, slot_of(table, contacts, gone, neighbour))
            slot = slot_of(table, contacts, kept, neighbour)
            if neighbour != kept and table[slot] < 0:
                contacts[row, side], table[slot] = kept, row
                following[end], heads[kept] = heads[kept], end
                lengths[kept] += 1
                continue
            size = _withdraw(contacts, heap, size, row)
            if neighbour != kept:
                twin, place = table[slot], heap[2][table[slot]]
                total, count = contacts[row, TOTAL], contacts[row, COUNT]
                pool_into(contacts, twin, total, count, contacts[row, NUMBER])
                if place < 0 and total:
                    place, size = size, size + 1
                if place >= 0:
                    _settle(contacts, heap, size, place, twin)
            contacts[row, COUNT] = 0
    return done
