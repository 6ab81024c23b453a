"""Records what an import reads from its process, to tell whether it would have run the same way in a trial."""

from __future__ import annotations

import contextlib
import os
import struct
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from importlib.machinery import PathFinder
from typing import Any

_PYTHON_ONLY_PREFIXES = ("HPO_", "PET_", "MASTER_PORT")
"""Variables that differ between trials, and that no native library reads while it is loaded."""
_STREAM_NAMES = ("stdout", "stderr")
_ELF_HEADER = struct.Struct("=40xQ10xHHH")
_ELF_SECTION = struct.Struct("=I20xQQ")

unread_variables: set[tuple[str, str]] = set()
"""Pairs of a native library's path and a variable name that does not occur in it."""


class ImportInputs:
    """The environment, arguments, working directory and module search path of one import, and which it read.

    Args:
        base_environment: The variables that the process was started with, before any code changed them.
    """

    def __init__(self, base_environment: Mapping[str, str]) -> None:
        self.environment = dict(os.environ)
        self.search_path = list(sys.path)
        self.created_paths: list[str] = []
        """The library expects these to exist for as long as its process does."""
        self.searched_names: set[str] = set()
        """The top-level modules that the import has looked for, whether or not they exist."""
        self._base_environment = base_environment
        self._directory = os.getcwd()
        self._arguments = list(sys.argv)
        self._read_names: set[str] = set()
        self._package_names: set[str] = set()
        self._native_paths: Collection[str] = ()
        self._kept_streams: dict[str, object] = {}
        """Those of `sys.stdout` and `sys.stderr` to which the import has kept a reference, by name."""
        self._file_states: dict[str, tuple[int, int] | None] = {}
        self._has_scanned_environment = False
        self._has_read_directory = False
        self._has_read_arguments = False

    @contextlib.contextmanager
    def record_reads(self) -> Iterator[None]:
        """Attribute the reads in the block to this import."""
        initial_native_paths = list_native_libraries()
        initial_modules = set(sys.modules)
        environment_class: Any = type(os.environ)
        get_variable = environment_class.__getitem__
        iterate_variables = environment_class.__iter__
        get_directory = os.getcwd
        arguments = sys.argv
        stream_references = {name: sys.getrefcount(getattr(sys, name)) for name in _STREAM_NAMES}
        unscanned_names: list[Any] = []

        def record_variable(environment: Any, name: Any) -> Any:
            if unscanned_names[-1:] == [name]:  # A scan or a copy reads the values in order.
                unscanned_names.pop()
            else:
                self._read_names.add(os.fsdecode(name))
            return get_variable(environment, name)

        def record_scan(environment: Any) -> Any:
            self._has_scanned_environment = True
            unscanned_names[:] = reversed(list(iterate_variables(environment)))
            return iterate_variables(environment)

        def record_directory() -> str:
            self._has_read_directory = True
            return get_directory()

        def record_arguments() -> None:
            self._has_read_arguments = True

        environment_class.__getitem__ = record_variable
        environment_class.__iter__ = record_scan
        os.getcwd = record_directory
        sys.argv = _ObservedArguments(arguments, record_arguments)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            environment_class.__getitem__ = get_variable
            environment_class.__iter__ = iterate_variables
            os.getcwd = get_directory
            # A library that kept the list will read it later, when it must hold another trial's arguments.
            self._has_read_arguments |= sys.getrefcount(sys.argv) > 2
            sys.argv = arguments
            sys.meta_path.remove(self)
            kept_names = [
                name for name in _STREAM_NAMES if sys.getrefcount(getattr(sys, name)) > stream_references[name]
            ]
            self._kept_streams = {name: getattr(sys, name) for name in kept_names}
            self._native_paths = list_native_libraries() - initial_native_paths
            self._package_names = {name.partition(".")[0].upper() for name in sys.modules.keys() - initial_modules}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """As a meta path finder, record the top-level modules that are searched for, whether or not they exist."""
        if path is None:
            self.searched_names.add(name)

    def add_read_files(self, paths: Iterable[str]) -> None:
        """Record the state of the files at `paths`, which the import has tried to read."""
        self._file_states.update((path, _get_file_state(path)) for path in paths)

    def forget_all_but_variables(self) -> None:
        """Take the current process as the baseline, for an import whose effects every trial inherits."""
        self.environment = dict(os.environ)
        self._base_environment = self.environment
        self.search_path = list(sys.path)
        self._has_read_arguments = False
        self._has_read_directory = False
        self._kept_streams.clear()
        self._file_states.clear()

    def find_difference(self, trial_environment: Mapping[str, str]) -> str | None:
        """Return the name of an input that now has another value, if any.

        `trial_environment` holds the variables that the trial started with.
        """
        environment = dict(os.environ)
        for name in sorted({name for name, _ in environment.items() ^ self.environment.items()}):
            is_set_by_script = environment.get(name) != trial_environment.get(name) or (
                self.environment.get(name) != self._base_environment.get(name)
            )
            if self._depends_on_variable(name, is_set_by_script):
                return name
        if self._has_read_arguments and sys.argv != self._arguments:
            return "sys.argv"
        if self._has_read_directory and os.getcwd() != self._directory:
            return "the working directory"
        if sys.path != self.search_path and self._depends_on_path_change():
            return "sys.path"
        for name, stream in self._kept_streams.items():
            if getattr(sys, name) is not stream:
                return f"sys.{name}"
        return next((path for path, state in self._file_states.items() if _get_file_state(path) != state), None)

    def find_deleted_path(self) -> str | None:
        """Return a description of one of `created_paths` that no longer exists, if any."""
        deleted_path = next((path for path in self.created_paths if not os.path.lexists(path)), None)
        return deleted_path and f"{deleted_path}, which an earlier trial has deleted"

    def _depends_on_variable(self, name: str, is_set_by_script: bool) -> bool:
        if name in self._read_names:
            return True
        if name.startswith(_PYTHON_ONLY_PREFIXES):
            return False
        # Libraries scan the environment for their own prefix, as tqdm does for `TQDM_`.
        if self._has_scanned_environment and (is_set_by_script or name.partition("_")[0] in self._package_names):
            return True
        return any(_may_read_variable(path, name) for path in self._native_paths)

    def _depends_on_path_change(self) -> bool:
        """Return whether a module that was searched for is in a directory that only one search path has."""
        changed_entries = list(set(sys.path) ^ set(self.search_path))
        if [entry for entry in sys.path if entry not in changed_entries] != [
            entry for entry in self.search_path if entry not in changed_entries
        ]:
            return True
        return any(PathFinder.find_spec(name, changed_entries) for name in self.searched_names)


