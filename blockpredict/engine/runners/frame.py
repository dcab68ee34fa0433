"""Placing the logits of a net that sees a turned or cropped input, with background around them."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from funlib.geometry import Roi
from torch import Tensor

from blockpredict.engine.runners.interface import BeforePass, Passes, Region, Runner, TakePartial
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

    def prepare(self, region: Region) -> Passes:
        frame, inside, inner = self._frame, region.roi.intersect(self._frame.box), None
        if not inside.empty and region.wants_any(inside):
            if (wanted := region.part(inside).wanted) is not None:
                wanted = np.flip(wanted, frame.how.mirror).transpose(frame.how.order)
            inner = self._runner.prepare(Region(frame.from_output(inside), wanted, region.carry))
        return functools.partial(self._run, region.roi, inner)

    def _run(
        self, roi: Roi, inner: Passes | None, take: TakePartial, before_pass: BeforePass
    ) -> None:
        how = self._frame.how
        back, flipped = [1 + a for a in inverse(how.order)], [1 + a for a in how.mirror]

        def place(partial: Roi, values: Sequence[Tensor]) -> None:
            take(
                self._frame.to_output(partial), [v.permute(0, *back).flip(flipped) for v in values]
            )

        if inner:
            inner(place, before_pass)
        for partial in _around(self._frame.box, roi):
            take(partial, [self._background.repeat(1, *partial.shape)])


def _around(box: Roi, roi: Roi) -> Iterator[Roi]:
    """Cut what lies outside a box, of a region, into boxes."""
    cuts = [
        sorted({begin, end, *(cut for cut in inner if begin < cut < end)})
        for begin, end, *inner in zip(roi.begin, roi.end, box.begin, box.end, strict=True)
    ]
    for ranges in itertools.product(*map(itertools.pairwise, cuts)):
        partial = Roi([begin for begin, _ in ranges], [end - begin for begin, end in ranges])
        if not box.contains(partial):
            yield partial
