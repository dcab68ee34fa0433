"""Reading a sweep's input in slabs, one ahead of the rows that are being computed."""

import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future

import torch
from torch import Tensor

from blockpredict.engine.feeding import Feeder, RawInput
from blockpredict.engine.inference import Inference
from blockpredict.engine.sweep.boxes import Box, area, with_rows
from blockpredict.geometry.blocks import round_up
from blockpredict.geometry.receptive_field import Span, Tile

# A slab is whole chunks of the input, so that each is decoded once, unless that is too large.
_LEAST_BYTES, _MOST_BYTES = 2**24, 2**28


class InputSlabs:
    """The slabs of one column's input. Boxes are in voxels of the padded input."""

    def __init__(self, inference: Inference, feeder: Feeder, box: Box, axis: int) -> None:
        self._feeder, self.box, self.axis = feeder, box, axis
        self._pads = [own.pad for own in inference.model.axes]
        row_bytes = inference.input_voxel_bytes * area(box, axis)
        chunk = inference.inputs[0].info.chunk_shape[axis]
        rows = round_up(math.ceil(_LEAST_BYTES / row_bytes), chunk)
        rows = min(rows, math.ceil(_MOST_BYTES / row_bytes))
        (begin, end), pad = box[axis], self._pads[axis]
        cuts = [begin, *range(pad + round_up(max(1, begin - pad + 1), rows), end, rows), end]
        self.boxes = [with_rows(box, axis, *pair) for pair in itertools.pairwise(cuts)]

    def read(self, number: int) -> RawInput:
        return self._feeder.read([self.tile(self.boxes[number])])

    def read_ahead(
        self, first: RawInput | None, thread: Executor
    ) -> Iterator[tuple[Box, RawInput]]:
        """Yield each slab, while the thread reads the next. `first` may be read already."""
        following: Future[RawInput] | None = None
        for number, box in enumerate(self.boxes):
            raw = following.result() if following else first or self.read(0)
            if number + 1 < len(self.boxes):
                following = thread.submit(self.read, number + 1)
            yield box, raw

    def normalised(self, raw: RawInput, box: Box) -> list[Tensor]:
        return self._feeder.tiles(raw, [self.tile(box)])

    def tile(self, box: Box) -> Tile:
        """Return a tile that reads a box, and keeps nothing."""
        axes = zip(box, self._pads, strict=True)
        return Tile(tuple(Span(begin - pad, end - begin, 0, 0, 0) for (begin, end), pad in axes))


class InputStream:
    """Hands out the rows of one column's input in order, and drops each slab after its last use."""

    def __init__(
        self,
        slabs: InputSlabs,
        first: RawInput | None,
        readers: int,
        thread: Executor,
        scan: Callable[[Box, list[Tensor]], None],
    ) -> None:
        """`readers` is how many of the model's inputs will be asked for.

        `scan` is shown each row of all inputs once, before any of them is handed out.
        """
        self._slabs, self._readers = slabs, readers
        self._scan, self._scanned = scan, slabs.box[slabs.axis][0]
        self._coming = slabs.read_ahead(first, thread)
        self._held: list[tuple[Box, RawInput]] = []
        self._done: dict[int, int] = {}  # rows, by input

    def take(self, index: int, box: Box) -> Tensor:
        """Return the next rows of one input, normalised, as (1, channel, z, y, x)."""
        axis, end = self._slabs.axis, box[self._slabs.axis][1]
        while not self._held or self._held[-1][0][axis][1] < end:
            self._held.append(next(self._coming))
        inputs = self._normalised(box)
        if end > self._scanned:
            new, self._scanned = with_rows(self._slabs.box, axis, self._scanned, end), end
            self._scan(new, inputs if new == box else self._normalised(new))
        self._done[index] = end
        if len(self._done) == self._readers:
            self._held = [s for s in self._held if s[0][axis][1] > min(self._done.values())]
        return inputs[index]

    def _normalised(self, box: Box) -> list[Tensor]:
        axis, (begin, end), parts = self._slabs.axis, box[self._slabs.axis], []
        for own, raw in self._held:
            first, stop = max(begin, own[axis][0]), min(end, own[axis][1])
            if first < stop:
                parts.append(self._slabs.normalised(raw, with_rows(box, axis, first, stop)))
        if len(parts) == 1:
            return parts[0]
        return [torch.cat(own, 2 + axis) for own in zip(*parts, strict=True)]
