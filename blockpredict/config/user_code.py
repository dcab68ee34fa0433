"""Importing and calling what a config names as `file.py:name` or `package.module:name`."""

import functools
import importlib
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from blockpredict.errors import ConfigError, describe

_IMPORT_LOCK = threading.RLock()


class ExitCalledError(Exception):
    """The user's code called `sys.exit`."""


@contextmanager
def exit_as_error() -> Iterator[None]:
    """Turn `sys.exit` in the user's code into an error, so it can't set our exit code."""
    try:
        yield
    except SystemExit as end:
        code = "" if end.code is None else repr(end.code)
        raise ExitCalledError(f"the code called sys.exit({code})") from end


@contextmanager
def imported(factory: str, key: str) -> Iterator[tuple[Callable[..., Any], set[Path]]]:
    """Import a factory. Yield it, and a set that holds its source files after the `with`.

    Inside the `with`, the file can import the modules beside it. They are unloaded afterwards, so
    that two jobs in one process can each have a `unet.py`, and an edited file is read again.
    """
    source, _, name = factory.rpartition(":")
    files: set[Path] = set()
    with _IMPORT_LOCK, _sibling_imports(source, files):
        if source.endswith(".py") and not Path(source).is_file():
            raise ConfigError(f"{key}: there is no file {source}. Correct the path.")
        try:
            module = _run_file(source) if source.endswith(".py") else _import(source)
        except (Exception, SystemExit) as error:
            raise ConfigError(
                f"{key}: importing {source} failed with {describe(error)}\n"
                "Fix it, or install what it needs in this environment."
            ) from error
        try:
            function = functools.reduce(getattr, name.split("."), module)
        except AttributeError:
            function = None
        if not callable(function):
            own = [n for n, v in vars(module).items() if _defined_in(v, module)]
            raise ConfigError(
                f"{key}: {source} has no class or function `{name}`. "
                f"It defines: {', '.join(own) or 'none'}."
            )
        for origin in (module, sys.modules.get(getattr(function, "__module__", ""))):
            if file := getattr(origin, "__file__", None):
                files.add(Path(file))
        yield function, files


def _defined_in(value: object, module: ModuleType) -> bool:
    return callable(value) and getattr(value, "__module__", None) == module.__name__


def _import(name: str) -> ModuleType:
    importlib.invalidate_caches()
    return importlib.import_module(name)


def _run_file(source: str) -> ModuleType:
    name = f"blockpredict_user_{Path(source).stem}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = source
    # Not through the import system: its bytecode cache misses an edit within the same second.
    exec(compile(Path(source).read_bytes(), source, "exec"), vars(module))
    return module


@contextmanager
def _sibling_imports(source: str, files: set[Path]) -> Iterator[None]:
    """Make the modules beside `source` importable. On exit, unload them and note their files."""
    if not source.endswith(".py"):
        yield
        return
    folder = Path(source).parent
    known, wrote_bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.dont_write_bytecode = wrote_bytecode
        sys.path.remove(str(folder))
        for name in set(sys.modules) - known:
            file = Path(vars(sys.modules[name]).get("__file__") or "/")
            top = folder / name.partition(".")[0]
            if file == Path(source) or file == top.with_suffix(".py") or top in file.parents:
                files.add(file)
                del sys.modules[name]
