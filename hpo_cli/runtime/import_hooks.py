"""Calls a function after a module is imported. This is how the runtime patches or observes a library."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # Every Python process of a trial loads this module, so it does not import `typing`.
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any

    Callback = Callable[[Any], None]


def call_after_import(module_name: str, callback: Callback) -> None:
    """Call `callback` with the module `module_name`: now if it is imported, and otherwise once it has executed.

    In a fork server, the callback of a preloaded module runs once, before the fork. So a patch must look up
    anything that belongs to a trial when the patched function is called.
    """
    if module_name in sys.modules:
        callback(sys.modules[module_name])
        return
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.callbacks.setdefault(module_name, []).append(callback)


def peek_variable(name: str) -> str:
    """Return the environment variable `name`, or "", without making it an input of an import that is under way."""
    return os.fsdecode(vars(os.environ)["_data"].get(os.fsencode(name), b""))


def find_spec_after(finder: object, name: str, path: Any = None) -> ModuleSpec | None:
    """Return the spec for `name` from the finders that follow `finder` on `sys.meta_path`."""
    finders: list[Any] = sys.meta_path
    for later_finder in finders[finders.index(finder) + 1 :]:
        spec: ModuleSpec | None = later_finder.find_spec(name, path) if hasattr(later_finder, "find_spec") else None
        if spec:
            return spec
    return None


class _CallbackFinder:
    """A meta path finder that delegates to the other finders, and wraps the loader of a module with callbacks."""

    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callback]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.callbacks:
            return None
        spec = find_spec_after(self, name, path)
        loader: Any = spec and spec.loader
        if not hasattr(loader, "exec_module") or getattr(loader, "name", None) != name:
            return spec  # The loader is shared between modules.

        def execute_module(module: Any) -> None:
            del loader.exec_module
            loader.exec_module(module)
            for callback in self.callbacks.pop(name, ()):
                try:  # noqa: SIM105  Importing contextlib would slow every start.
                    callback(module)
                except AttributeError:
                    pass  # An incompatible version of the library must still run the script.

        loader.exec_module = execute_module
        return spec


_finder = _CallbackFinder()
