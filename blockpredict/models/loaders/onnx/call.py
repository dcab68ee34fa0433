"""What the shadow hands to each of its operators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


class NotReproducedError(Exception):
    """The shadow has nothing with exactly this node's geometry."""


@dataclass
class Call:
    inputs: list[Any]
    attributes: dict[str, Any]  # those not yet taken
    output_count: int
    opset: int

    @property
    def x(self) -> torch.Tensor:
        return as_tensor(self.inputs[0])

    def tensors(self) -> list[torch.Tensor]:
        return [as_tensor(value) for value in self.inputs if value is not None]

    def take(self, name: str, default: Any = None) -> Any:
        return self.attributes.pop(name, default)

    def ignore(self, *names: str) -> None:
        """For attributes that change values alone."""
        for name in names:
            self.take(name)

    def require(self, name: str, default: Any) -> None:
        if self.take(name, default) != default:
            raise NotReproducedError

    def constant(self, index: int) -> Any:
        """An input that must not depend on the voxels. None if it is left out."""
        value = self.inputs[index] if index < len(self.inputs) else None
        if isinstance(value, torch.Tensor):
            raise NotReproducedError
        return value

    def weight(self, index: int) -> torch.Tensor | None:
        value = self.constant(index)
        return None if value is None else as_tensor(value)

    def numbers(self, index: int, attribute: str = "") -> list[Any]:
        """From an input, or from the attribute that older opsets have in its place."""
        value = self.constant(index)
        return list(self.take(attribute, [])) if value is None else np.ravel(value).tolist()


Operator = Callable[[Call], torch.Tensor | Sequence[torch.Tensor]]


def as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    array = np.asarray(value)
    if array.size > 1 and not any(array.strides):  # a weight whose values were not kept
        return torch.ones(()).expand(array.shape)
    return torch.from_numpy(array.astype(np.float32))
