"""One ONNX node's inputs and attributes, as the shape proxy passes them to an operator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


class UnsupportedNodeError(Exception):
    """The shape proxy has no torch operator with exactly this node's geometry."""


@dataclass
class NodeCall:
    """A node's inputs and attributes. An attribute that no one takes makes the node unsupported."""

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
        """Take attributes that affect only values, not geometry."""
        for name in names:
            self.take(name)

    def require(self, name: str, default: Any) -> None:
        if self.take(name, default) != default:
            raise UnsupportedNodeError

    def constant(self, index: int) -> Any:
        """Return an input that must not depend on the voxels, or None if it is left out."""
        value = self.inputs[index] if index < len(self.inputs) else None
        if isinstance(value, torch.Tensor):
            raise UnsupportedNodeError
        return value

    def weight(self, index: int) -> torch.Tensor | None:
        value = self.constant(index)
        return None if value is None else as_tensor(value)

    def numbers(self, index: int, attribute: str = "") -> list[Any]:
        """Return a constant input as a list, or the attribute that older opsets have instead."""
        value = self.constant(index)
        return list(self.take(attribute, [])) if value is None else np.ravel(value).tolist()


Operator = Callable[[NodeCall], torch.Tensor | Sequence[torch.Tensor]]


def as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    array = np.asarray(value)
    if array.size > 1 and not any(array.strides):  # a weight whose values were not kept
        return torch.ones(()).expand(array.shape)
    return torch.from_numpy(array.astype(np.float32))
