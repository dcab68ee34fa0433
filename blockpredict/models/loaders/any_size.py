"""Carries the sizes that an export froze into a graph over to inputs of other sizes.

A crop keeps its margins, a resize its factor, and a view the axes that it joins or splits. At the
exported shape nothing changes. At any other these are guesses, which tracing must confirm.
"""

import math
from collections.abc import Iterator, Sequence

Shape = tuple[int, ...]
# The axes that the views of one pass have joined: their sizes at the exported shape, and now.
Joins = dict[Shape, Shape]


def margins(exported: int, start: int | None, end: int | None) -> tuple[int | None, int | None]:
    """Return a slice's bounds, each counted from its own end of the axis."""
    kept = range(exported)[start:end]
    return (kept.start, kept.stop - exported or None) if kept else (start, end)


def resized(exported: Sequence[int], now: Sequence[int], target: Sequence[int]) -> list[int]:
    """Return the size of a resize: by the same whole factor, or else by the same difference."""
    count = len(target)
    return [
        size + new - old if max(old, new) % min(old, new) else size * new // old
        for old, size, new in zip(exported[-count:], now[-count:], target, strict=True)
    ]


def expanded(exported: Sequence[int], target: Sequence[int]) -> list[int]:
    """Return the sizes for `expand`, with -1 where an axis stays as it is."""
    old = [None] * (len(target) - len(exported)) + list(exported)
    return [-1 if size == new else new for size, new in zip(old, target, strict=True)]


def viewed(
    exported: Sequence[int], now: Sequence[int], target: Sequence[int], joins: Joins
) -> list[int]:
    """Return the shape of a view. Of an axis that is split, the outer part takes the change."""
    if tuple(now) == tuple(exported):
        return list(target)
    rest = math.prod(exported) // abs(math.prod(target))
    target = [rest if size == -1 else size for size in target]
    shape: list[int] = []
    for source, result in _groups(exported, target):
        parts, values = tuple(target[result]), math.prod(now[source])
        joins[tuple(exported[source])] = tuple(now[source])
        if math.prod(joins.get(parts, (0,))) == values:  # it undoes an earlier view
            shape += joins[parts]
        elif parts:
            shape += [values // math.prod(parts[1:]), *parts[1:]]
    return shape


def _groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Yield the shortest runs of old axes and of new ones that hold the same values."""
    i = j = 0
    while i < len(old) or j < len(new):
        if old[i : i + 1] and new[j : j + 1] and (old[i] == 1) == (new[j] == 1):
            a, b = i + 1, j + 1
            while (more := math.prod(old[i:a]) - math.prod(new[j:b])) != 0:
                a, b = (a, b + 1) if more > 0 else (a + 1, b)
        else:  # an axis of size 1 is dropped or added
            a, b = (i + 1, j) if i < len(old) and old[i] == 1 else (i, j + 1)
        yield slice(i, a), slice(j, b)
        i, j = a, b
