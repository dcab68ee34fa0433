"""The exceptions that end a traced pass."""

from blockpredict.errors import ModelError


class UnknownOperatorError(Exception):
    """Shapes can't be followed past this operator without real numbers."""


class SizeError(Exception):
    """The input's size is wrong along these axes."""

    def __init__(self, message: str, axes: set[int]) -> None:
        super().__init__(message)
        self.axes = axes


class PassError(Exception):
    """The model fails on real numbers, at a shape that it accepts."""


class RankError(Exception):
    """The model has another number of spatial axes."""


class ChannelError(ModelError):
    """A layer gets other channels than it takes. A wrong number of axes can look like that."""
