"""Puts off imports until their first use, so that `--help` waits for no heavy library."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def exports(package: str, homes: dict[str, str]) -> Callable[[str], Any]:
    """A package's `__getattr__`, from each name's module within it."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)

    return find


def when_imported(name: str, hook: Callable[[ModuleType], None]) -> None:
    """Call `hook` once that module has loaded, or now if it has. wrapt does this, but adds a fifth to `--help`."""
    if sys.modules.get(name):
        hook(importlib.import_module(name))  # which waits, if another thread is still loading it
    else:
        sys.meta_path.insert(0, _Watcher(name, hook))


class _Watcher:
    """Lets the other finders find the module, then follows their loader with the hook."""

    def __init__(self, name: str, hook: Callable[[ModuleType], None]) -> None:
        self.name, self.hook, self.finding = name, hook, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self.name or self.finding:
            return None
        self.finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.finding = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self.hook)
        return spec


class _Loader:
    def __init__(self, loader: Any, hook: Callable[[ModuleType], None]) -> None:
        self.loader, self.hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.hook(module)
