"""Registers with another library once it is imported, without importing it."""

import importlib.abc
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_Callback = Callable[[ModuleType], object]


def after_import(name: str, callback: _Callback) -> None:
    """Calls it with the module: now if that has been imported, or else when it is."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    if not _WATCHER.waiting:
        sys.meta_path.insert(0, _WATCHER)
    _WATCHER.waiting.setdefault(name, []).append(callback)


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.waiting: dict[str, list[_Callback]] = {}

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in self.waiting or not (spec := PathFinder.find_spec(fullname, path)):
            return None
        loader: Any = spec.loader  # it serves this module alone
        execute = loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            execute(module)
            for callback in self.waiting[fullname]:
                callback(module)

        loader.exec_module = execute_and_call
        return spec


_WATCHER = _Watcher()
