"""Moving whole blocks to and from the device, beside its computing."""

import contextlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Transfer:
    """On CUDA through pinned memory, on a stream of its own. Each call waits for its copy."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def upload(self, array: NDArray[Any]) -> Tensor:
        if self._device.type == "mps" and array.dtype not in (np.uint8, np.bool_):
            array = array.astype(np.float32)  # it has neither float64 nor uint16
        tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
        if self._stream is None:
            return tensor.to(self._device)
        with _on(self._stream):
            uploaded = tensor.pin_memory().to(self._stream.device, non_blocking=True)
        self._stream.synchronize()
        # The allocator must not hand this memory out again while kernels still read it.
        uploaded.record_stream(torch.cuda.default_stream(self._stream.device))
        return uploaded

    def download(self, tensor: Tensor) -> NDArray[Any]:
        if self._stream is None:
            return tensor.cpu().numpy()
        with _on(self._stream):
            pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
            pinned.copy_(tensor, non_blocking=True)
        self._stream.synchronize()
        return pinned.numpy()

    def finish_computing(self) -> None:
        """Also raises the errors of kernels, while it is still known whose they are."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def free_memory(self) -> None:
        with contextlib.suppress(RuntimeError):
            if self._device.type == "cuda":
                torch.cuda.empty_cache()


def _on(stream: torch.cuda.Stream) -> torch.cuda.StreamContext:
    # A new thread is on GPU 0, and leaving the stream would return to it and start a context there.
    torch.cuda.set_device(stream.device)
    return torch.cuda.stream(stream)
