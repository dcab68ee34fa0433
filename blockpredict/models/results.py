"""Picking an output's tensor from whatever the model returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from blockpredict.errors import ConfigError, ModelError


def select_result(result: Any, select: int | str | None, key: str = "output") -> Tensor:
    """Return the tensor that `select` names. `key` is the output's config key, for messages."""
    if isinstance(result, Tensor):
        if select not in (None, 0):
            raise ConfigError(
                f"{key}.select is {select!r}, but the model returns a single tensor. "
                f"Remove it, or pick channels with {key}.channels."
            )
        return result
    if isinstance(result, Mapping):
        options = dict(result)
    elif isinstance(result, tuple | list):
        options = dict(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    else:
        raise ModelError(
            f"The model returns a {type(result).__name__}. It must return a tensor, or a tuple "
            "or dict of tensors: wrap it in a module that does."
        )
    if select is None and len(options) == 1:
        select = 0
    if select not in options and isinstance(select, int) and -len(options) <= select < len(options):
        select = list(options)[select]
    tensors = [name for name, value in options.items() if isinstance(value, Tensor)]
    if select not in tensors:
        given = "is not set" if select is None else f"is {select!r}"
        raise ConfigError(
            f"{key}.select {given}, but the model returns a {type(result).__name__} of "
            f"{len(options)}. Set it to one of: {', '.join(map(str, tensors))}."
        )
    chosen: Tensor = options[select]
    return chosen
