"""Calls a function as soon as the program has imported a module."""

import sys
import threading
from collections.abc import Callable, Set
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


class ImportWatcher:
    """A finder for `sys.meta_path`. It leaves finding and loading to the other finders."""

    def __init__(self, names: Set[str], on_import: Callable[[str], object]) -> None:
        self._names, self._on_import = names, on_import
        self._searching: set[int] = set()

    def start(self) -> None:
        if self not in sys.meta_path and not all(name in sys.modules for name in self._names):
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._names or (thread := threading.get_ident()) in self._searching:
            return None
        self._searching.add(thread)
        try:
            spec = find_spec(name)
        finally:
            self._searching.discard(thread)
        if spec is None or name in sys.modules or not hasattr(spec.loader, "exec_module"):
            return None
        spec.loader = _Loader(spec, self._on_import)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, spec: ModuleSpec, on_import: Callable[[str], object]) -> None:
        self._loader: Any = spec.loader
        self._spec, self._on_import = spec, on_import

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        if self._spec.loader is self:  # type: ignore[comparison-overlap]
            module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._on_import(self._spec.name)
