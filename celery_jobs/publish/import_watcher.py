"""Imports one module as soon as the program has imported another."""

import sys
import threading
from collections.abc import Mapping
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


class ImportWatcher:
    """A finder for `sys.meta_path`. It leaves finding and loading to the other finders."""

    def __init__(self, followers: Mapping[str, str]) -> None:
        self._followers = followers
        self._searching: set[int] = set()

    def start(self) -> None:
        if self not in sys.meta_path and not self._followers.keys() <= sys.modules.keys():
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._followers or (thread := threading.get_ident()) in self._searching:
            return None
        self._searching.add(thread)
        try:
            spec = find_spec(name)
        finally:
            self._searching.discard(thread)
        if spec is None or name in sys.modules or not hasattr(spec.loader, "exec_module"):
            return None
        spec.loader = _Loader(spec, self._followers[name])  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, spec: ModuleSpec, follower: str) -> None:
        self._loader: Any = spec.loader
        self._spec, self._follower = spec, follower

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        if self._spec.loader is self:  # type: ignore[comparison-overlap]
            module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        import_module(self._follower)
