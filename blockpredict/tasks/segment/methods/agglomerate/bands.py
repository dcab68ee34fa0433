"""Agglomerating more contacts than fit in memory, one band of ranks after another.

A band is the best-ranked contacts that are left. They connect the objects into groups. No contact
between two groups can rank within the band, however it is pooled, so each group merges alone down
to the band's last rank. The other contacts wait in a file, which each band reads once.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from blockpredict.machine.devices import usable_cores
from blockpredict.tasks.segment.contacts import (
    BYTES_PER_CONTACT,
    NO_CONTACTS,
    TOTAL,
    Rank,
    up_to,
)
from blockpredict.tasks.segment.fragments import Integers
from blockpredict.tasks.segment.kernels.agglomeration import agglomerate
from blockpredict.tasks.segment.kernels.groups import Groups, renumber, with_names
from blockpredict.tasks.segment.kernels.region_graph import pool
from blockpredict.tasks.segment.ranges import Scratch, Tape, in_batches

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_THREADS = 4  # more would wait for the file
_ROWS_IN_CACHE = 2**15
_MOST_ROWS = 2**29  # `Groups` counts in 32 bits
_FILLED, _NARROWED = 0.85, 0.7  # the shares that a band aims to fill, and keeps if it overflows
_RANKS_SAMPLED = 128
_BANDS_BETWEEN_POOLINGS = 3  # of the waiting contacts, which costs as much as reading them


def merge_in_bands(
    contacts: Iterable[Integers], last: Rank, scratch: Scratch
) -> Iterator[Integers]:
    """Yield the merges of each band, down to the `last` rank. A pair may have many contacts."""
    room = min(scratch.rows(BYTES_PER_CONTACT), _MOST_ROWS)
    waiting = _Waiting(last, room, scratch)
    for rows in _on_threads(pool, in_batches(contacts, _ROWS_IN_CACHE)):
        waiting.add(rows)
    merges, fitting = NO_CONTACTS, room / 2
    for number in itertools.count(1):
        if waiting.count > _ROWS_IN_CACHE:  # the last ranks would connect all into one slow group
            fitting = min(fitting, _FILLED * waiting.count)
        elif waiting.total <= room:
            fitting = waiting.count
        if waiting.count > fitting:
            waiting.narrow(fitting / waiting.count)
        elif not waiting.count:
            return
        band, waiting = waiting, _Waiting(last, room, scratch)
        pools = number % _BANDS_BETWEEN_POOLINGS == 0
        gathered = _gather(band, Groups(merges), waiting, room, pools)
        fitting, bar = band.count * _FILLED * room / max(len(gathered), 1), band.bar
        parts = band.groups.split(gathered, _ROWS_IN_CACHE)
        del band
        merges = _merge(gathered, parts, bar, waiting)
        del gathered, parts
        yield merges


class _Waiting:
    """The contacts that are left, and a copy of those up to the rank `bar`, which are a band."""

    groups: Groups

    def __init__(self, bar: Rank, room: int, scratch: Scratch) -> None:
        self.bar, self.tape, self._room, self.check = bar, Tape(scratch), room, scratch.check
        self._best, self.count, self.total = [NO_CONTACTS], 0, 0

    def add(self, rows: Integers) -> None:
        self.check()
        self.tape.append(rows.copy() if rows.base is not None else rows)
        self._best.append(rows.compress(up_to(rows, self.bar), 0))
        self.count, self.total = self.count + len(self._best[-1]), self.total + len(rows)
        while self.count > self._room:
            self.narrow(_NARROWED)

    def narrow(self, share: float) -> None:
        """Keep about this share of the band. Of several contacts, one stays and one goes."""
        best, step = self.best(), max(1, self.count // _RANKS_SAMPLED)
        ranks = sorted(
            best[::step, TOTAL:].tolist(), key=lambda r: ((-r[0] << 128) // r[1], r[2])
        )  # exact
        self.bar = tuple(ranks[int(share * (len(ranks) - 1))])
        self._best = [best.compress(up_to(best, self.bar), 0)]
        self.count = len(self._best[0])

    def best(self) -> Integers:
        if len(self._best) > 1:
            self._best = [np.concatenate(self._best)]
        return self._best[0]


def _gather(band: _Waiting, merged: Groups, rest: _Waiting, room: int, pools: bool) -> Integers:
    """Return the contacts within a band's groups, narrowing it until they fit. Others go to `rest`.

    `merged` renames the objects that have merged since the contacts were put off.
    """

    def sifted(rows: Integers) -> tuple[Groups, Integers, Integers]:
        is_within = (groups := band.groups).are_within(rows)
        return groups, rows.compress(is_within, 0), rows.compress(~is_within, 0)

    def read(rows: Integers) -> tuple[Groups, Integers, Integers]:
        merged.rename(rows)
        return sifted(pool(rows) if pools else rows)

    band.groups = Groups(merged.rename(band.best()))
    # Pages that are never written take no memory.
    gathered, count = np.empty((min(band.total, room + _ROWS_IN_CACHE), 5), np.int64), 0

    def keep(at: int, groups: Groups, within: Integers, others: Integers) -> int:
        rest.add(others)
        if groups is not band.groups:  # the band was narrowed while a thread had these rows
            _, within, others = sifted(within)
            rest.add(others)
        gathered[at : at + len(within)] = within
        return at + len(within)

    for batch in _on_threads(read, in_batches(band.tape, _ROWS_IN_CACHE)):
        count = keep(count, *batch)
        if count > room:
            count = len(pool(gathered[:count]))
            while count > _FILLED * room:
                band.narrow(_NARROWED)
                band.groups, held, count = Groups(band.best()), gathered[:count], 0
                for rows in in_batches([held], _ROWS_IN_CACHE):
                    count = keep(count, *sifted(rows))
    return gathered[:count]


def _merge(
    contacts: Integers, parts: list[NDArray[np.intp]], bar: Rank, rest: _Waiting
) -> Integers:
    """Return the merges within parts that are whole groups. What outlasts them goes to `rest`."""

    def merged(part: NDArray[np.intp]) -> tuple[Integers, Integers]:
        names = renumber(graph := pool(contacts.take(part, 0)))
        merges, left = agglomerate(graph, np.zeros(len(names), bool), bar)
        return with_names(names, merges), with_names(names, left)

    found = []
    for merges, left in _on_threads(merged, parts):
        found.append(merges)
        rest.add(left)
    return np.concatenate(found)


def _on_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield the results in order, while a few threads work ahead."""
    count = min(usable_cores(), _MOST_THREADS)
    running: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(count, "band") as threads:
        for item in items:
            running.append(threads.submit(function, item))
            if len(running) > count:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
