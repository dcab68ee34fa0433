"""Merging fragments across the contact of highest mean, for as long as that is over a threshold."""

import numpy as np

from blockpredict.segmentation.contacts import compiled, new_table, pool_into, remove, slot_of
from blockpredict.segmentation.pieces import COUNT, NUMBER, ONE, OTHER, TOTAL, Integers


@compiled
def _compare(total: int, count: int, other_total: int, other_count: int) -> int:
    """Return the sign of the difference of two means, exactly."""
    rough = float(total) * float(other_count) - float(other_total) * float(count)
    if abs(rough) > 2.0**60:
        return 1 if rough > 0 else -1
    exact = total * other_count - other_total * count  # may wrap around, but the difference fits
    return 1 if exact > 0 else -1 if exact < 0 else 0


@compiled
def _goes_first(contacts: Integers, a: int, b: int) -> bool:
    sign = _compare(contacts[a, TOTAL], contacts[a, COUNT], contacts[b, TOTAL], contacts[b, COUNT])
    return bool(sign > 0 or (sign == 0 and contacts[a, NUMBER] < contacts[b, NUMBER]))


@compiled
def _settle(
    contacts: Integers, heap: Integers, places: Integers, size: int, place: int, row: int
) -> None:
    """Put a contact into the heap at `place`, and move it up or down to where it belongs."""
    while place > 0 and _goes_first(contacts, row, heap[(place - 1) // 2]):
        heap[place] = heap[(place - 1) // 2]
        places[heap[place]], place = place, (place - 1) // 2
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size and _goes_first(contacts, heap[child + 1], heap[child]):
            child += 1
        if not _goes_first(contacts, heap[child], row):
            break
        heap[place] = heap[child]
        places[heap[place]], place = place, child
    heap[place], places[row] = row, place


@compiled
def _withdraw(contacts: Integers, heap: Integers, places: Integers, size: int, row: int) -> int:
    """Take a contact out of the heap if it is in it. Return the heap's size."""
    place = places[row]
    if place < 0:
        return size
    places[row] = -1
    if place < size - 1:
        _settle(contacts, heap, places, size - 1, place, heap[size - 1])
    return size - 1


def agglomerate(contacts: Integers, fragments: int, numerator: int, denominator: int) -> Integers:
    """Return, for each fragment, one that stands for its object. `contacts` is used up.

    The threshold is a fraction, in the units of the weights. No two rows may have the same pair.
    """
    rows, parents = len(contacts), np.arange(fragments)
    heap = np.empty(rows, np.int64), np.full(rows, -1)
    lists = np.full(fragments, -1), np.empty(2 * rows, np.int64), np.zeros(fragments, np.int64)
    _merge(contacts, new_table(rows), *heap, *lists, parents, numerator, denominator)
    while not np.array_equal(higher := parents[parents], parents):
        parents = higher
    return parents


@compiled
def _merge(
    contacts: Integers,
    table: Integers,
    heap: Integers,
    places: Integers,
    heads: Integers,
    following: Integers,
    lengths: Integers,
    parents: Integers,
    numerator: int,
    denominator: int,
) -> None:
    """Set the parent of each fragment that merges. `places` has each row's position in the heap.

    `heads`, `following` and `lengths` are each object's linked list of its contacts' ends. An end
    is 2 * row + the column that names the object.
    """
    rows, size = len(contacts), 0
    for row in range(rows):
        table[slot_of(table, contacts, contacts[row, ONE], contacts[row, OTHER])] = row
        for side in (ONE, OTHER):
            owner = contacts[row, side]
            following[2 * row + side], heads[owner] = heads[owner], 2 * row + side
            lengths[owner] += 1
        if _compare(contacts[row, TOTAL], contacts[row, COUNT], numerator, denominator) > 0:
            size += 1
            _settle(contacts, heap, places, size, size - 1, row)
    while size:
        kept, gone = contacts[heap[0], ONE], contacts[heap[0], OTHER]
        if lengths[kept] < lengths[gone]:  # only for speed
            kept, gone = gone, kept
        parents[gone], upcoming = kept, heads[gone]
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
            size = _withdraw(contacts, heap, places, size, row)
            if neighbour != kept:
                twin = table[slot]
                size = _withdraw(contacts, heap, places, size, twin)
                pool_into(
                    contacts,
                    twin,
                    contacts[row, TOTAL],
                    contacts[row, COUNT],
                    contacts[row, NUMBER],
                )
                if (
                    _compare(contacts[twin, TOTAL], contacts[twin, COUNT], numerator, denominator)
                    > 0
                ):
                    size += 1
                    _settle(contacts, heap, places, size, size - 1, twin)
            contacts[row, COUNT] = 0
