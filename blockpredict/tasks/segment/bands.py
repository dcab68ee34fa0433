"""Agglomerating more contacts than fit in memory, one band of ranks after another.

A band is the best-ranked contacts that are left. They connect the objects into groups. No contact
between two groups can rank within the band, however it is pooled, so each group merges alone down
to the band's last rank. The other contacts wait in a file, which each band reads once.
"""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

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
    for rows in in_batches(contacts, _ROWS_IN_CACHE):
        waiting.add(pool(rows))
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
        merges = np.concatenate([_merge(gathered.take(part, 0), bar, waiting) for part in parts])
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

    def within_groups(rows: Integers) -> Integers:
        is_within = band.groups.are_within(rows)
        rest.add(rows.compress(~is_within, 0))
        return rows.compress(is_within, 0)

    band.groups = Groups(merged.rename(band.best()))
    # Pages that are never written take no memory.
    gathered, count = np.empty((min(band.total, room + _ROWS_IN_CACHE), 5), np.int64), 0

    def keep(rows: Integers, at: int) -> int:
        gathered[at : at + len(rows)] = rows
        return at + len(rows)

    for rows in in_batches(band.tape, _ROWS_IN_CACHE):
        merged.rename(rows)
        count = keep(within_groups(pool(rows) if pools else rows), count)
        if count > room:
            count = len(pool(gathered[:count]))
            while count > _FILLED * room:
                band.narrow(_NARROWED)
                del band.groups
                band.groups, held, count = Groups(band.best()), gathered[:count], 0
                for some in in_batches([held], _ROWS_IN_CACHE):
                    count = keep(within_groups(some), count)
    return gathered[:count]


def _merge(contacts: Integers, bar: Rank, rest: _Waiting) -> Integers:
    """Return the merges within whole groups. The contacts that outlast them go to `rest`."""
    names = renumber(graph := pool(contacts))
    merges, left = agglomerate(graph, np.zeros(len(names), bool), bar)
    rest.add(with_names(names, left))
    return with_names(names, merges)
