"""Connected components of more pairs of names than fit in memory."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from blockpredict.tasks.segment.fragments import Integers
from blockpredict.tasks.segment.ranges import Scratch, Tape, in_batches

Item = TypeVar("Item")
_BYTES_PER_PAIR = 160  # while a batch is joined
_BYTES_PER_NAME = 256  # while a batch is renamed, with the items that wait and the caller's work


class Joins:
    """Gives all names that the pairs connect one name, which is one of theirs.

    Each batch of pairs is renamed by the batches before, and then gives a map of its own. So only
    one map is held at a time, and a name goes through all of them in turn.
    """

    def __init__(self, pairs: Iterable[Integers], scratch: Scratch) -> None:
        self._scratch, self._maps = scratch, Tape(scratch)
        for batch in in_batches(pairs, scratch.rows(_BYTES_PER_PAIR)):
            ends = self._renamed(batch.ravel()).reshape(-1, 2)
            if len(ends := ends.compress(ends[:, 0] != ends[:, 1], 0)):
                self._maps.append(_map_of(ends))

    def rename(self, items: Iterable[tuple[Integers, Item]]) -> Iterator[tuple[Integers, Item]]:
        """Change each item's array of names in place, and yield the items in order."""
        most = self._scratch.rows(_BYTES_PER_NAME) if self._maps.is_in_a_file else 0
        held, count = [], 0
        for item in items:
            held.append(item)
            if (count := count + item[0].size) >= most:
                yield from self._rename_all(held)
                held, count = [], 0
        yield from self._rename_all(held)

    def _rename_all(self, items: list[tuple[Integers, Item]]) -> list[tuple[Integers, Item]]:
        if items and self._maps:
            renamed = self._renamed(np.concatenate([names.ravel() for names, _ in items]))
            for names, _ in items:
                names[:], renamed = (
                    renamed[: names.size].reshape(names.shape),
                    renamed[names.size :],
                )
        return items

    def _renamed(self, names: Integers) -> Integers:
        if not self._maps:
            return names
        distinct, places = np.unique(names, return_inverse=True)  # sorted ones are found faster
        for old, new in self._maps:
            self._scratch.check()
            near = np.flatnonzero((distinct >= old[0]) & (distinct <= old[-1]))
            found = old.searchsorted(sought := distinct[near])
            distinct[near] = np.where(old[found] == sought, new[found], sought)
        return distinct[places]


def _map_of(pairs: Integers) -> Integers:
    """Return a row of the names that change, in order, and a row of what they become."""
    from scipy.sparse import coo_array, csgraph  # slow to import

    names, ends = np.unique(pairs.ravel(), return_inverse=True)
    graph = coo_array((np.ones(len(pairs), bool), (ends[::2], ends[1::2])), (len(names),) * 2)
    count, groups = csgraph.connected_components(graph, directed=False)
    chosen = np.empty(count, np.int64)
    chosen[groups] = names
    return np.stack([names, new := chosen[groups]]).compress(new != names, 1)
