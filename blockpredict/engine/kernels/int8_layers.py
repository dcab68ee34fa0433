"""`precision: int8` for a whole model: measuring each convolution's range, and applying it."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from blockpredict.engine.calibration import Calibration, Measured
from blockpredict.engine.kernels.calls import convolution_in
from blockpredict.engine.kernels.direct import Convolution, Convolve
from blockpredict.engine.kernels.int8 import Range, int8_convolution
from blockpredict.engine.kernels.transposed import by_phase

_PREFIX = "range "
# A layer with fewer input channels gains little, and is mostly the first, which sees raw data.
_LEAST_CHANNELS = 8
# A tile's range leaves out this share of its values, and a layer's range this share of the tiles.
_RARE_VALUES, _RARE_TILES = 1e-5, 0.25
_RUN, _SIGNS = 256, 2**12


def _name_of(weight: Tensor) -> str:
    """Name a layer by its weight's shape and signs, which are the same in a pass and in a sweep.

    Layers of one name share a range. Signs also survive the rounding of a computed weight.
    """
    first = weight[: max(1, _SIGNS // weight[0].numel())].detach()
    return _PREFIX + xxhash.xxh3_64_hexdigest(
        repr(tuple(weight.shape)).encode() + (first > 0).contiguous().numpy().tobytes()
    )


def _is_quantized(layer: Convolution) -> bool:
    is_transposed = layer.output_padding is not None
    is_plain = layer.groups == 1 and not (is_transposed and max(layer.dilation) > 1)
    inputs = layer.weight.shape[0 if is_transposed else 1]
    return is_plain and inputs >= _LEAST_CHANNELS and layer.weight.dtype == torch.float32


class _Intercepting(TorchDispatchMode):
    """Offers each convolution that is to be quantised to a function, in TorchScript too."""

    def __init__(self, take: Callable[[Tensor, Convolution], Tensor | None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._take = take

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # importing it takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = convolution_in(func, args, kwargs)
        if call and _is_quantized(call[1]) and (result := self._take(*call)) is not None:
            return result
        return func(*args, **kwargs or {})


def measure_ranges(member: Callable[..., Any], tiles: Iterable[Sequence[Tensor]]) -> Measured:
    """Return the usual range of each convolution's input."""
    found = defaultdict[str, list[Range]](list)

    def note(x: Tensor, layer: Convolution) -> None:
        found[_name_of(layer.weight)].append(_usual_range(x))

    for inputs in tiles:
        with _Intercepting(note):
            member(*inputs)
    return {name: _most_of(ranges) for name, ranges in found.items()}


def _most_of(ranges: Sequence[Range]) -> NDArray[np.float64]:
    """Return a range that holds most of these, in few digits, which rounding seldom changes."""
    digits, exponents = np.frexp(np.quantile(np.abs(ranges), 1 - _RARE_TILES, axis=0))
    widest: NDArray[np.float64] = np.ldexp(np.ceil(digits * 64) / 64, exponents)
    return widest * (-1, 1)


def _usual_range(x: Tensor) -> Range:
    """Return a range that holds 0 and nearly all of the finite values."""
    values = x.flatten() if x.is_contiguous() else x.movedim(1, -1).flatten()
    runs = values[: len(values) - len(values) % _RUN].view(-1, _RUN)
    runs = runs if len(runs) else values[None]
    rank = 1 + int(_RARE_VALUES * len(values))
    low = runs.amin(1).nan_to_num(0, 0, 0).topk(rank, largest=False)[0][-1]
    high = runs.amax(1).nan_to_num(0, 0, 0).topk(rank)[0][-1]
    return min(float(low), 0), max(float(high), 0)


class Int8Layers:
    """Makes the int8 form of a calibrated model's convolutions."""

    def __init__(self, calibration: Calibration | None) -> None:
        assert calibration
        self._ranges: dict[str, Range] = {}
        for name, values in (pair for member in calibration.members for pair in member.items()):
            if name.startswith(_PREFIX):
                low, high = self._ranges.get(name, (0, 0))
                self._ranges[name] = min(low, float(values[0])), max(high, float(values[1]))
        self._known: dict[str, tuple[object, Convolve | None, Convolution]] = {}

    def make(self, layer: Convolution, calibrated: Tensor) -> Convolve | None:
        """Return a layer in int8, or None if it stays in float32.

        `calibrated` is its weight as the model has it, before a norm was folded in.
        """
        usual = self._ranges.get(_name_of(calibrated)) if _is_quantized(layer) else None
        if usual is None or usual[1] - usual[0] < torch.finfo().tiny * 2**16:
            return None
        if layer.output_padding is None:
            return int8_convolution(layer, usual)
        return by_phase(layer, lambda plain: int8_convolution(plain, usual))

    def applied(self, channels_last: bool) -> TorchDispatchMode:
        """Return a context in which the model's own code convolves in int8."""
        return _Intercepting(functools.partial(self._convolve, channels_last))

    def _convolve(self, channels_last: bool, x: Tensor, layer: Convolution) -> Tensor | None:
        key, owned = f"{_name_of(layer.weight)} {layer.settings}", (layer.weight, layer.bias)
        state = [(t.data_ptr(), t.is_inference() or t._version) for t in owned if t is not None]
        if key not in self._known or self._known[key][0] != state:
            # The layer is kept, so that no other tensor can get the address of its weight.
            self._known[key] = (state, self.make(layer, layer.weight), layer)
        convolve = self._known[key][1]
        layout = layer.layout if channels_last else torch.contiguous_format
        return convolve(x).contiguous(memory_format=layout) if convolve else None
