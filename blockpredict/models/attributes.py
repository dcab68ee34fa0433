"""Moves what `Module.to` leaves behind: plain attributes that hold a tensor or name a device."""

import re
from typing import Any

import torch

_TORCH_ATTRIBUTES = frozenset(vars(torch.nn.Module()))
_DEVICE_NAME = re.compile(r"(cpu|cuda|mps)(:\d+)?")


def move_attributes(module: torch.nn.Module, device: torch.device) -> bool:
    """Move a module's plain attributes to a device. Return whether any had to move.

    This includes the items of lists, tuples and dicts.
    """
    any_moved = False
    for layer in module.modules():
        for name in vars(layer).keys() - _TORCH_ATTRIBUTES:
            if _needs_moving(name, vars(layer)[name], device):
                vars(layer)[name] = _moved(name, vars(layer)[name], device)
                any_moved = True
    return any_moved


def _needs_moving(name: str, value: Any, device: torch.device) -> bool:
    if type(value) in (list, tuple):
        return any(_needs_moving(name, item, device) for item in value)
    if type(value) is dict:
        return any(_needs_moving(str(key), item, device) for key, item in value.items())
    return _device_of(name, value) not in (None, device)


def _moved(name: str, value: Any, device: torch.device) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_moved(name, item, device) for item in value)
    if type(value) is dict:
        return {key: _moved(str(key), item, device) for key, item in value.items()}
    if not _needs_moving(name, value, device):
        return value
    if isinstance(value, torch.Tensor):
        return value.to(device)
    return str(device) if isinstance(value, str) else device


def _device_of(name: str, value: Any) -> torch.device | None:
    if isinstance(value, torch.Tensor):
        return None if value.is_meta else value.device
    if isinstance(value, str) and "dev" in name.lower() and _DEVICE_NAME.fullmatch(value):
        return torch.device(value)
    return value if isinstance(value, torch.device) else None
