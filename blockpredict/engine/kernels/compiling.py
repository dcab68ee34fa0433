"""`model.compile`: running a model through torch.compile."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from blockpredict.config.own_modules import OwnModules
from blockpredict.errors import StopRunError, describe

# Beyond so many tile shapes, torch runs further ones uncompiled.
_MOST_COMPILED_SHAPES = 16


def compiled(member: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a model once for each shape: with symbolic sizes, 3D convolutions fail to compile."""
    OwnModules.give_unique_names()
    try:
        with warnings.catch_warnings(action="ignore"):
            function = torch.compile(member, dynamic=False)
    except Exception as error:
        raise _refusal(error) from error

    def forward(*inputs: Tensor) -> Any:
        try:
            with torch._dynamo.config.patch(cache_size_limit=_MOST_COMPILED_SHAPES):
                return function(*inputs)
        except torch._dynamo.exc.TorchDynamoException as error:
            raise _refusal(error) from error

    return forward


def _refusal(error: Exception) -> StopRunError:
    cause = describe(error).split("\n\n")[0]
    return StopRunError(
        f"torch.compile can't compile this model here: {cause}\nIt needs a C++ compiler, and on "
        "a GPU also Triton. Install them, or set model.compile to false."
    )
