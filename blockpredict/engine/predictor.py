"""Predicting one block: apply the mask, have a runner compute the rest, and encode the result."""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from funlib.geometry import Roi
from numpy.typing import NDArray
from torch import Tensor

from blockpredict.engine.encoding import encode
from blockpredict.engine.runner import BeforePass, Passes, Region, Runner
from blockpredict.engine.transfer import Transfer
from blockpredict.errors import describe
from blockpredict.plans.geometry import slices_of
from blockpredict.plans.plan import Plan
from blockpredict.volumes.mask import Mask

# How allocators, cuDNN, onnxruntime and kernels with 32-bit indices say that a pass is too large.
_TOO_LARGE = re.compile(
    "out.?of.?memory|can't allocate memory|not enough memory|failed to allocate"
    "|alloc(ation)?_failed|bad.alloc|smaller than requested bytes"
    "|unable to find (an engine|a valid cudnn algorithm)"
    "|32-?bit ?index|int_max|invalid configuration argument",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Prepared:
    """A block that has been read and is ready to compute."""

    roi: Roi  # in output voxels from the corner of the first input
    passes: Passes | None = None  # None if the mask leaves nothing to compute
    inside: Tensor | None = None  # the mask on the device; None if it covers the block


@dataclass(frozen=True)
class Computed:
    """A block's encoded values, still on the device. Each list has an entry for each output."""

    blocks: list[Tensor]
    clipped: list[int]  # the number of values that were outside the output's range


class Predictor:
    """Predicts the blocks of one job on one device, in three steps: `read`, `compute`, `fetch`.

    `compute` belongs to one thread. `read` and `fetch` may run on any number of others.
    """

    def __init__(self, plan: Plan, mask: Mask | None, runner: Runner, transfer: Transfer) -> None:
        self._plan, self._mask, self._runner, self._transfer = plan, mask, runner, transfer
        self.device = transfer.device
        self.note: Callable[[str], None] = lambda _: None  # receives remarks for the user

    def predict(self, roi: Roi) -> list[NDArray[Any]]:
        """Do all three steps on this thread."""
        return self.fetch(self.compute(self.read(roi)))

    def read(self, roi: Roi) -> Prepared:
        """Read a block's mask and input. `roi` is in voxels of the output array."""
        roi = roi + self._plan.corner
        inside = self._mask.read(roi) if self._mask else None
        if inside is None or inside.all():
            return Prepared(roi, self._runner.prepare(Region(roi)))
        if not inside.any():
            return Prepared(roi)
        box = _bounding_box(inside)
        passes = self._runner.prepare(Region(box + roi.offset, inside[box.to_slices()]))
        return Prepared(roi, passes, self._transfer.upload(inside))

    def compute(self, block: Prepared, before_pass: BeforePass = lambda _: None) -> Computed:
        """Run the model and encode its result. If memory runs out, retry in smaller passes."""
        if block.passes:
            block = replace(block, passes=block.passes.with_more_memory())
        while True:
            try:
                with torch.inference_mode():
                    return self._compute(block, before_pass)
            except Exception as error:
                text = describe(error)
                if not (_TOO_LARGE.search(str(error)) or isinstance(error, MemoryError)):
                    raise
            # Outside the handler, since the traceback holds the failed pass's tensors.
            block = self._with_smaller_passes(block, text)

    def fetch(self, computed: Computed) -> list[NDArray[Any]]:
        """Copy a computed block to the host, as a (channel, z, y, x) array for each output."""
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
        too_large = isinstance(error, RuntimeError) and bool(_TOO_LARGE.search(str(error)))
        return too_large and self._runner.use_less_memory()

    def fault_of_device(self, block: Prepared) -> str | None:
        """Try a pass on harmless input, and return its error if it has one.

        Call it after an error in `compute`, to tell a broken device from a bad block.
        """
        try:
            # Not the block's own passes, which may have shrunk since it was read.
            with torch.inference_mode():
                results = self._runner.run_on_noise(block.roi)
                sound = all(bool(result.isfinite().all()) for result in results)
        except Exception as error:
            return describe(error)
        return None if sound else "the model gave NaN or infinity"

    def _compute(self, block: Prepared, before_pass: BeforePass) -> Computed:
        allocate = torch.empty if block.passes and block.inside is None else torch.zeros
        blocks = [
            allocate(
                (*(output.stored_channels or (1,)), *block.roi.shape),
                dtype=getattr(torch, output.dtype),
                device=self.device,
            )
            for output in self._plan.outputs
        ]
        computed = Computed(blocks, [0] * len(blocks))
        if block.passes:
            block.passes.run(functools.partial(self._encode_piece, block, computed), before_pass)
        self._transfer.finish_computing()
        return computed

    def _encode_piece(
        self, block: Prepared, computed: Computed, roi: Roi, values: Sequence[Tensor]
    ) -> None:
        place = slices_of(roi, block.roi)
        inside = None if block.inside is None else block.inside[place]
        for index, output in enumerate(self._plan.outputs):
            target = computed.blocks[index][:, *place]
            computed.clipped[index] += encode(values[index], inside, output, target)

    def _with_smaller_passes(self, block: Prepared, error: str) -> Prepared:
        self._transfer.free_memory()
        if block.passes and (smaller := block.passes.with_less_memory(self.note)):
            return replace(block, passes=smaller)
        raise MemoryError(
            f"the device has no room for even the smallest tile ({error}). Use a 16-bit "
            "model.precision, a smaller blocks.shape or model.input_shape, or a larger device"
        )


def _bounding_box(inside: NDArray[np.bool_]) -> Roi:
    others = reversed(list(itertools.combinations(range(3), 2)))
    ends = [np.flatnonzero(inside.any(axes))[[0, -1]] for axes in others]
    return Roi([first for first, _ in ends], [last + 1 - first for first, last in ends])
