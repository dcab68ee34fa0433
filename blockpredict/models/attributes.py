"""Moving what `Module.to` leaves behind: plain attributes that hold a tensor or name a device."""

import re
from typing import Any

import torch

_TORCHS_OWN = frozenset(vars(torch.nn.Module()))
_DEVICE_NAME = re.compile(r"(cpu|cuda|mps)(:\d+)?")


def move_attributes(module: torch.nn.Module, device: torch.device) -> bool:
    """Also those in lists, tuples and dicts. Return whether there were any to move."""
    count = 0

    def moved(name: str, value: Any) -> Any:
        nonlocal count
        if type(value) in (list, tuple):
            return type(value)(moved(name, item) for item in value)
        if type(value) is dict:
            return {key: moved(str(key), item) for key, item in value.items()}
        if _device_of(name, value) in (None, device):
            return value
        count += 1
        if isinstance(value, torch.Tensor):
            return value.to(device)
        return str(device) if isinstance(value, str) else device

    for layer in module.modules():
        for name in vars(layer).keys() - _TORCHS_OWN:
            before, value = count, moved(name, vars(layer)[name])
            if count > before:
                vars(layer)[name] = value
    return count > 0


def _device_of(name: str, value: Any) -> torch.device | None:
    if isinstance(value, torch.Tensor):
        return None if value.is_meta else value.device
    if isinstance(value, str) and "dev" in name.lower() and _DEVICE_NAME.fullmatch(value):
        return torch.device(value)
    return value if isinstance(value, torch.device) else None
