"""Loads a function or trainer that `hpo_cli.run` received as an object, and saved in the run directory.

The file has two pickles: a header of built-in types, and the callable. Large buffers follow out of band, each at a
multiple of `BUFFER_ALIGNMENT`. They are mapped copy-on-write, so all workers of a machine share one copy of the data.
"""

from __future__ import annotations

import contextvars
import functools
import linecache
import mmap
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .failures import TargetError
from .library_settings import apply_settings

BUFFER_ALIGNMENT = 64

inline_target: contextvars.ContextVar[Any] = contextvars.ContextVar("inline_target", default=None)
"""The original object, which the inline backend calls in place of the saved copy."""


class PickleHeader(NamedTuple):
    """What precedes the callable in its file. It is pickled as a plain dict."""

    digest: str
    """Identifies the callable's code and data."""
    python_version: str
    search_path: list[str]
    """The caller's `sys.path`, without the installed libraries."""
    main_path: str | None
    """The caller's script, if it has one."""
    source_lines: dict[str, list[str]]
    """The source of the pickled code by file name, for tracebacks. A notebook's cells are in no file."""
    pickle_size: int
    """0 if the callable could not be pickled, which only the inline backend allows."""
    buffer_sizes: list[int]
    library_settings: dict[str, object]


def get_python_version() -> str:
    """Return the part of this interpreter's version that determines its bytecode."""
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def read_header(path: str, checks_version: bool = True) -> tuple[PickleHeader, int]:
    """Return the header of the file at `path` and its size in bytes. Raise TargetError if it cannot be loaded."""
    advice = f"pass the callable to hpo_cli.run again, with run_dir={os.path.dirname(path)!r}"
    try:
        with open(path, "rb") as file:
            header = PickleHeader(**pickle.load(file))
            header_size = file.tell()
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise TargetError(f"cannot read {path}: {getattr(error, 'strerror', error)}; {advice}") from None
    if not header.pickle_size:
        raise TargetError(f"the run's callable could not be pickled; {advice}")
    if checks_version and header.python_version != get_python_version():
        raise TargetError(
            f"the run's callable needs Python {header.python_version}, but this is {get_python_version()}; "
            f"use that version, or {advice}"
        )
    return header, header_size


def load_pickled_target(path: str) -> Any:
    """Return the callable in the file at `path`, or `inline_target` if that is set."""
    if inline_target.get() is not None:
        return inline_target.get()
    header, offset = read_header(path)
    with open(path, "rb") as file:
        contents = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    pickled_bytes = contents[offset : offset + header.pickle_size]
    offset += header.pickle_size
    buffers = []
    for size in header.buffer_sizes:
        offset += -offset % BUFFER_ALIGNMENT
        buffers.append(contents[offset : offset + size])
        offset += size

    sys.path[:0] = [directory for directory in header.search_path if directory not in sys.path]
    for file_name, lines in header.source_lines.items():
        linecache.cache[file_name] = (sum(map(len, lines)), None, lines, file_name)
    apply_settings(header.library_settings)
    target, main_definitions = pickle.loads(pickled_bytes, buffers=buffers)
    main_namespace = vars(sys.modules["__main__"])
    # A trial that pickles its model looks the class up here, and a process that it spawns imports `__file__`.
    for name, definition in main_definitions.items():
        main_namespace.setdefault(name, definition)
    if header.main_path:
        main_namespace.setdefault("__file__", header.main_path)
    return target


def call_with_constants(function: Callable[..., Any], constants: dict[str, Any], params: dict[str, Any]) -> Any:
    """Call `function` with `params`, and with the `constants` of `trial.args` that a manifest cannot hold."""
    return function({**params, **constants})


def wrap_in_cache(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    """Rebuild a function under `functools.lru_cache`, which by itself is only pickled by name."""
    return functools.lru_cache(**options)(function)
