"""Placing the logits of a net that sees a turned or cropped input, with background around them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from funlib.geometry import Roi
from torch import Tensor

from blockpredict.engine.runner import BeforePass, Passes, Region, Runner, TakePiece
from blockpredict.geometry.blocks import slices_of
from blockpredict.geometry.conditioning import Frame
from blockpredict.geometry.planes import inverse

_CERTAIN = 128.0  # a logit whose sigmoid and softmax are exactly 0 or 1 in float32


class FramedRunner:
    """The `Runner` whose regions are output voxels, given one whose regions are a frame's."""

    streams = False

    def __init__(self, runner: Runner, frame: Frame, channels: int, device: torch.device) -> None:
        self._runner, self._frame = runner, frame
        self._background = torch.full((channels, 1, 1, 1), -_CERTAIN, device=device)
        if frame.how.has_background:
            self._background[0] = _CERTAIN

    def prepare(self, region: Region) -> "FramedPasses":
        frame, inside, inner = self._frame, region.roi.intersect(self._frame.box), None
        if not inside.empty and region.wants_any(inside):
            wanted = region.wanted
            if wanted is not None:
                wanted = np.flip(wanted[slices_of(inside, region.roi)], frame.how.mirror)
                wanted = wanted.transpose(frame.how.order)
            inner = self._runner.prepare(Region(frame.from_output(inside), wanted))
        return FramedPasses(frame, region.roi, self._background, inner)

    def use_less_memory(self) -> bool:
        return self._runner.use_less_memory()

    def run_on_noise(self, roi: Roi) -> list[Tensor]:
        return self._runner.run_on_noise(Roi((0, 0, 0), (1, 1, 1)))  # all windows have one size


@dataclass(frozen=True)
class FramedPasses:
    """The `Passes` of a `FramedRunner`. `inner` is None if nothing inside the frame is wanted."""

    frame: Frame
    roi: Roi
    background: Tensor
    inner: Passes | None

    def run(self, take: TakePiece, before_pass: BeforePass) -> None:
        how = self.frame.how
        back, flipped = [1 + a for a in inverse(how.order)], [1 + a for a in how.mirror]

        def place(piece: Roi, values: Sequence[Tensor]) -> None:
            take(self.frame.to_output(piece), [v.permute(0, *back).flip(flipped) for v in values])

        if self.inner:
            self.inner.run(place, before_pass)
        for piece in _around(self.frame.box, self.roi):
            take(piece, [self.background.repeat(1, *piece.shape)])

    def with_more_memory(self) -> "FramedPasses":
        return replace(self, inner=self.inner and self.inner.with_more_memory())

    def with_less_memory(self, note: Callable[[str], None]) -> "FramedPasses | None":
        smaller = self.inner and self.inner.with_less_memory(note)
        return replace(self, inner=smaller) if smaller else None


def _around(box: Roi, roi: Roi) -> Iterator[Roi]:
    """Cut the part of a region that lies outside a box into pieces."""
    cuts = [
        sorted({begin, end, *(cut for cut in inner if begin < cut < end)})
        for begin, end, *inner in zip(roi.begin, roi.end, box.begin, box.end, strict=True)
    ]
    for ranges in itertools.product(*map(itertools.pairwise, cuts)):
        piece = Roi([begin for begin, _ in ranges], [end - begin for begin, end in ranges])
        if not box.contains(piece):
            yield piece
