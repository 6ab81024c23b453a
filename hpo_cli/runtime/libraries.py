"""Tells installed libraries, which a fork server may preload, from the project's code, which each trial runs."""

from __future__ import annotations

import os
from types import FrameType
from typing import Any

_STANDARD_LIBRARY_DIRECTORY = os.path.dirname(os.__file__) + os.sep
_PACKAGE_DIRECTORY_NAMES = ("/site-packages/", "/dist-packages/")


def is_library_path(path: str) -> bool:
    """Return whether `path` is in the standard library or in an installed package. An editable one is not."""
    if path.startswith((_STANDARD_LIBRARY_DIRECTORY, "<frozen ")) or "/lib-dynload/" in path:
        return True
    return is_package_path(path)


def is_package_path(path: str) -> bool:
    """Return whether `path` is in an installed package, rather than in the standard library or the project."""
    return any(name in path for name in _PACKAGE_DIRECTORY_NAMES)


def is_library_spec(spec: Any) -> bool:
    """Return whether the module that `spec` describes is built in or loaded from a library's files."""
    if spec.has_location:
        return is_library_path(spec.origin)
    return all(map(is_library_path, spec.submodule_search_locations or ()))


def is_inside_library_import(frame: FrameType | None) -> bool:
    """Return whether `frame` was called by a library's top-level code."""
    while frame:
        is_top_level = frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__"
        if is_top_level and is_library_path(frame.f_code.co_filename):
            return True
        frame = frame.f_back
    return False


def get_namespace(module: object) -> dict[str, Any]:
    """Return the attributes of an entry of `sys.modules`, without triggering a lazy module's import."""
    try:
        namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return namespace if isinstance(namespace, dict) else {}
