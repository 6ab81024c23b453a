"""Predicts a program's first imports from its source, so that the first trial and the server need not both run them."""

from __future__ import annotations

import ast
import importlib.util
import os
import sys
from collections.abc import Generator, Iterator, Sequence
from importlib.machinery import PathFinder

from .libraries import is_library_spec
from .preloading import ImportRequest

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class _ScanState:
    def __init__(self) -> None:
        self.visited_paths: set[str] = set()
        self.has_definition = False
        """Whether one has been passed. Its decorators, bases, defaults or body can change a library's state."""


def iter_leading_imports(path: str | None, module_name: str | None) -> Iterator[ImportRequest]:
    """Yield the library imports that the file `path`, or else `module_name`, makes before it runs other code.

    Absolute imports of the project's own modules are followed.
    """
    if path:
        yield from _iter_file_imports(path, _ScanState())
    elif module_name:
        yield from _iter_module_imports(module_name, None, _ScanState())


def _iter_file_imports(path: str, state: _ScanState) -> Generator[ImportRequest, None, bool]:
    """Yield the leading imports of `path`, and return whether it has only imports, definitions and constants."""
    if path in state.visited_paths:
        return True
    state.visited_paths.add(path)
    try:
        with open(path, "rb") as file:
            statements = ast.parse(file.read()).body
    except (OSError, SyntaxError, ValueError):
        return False
    for statement in statements:
        imports: list[tuple[str, list[str]]] = []
        if isinstance(statement, ast.Import):
            imports = [(alias.name, []) for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            imports = [(statement.module, [alias.name for alias in statement.names])]
        elif not _is_inert(statement):
            return False
        state.has_definition |= isinstance(statement, _DEFINITIONS)
        for module_name, from_names in imports:
            if not (yield from _iter_module_imports(module_name, from_names, state)):
                return False
    return True


def _iter_module_imports(
    module_name: str, from_names: Sequence[str] | None, state: _ScanState
) -> Generator[ImportRequest, None, bool]:
    """Yield the imports that loading `module_name` leads with. `from_names` is None if it runs as `__main__`."""
    name, *submodule_names = module_name.split(".")
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return False
    if spec and is_library_spec(spec):
        if from_names is not None:
            yield ImportRequest(module_name, from_names, {}, list(sys.path), os.getcwd(), not state.has_definition)
        return True
    while spec and (not spec.origin or (yield from _iter_file_imports(spec.origin, state))):
        locations = list(spec.submodule_search_locations or ())
        if not submodule_names:
            # `from package import module` would run a file that has not been examined.
            return not any(PathFinder.find_spec(name, locations) for name in from_names or ())
        spec = PathFinder.find_spec(submodule_names.pop(0), locations)
    return False


def _is_inert(statement: ast.stmt) -> bool:
    """Return whether `statement` is a definition, a docstring, or the assignment of a constant to a name."""
    targets = [statement.target] if hasattr(statement, "target") else getattr(statement, "targets", [])
    if not all(isinstance(target, ast.Name) for target in targets):
        return False
    return isinstance(statement, _DEFINITIONS) or isinstance(getattr(statement, "value", None), ast.Constant)
