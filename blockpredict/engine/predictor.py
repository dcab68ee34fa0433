"""One region of the output: read its input, then compute it tile by tile."""

import itertools
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from funlib.geometry import Roi
from numpy.typing import NDArray
from torch import Tensor

from blockpredict.engine.blending import Blender, gaussian_weights
from blockpredict.engine.budget import TileBudget
from blockpredict.engine.encoding import encode
from blockpredict.engine.feeding import Feeder, RawInput
from blockpredict.engine.network import Network
from blockpredict.engine.self_check import SelfCheck
from blockpredict.engine.sources import Sources
from blockpredict.engine.transfer import Transfer
from blockpredict.errors import describe
from blockpredict.plans.geometry import Tile, ceil_div, slices_of
from blockpredict.plans.plan import Plan
from blockpredict.plans.tiling import MODEST_FOOTPRINT, MOST_ELEMENTS, Tiling

_LARGEST_BATCH = 64
# How allocators, cuDNN, onnxruntime and kernels with 32-bit indices say that a tile is too large.
_TOO_LARGE = re.compile(
    "out.?of.?memory|can't allocate memory|not enough memory|failed to allocate"
    "|alloc(ation)?_failed|bad.alloc|smaller than requested bytes"
    "|unable to find (an engine|a valid cudnn algorithm)"
    "|32-?bit ?index|int_max|invalid configuration argument",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Prepared:
    roi: Roi  # in output voxels from the corner of the first input
    tiling: Tiling | None = None  # None if the mask leaves nothing to compute
    rung: int = 0
    raw: RawInput | None = None
    inside: Tensor | None = None  # None if all of it is in the mask
    room: int = 0  # the budget for which the tiles were chosen


@dataclass(frozen=True)
class Computed:
    blocks: list[Tensor]
    clipped: list[int]


class Predictor:
    """`compute` belongs to one thread. `read` and `fetch` may run on any number of others."""

    def __init__(
        self, plan: Plan, sources: Sources, device: torch.device, tile_voxels: int
    ) -> None:
        self._plan, self.device = plan, device
        self.network = Network(plan, sources.model_for(str(device)), device)
        self.budget = TileBudget(plan, tile_voxels, on_cpu=device.type == "cpu")
        self._mask = sources.mask_on(plan)
        self._transfer = Transfer(device)
        self._feeder = Feeder(plan, sources.inputs, self._transfer)
        self._check = SelfCheck(plan, self.network, self._feeder, device)
        self.note: Callable[[str], None] = lambda _: None

    def measures_only(self) -> None:
        """For timing: no other tile sizes, and no self-check."""
        self._check.turn_off()
        self.budget.measures = False

    def predict(self, roi: Roi) -> list[NDArray[Any]]:
        return self.fetch(self.compute(self.read(roi)))

    def read(self, roi: Roi) -> Prepared:
        """`roi` is in voxels of the output array."""
        roi = needed = roi + self._plan.corner
        inside = self._mask.read(roi) if self._mask else None
        if inside is not None and not inside.any():
            return Prepared(roi)
        if inside is not None and inside.all():
            inside = None
        if inside is not None:
            needed = _bounding_box(inside) + roi.offset
        room = self.budget.voxels
        tiling, rung = self.budget.tiling(needed)
        if inside is not None:
            tiling = tiling.only([t for t in tiling.tiles if inside[slices_of(t.keep, roi)].any()])
        raw = self._feeder.read(tiling.tiles)
        uploaded = None if inside is None else self._transfer.upload(inside)
        return Prepared(roi, tiling, rung, raw, uploaded, room)

    def compute(
        self, block: Prepared, before_pass: Callable[[int], None] = lambda _: None
    ) -> Computed:
        """`before_pass` is told how many passes will follow this one, and may raise."""
        self.budget.grow_with_free_memory()
        if block.tiling and len(block.tiling.tiles) > 1 and self.budget.voxels > 2 * block.room:
            block = self.read(block.roi - self._plan.corner)
        while True:
            try:
                with torch.inference_mode():
                    return self._compute(block, before_pass)
            except Exception as error:
                text = describe(error)
                if not (_TOO_LARGE.search(str(error)) or isinstance(error, MemoryError)):
                    raise
            block = self._with_smaller_tiles(block, text)

    def fetch(self, computed: Computed) -> list[NDArray[Any]]:
        return [self._transfer.download(block) for block in computed.blocks]

    def fault_of_transfer(self) -> str | None:
        """After an error in `read` or `fetch`: a broken GPU fails every call from then on."""
        try:
            self._transfer.download(self._transfer.upload(np.zeros(1, np.uint8)))
        except Exception as error:
            return describe(error)
        return None

    def made_room_after(self, error: Exception) -> bool:
        """Whether `read` only lacked memory that tiles had taken, and they are smaller now."""
        too_large = isinstance(error, RuntimeError) and bool(_TOO_LARGE.search(str(error)))
        lacked_room = too_large and self.budget.voxels > MODEST_FOOTPRINT
        if lacked_room:
            self.budget.lower_below(self.budget.voxels)
        return lacked_room

    def fault_of_device(self, block: Prepared) -> str | None:
        """After an error in `compute`: does harmless input of a like shape fail too?"""
        try:
            # Not the block's own tiles, which may have shrunk since it was read.
            shape = self.budget.tiling(block.roi)[0].shape
            with torch.inference_mode(), self.network.uncompiled():
                results = self.network(self.network.noise(shape))
                sound = all(bool(result.isfinite().all()) for result in results)
        except Exception as error:
            return describe(error)
        return None if sound else "the model gave NaN or infinity"

    def _compute(self, block: Prepared, before_pass: Callable[[int], None]) -> Computed:
        plan, tiling, start = self._plan, block.tiling, time.perf_counter()
        allocate = torch.empty if tiling and block.inside is None else torch.zeros
        blocks = [
            allocate(
                (*(o.stored_channels or (1,)), *block.roi.shape),
                dtype=getattr(torch, o.dtype),
                device=self.device,
            )
            for o in plan.outputs
        ]
        computed = Computed(blocks, [0] * len(blocks))
        if tiling and block.raw:
            blender, batches = self._blender(block.roi, tiling), self._batches(tiling)
            for number, tiles in enumerate(batches):
                before_pass(len(batches) - 1 - number)
                results = self.network(self._feeder.tiles(block.raw, tiles))
                if number == len(batches) // 2:
                    self._check.check_model(tiles[0], [result[0] for result in results])
                self._check.check_kernels(block.raw, tiles, results)
                for index, tile in enumerate(tiles):
                    kept = [result[index][:, *tile.crop] for result in results]
                    if blender:
                        blender.add(tile, kept)
                    else:
                        self._store(kept, tile.keep, block, computed)
                del results, kept  # before the next pass needs the memory
            if blender:
                self._store(blender.finish(), block.roi, block, computed)
        self._transfer.finish_computing()
        self.budget.record(block.rung, tiling.flops if tiling else 0, time.perf_counter() - start)
        return computed

    def _store(self, kept: Sequence[Tensor], roi: Roi, block: Prepared, computed: Computed) -> None:
        place = slices_of(roi, block.roi)
        inside = None if block.inside is None else block.inside[place]
        for index, output in enumerate(self._plan.outputs):
            target = computed.blocks[index][:, *place]
            computed.clipped[index] += encode(kept[index], inside, output, target)

    def _batches(self, tiling: Tiling) -> list[list[Tile]]:
        """Equal ones, so that there are few shapes."""
        tiles, size = tiling.tiles, 1
        if self.network.takes_batches:
            room = self.budget.voxels
            room = min(room, MODEST_FOOTPRINT) if self.device.type == "cpu" else room
            indexable = int(MOST_ELEMENTS / self._plan.model.cost.widest(tiling.shape))
            size = max(1, min(room // tiling.footprint, indexable, _LARGEST_BATCH))
            size = ceil_div(len(tiles), ceil_div(len(tiles), size))
        return [tiles[start : start + size] for start in range(0, len(tiles), size)]

    def _blender(self, roi: Roi, tiling: Tiling) -> Blender | None:
        model = self._plan.model
        if self._plan.config.model.overlap is None:
            return None
        shape = [axis.output_size(n) for axis, n in zip(model.axes, tiling.shape, strict=True)]
        channels = [len(output.channels) for output in self._plan.outputs]
        extent = [int(n / axis.scale) or 1 for axis, n in zip(model.axes, shape, strict=True)]
        return Blender(roi, channels, gaussian_weights(extent, shape, model.ndim, self.device))

    def _with_smaller_tiles(self, block: Prepared, error: str) -> Prepared:
        self._transfer.free_memory()
        self.budget.note_free_memory()
        if block.tiling:
            batch = len(self._batches(block.tiling)[0])
            self.budget.lower_below(block.tiling.footprint * batch)
            smaller = self.read(block.roi - self._plan.corner)
            if smaller.tiling and (batch > 1 or smaller.tiling.footprint < block.tiling.footprint):
                self.note(
                    f"Tiles of {list(block.tiling.shape)} ran out of memory; going on with "
                    f"{list(smaller.tiling.shape)}."
                )
                return smaller
        raise MemoryError(
            f"the device has no room for even the smallest tile ({error}). Use a 16-bit "
            "model.precision, a smaller blocks.shape or model.input_shape, or a larger device"
        )


def _bounding_box(inside: NDArray[np.bool_]) -> Roi:
    others = reversed(list(itertools.combinations(range(3), 2)))
    ends = [np.flatnonzero(inside.any(axes))[[0, -1]] for axes in others]
    return Roi([first for first, _ in ends], [last + 1 - first for first, last in ends])
