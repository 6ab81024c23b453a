"""Records the paths that libraries create or read while they are imported.

All children of a fork server share the former, and one child's exit handlers may delete them. A trial may write the
latter before it imports the library.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from .import_inputs import ImportInputs
from .libraries import is_inside_library_import, is_library_path

_TEMPFILE_EVENTS = ("tempfile.mkdtemp", "tempfile.mkstemp")
_CREATION_EVENTS = frozenset(("open", "os.mkdir", *_TEMPFILE_EVENTS))
_KERNEL_DIRECTORIES = ("/proc/", "/sys/", "/dev/")


class PathRecorder:
    """It adds an audit hook, which cannot be removed, so a process needs only one."""

    def __init__(self) -> None:
        self._created_paths: set[str] | None = None
        self._read_paths: set[str] = set()

        def handle_event(event: str, arguments: tuple[Any, ...]) -> None:
            if self._created_paths is None or event not in _CREATION_EVENTS:
                return
            if _is_library_creation(event, arguments):
                self._created_paths.add(os.path.abspath(os.fsdecode(arguments[0])))
            elif event == "open" and not isinstance(arguments[0], int) and not arguments[2] & os.O_ACCMODE:
                self._read_paths.add(os.path.abspath(os.fsdecode(arguments[0])))

        sys.addaudithook(handle_event)

    @contextlib.contextmanager
    def record_paths(self, inputs: ImportInputs) -> Iterator[None]:
        """Add to `inputs` the paths that the block creates and leaves behind, and the user's files that it reads."""
        paths = self._created_paths = set()
        try:
            yield
        finally:
            self._created_paths = None
            inputs.created_paths += [path for path in sorted(paths) if not _is_bytecode(path) and os.path.lexists(path)]
            inputs.add_read_files(filter(_is_user_file, sorted(self._read_paths)))
            self._read_paths.clear()


def _is_bytecode(path: str) -> bool:
    return "/__pycache__" in path or path.endswith(".pyc")


def _is_user_file(path: str) -> bool:
    return not (
        is_library_path(path) or _is_bytecode(path) or path.startswith(_KERNEL_DIRECTORIES) or os.path.isdir(path)
    )


def _is_library_creation(event: str, arguments: tuple[Any, ...]) -> bool:
    """Return whether the audit `event` creates a temporary path, or any path during the import of a library."""
    if event == "open" and (isinstance(arguments[0], int) or not arguments[2] & os.O_CREAT):
        return False
    return event in _TEMPFILE_EVENTS or is_inside_library_import(sys._getframe())
