"""One ONNX node's inputs and attributes, as they are passed to its translation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from blockpredict.models.loaders.any_size import Joins, Shape


class UnsupportedNodeError(Exception):
    """No torch operators do exactly what this node does."""


@dataclass(frozen=True)
class PassContext:
    """What the nodes of one pass share."""

    opset: int
    dtype: torch.dtype  # of the input, which stands for each of the graph's floating types
    needs_values: bool  # if not, any operators of the same geometry will do
    joins: Joins


@dataclass
class NodeCall:
    """A node's inputs and attributes. An attribute that no one takes makes the node unsupported.

    An input is a tensor if it derives from the voxels, and otherwise a numpy array.
    """

    inputs: list[Any]
    attributes: dict[str, Any]  # those not yet taken
    output_count: int
    tensor: Callable[[int], torch.Tensor]  # returns any input as a tensor, on the device
    exported: Shape  # of the first input, where the graph's constant sizes were made for it
    context: PassContext

    @property
    def x(self) -> torch.Tensor:
        return self.tensor(0)

    @property
    def opset(self) -> int:
        return self.context.opset

    def given(self, index: int) -> Any:
        """Return an input, or None if it is left out."""
        return self.inputs[index] if index < len(self.inputs) else None

    def tensors(self) -> list[torch.Tensor]:
        return [self.tensor(i) for i, value in enumerate(self.inputs) if value is not None]

    def take(self, name: str, default: Any = None) -> Any:
        return self.attributes.pop(name, default)

    def ignore(self, *names: str) -> None:
        """Take attributes that do not affect the result."""
        for name in names:
            self.take(name)

    def require(self, name: str, default: Any) -> None:
        if self.take(name, default) != default:
            raise UnsupportedNodeError

    def changes_values(self, does: bool = True) -> None:
        """Say that the translation has this node's geometry, but not its values."""
        if does and self.context.needs_values:
            raise UnsupportedNodeError

    def constant(self, index: int) -> Any:
        """Return an input that must not depend on the voxels, or None if it is left out."""
        if isinstance(value := self.given(index), torch.Tensor):
            raise UnsupportedNodeError
        return value

    def weight(self, index: int) -> torch.Tensor | None:
        return None if self.constant(index) is None else self.tensor(index)

    def numbers(self, index: int, attribute: str = "") -> list[Any]:
        """Return a constant input as a list, or the attribute that older opsets have instead."""
        value = self.constant(index)
        return list(np.ravel(self.take(attribute, []) if value is None else value).tolist())


Operator = Callable[[NodeCall], torch.Tensor | Sequence[torch.Tensor]]
