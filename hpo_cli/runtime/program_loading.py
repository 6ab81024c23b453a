"""Compiles the user's script, notebook and modules with the trial's parameters in place of their constants."""

from __future__ import annotations

import ast
import json
import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import TYPE_CHECKING, Any

from . import script
from .constants import replace_constants
from .libraries import is_library_path
from .notebook import add_result_display, parse_notebook
from .patches import GLOBALS_VARIABLE, write_record

if TYPE_CHECKING:
    from .config_recording import ScriptObserver

_RUNTIME_DIRECTORY = os.path.dirname(os.path.realpath(__file__)) + os.sep


class ProgramLoader:
    """Intercepts each way in which Python compiles a project's file.

    Args:
        observer: Is shown the modules that it asks for, in a probe of `hpo init`.
    """

    def __init__(self, observer: ScriptObserver | None = None) -> None:
        self._observer = observer

    def install(self) -> None:
        original_get_code = SourceFileLoader.get_code
        original_get_code_from_file = vars(runpy)["_get_code_from_file"]

        def get_code(loader: SourceFileLoader, module_name: str) -> CodeType | None:
            if not _is_project_path(loader.path):  # A library that reads the trial's settings is not preloaded.
                return original_get_code(loader, module_name)
            # `python -m` has not set `sys.argv[0]` yet when it compiles the main module.
            is_main = sys.argv[:1] == ["-m"] and sys._getframe(1).f_code.co_name == "_get_module_details"
            is_named = any(name.startswith(f"{module_name}.") for name in _read_values())
            is_observed = self._observer and self._observer.may_hold_settings(module_name, loader.path)
            if not (is_main or is_named or is_observed):
                return original_get_code(loader, module_name)
            return self.compile_file(loader.path, "__main__" if is_main else module_name)

        def get_code_from_file(*arguments: str) -> Any:
            """`runpy.run_path` calls this, as in a process that `multiprocessing` spawns."""
            result = original_get_code_from_file(*arguments)
            path = (result[0] if isinstance(result, tuple) else result).co_filename  # `arguments` vary by version.
            if not (path.endswith(".py") and _is_project_path(path)):
                return result
            code = self.compile_file(path)
            return (code, path) if isinstance(result, tuple) else code

        def handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
            """Run the script of `python FILE` here, since the interpreter compiles it with no hook."""
            if event == "cpython.run_file" and _is_project_path(arguments[0]):
                vars(sys.modules["__main__"]).update(
                    __file__=arguments[0], __loader__=SourceFileLoader("__main__", arguments[0])
                )
                sys.exit(script.run_main(None))

        vars(handle_audit_event)["__cantrace__"] = True  # Debuggers and profilers keep working.
        SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
        vars(runpy)["_get_code_from_file"] = get_code_from_file
        vars(script)["compile_script"] = self.compile_file
        sys.addaudithook(handle_audit_event)

    def compile_file(self, path: str, module_name: str = "__main__") -> CodeType:
        """Compile the file `path`. Outside the main module, a constant's name starts with `module_name`."""
        with open(path, "rb") as file:
            source = file.read()
        tree = parse_notebook(source, path) if path.endswith(".ipynb") else ast.parse(source, path)
        prefix = "" if module_name == "__main__" else f"{module_name}."
        for name in replace_constants(tree, _read_values(), prefix):
            write_record("global", name)
        if self._observer:
            self._observer.observe_module(tree, module_name)
        if path.endswith(".ipynb"):
            add_result_display(tree)
            path = f"<{path}>"  # Tracebacks would quote its JSON by the line numbers of its code.
        return compile(tree, path, "exec", dont_inherit=True)


def _read_values() -> dict[str, Any]:
    values: dict[str, Any] = json.loads(os.environ.get(GLOBALS_VARIABLE) or "{}")
    return values


def _is_project_path(path: str) -> bool:
    return not (is_library_path(path) or os.path.realpath(path).startswith(_RUNTIME_DIRECTORY))
