"""Imports the trial function or trainer class that a manifest names."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from .failures import TargetError
from .process_state import active_imports

PICKLED_REFERENCE = "<callable>"
"""Stands in a manifest for an object from Python. A worker receives it followed by a colon and the pickle's path."""


def is_file_reference(location: str) -> bool:
    """Return whether `location`, the part of a reference before the colon, is a path and not a module name."""
    return location.endswith(".py") or "/" in location


def extend_search_path(reference: str, base_directory: str) -> str:
    """Put `base_directory` and the directory of `reference` on `sys.path`, and return the path that it names."""
    path = os.path.normpath(os.path.join(base_directory, reference.rpartition(":")[0]))
    for directory in (base_directory, os.path.dirname(path)):
        if directory not in sys.path:
            sys.path.insert(0, directory)
    return path


def import_target(reference: str, base_directory: str) -> Any:
    """Return the object for `reference`, which is `module:name`, or `file:name` relative to `base_directory`."""
    if reference.startswith(PICKLED_REFERENCE):
        from .pickled_target import load_pickled_target

        return load_pickled_target(reference.partition(":")[2])
    location, _, name = reference.rpartition(":")
    path = extend_search_path(reference, base_directory)
    original_argv = sys.argv
    sys.argv = [path]  # A script that parses its arguments on import must not see hpo's.
    active_imports.append(reference)
    try:
        module = _import_file(path) if is_file_reference(location) else importlib.import_module(location)
    finally:
        sys.argv = original_argv
        active_imports.pop()
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        defined_names = [
            key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__
        ]
        raise TargetError(f"{location} has no `{name}`; it defines {', '.join(defined_names) or 'nothing'}") from None


class _UncachedLoader(SourceFileLoader):
    """Always compiles the source. Cached bytecode is validated to the second, so it could hide a recent edit."""

    def get_code(self, fullname: str) -> Any:
        return _compile_source(self.get_data(self.path), self.path)


@functools.lru_cache(maxsize=1)  # The inline backend imports the same file for each trial.
def _compile_source(source: bytes, path: str) -> Any:
    return compile(source, path, "exec", dont_inherit=True)


def _import_file(path: str) -> ModuleType:
    main_module = sys.modules["__main__"]
    if os.path.abspath(getattr(main_module, "__file__", None) or "") == path:
        return main_module  # This script launched the run, with the inline backend.
    module_name = os.path.splitext(os.path.basename(path))[0]
    while module_name in sys.modules and getattr(sys.modules[module_name], "__file__", None) != path:
        module_name += "_"  # A user's `random.py` must not replace the loaded `random` module.
    spec = importlib.util.spec_from_file_location(module_name, path, loader=_UncachedLoader(module_name, path))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[module_name] = module  # pickle looks classes up here.
    spec.loader.exec_module(module)
    return module
