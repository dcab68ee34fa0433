"""The forms of one convolution, of which the fastest runs."""

from collections.abc import Callable, Mapping

from torch import Tensor

from blockpredict.engine.timed_choices import fastest, seconds_for

Convolve = Callable[[Tensor], Tensor]

# A call with less arithmetic than this is too short to time, and runs directly.
_LEAST_FLOPS = 2e7


class TimedForms:
    """Builds each form when it is first needed, and keeps those that have won a timing."""

    def __init__(self, builders: Mapping[str, Callable[[], Convolve]], work: object) -> None:
        self._builders, self._work = builders, work  # `work` names the layer in the cache
        self._built: dict[str, Convolve] = {}
        self._chosen: dict[int, str] = {}  # by size class

    def for_call(self, flops: float, voxels: int, sample: Callable[[], Tensor]) -> Convolve:
        """Return the form for a call of `flops`, as timed on a sample of about `voxels`."""
        if len(self._builders) == 1 or flops < _LEAST_FLOPS:
            return self._form("direct")
        size_class = voxels.bit_length() // 2
        if size_class not in self._chosen:
            self._chosen[size_class] = self._choose(sample(), size_class)
            self._built = {n: f for n, f in self._built.items() if n in self._chosen.values()}
        return self._form(self._chosen[size_class])

    def _form(self, name: str) -> Convolve:
        if name not in self._built:
            self._built[name] = self._builders[name]()
        return self._built[name]

    def _choose(self, sample: Tensor, size_class: int) -> str:
        return fastest(
            repr((self._work, sample.dtype, size_class)),
            sample.device,
            self._builders,
            lambda name: seconds_for(lambda: self._form(name)(sample), sample.device),
        )
