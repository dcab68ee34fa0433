"""Running the small 2D images of several jobs through the model in one batch."""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from blockpredict.geometry.blocks import Triple


@dataclass(eq=False)
class Sample:
    """One tile that has been read. It may be computed along with another job's."""

    shape: Triple
    inputs: Callable[[], Sequence[Tensor]]
    results: list[Tensor] | None = None


class SharedBatches:
    """The samples that wait for one network. Any thread may `add`; one thread calls `run`."""

    def __init__(self) -> None:
        # Weak, since a block may be handed back without ever being computed.
        self._waiting: weakref.WeakSet[Sample] = weakref.WeakSet()
        self._lock = threading.Lock()

    def add(self, sample: Sample) -> Sample:
        with self._lock:
            self._waiting.add(sample)
        return sample

    def run(
        self, sample: Sample, most: int, network: Callable[[Sequence[Tensor]], list[Tensor]]
    ) -> list[Tensor]:
        """Return a sample's results, computing others of its shape along with it."""
        if sample.results is None:
            with self._lock:
                others = [s for s in self._waiting if s is not sample and s.shape == sample.shape]
                # A power of two, since cuDNN searches for kernels at each size.
                size = 1 << (max(1, min(most, 1 + len(others))).bit_length() - 1)
                batch = [sample, *others[: size - 1]]
                self._waiting -= batch
            inputs = zip(*(each.inputs() for each in batch), strict=True)
            results = network([torch.cat(parts) for parts in inputs])
            for index, each in enumerate(batch):
                each.results = [result[index : index + 1] for result in results]
        assert sample.results
        return sample.results
