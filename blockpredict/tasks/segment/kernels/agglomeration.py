"""Merging the nodes of a region adjacency graph, always across the edge of highest mean."""

import numpy as np
from numpy.typing import NDArray

from blockpredict.tasks.segment.contacts import COUNT, NUMBER, TOTAL, Rank, U, V
from blockpredict.tasks.segment.fragments import Integers
from blockpredict.tasks.segment.kernels.compiling import compiled
from blockpredict.tasks.segment.kernels.region_graph import new_table, pool_into, remove, slot_of

# The graph's rows in heap order; their rounded means, which spare most looks at the rows; and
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
def _goes_first(graph: Integers, a: int, mean_a: float, b: int, mean_b: float) -> bool:
    if abs(mean_a - mean_b) > _CLEAR_LEAD:
        return mean_a > mean_b
    sign = _compare(graph[a, TOTAL], graph[a, COUNT], graph[b, TOTAL], graph[b, COUNT])
    return bool(sign > 0 or (sign == 0 and graph[a, NUMBER] < graph[b, NUMBER]))


@compiled
def _settle(graph: Integers, heap: Heap, size: int, place: int, row: int) -> None:
    """Put an edge into the heap at `place`, and move it up or down to where it belongs."""
    rows, means, places = heap
    mean = graph[row, TOTAL] / graph[row, COUNT]
    while place > 0:
        parent = (place - 1) // 2
        if not _goes_first(graph, row, mean, rows[parent], means[parent]):
            break
        rows[place], means[place] = rows[parent], means[parent]
        places[rows[place]], place = place, parent
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size and _goes_first(
            graph, rows[child + 1], means[child + 1], rows[child], means[child]
        ):
            child += 1
        if not _goes_first(graph, rows[child], means[child], row, mean):
            break
        rows[place], means[place] = rows[child], means[child]
        places[rows[place]], place = place, child
    rows[place], means[place], places[row] = row, mean, place


@compiled
def _withdraw(graph: Integers, heap: Heap, size: int, row: int) -> int:
    """Take an edge out of the heap if it is in it. Return the heap's size."""
    rows, _, places = heap
    place = places[row]
    if place < 0:
        return size
    places[row] = -1
    if place < size - 1:
        _settle(graph, heap, size - 1, place, rows[size - 1])
    return size - 1


@compiled
def _is_up_to(graph: Integers, row: int, last: Rank) -> bool:
    sign = _compare(graph[row, TOTAL], graph[row, COUNT], last[0], last[1])
    return bool(sign > 0 or (sign == 0 and graph[row, NUMBER] <= last[2]))


def agglomerate(
    graph: Integers, frozen: NDArray[np.bool_], last: Rank
) -> tuple[Integers, Integers]:
    """Merge down to the `last` rank. Return the merges in order, and the contacts that are left.

    In a merge, U has become part of V. `frozen` has a flag for each node. A frozen one has contacts
    elsewhere, so it can't merge here, and it freezes any whose turn it is to merge with it.
    `graph` must have each pair once. Both are used up.
    """
    rows, nodes = len(graph), len(frozen)
    heap = np.empty(rows, np.int64), np.empty(rows, np.float32), np.full(rows, -1)
    lists = np.full(nodes, -1), np.empty(2 * rows, np.int64), np.zeros(nodes, np.int64)
    merges = np.empty((min(nodes, rows), 5), np.int64)
    done = _merge(graph, frozen, last, new_table(rows), heap, *lists, merges)
    return merges[:done].copy(), graph.compress(graph[:, COUNT] > 0, 0)


@compiled
def _merge(
    graph: Integers,
    frozen: NDArray[np.bool_],
    last: Rank,
    table: Integers,
    heap: Heap,
    heads: Integers,
    following: Integers,
    lengths: Integers,
    merges: Integers,
) -> int:
    """Fill in `merges`, and return how many there are.

    `heads`, `following` and `lengths` are each object's linked list of its edges' ends. An end
    is 2 * row + the column that names the object.
    """
    size = done = 0
    for row in range(len(graph)):
        if frozen[graph[row, U]] and frozen[graph[row, V]]:
            continue
        table[slot_of(table, graph, graph[row, U], graph[row, V])] = row
        for side in (U, V):
            owner = graph[row, side]
            following[2 * row + side], heads[owner] = heads[owner], 2 * row + side
            lengths[owner] += 1
        if _is_up_to(graph, row, last):
            size += 1
            _settle(graph, heap, size, size - 1, row)
    while size:
        best = heap[0][0]
        kept, gone = graph[best, U], graph[best, V]
        if frozen[kept] or frozen[gone]:
            waiting = gone if frozen[kept] else kept
            frozen[waiting], end = True, heads[waiting]
            while end >= 0:
                if frozen[graph[end // 2, 1 - end % 2]]:
                    size = _withdraw(graph, heap, size, end // 2)
                end = following[end]
            continue
        if lengths[kept] < lengths[gone]:  # only for speed
            kept, gone = gone, kept
        merges[done, U], merges[done, V] = gone, kept
        for column in (TOTAL, COUNT, NUMBER):
            merges[done, column] = graph[best, column]
        done, upcoming = done + 1, heads[gone]
        while upcoming >= 0:
            end, upcoming = upcoming, following[upcoming]
            row, side = end // 2, end % 2
            if graph[row, COUNT] == 0:
                continue
            neighbour = graph[row, 1 - side]
            remove(table, graph, slot_of(table, graph, gone, neighbour))
            slot = slot_of(table, graph, kept, neighbour)
            if neighbour != kept and table[slot] < 0:
                graph[row, side], table[slot] = kept, row
                following[end], heads[kept] = heads[kept], end
                lengths[kept] += 1
                continue
            size = _withdraw(graph, heap, size, row)
            if neighbour != kept:
                twin, place = table[slot], heap[2][table[slot]]
                pool_into(graph, twin, graph[row, TOTAL], graph[row, COUNT], graph[row, NUMBER])
                if not _is_up_to(graph, twin, last):
                    size = _withdraw(graph, heap, size, twin)
                elif place < 0:
                    size += 1
                    _settle(graph, heap, size, size - 1, twin)
                else:
                    _settle(graph, heap, size, place, twin)
            graph[row, COUNT] = 0
    return done
