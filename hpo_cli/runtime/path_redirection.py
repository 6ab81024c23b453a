"""Redirects `trial.checkpoint_paths` into the interval's own directory, for a script that has no option for them.

Python's file functions are patched, and the libraries that save a model in native code.
"""

from __future__ import annotations

import builtins
import fnmatch
import functools
import io
import os

from .import_hooks import call_after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

_ONE_PATH_FUNCTIONS = (
    *("access", "chmod", "listdir", "listxattr", "lstat", "mkdir", "open", "readlink"),
    *("remove", "rmdir", "scandir", "stat", "unlink", "utime"),
)
_TWO_PATH_FUNCTIONS = ("link", "rename", "replace")
_PATH_KEYWORDS = ("file", "path", "filename", "src", "dst")


def redirect_path(path: str, patterns: Sequence[str], base_directory: str, save_directory: str) -> str | None:
    """Return the location in `save_directory` of the absolute `path`, or None if it is under none of `patterns`.

    A pattern is relative to `base_directory`, and its last component may hold `*`. Only that component is kept.
    """
    for pattern in patterns:
        directory, name_pattern = os.path.split(os.path.normpath(os.path.join(base_directory, pattern)))
        prefix = os.path.join(directory, "")
        if path.startswith(prefix) and fnmatch.fnmatchcase(path[len(prefix) :].partition(os.sep)[0], name_pattern):
            return os.path.join(save_directory, path[len(prefix) :])
    return None


def install_path_redirection(read_settings: Callable[[], dict[str, Any] | None]) -> None:
    """Patch the file functions. `read_settings` returns the settings of the current trial."""

    def redirect(path: Any) -> Any:
        settings = read_settings()
        if not (settings and isinstance(path, (str, os.PathLike))):
            return path
        absolute_path = os.path.abspath(os.fsdecode(path))
        if absolute_path.startswith(settings["run_dir"] + os.sep):
            return path
        patterns = settings["redirected_paths"]
        return redirect_path(absolute_path, patterns, settings["cwd"], settings["save_dir"]) or path

    def patch_function(owner: Any, name: str, *path_indices: int) -> None:
        if hasattr(owner, name):
            setattr(owner, name, _RedirectedFunction(getattr(owner, name), path_indices, redirect))

    def patch_torch(serialization: Any) -> None:
        patch_function(serialization, "_open_zipfile_writer", 0)

    def patch_safetensors(safetensors: Any) -> None:
        patch_function(safetensors, "serialize_file", 1)
        patch_function(safetensors, "safe_open", 0)

    for name in _ONE_PATH_FUNCTIONS:
        patch_function(os, name, 0)
    for name in _TWO_PATH_FUNCTIONS:
        patch_function(os, name, 0, 1)
    patch_function(os, "symlink", 1)
    patch_function(builtins, "open", 0)
    patch_function(io, "open", 0)
    call_after_import("torch.serialization", patch_torch)
    call_after_import("safetensors", patch_safetensors)


class _RedirectedFunction:
    """Like the built-in function that it replaces, and unlike a Python function, it does not bind as a method."""

    def __init__(self, function: Any, path_indices: Sequence[int], redirect: Callable[[Any], Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._path_indices = path_indices
        self._redirect = redirect

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not any(name.endswith("dir_fd") and value is not None for name, value in kwargs.items()):
            args = tuple(self._redirect(arg) if i in self._path_indices else arg for i, arg in enumerate(args))
            kwargs = {name: self._redirect(arg) if name in _PATH_KEYWORDS else arg for name, arg in kwargs.items()}
        return self._function(*args, **kwargs)

    def __hash__(self) -> int:
        return hash(self._function)

    def __eq__(self, other: object) -> bool:
        """Libraries look functions up in sets such as `os.supports_follow_symlinks`."""
        return other is self or other is self._function
