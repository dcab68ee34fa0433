"""Picking an output's tensor from whatever the model returns."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from blockpredict.errors import ConfigError, ModelError


def select_result(result: Any, select: int | str | None, key: str = "output") -> Tensor:
    """Return the tensor that `select` names. `key` is the output's config key, for messages.

    A path such as `heatmaps/0` reaches into nested results. It may end where one tensor is left.
    """
    if isinstance(result, Tensor):
        if select not in (None, 0):
            raise ConfigError(
                f"{key}.select is {select!r}, but the model returns a single tensor. "
                f"Remove it, or pick channels with {key}.channels."
            )
        return result
    if not (tensors := dict(_tensors_in(result))):
        raise ModelError(
            f"The model returns a {type(result).__name__}. It must return a tensor, or a tuple "
            "or dict of tensors: wrap it in a module that does."
        )
    chosen = [tensor for _, tensor in _tensors_in(_part(result, select))]
    if len(chosen) != 1:
        given = "is not set" if select is None else f"is {select!r}"
        raise ConfigError(
            f"{key}.select {given}, but the model returns a {type(result).__name__} of "
            f"{len(_items(result))}. Set it to one of: {', '.join(tensors)}."
        ).offering("output.select", [int(n) if n.isdecimal() else n for n in tensors])
    return chosen[0]


def map_tensors(result: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Change each tensor of a result. Containers become dicts, in which `select` means the same."""
    if isinstance(result, Tensor):
        return change(result)
    return {name: map_tensors(item, change) for name, item in _items(result).items()} or result


def _items(result: Any) -> dict[str, Any]:
    """Return a container's items by name or position. Anything else has none."""
    if isinstance(result, Mapping):
        return {str(name): item for name, item in result.items()}
    if isinstance(result, tuple | list):
        names = getattr(result, "_fields", range(len(result)))
        return dict(zip(map(str, names), result, strict=True))
    fields = dataclasses.fields(result) if dataclasses.is_dataclass(result) else ()
    return {field.name: getattr(result, field.name) for field in fields}


def _tensors_in(result: Any, *path: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(result, Tensor):
        yield "/".join(path), result
    for name, item in _items(result).items():
        yield from _tensors_in(item, *path, name)


def _part(result: Any, select: int | str | None) -> Any:
    """Return what a name, a position or a path of them leads to, or None."""
    if select is None:
        return result
    items, path = _items(result), str(select)
    if path in items:
        return items[path]
    for name, item in items.items():  # a key may have a slash of its own
        if path.startswith(f"{name}/"):
            return _part(item, path.removeprefix(f"{name}/"))
    first, _, rest = path.partition("/")
    if first.removeprefix("-").isdecimal() and -len(items) <= int(first) < len(items):
        return _part(list(items.values())[int(first)], rest or None)
    return None
