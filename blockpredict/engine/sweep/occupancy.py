"""Finding where a sweep's input is blank, and so which boxes of each layer need no computing."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from blockpredict.engine.sweep.blank_volume import Blank, BlankVolume
from blockpredict.engine.sweep.boxes import Box, around, corner, intersection, lengths, with_rows
from blockpredict.engine.sweep.calls import view_of
from blockpredict.engine.sweep.cover import cover
from blockpredict.engine.sweep.layers import Layer
from blockpredict.engine.sweep.schedule import Schedule
from blockpredict.geometry.blocks import round_up

_CELL = 4  # voxels along each side of a row; as many as an int32 has bytes
_PROBE_SPACING = 8
# Rows are searched if so much of them is one value, or is padding.
_LEAST_BLANK_SHARE, _LEAST_PADDING_SHARE = 1 / 32, 1 / 4

_Bits = tuple[int, ...]  # a float32 for each channel. As bits, NaN equals itself.
_Flags = NDArray[np.bool_]
_Indices = NDArray[np.int64]
_Ranges = tuple[_Indices, _Indices]  # begins and ends


@dataclass(frozen=True)
class _Rows:
    """Some rows of the input, and their cells that differ from a blank volume's."""

    begin: int
    value: _Bits | None  # None if only padding is blank, which suits any value
    occupied: _Flags  # (row, cell, cell)


class Occupancy:
    """Which cells of one column's input are not blank. Rows have one blank value each."""

    def __init__(
        self, schedule: Schedule, volume: Box, volume_for: Callable[[Blank], BlankVolume]
    ) -> None:
        """`volume` is the box of the padded input around which all has one value."""
        self._schedule, self._volume, self._volume_for = schedule, volume, volume_for
        self._axis = axis = schedule.axis
        self._order = (axis, *(other for other in range(3) if other != axis))
        self._rows: list[_Rows] = []  # those that are missing are occupied throughout
        self._outside: _Bits | None = None
        # The first row that each layer has yet to compute, while it has any.
        self._next = {k: schedule.boxes[k][axis][0] for k in schedule.layers[:-1] if k.operands}

    def scan(self, box: Box, inputs: Sequence[Tensor]) -> None:
        """Take note of the next rows of the normalised inputs, each (1, channel, z, y, x)."""
        self._forget_used()
        bits = [x[0].view(torch.int32) for x in inputs]
        inside, value = intersection(box, self._volume), None

        def within(values: Tensor) -> Tensor:
            assert inside
            return view_of(values, (-3, -2, -1), corner(box), inside)

        if inside:
            value = _commonest(
                list(map(within, bits)), self._rows[-1].value if self._rows else None
            )
            share = math.prod(lengths(inside)) / math.prod(lengths(box))
            if value is None and share > 1 - _LEAST_PADDING_SHARE:
                return
        rows, *sides = (lengths(box)[axis] for axis in self._order)
        cells = bits[0].new_zeros((rows, *(round_up(n, _CELL) for n in sides)), dtype=torch.bool)
        differs = cells[:, : sides[0], : sides[1]].movedim(0, self._axis)
        for own in around(inside, box) if inside else [box]:
            padding = [view_of(x, (1, 2, 3), corner(box), own) for x in bits]
            self._outside = self._outside or tuple(
                n for x in padding for n in x[:, 0, 0, 0].tolist()
            )
            _mark(view_of(differs, (0, 1, 2), corner(box), own), padding, self._outside)
        if value:
            _mark(within(differs), list(map(within, bits)), value)
        elif inside:
            within(differs).fill_(True)
        words = cells.view(torch.uint8).unflatten(1, (-1, _CELL)).amax(2).view(torch.int32)
        self._rows.append(_Rows(box[self._axis][0], value, (words != 0).cpu().numpy()))

    def split(self, layer: Layer, box: Box) -> tuple[list[Box], list[tuple[Box, BlankVolume]]]:
        """Cut a layer's next rows into the boxes to compute, and those of a blank volume."""
        self._next[layer] = box[self._axis][1]
        if not self._rows:
            return [box], []
        begin, end = (n - self._schedule.boxes[layer][self._axis][0] for n in box[self._axis])
        firsts, stops = (own[begin:end] for own in self._sources[layer][self._axis])
        value, occupied = self._occupied(firsts[0], stops[-1])
        if not value:
            return [box], []
        firsts, stops = firsts - firsts[0], stops - firsts[0]
        volume = self._volume_for(Blank(self._volume, value, self._outside or value))
        # The volume's corners occur once each, so they are computed in place.
        corners = self._corners(box, volume.middles[layer])
        by_row = _any_within(np.asarray(occupied.reshape(len(occupied), -1).any(1)), firsts, stops)
        rows = np.flatnonzero(by_row | corners[0] if corners else by_row)
        if not len(rows):
            return [], [(box, volume)]
        active = np.asarray(occupied[firsts[rows[0]] : stops[rows[-1]]].any(0))
        for cells in self._cells[layer]:
            active = _any_within(active, *cells).T
        if corners:
            active |= corners[1]
        begin = box[self._axis][0]
        trimmed = with_rows(box, self._axis, begin + int(rows[0]), begin + int(rows[-1]) + 1)
        cost = functools.partial(self._schedule.cost, layer)
        computed, blank = cover(trimmed, self._order[1:], active, _CELL, cost)
        if sum(map(cost, computed)) >= cost(box):
            return [box], []
        return computed, [(own, volume) for own in (*around(trimmed, box), *blank)]

    def _corners(self, box: Box, middle: Box) -> tuple[_Flags, _Flags] | None:
        """Return the rows and the cells of a box that are outside the middle along all axes."""
        if any(a <= begin and end <= b for (a, b), (begin, end) in zip(middle, box, strict=True)):
            return None
        rows, *sides = (_beyond(middle[axis], box[axis]) for axis in self._order)
        cells = (np.logical_or.reduceat(own, range(0, len(own), _CELL)) for own in sides)
        return rows, np.outer(*cells)

    def _occupied(self, begin: int, end: int) -> tuple[_Bits | None, _Flags]:
        """Return the latest blank value of some input rows, and the cells that differ from it."""
        near = [r for r in self._rows if r.begin < end and r.begin + len(r.occupied) > begin]
        value = next((rows.value for rows in reversed(near) if rows.value), self._outside)
        occupied = np.ones((end - begin, *self._rows[0].occupied.shape[1:]), bool)
        for rows in near:
            if rows.value in (value, None):
                own = rows.occupied[max(0, begin - rows.begin) : end - rows.begin]
                occupied[max(0, rows.begin - begin) :][: len(own)] = own
        return value, occupied

    def _forget_used(self) -> None:
        if self._rows:
            axis, boxes, first = self._axis, self._schedule.boxes, math.inf
            for layer, row in self._next.items():
                if row < boxes[layer][axis][1]:
                    first = min(first, self._sources[layer][axis][0][row - boxes[layer][axis][0]])
            self._rows = [rows for rows in self._rows if rows.begin + len(rows.occupied) > first]

    @functools.cached_property
    def _cells(self) -> dict[Layer, list[_Ranges]]:
        """For each layer and side of a row, the input's cells on which each cell depends."""

        def under(firsts: _Indices, stops: _Indices, begin: int) -> _Ranges:
            stops = np.maximum.reduceat(stops, range(0, len(stops), _CELL))
            return (firsts[::_CELL] - begin) // _CELL, -((begin - stops) // _CELL)

        begins = corner(self._schedule.input_box)
        return {
            layer: [under(*own[axis], begins[axis]) for axis in self._order[1:]]
            for layer, own in self._sources.items()
        }

    @functools.cached_property
    def _sources(self) -> dict[Layer, list[_Ranges]]:
        """For each layer and axis, the range of the input on which each voxel depends."""
        found: dict[Layer, list[_Ranges]] = {}
        for layer in self._schedule.layers[:-1]:
            found[layer] = [_input_ranges(self._schedule, layer, axis, found) for axis in range(3)]
        return found


