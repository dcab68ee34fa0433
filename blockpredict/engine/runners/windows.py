"""Running blended windows through a block, each window once.

A window reaches into several slabs, so its sums are carried from one slab to the next. The runners
between `CarryingRunner` and `WindowRunner` know nothing of that: they get a slab at a time.
"""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from funlib.geometry import Roi
from torch import Tensor

from blockpredict.engine.inference import Inference
from blockpredict.engine.runners.blending import Blender, Direction, window_weights
from blockpredict.engine.runners.interface import (
    BeforePass,
    Passes,
    Region,
    Runner,
    TakePartial,
    counting_on,
)
from blockpredict.engine.runners.tiles import TilePasses, TileRunner
from blockpredict.geometry.blocks import ceil_div
from blockpredict.geometry.receptive_field import Tile
from blockpredict.geometry.tiling import Tiling


@dataclass(frozen=True)
class Carry:
    """What the slabs of one region share: the windows of each plane."""

    axis: int  # of the stored volume, along which the windows follow each other
    windows: dict["WindowRunner", "_Windows"] = field(default_factory=dict)


class CarryingRunner:
    """The outermost `Runner` of blended windows. It hands on slabs that share a `Carry`."""

    def __init__(self, runner: Runner, inference: Inference) -> None:
        self._runner, self._axis = runner, min(inference.slab_axis, inference.carry_axis)
        self.streams = inference.carries_sums

    def prepare(self, region: Region) -> Passes:
        carry = Carry(self._axis)
        slabs = [self._runner.prepare(replace(slab, carry=carry)) for slab in region.slabs()]
        for windows in carry.windows.values():
            windows.plan()
        return functools.partial(self._run, slabs, carry)

    def _run(
        self, slabs: list[Passes], carry: Carry, take: TakePartial, before_pass: BeforePass
    ) -> None:
        with ThreadPoolExecutor(1, "read-ahead") as reader, contextlib.ExitStack() as stack:
            for windows in carry.windows.values():
                stack.enter_context(windows.running(reader))
            for passes in slabs:
                passes(take, before_pass)


class WindowRunner:
    """The `Runner` that blends the windows of one plane. Its regions have a `Carry`."""

    streams = False

    def __init__(self, inference: Inference, tiles: TileRunner, device: torch.device) -> None:
        self.inference, self.tiles = inference, tiles
        self.weights = functools.lru_cache(1)(
            functools.partial(window_weights, inference.model, device)
        )

    def prepare(self, region: Region) -> Passes:
        carry = region.carry
        assert isinstance(carry, Carry)
        if self not in carry.windows:
            carry.windows[self] = _Windows(self, carry.axis)
        return carry.windows[self].add(region)


class _Windows:
    """The windows of consecutive slabs. Each is computed with the first slab that it reaches.

    `add` all slabs and `plan`. Then the passes of the slabs can be called in order, in `running`.
    """

    def __init__(self, runner: WindowRunner, stored_axis: int) -> None:
        self._runner, self._inference = runner, runner.inference
        order, mirror = self._inference.view
        self._direction = Direction(order.index(stored_axis), stored_axis in mirror)
        # Floats round differently in another order. This one is the same for any blocks.
        others = [order.index(axis) for axis in range(3) if axis != stored_axis]
        self._order = [self._direction, *(Direction(i, order[i] in mirror) for i in others)]
        self._rois: list[Roi] = []
        self._wanted: set[tuple[int, ...]] = set()  # the corner of each window or section
        self._steps: list[list[Tile]] = []  # for each slab
        self._state: tuple[Blender, Iterator[TilePasses]] | None = None

    def add(self, slab: Region) -> Passes:
        """Note which windows a slab wants. One that a later slab wants can't wait for its turn."""
        ranges = zip(self._inference.tilers(), slab.roi.begin, slab.roi.end, strict=True)
        spans = [tiler.spans(begin, end, tiler.axis.min_size) for tiler, begin, end in ranges]
        corners: Iterator[tuple[int, ...]] = itertools.product(
            *([span.start for span in own] for own in spans)
        )
        if (wanted := slab.wanted) is not None:
            for axis, (own, begin) in enumerate(zip(spans, slab.roi.begin, strict=True)):
                rows = np.moveaxis(wanted, axis, 0)
                each = [rows[span.keep_from - begin : span.keep_to - begin].any(0) for span in own]
                wanted = np.stack(each, axis)
            corners = itertools.compress(corners, wanted.ravel())
        self._wanted.update(corners)
        self._rois.append(slab.roi)
        return functools.partial(self._run, len(self._rois) - 1)

    def plan(self) -> None:
        """Share the wanted windows out among the slabs, and read the input of the first."""
        self._tiling = self._cover()
        tiles = sorted(filter(self._is_wanted, self._tiling.tiles), key=self._place_in_order)
        ends = [self._direction.rows(roi)[1] for roi in self._rois]
        self._steps = [[] for _ in ends]
        for tile in tiles:
            self._steps[bisect.bisect(ends, self._direction.rows(tile.keep)[0])].append(tile)
        self._first = self._read(0)

    @contextlib.contextmanager
    def running(self, reader: Executor) -> Iterator[None]:
        tiles, weights = itertools.chain(*self._steps), self._runner.weights(self._tiling.shape)
        self._state = Blender(self._rois, tiles, self._direction, weights), self._inputs(reader)
        try:
            yield
        finally:
            self._state = None  # after a lack of memory, the next attempt needs that of the sums

    def _cover(self) -> Tiling:
        """Cover all slabs. A 2D model's tiles take no more sections than one slab has."""
        box, axis = functools.reduce(Roi.union, self._rois), self._direction.axis
        shape = list(box.shape)
        shape[axis] = ceil_div(shape[axis], len(self._rois))
        return self._runner.tiles.tiling_like(Roi(box.begin, shape), box)

    def _is_wanted(self, tile: Tile) -> bool:
        starts = (
            [span.start] if axis.is_fixed else range(span.keep_from, span.keep_to)
            for axis, span in zip(self._inference.model.axes, tile.spans, strict=True)
        )
        return not self._wanted.isdisjoint(itertools.product(*starts))

    def _place_in_order(self, tile: Tile) -> list[int]:
        return [tile.spans[axis].start * (-1 if back else 1) for axis, back in self._order]

    def _read(self, number: int) -> TilePasses:
        tiling = self._tiling.only(self._steps[number])
        return self._runner.tiles.passes_of(Region(self._rois[number]), tiling)

    def _inputs(self, reader: Executor) -> Iterator[TilePasses]:
        """Yield the passes of each slab that has windows of its own, while the next are read."""
        passes = self._first
        for number in range(1, len(self._steps)):
            if self._steps[number]:
                following: Future[TilePasses] = reader.submit(self._read, number)
                yield passes
                passes = following.result()
        yield passes

    def _run(self, number: int, take: TakePartial, before_pass: BeforePass) -> None:
        assert self._state
        blender, inputs = self._state

        def add(tile: Tile, kept: Sequence[Tensor]) -> None:
            blender.hand_over(take, before=tile)
            blender.add(tile, kept)

        blender.start_slab(number)
        if own := len(self._steps[number]):
            later = sum(map(len, self._steps[number + 1 :]))
            self._runner.tiles.run_tiles(next(inputs), add, counting_on(before_pass, later / own))
        blender.hand_over(take)
