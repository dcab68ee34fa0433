"""How large a pass may be on a device, and how that changes as memory runs out or is freed."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

from blockpredict.engine.inference import Inference
from blockpredict.geometry.tiling import MODEST_FOOTPRINT
from blockpredict.machine.devices import cpu_tile_bytes, gpu_tile_bytes, most_tile_voxels

Note = Callable[[str], None]  # receives remarks for the user

# How allocators, cuDNN, onnxruntime and kernels with 32-bit indices say that a pass is too large.
_TOO_LARGE = re.compile(
    "out.?of.?memory|can't allocate memory|not enough memory|failed to allocate"
    "|cannot allocate memory"
    "|alloc(ation)?_failed|bad.alloc|smaller than requested bytes"
    "|unable to find (an engine|a valid cudnn algorithm)"
    "|32-?bit ?index|int_max|invalid configuration argument",
    re.IGNORECASE,
)
# The budget is raised once there is so many times more room.
_WORTH_GROWING = 1.5


@dataclass(frozen=True)
class Demand:
    """What the passes of one region ask of the device."""

    name: str  # for the user: "tiles of [8, 64, 64]"
    footprint: int
    is_least: bool = False  # whether no smaller passes exist


class Memory:
    """The budget of one job on one device. `voxels` is the largest footprint that a pass may have.

    Runners choose their passes by `voxels`, and call `starting` before they run them. Only the
    predictor changes the budget, and it then has the runner prepare the region again.
    """

    def __init__(self, measure: Callable[[], int], note: Note = lambda _: None) -> None:
        """`measure` returns the footprint that fits now."""
        self._measure, self._note = measure, note
        self.voxels = self._measured = measure()
        self._running: Demand | None = None
        self._failed: Demand | None = None  # until the user is told

    def starting(self, demand: Demand) -> None:
        """Record what runs next, which is to blame if memory runs out."""
        if self._failed and self._failed.name != demand.name:
            failed = self._failed.name.capitalize()
            self._note(f"{failed} ran out of memory; going on with {demand.name}.")
        self._running, self._failed = demand, None

    def grow(self) -> None:
        """Raise the budget if another program has given memory back."""
        if (room := self._measure()) > _WORTH_GROWING * self._measured:
            self.voxels = self._measured = room

    def shrink(self) -> bool:
        """Lower the budget to half of what ran out of memory. Return False if that can't help."""
        self._measured = min(self._measured, self._measure())  # another program may have come
        failed, self._running = self._running, None
        if failed is None:
            return self.make_room()
        self.voxels = min(self.voxels, failed.footprint // 2)
        self._failed = None if failed.is_least else failed
        return not failed.is_least

    def make_room(self) -> bool:
        """Halve the budget, to leave room for input and output. Return False if it is small."""
        if self.voxels <= MODEST_FOOTPRINT:
            return False
        self.voxels //= 2
        return True


def memory_on(device: torch.device, inference: Inference, sharers: int, note: Note) -> Memory:
    """Return one worker's share of what is left. The weights must be on the device already."""
    cost, precision = inference.model.cost, inference.settings.precision
    fitting = functools.partial(most_tile_voxels, cost, precision)
    if device.type != "cuda":
        voxels = fitting(cpu_tile_bytes(inference.workers, sharers))
        return Memory(lambda: voxels, note)
    torch.cuda.empty_cache()
    weights, beside = torch.cuda.memory_reserved(device), inference.bytes_beside_tiles

    def measure() -> int:
        free, total = torch.cuda.mem_get_info(device)
        free += torch.cuda.memory_reserved(device) - weights  # our own blocks and tiles
        return fitting(gpu_tile_bytes(min(free, total / sharers), beside))

    return Memory(measure, note)


def is_too_large(error: Exception) -> bool:
    """Whether an error says that a tensor or a pass does not fit."""
    return bool(_TOO_LARGE.search(str(error)))
