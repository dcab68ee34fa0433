"""Moving slabs to and from the device, while it computes."""

import contextlib
import math
import mmap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from blockpredict.machine.devices import PINNED_PIECE_BYTES


class Transfer:
    """Copies arrays to and from one device. Each call waits for its copy.

    On CUDA a block goes through pinned memory, on a stream of its own. It goes piece by piece,
    because pinned memory counts as the worker's RAM, and torch rounds each buffer up to a power of
    two and keeps it.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def allocate(self, shape: Sequence[int], dtype: str) -> Tensor:
        """Return an uninitialised tensor on the device."""
        if self.device.type != "cpu":
            return torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)
        return _off_the_heap(shape, getattr(torch, dtype))

    def upload(self, array: NDArray[Any]) -> Tensor:
        if self.device.type == "mps" and array.dtype not in (np.uint8, np.bool_):
            array = array.astype(np.float32)  # it has neither float64 nor uint16
        tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
        if self._stream is None:
            return tensor.to(self.device)
        with _on(self._stream):
            uploaded = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._stream.device)
            for source, pinned, target in _pieces(tensor, uploaded):
                target.copy_(pinned.copy_(source), non_blocking=True)
                self._stream.synchronize()
        # The allocator must not hand this memory out again while kernels still read it.
        uploaded.record_stream(torch.cuda.default_stream(self._stream.device))
        return uploaded

    def download(self, tensor: Tensor) -> NDArray[Any]:
        if self._stream is None:
            return tensor.cpu().numpy()
        downloaded = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        with _on(self._stream):
            for source, pinned, target in _pieces(tensor, downloaded):
                pinned.copy_(source, non_blocking=True)
                self._stream.synchronize()
                target.copy_(pinned)
        return downloaded.numpy()

    def finish_computing(self) -> None:
        """Wait for the device, so that a kernel's error is raised for the block that caused it."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def free_memory(self) -> None:
        with contextlib.suppress(RuntimeError):
            if self.device.type == "cuda":
                torch.cuda.empty_cache()


def _off_the_heap(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Map memory of its own for a tensor.

    A slab outlives the passes that fill it. On the heap it would split the gaps that they leave,
    and the heap would grow with each slab.
    """
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages, if at all
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(*shape)


def _pieces(source: Tensor, target: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield each piece of the source, the pinned buffer to pass it through, and its place."""
    size = max(1, min(source.numel(), PINNED_PIECE_BYTES // source.element_size()))
    pinned = torch.empty(size, dtype=source.dtype, device="cpu", pin_memory=True)
    sources, targets = source.reshape(-1).split(size), target.view(-1).split(size)
    for piece, place in zip(sources, targets, strict=True):
        yield piece, pinned[: len(piece)], place


def _on(stream: torch.cuda.Stream) -> torch.cuda.StreamContext:
    # A new thread is on GPU 0, and leaving the stream would return to it and start a context there.
    torch.cuda.set_device(stream.device)
    return torch.cuda.stream(stream)
