"""Computing a tile of one value once. The same input gives the same result, local model or not."""

from collections.abc import Sequence

import torch
from torch import Tensor

from blockpredict.engine.agreement import disagreement
from blockpredict.engine.network import Network

_PROBES_FOR_A_SIDE = 4
_MOST_KEPT_VALUES = 2**26

_Value = tuple[int, ...]  # the bits of a float32 for each channel, so that NaN equals itself


class BlankTiles:
    """Runs batches through a network, and reuses the result of the latest blank tile."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._kept: dict[tuple[_Value, torch.Size], list[Tensor]] = {}
        self._is_repeatable: bool | None = None  # not known before the first blank tile

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        network = self._network
        if network.trust.is_timed or self._is_repeatable is False:
            return network(inputs)
        values = _values_of(inputs)
        results = {i: self._result(inputs, i, value) for i, value in values.items()}
        if not results:
            return network(inputs)
        if others := [index for index in range(len(inputs[0])) if index not in results]:
            if network.device.type == "cuda":  # its batches are powers of two
                others += list(results)[: (1 << (len(others) - 1).bit_length()) - len(others)]
            computed = network([x[others] for x in inputs])
            for place, index in enumerate(others):
                results.setdefault(index, [own[place : place + 1] for own in computed])
        in_order = [results[index] for index in sorted(results)]
        return [torch.cat(own) for own in zip(*in_order, strict=True)]

    def _result(self, inputs: Sequence[Tensor], index: int, value: _Value) -> list[Tensor]:
        def compute() -> list[Tensor]:
            # Copies, since a model may change its input in place.
            return self._network([x[index : index + 1].clone() for x in inputs])

        if (key := (value, inputs[0].shape[2:])) in self._kept:
            return self._kept[key]
        self._kept.clear()
        results = compute()
        if sum(result.numel() for result in results) > _MOST_KEPT_VALUES:
            return results
        if self._is_repeatable is None:  # a model may draw random numbers
            pairs = zip(results, compute(), strict=True)
            self._is_repeatable = not any(disagreement(a, b, 2**-20) for a, b in pairs)
        if self._is_repeatable:
            self._kept[key] = results
        return results


def _values_of(inputs: Sequence[Tensor]) -> dict[int, _Value]:
    """Return the value of each tile that has only one, by its place in the batch."""
    bits = [x.view(torch.int32) for x in inputs]
    probes = [slice(None, None, max(1, n // _PROBES_FOR_A_SIDE)) for n in bits[0].shape[2:]]
    sample = torch.cat([x[:, :, *probes] for x in bits], 1).flatten(2).cpu().numpy()
    values = {}
    for index in (sample == sample[..., :1]).all((1, 2)).nonzero()[0].tolist():
        if all(bool((x[index] == x[index, :, :1, :1, :1]).all()) for x in bits):
            values[index] = tuple(sample[index, :, 0].tolist())
    return values
