"""The modules of one factory file, kept apart from those of the same name in other setups."""

import ast
import builtins
import importlib
import os
import sys
import threading
import uuid
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

_LOCK = threading.RLock()
_INSTALLED = {"site-packages", "dist-packages"}
# Older torch writes `_remote_module_*` to a temporary folder, which it adds to `sys.path`.
_NEVER_OWN = ("__main__", "_remote_module_")
_living: "weakref.WeakSet[OwnModules]" = weakref.WeakSet()


class OwnModules:
    """What a factory file imports from its folder, or from folders that it adds to `sys.path`.

    They are in `sys.modules`, and the folders in `sys.path`, only while the factory runs and
    during their own `import` statements. For those they have an `__import__` of their own.
    """

    def __init__(self, source: Path) -> None:
        self._source = source
        self._modules: dict[str, ModuleType] = {}
        self._names: set[str] = set()
        self._hidden: dict[str, ModuleType] = {}
        self._before, self._after = [str(source.parent)], list[str]()  # the rest of `sys.path`
        self._outer_path = list(sys.path)
        self._builtins = vars(builtins) | {"__import__": self._import}
        self._is_active = self._factory_runs = False
        self._unique_prefix: str | None = None
        _living.add(self)

    @staticmethod
    def give_unique_names() -> None:
        """List every setup's modules in `sys.modules`, under names that no other setup has.

        `torch.compile` looks a function's globals up by their `__name__`, and caches the answer.
        """
        for setup in list(_living):
            with setup._active():
                setup._unique_prefix = setup._unique_prefix or f"setup_{uuid.uuid4().hex}_"

    @contextmanager
    def for_factory(self) -> Iterator[None]:
        """Make the modules importable by any code and thread, such as `pickle`."""
        with self._active():
            importlib.invalidate_caches()
            self._factory_runs = True
            try:
                yield
            finally:
                self._factory_runs = False

    def run_source(self) -> ModuleType:
        """Execute the factory's file."""
        name = f"blockpredict_user_{self._source.stem}"
        self._names.add(name)
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(self._source)
        _Loader(name, str(self._source), self._builtins).exec_module(module)
        return module

    def loaded_files(self) -> dict[str, Path]:
        """Return the file of each module, by its name. Call it after `for_factory`."""
        files = {name: vars(module).get("__file__") for name, module in self._modules.items()}
        return {name: Path(file) for name, file in files.items() if file}

    def later_files(self) -> set[Path]:
        """Return the files that functions will import when they are called."""
        loaded, found = set(self.loaded_files().values()), set[Path]()
        roots = list(map(Path, [*self._before, *self._after]))
        pending = [file for file in loaded if file.suffix == ".py"]
        while pending:
            file = pending.pop()
            fresh = set(_imported_files(file, roots, file in loaded)) - loaded - found
            found |= fresh
            pending += fresh
        return found

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Find a module of this setup, as a finder in `sys.meta_path`."""
        if path is None:
            spec = self._own_spec(name)
        else:
            is_own = name.partition(".")[0] in self._names
            spec = PathFinder.find_spec(name, path) if is_own else None
        if spec:
            self._names.add(name)
            if isinstance(spec.loader, SourceFileLoader):
                spec.loader = _Loader(name, spec.loader.path, self._builtins)
        return spec

    def _own_spec(self, top: str) -> ModuleSpec | None:
        """Return what Python would import under a name, if that lies in this setup's folders."""
        spec = None if top.startswith(_NEVER_OWN) else PathFinder.find_spec(top)
        if spec is None:
            return None
        places = [Path(p) for p in spec.submodule_search_locations or [str(spec.origin)]]
        roots = {Path(p).absolute() for p in sys.path if p not in self._outer_path}
        roots.add(self._source.parent)
        is_own = any(place.parent in roots for place in places)
        is_beside = all(place.parent == self._source.parent for place in places)
        return spec if is_own and (is_beside or not any(map(_is_installed, places))) else None

    def _import(
        self,
        name: str,
        globals: dict[str, Any] | None = None,
        locals: Any = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        top = name.partition(".")[0]
        if not level and top not in self._names and _is_library(top):
            return builtins.__import__(name, globals, locals, fromlist or (), level)
        with self._active():
            if not level and top in sys.modules and top not in self._names:
                self._hide_namesake(top)
            return builtins.__import__(name, globals, locals, fromlist or (), level)

    def _hide_namesake(self, top: str) -> None:
        """Set aside a module that the caller has imported from elsewhere under one of our names."""
        spec, file = self._own_spec(top), getattr(sys.modules[top], "__file__", None)
        if spec and (spec.origin != file if spec.origin else file is None):
            self._hide([name for name in list(sys.modules) if name.partition(".")[0] == top])

    def _hide(self, names: Sequence[str]) -> None:
        self._hidden |= {name: sys.modules.pop(name) for name in names}

    @contextmanager
    def _active(self) -> Iterator[None]:
        if self._factory_runs:  # it holds the lock, and may be waiting for this thread
            yield
            return
        with _LOCK:
            if self._is_active:
                yield
                return
            self._activate()
            try:
                yield
            finally:
                self._deactivate()

    def _activate(self) -> None:
        # A function of the setup may have added one of its folders since.
        added = [p for p in sys.path if p not in self._outer_path]
        own = [p for p in added if self._source.parent.resolve() in Path(p).resolve().parents]
        self._outer_path = [p for p in sys.path if p not in own]
        # New lists, since another thread may be going through these for an import.
        sys.path = [*self._before, *sys.path, *self._after]
        tops = {name.partition(".")[0] for name in self._modules}
        self._hide([name for name in list(sys.modules) if name.partition(".")[0] in tops])
        sys.modules.update(self._modules)
        for name, module in self._modules.items() if self._unique_prefix else ():
            module.__name__ = name
        place = sys.meta_path.index(PathFinder)
        sys.meta_path = [*sys.meta_path[:place], self, *sys.meta_path[place:]]
        self._is_active = True

    def _deactivate(self) -> None:
        self._is_active = False
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        self._modules = {n: sys.modules.pop(n) for n in self._names if n in sys.modules}
        self._names = set(self._modules)
        for name, module in self._modules.items() if self._unique_prefix else ():
            module.__name__ = f"{self._unique_prefix}{name.replace('.', '__')}"
            sys.modules[module.__name__] = module
        sys.modules.update(self._hidden)
        self._hidden = {}
        # Libraries keep what they have added for themselves.
        added = [p for p in dict.fromkeys(sys.path) if p not in self._outer_path]
        kept = [p for p in added if _is_installed(Path(p))]
        first = next((i for i, p in enumerate(sys.path) if p in self._outer_path[1:]), 0)
        own = [p for p in added if p not in kept]
        ahead = [p for p in own if sys.path.index(p) <= first]
        self._before = list(dict.fromkeys([*ahead, str(self._source.parent)]))
        self._after = [p for p in own if p not in self._before]
        self._outer_path += kept
        sys.path = list(self._outer_path)


class _Loader(SourceFileLoader):
    """Runs a file with a setup's builtins."""

    def __init__(self, name: str, path: str, own_builtins: dict[str, Any]) -> None:
        super().__init__(name, path)
        self._builtins = own_builtins

    def get_code(self, fullname: str) -> CodeType:
        # Not from the bytecode cache, which misses an edit within the same second.
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)