def _input_ranges(
    schedule: Schedule, layer: Layer, axis: int, known: dict[Layer, list[_Ranges]]
) -> _Ranges:
    voxels: Any = np.arange(*schedule.boxes[layer][axis])
    if not layer.operands:
        return voxels, voxels + 1
    field, firsts, stops = layer.first.receptive_fields[axis], [], []
    for operand in layer.operands:
        size = schedule.sizes[operand.node][axis]
        if field.pads_itself:
            needs = np.array([field.needs(voxel, voxel + 1, size) for voxel in voxels])
        else:  # the same, but at once
            needs = np.stack([field.start(voxels), field.stop(voxels + 1)], 1)
        for link in operand.links:
            begin, end = schedule.used[link][axis]
            ends = (needs - [0, 1] + link.offset[axis]).clip(begin, end - 1)
            ends -= schedule.boxes[link.source][axis][0]
            firsts.append(known[link.source][axis][0][ends.min(1)])
            stops.append(known[link.source][axis][1][ends.max(1)])
    return np.min(firsts, 0), np.max(stops, 0)


def _commonest(bits: Sequence[Tensor], last: _Bits | None) -> _Bits | None:
    """Return the value that fills enough of some rows, judging by a few of their voxels."""
    probes = (slice(None), *[slice(None, None, _PROBE_SPACING)] * 3)
    sample = np.concatenate([x[probes].cpu().numpy() for x in bits])
    # A value that only recurs, as in a dark or binary image, is not blank.
    is_flat = np.ones(sample.shape[1:], bool)
    for axis in (1, 2, 3):
        is_flat &= (sample == np.roll(sample, 1, axis)).all(0)
    flat, least = sample[:, is_flat], _LEAST_BLANK_SHARE * is_flat.size
    if flat.shape[1] < least:
        return None
    _, firsts, counts = np.unique(flat.sum(0), return_index=True, return_counts=True)
    # A change of value has all rows around it computed.
    if last and 2 * np.all(last == flat.T, 1).sum() > counts.max():
        return last
    return tuple(flat[:, firsts[counts.argmax()]].tolist()) if counts.max() >= least else None


def _mark(differs: Tensor, bits: Sequence[Tensor], value: _Bits) -> None:
    for channel, own in zip((channel for x in bits for channel in x), value, strict=True):
        differs |= channel != own


def _beyond(middle: tuple[int, int], voxels: tuple[int, int]) -> _Flags:
    indices = np.arange(*voxels)
    return (indices < middle[0]) | (indices >= middle[1])


def _any_within(flags: _Flags, firsts: _Indices, stops: _Indices) -> _Flags:
    """Return whether any flag is set in each of some ranges along the first axis."""
    sums = np.zeros((len(flags) + 1, *flags.shape[1:]), np.int32)
    np.cumsum(flags, 0, out=sums[1:])
    return np.asarray(sums[stops] > sums[firsts])
