"""A `pickle_module` for `torch.load` that builds tensors and plain containers, and nothing else.

`weights_only=True` gives up at the first object that it does not know, and trainers put all sorts
beside the weights. Allowing them means importing them, and changing torch's global list. Here
whatever else the file names becomes a `Placeholder`: it is neither imported nor called.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any, Self

import torch


class Placeholder:
    """An inert substitute for an object in a pickle. It only records its items and state."""

    origin = ""
    dump_patches = False  # torch's old format asks a module's class for this
    entries: dict[Any, Any]
    state: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self.entries, self.state = {}, None
        return self

    def __call__(self, *args: Any) -> Self:
        return type(self)()

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.entries[len(self.entries)] = value

    add = append

    @property
    def is_module(self) -> bool:
        return isinstance(self.state, dict) and "_modules" in self.state


def _plain_tensor(rebuild: Callable[..., Any], _subclass: Any, args: Any, _state: Any) -> Any:
    return rebuild(*args)


_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "torch.Size": torch.Size,
    "torch._tensor._rebuild_from_type_v2": _plain_tensor,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._utils._rebuild_tensor": torch._utils._rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_tensor_v3": torch._utils._rebuild_tensor_v3,
}


class Unpickler(pickle.Unpickler):
    """Builds tensors and plain containers, and a `Placeholder` for everything else."""

    def find_class(self, module: str, name: str) -> Any:
        origin = f"{module}.{name}"
        if constructor := _CONSTRUCTORS.get(origin):
            # A function of its own, since a pickle can set attributes on what it is given.
            return lambda *args: constructor(*args)
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if origin == "torch.storage.UntypedStorage":
            return torch.serialization.StorageType("ByteStorage")
        return type("Placeholder", (Placeholder,), {"origin": origin})


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()
