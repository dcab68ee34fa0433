"""Predicting one block: apply the mask, have a runner compute the rest, and encode the result."""

import itertools
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from funlib.geometry import Roi
from numpy.typing import NDArray
from torch import Tensor

from blockpredict.engine.inference import Inference
from blockpredict.engine.memory import Memory, is_too_large
from blockpredict.engine.runners.interface import BeforePass, Passes, Runner, counting_on
from blockpredict.engine.slabs import (
    OPEN_IN_ORDER,
    Computed,
    Slab,
    SlabFiller,
    region_of,
    uploaded_mask,
)
from blockpredict.engine.transfer import Transfer
from blockpredict.errors import describe
from blockpredict.volumes.mask import Mask


@dataclass(frozen=True)
class SlabRun:
    """Consecutive slabs that the runner computes in one go: many if it streams, or else one."""

    slabs: list[Slab]
    passes: Passes
    inside: Tensor | None  # the first slab's mask on the device; None if it covers the slab
    room: int  # the budget for which the passes were chosen


@dataclass(frozen=True)
class Prepared:
    """A block whose mask and first input have been read, ready to compute."""

    slabs: list[Slab]
    first: SlabRun | None  # None if the mask leaves nothing to compute


def _store_nowhere(slab: Computed) -> None:
    raise TypeError("a block of several slabs needs a function that stores them")


class Predictor:
    """Predicts the blocks of one job on one device, in three steps: `read`, `compute`, `fetch`.

    `compute` belongs to one thread. `read` and `fetch` may run on any number of others.
    """

    def __init__(
        self,
        inference: Inference,
        mask: Mask | None,
        runner: Runner,
        transfer: Transfer,
        memory: Memory,
        pass_on_noise: Callable[[], Sequence[Tensor]],
    ) -> None:
        self._inference, self._mask, self._runner = inference, mask, runner
        self._transfer, self._pass_on_noise = transfer, pass_on_noise
        self.device, self.memory = transfer.device, memory
        self._longest_run = sys.maxsize  # in slabs

    def predict(self, roi: Roi) -> list[NDArray[Any]]:
        """Do all three steps on this thread, with the region as one slab."""
        return self.fetch(self.compute(self.read(roi)))

    def read(self, *rois: Roi) -> Prepared:
        """Read a block's mask and first input. `rois` are its slabs, in voxels of the output."""
        corner = self._inference.roi.begin
        slabs = [Slab.read(number, roi + corner, self._mask) for number, roi in enumerate(rois)]
        first = self._first_run(slabs)
        return Prepared(slabs, self._prepare(first) if first else None)

    def compute(
        self,
        block: Prepared,
        before_pass: BeforePass = lambda _: None,
        store: Callable[[Computed], None] = _store_nowhere,
    ) -> Computed:
        """Run the model and encode its result. If memory runs out, retry in smaller passes.

        Each slab goes to `store` once, as soon as it is finished. The last is returned instead.
        """
        filler = SlabFiller(self._inference, block.slabs, self._transfer, store)
        run = block.first
        with torch.inference_mode(), ThreadPoolExecutor(1, "read-ahead") as reader:
            while filler.unfinished:
                if not filler.unfinished[0].wanted_voxels:
                    filler.finish_empty(filler.unfinished[0])
                    continue
                slabs = self._first_run(filler.unfinished)
                self.memory.grow()
                if not run or run.slabs != slabs or self.memory.voxels > 2 * run.room:
                    run = self._prepare(slabs)
                later = [s for s in filler.unfinished[len(slabs) :] if s.wanted_voxels]
                following: Future[SlabRun] | None = None
                if later:
                    following = reader.submit(self._prepare, self._first_run(later))
                counting = counting_on(before_pass, len(later) / len(slabs))
                if self._fill(run, filler, counting):
                    run = following.result() if following else None
                else:
                    run = None
        return filler.last

    def fetch(self, computed: Computed) -> list[NDArray[Any]]:
        """Copy a computed slab to the host, as a (channel, z, y, x) array for each output."""
        return [self._transfer.download(block) for block in computed.blocks]

    def fault_of_transfer(self) -> str | None:
        """Try a tiny copy to the device and back, and return its error if it has one.

        Call it after an error in `read` or `fetch`: a broken GPU fails every call from then on.
        """
        try:
            self._transfer.download(self._transfer.upload(np.zeros(1, np.uint8)))
        except Exception as error:
            return describe(error)
        return None

    def made_room_after(self, error: Exception) -> bool:
        """Shrink later passes if `read` failed for lack of memory. Return whether they shrank."""
        return isinstance(error, RuntimeError) and is_too_large(error) and self.memory.make_room()

    def fault_of_device(self) -> str | None:
        """Try a pass on harmless input, and return its error if it has one.

        Call it after an error in `compute`, to tell a broken device from a bad block.
        """
        try:
            with torch.inference_mode():
                sound = all(bool(result.isfinite().all()) for result in self._pass_on_noise())
        except Exception as error:
            return describe(error)
        return None if sound else "the model gave NaN or infinity"

    def _first_run(self, slabs: Sequence[Slab]) -> list[Slab]:
        """Return the first slabs that the runner can take together, skipping masked ones."""
        wanted = itertools.dropwhile(lambda slab: not slab.wanted_voxels, slabs)
        run: list[Slab] = []
        for slab in itertools.islice(wanted, self._longest_run if self._runner.streams else 1):
            if not slab.wanted_voxels or (run and slab.number != run[-1].number + 1):
                break
            run.append(slab)
        return run

    def _prepare(self, slabs: list[Slab]) -> SlabRun:
        room = self.memory.voxels
        passes = self._runner.prepare(region_of(slabs, self._inference.slab_axis))
        return SlabRun(slabs, passes, uploaded_mask(slabs[0], self._transfer), room)

    def _fill(self, run: SlabRun, filler: SlabFiller, before_pass: BeforePass) -> bool:
        """Compute a run of slabs. Return False if memory ran out, and some are unfinished."""
        try:
            filler.open(run.slabs[0], run.inside)
            run.passes(filler.take, before_pass)
        except Exception as error:
            if filler.is_storing or not (is_too_large(error) or isinstance(error, MemoryError)):
                raise
            text = describe(error)
        else:
            if left := [slab for slab in run.slabs if slab in filler.unfinished]:
                place = self._inference.describe(left[0].roi)
                raise RuntimeError(f"the passes did not cover all of {place}")
            return True
        # Outside the handler, since the traceback holds the failed pass's tensors.
        opened = filler.drop_open()
        self._transfer.free_memory()
        if opened > OPEN_IN_ORDER:  # the runner goes column by column
            self._longest_run = opened // 2 + 1
        elif not self.memory.shrink():
            raise MemoryError(
                f"the device has no room for even the smallest tile ({text}). Use a 16-bit "
                "model.precision, a smaller blocks.shape or model.input_shape, or a larger device"
            )
        return False
