"""Importing and calling what a config names as `file.py:name` or `package.module:name`."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from blockpredict.config.own_modules import OwnModules
from blockpredict.errors import ConfigError, describe


@dataclass
class SourceFiles:
    """The code of a factory."""

    beside: set[Path] = field(default_factory=set)  # its file, and what it imported from there
    further: set[Path] = field(default_factory=set)  # through `sys.path`, or yet to be imported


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
def imported(factory: str, key: str) -> Iterator[tuple[Callable[..., Any], SourceFiles]]:
    """Import a factory. Yield it, and its source files, which are complete after the `with`.

    A file has its modules to itself, so that two jobs in one process can each have a `unet.py`,
    and an edited file is read again.
    """
    source, _, name = factory.rpartition(":")
    files, modules = SourceFiles(), OwnModules(Path(source)) if source.endswith(".py") else None
    with modules.for_factory() if modules else nullcontext():
        if modules and not Path(source).is_file():
            raise ConfigError(f"{key}: there is no file {source}. Correct the path.")
        try:
            module = modules.run_source() if modules else _import(source)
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
                files.beside.add(Path(file))
        yield function, files
    if modules:
        for module_name, path in modules.loaded_files().items():
            top = Path(source).with_name(module_name.partition(".")[0])
            is_beside = path == top.with_suffix(".py") or top in path.parents
            (files.beside if is_beside else files.further).add(path)
        files.further |= modules.later_files()


def _defined_in(value: object, module: ModuleType) -> bool:
    return callable(value) and getattr(value, "__module__", None) == module.__name__


def _import(name: str) -> ModuleType:
    importlib.invalidate_caches()
    return importlib.import_module(name)