class _ObservedArguments(list):  # type: ignore[type-arg]
    """A `sys.argv` that calls `on_read` when anything but the program's name is read."""

    def __init__(self, arguments: list[str], on_read: Callable[[], None]) -> None:
        super().__init__(arguments)
        self._on_read = on_read

    def __getitem__(self, index: Any) -> Any:
        if index != 0:
            self._on_read()
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[str]:
        self._on_read()
        return super().__iter__()

    def __contains__(self, argument: object) -> bool:
        self._on_read()
        return super().__contains__(argument)


def _get_file_state(path: str) -> tuple[int, int] | None:
    """Return the size and modification time of the file at `path`, or None if there is none."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def list_native_libraries() -> set[str]:
    """Return the paths of the shared libraries that this process has loaded."""
    with open("/proc/self/maps", errors="surrogateescape") as file:
        return {line[line.index("/") : -1] for line in file if " r-xp " in line and ".so" in line}


def _may_read_variable(library_path: str, name: str) -> bool:
    """Return whether `name` is a string constant of the library. Calls of `getenv` cannot be observed."""
    if (library_path, name) in unread_variables:
        return False
    try:
        if any(os.fsencode(name) + b"\0" in section for section in _iter_constant_sections(library_path)):
            return True
    except (OSError, struct.error, IndexError):
        return True
    unread_variables.add((library_path, name))
    return False


def _iter_constant_sections(library_path: str) -> Iterator[bytes]:
    """Yield the `.rodata` sections of a 64-bit ELF file. Most of a CUDA library is in other sections."""
    with open(library_path, "rb") as file:

        def read_range(offset: int, byte_count: int) -> bytes:
            file.seek(offset)
            return file.read(byte_count)

        table_offset, entry_bytes, section_count, names_index = _ELF_HEADER.unpack(file.read(_ELF_HEADER.size))
        table = read_range(table_offset, entry_bytes * section_count)
        sections = [_ELF_SECTION.unpack_from(table, index * entry_bytes) for index in range(section_count)]
        names = read_range(*sections[names_index][1:])
        for name_offset, offset, byte_count in sections:
            if names.startswith(b".rodata", name_offset):
                yield read_range(offset, byte_count)
