"""Hashes that tell one model from another, and are the same in every process."""

import enum
import functools
import inspect
import re
import sys
import types
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
import xxhash

_SCALARS = (bool, int, float, complex, str, bytes, PurePath, range, slice, enum.Enum, torch.dtype)
_BOOKKEEPING = frozenset(vars(torch.nn.Module())) | {"_compiled_call_impl"}
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy"}


def digest_of(*values: Any) -> str:
    """Hash tensors, arrays, plain values and containers of them."""
    hasher = Hasher()
    hasher.add(values)
    return hasher.hash.hexdigest()


def digest_of_files(paths: Iterable[Path]) -> str:
    """Hash the files' contents but not their paths, so that a model can be moved or renamed."""
    digests = set()
    for path in paths:
        hash = xxhash.xxh3_128()
        with path.open("rb") as file:
            while piece := file.read(1 << 22):
                hash.update(piece)
        digests.add(hash.hexdigest())
    return digest_of(sorted(digests))


def digest_of_state(module: torch.nn.Module) -> str:
    return digest_of(module.state_dict(), unsaved_buffers(module))


def unsaved_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    saved = module.state_dict(keep_vars=True)
    return {name: value for name, value in module.named_buffers() if name not in saved}


def class_files(module: torch.nn.Module) -> set[Path]:
    """Return the files that define the classes of a module's layers, apart from torch's own."""
    classes = {base for layer in module.modules() for base in type(layer).__mro__}
    origins = {sys.modules.get(cls.__module__) for cls in classes if not _in_library(cls)}
    paths = {Path(getattr(origin, "__file__", None) or "") for origin in origins}
    return {path for path in paths if path.is_file()}


def _in_library(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] in _LIBRARIES


class Hasher:
    """Hashes nested values. It never depends on an address, a hash() or the order of a set."""

    def __init__(self) -> None:
        self.hash = xxhash.xxh3_128()
        # Holds the objects too, or a temporary's id could be reused.
        self._seen: dict[int, tuple[int, Any]] = {}

    def add(self, value: Any) -> None:
        if value is None or isinstance(value, _SCALARS):
            self.add_text(repr(value))
        elif isinstance(value, torch.Tensor):
            self._tensor(value)
        elif isinstance(value, np.ndarray | np.generic):
            self.add_text(f"{value.dtype} {value.shape}")
            self.add(value.tolist() if value.dtype.hasobject else value.tobytes())
        elif isinstance(value, set | frozenset):
            self.add(sorted(map(digest_of, value)))
        elif isinstance(value, tuple):
            self._items(value)
        elif id(value) in self._seen:
            self.add_text(f"again {self._seen[id(value)][0]}")
        else:
            self._seen[id(value)] = len(self._seen), value
            self._object(value)

    def add_text(self, text: str) -> None:
        self.hash.update(f"{len(text)}:{text}".encode(errors="backslashreplace"))

    def _items(self, items: Iterable[Any]) -> None:
        self.add_text("[")
        for item in items:
            self.add(item)
        self.add_text("]")

    def _tensor(self, tensor: torch.Tensor) -> None:
        self.add_text(f"{tensor.dtype} {tuple(tensor.shape)}")
        dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        if dense.numel():
            flat = dense.cpu().contiguous().as_strided((dense.numel(),), (1,))
            self.hash.update(flat.view(torch.uint8).numpy().data)

    def _object(self, value: Any) -> None:
        if isinstance(value, list):
            self._items(value)
        elif isinstance(value, Mapping):
            self._items(value.items())
        elif isinstance(value, torch.nn.Module):
            self._module(value)
        elif isinstance(value, type):
            self.add_class(value)
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, types.CodeType):
            self.add((value.co_code, value.co_consts, value.co_names))
        elif isinstance(value, types.MethodType):
            self.add((value.__func__, value.__self__))
        elif isinstance(value, functools.partial):
            self.add((value.func, value.args, value.keywords))
        elif inspect.isroutine(value) or inspect.ismodule(value):
            self.add_text(getattr(value, "__name__", ""))
        else:
            self.add(type(value))
            # A logger or an open file leads to the whole process.
            if isinstance(value, types.SimpleNamespace) or not _is_stdlib_object(value):
                self.add(getattr(value, "__dict__", None))

    def _module(self, module: torch.nn.Module) -> None:
        if isinstance(module, getattr(torch.jit, "ScriptModule", ())):
            # The numbers in mangled names count what the process compiled before.
            script: Any = module
            graph = re.sub(r"___torch_mangle_\d+\.| #.*", "", str(script.inlined_graph))
            self.add((graph, script.code_with_constants[1].const_mapping, module.state_dict()))
            return
        attributes = {k: v for k, v in sorted(vars(module).items()) if k not in _BOOKKEEPING}
        # Hooks are keyed by a counter of the process.
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        self.add((type(module), attributes, hooks))
        self.add((module._parameters, module._buffers, module._modules))

    def add_class(self, cls: type) -> None:
        self.add_text(cls.__qualname__)
        if _in_library(cls):
            return
        self.add(cls.__bases__)
        try:
            self.add_text(inspect.getsource(cls))
        except (OSError, TypeError):  # typed into a notebook or a prompt
            self._items(item for item in vars(cls).items() if not item[0].startswith("_abc"))

    def _function(self, function: types.FunctionType) -> None:
        self.add_text(function.__qualname__)
        if not _in_library(function):
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
            self.add((function.__code__, function.__defaults__, function.__kwdefaults__, cells))


def _is_stdlib_object(value: Any) -> bool:
    package = type(value).__module__.partition(".")[0]
    return package in sys.stdlib_module_names and package != "argparse"
