"""Boxes as plain tuples. A sweep handles so many that `Roi` would be too slow."""

import math
from collections.abc import Sequence

Box = tuple[tuple[int, int], ...]  # begin and end along z, y, x


def corner(box: Box) -> list[int]:
    return [begin for begin, _ in box]


def lengths(box: Box) -> tuple[int, ...]:
    return tuple(end - begin for begin, end in box)


def area(box: Box, axis: int) -> int:
    """Return the voxels in one row of a box."""
    return math.prod(end - begin for index, (begin, end) in enumerate(box) if index != axis)


def with_rows(box: Box, axis: int, begin: int, end: int) -> Box:
    return (*box[:axis], (begin, end), *box[axis + 1 :])


def shifted(box: Box, offset: Sequence[int]) -> Box:
    return tuple((begin + n, end + n) for (begin, end), n in zip(box, offset, strict=True))


def intersection(first: Box, second: Box) -> Box | None:
    for (a, b), (c, d) in zip(first, second, strict=True):
        if b <= c or d <= a:
            return None
    return tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))


def union(boxes: Sequence[Box]) -> Box:
    ranges = zip(*boxes, strict=True)
    return tuple((min(a for a, _ in own), max(b for _, b in own)) for own in ranges)


def around(inner: Box, box: Box) -> list[Box]:
    """Cut what lies outside `inner`, of a box that contains it, into boxes."""
    boxes = []
    for axis, (first, stop) in enumerate(inner):
        sides = (box[axis][0], first), (stop, box[axis][1])
        boxes += [with_rows(box, axis, begin, end) for begin, end in sides if begin < end]
        box = with_rows(box, axis, first, stop)
    return boxes
