"""The region adjacency graph: a row for each edge, and a hash table of the rows by their ends."""

import numpy as np

from blockpredict.tasks.segment.contacts import COUNT, NUMBER, TOTAL, U, V
from blockpredict.tasks.segment.fragments import Integers
from blockpredict.tasks.segment.kernels.compiling import compiled


def new_table(rows: int) -> Integers:
    """Return empty slots for so many edges, each of which holds a row's number or -1."""
    return np.full(1 << (2 * rows + 8).bit_length(), -1, np.int64)


@compiled
def _home(u: int, v: int, size: int) -> int:
    low, high = np.uint64(min(u, v)), np.uint64(max(u, v))
    mixed = low * np.uint64(0x9E3779B97F4A7C15) + high
    mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xC2B2AE3D27D4EB4F)
    return np.int64((mixed >> np.uint64(32)) & np.uint64(size - 1))  # type: ignore[return-value]


@compiled
def slot_of(table: Integers, graph: Integers, u: int, v: int) -> int:
    """Return the slot of the edge between two fragments, or the empty one where it belongs."""
    slot = _home(u, v, len(table))
    while table[slot] >= 0:
        a, b = graph[table[slot], U], graph[table[slot], V]
        if (a == u and b == v) or (a == v and b == u):
            break
        slot = (slot + 1) & (len(table) - 1)
    return slot


@compiled
def remove(table: Integers, graph: Integers, slot: int) -> None:
    """Empty a slot, and move up the entries that had passed it."""
    last, later = len(table) - 1, slot
    while True:
        later = (later + 1) & last
        if table[later] < 0:
            break
        home = _home(graph[table[later], U], graph[table[later], V], len(table))
        if (later - home) & last >= (later - slot) & last:
            table[slot], slot = table[later], later
    table[slot] = -1


@compiled
def pool_into(graph: Integers, row: int, total: int, count: int, number: int) -> None:
    graph[row, TOTAL] += total
    graph[row, COUNT] += count
    graph[row, NUMBER] = min(graph[row, NUMBER], number)


def pool(graph: Integers) -> Integers:
    """Pool the rows that have the same two fragments, and drop those within one. In place."""
    return graph[: _pool(graph, new_table(len(graph)))]


@compiled
def _pool(graph: Integers, table: Integers) -> int:
    kept = 0
    for row in range(len(graph)):
        if graph[row, U] == graph[row, V]:
            continue
        slot = slot_of(table, graph, graph[row, U], graph[row, V])
        if table[slot] < 0:
            for column in range(5):
                graph[kept, column] = graph[row, column]
            table[slot] = kept
            kept += 1
        else:
            pool_into(
                graph,
                table[slot],
                graph[row, TOTAL],
                graph[row, COUNT],
                graph[row, NUMBER],
            )
    return kept