def _is_installed(path: Path) -> bool:
    return not _INSTALLED.isdisjoint(path.parts)


def _is_library(top: str) -> bool:
    """Whether a module is loaded, and is Python's, ours or an installed package."""
    if top not in sys.modules:
        return False
    file = getattr(sys.modules[top], "__file__", None) or ""
    is_ours = top == __name__.partition(".")[0]
    return is_ours or top in sys.stdlib_module_names or _is_installed(Path(file))


def _imported_files(file: Path, roots: Sequence[Path], in_functions: bool) -> Iterator[Path]:
    """Yield the files below `roots` that a file's `import` statements name."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, OSError):  # importing it will say so
        return
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    nodes = [n for scope in (functions if in_functions else [tree]) for n in ast.walk(scope)]
    if any(isinstance(n, ast.Attribute) and ast.unparse(n) == "sys.path" for n in nodes):
        # Which folder the function adds is unknown until it runs.
        roots = [*roots, *file.parent.glob("*/")]
    for node in nodes:
        if isinstance(node, ast.Import):
            names, starts = [alias.name for alias in node.names], roots
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
            starts = file.parents[node.level - 1 : node.level] if node.level else roots
        else:
            continue
        for parts in (name.split(".") for name in names):
            stems = (root.joinpath(*parts[: n + 1]) for root in starts for n in range(len(parts)))
            files = (f for stem in stems for f in (stem.with_suffix(".py"), stem / "__init__.py"))
            yield from filter(os.path.isfile, files)
