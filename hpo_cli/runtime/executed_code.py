"""Records which code runs during an import. The names in that code bound what the import can have read."""

from __future__ import annotations

import contextlib
import opcode
import os
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

_RUNTIME_DIRECTORY = os.path.dirname(__file__) + os.sep
_IMPORT_OPCODE = opcode.opmap["IMPORT_NAME"]
_FUNCTION_FLAG = 1
"""`inspect.CO_OPTIMIZED`. Importing that module would slow every start."""
_TOOL_ID = 4
"""`sys.monitoring` reserves 0, 1, 2 and 5 for debuggers, coverage, profilers and optimizers."""


class CodeRun(NamedTuple):
    """The first run of `code`, with its global `namespace` and the modules among its arguments and free variables."""

    code: CodeType
    namespace: dict[str, Any]
    local_modules: list[ModuleType]

    def list_names(self) -> set[str]:
        """Return the global, attribute and module names in the code, and its string constants."""
        names = set(self.code.co_names)
        constants = list(self.code.co_consts)
        while constants:
            constant = constants.pop()
            if isinstance(constant, str):
                names.add(constant)
            elif isinstance(constant, (tuple, frozenset)):
                constants += constant
        if "*" in names:  # `import *` binds names that are in no code.
            names.update(self.namespace)
        return names

    def list_root_modules(self, names: set[str]) -> list[Any]:
        """Return the code's own module, its local ones, and those that it can have imported with `names`."""
        module_names = {self.namespace.get("__name__"), *names}
        package_name = self.namespace.get("__package__") if _IMPORT_OPCODE in self.code.co_code[::2] else None
        while package_name:  # A relative import can start from any enclosing package.
            module_names.update((package_name, *(f"{package_name}.{name}" for name in self.code.co_names)))
            package_name = package_name.rpartition(".")[0]
        module_names.update([name.partition(".")[0] for name in self.code.co_names if "." in name])
        modules = [*self.local_modules, *(sys.modules.get(name) for name in sys.modules.keys() & module_names)]
        return [module for module in modules if issubclass(type(module), ModuleType)]


class ExecutedCode:
    """The Python code and the native functions that ran in `record_calls`, apart from the runtime's own."""

    def __init__(self) -> None:
        self.runs: dict[int, CodeRun] = {}
        """By the id of the code object, since hashing one is slow."""
        self.native_functions: set[BuiltinFunctionType] = set()

    @contextlib.contextmanager
    def record_calls(self) -> Iterator[None]:
        """Record the calls in the block. That is free with `sys.monitoring`, and adds about 40% before Python 3.12."""
        monitoring = getattr(sys, "monitoring", None)
        if monitoring and not monitoring.get_tool(_TOOL_ID):
            with self._monitor_calls(monitoring):
                yield
            return
        previous_profiler = sys.getprofile()
        sys.setprofile(self._handle_profile_event)
        try:
            yield
        finally:
            sys.setprofile(previous_profiler)

    @contextlib.contextmanager
    def _monitor_calls(self, monitoring: Any) -> Iterator[None]:
        def handle_start(code: CodeType, offset: int) -> object:
            self._add_frame(sys._getframe(1))
            return monitoring.DISABLE

        def handle_call(code: CodeType, offset: int, function: object, first_argument: object) -> object:
            if first_argument is monitoring.MISSING:
                self._add_native_function(code, function)
            return monitoring.DISABLE

        monitoring.use_tool_id(_TOOL_ID, "hpo")
        monitoring.register_callback(_TOOL_ID, monitoring.events.PY_START, handle_start)
        monitoring.register_callback(_TOOL_ID, monitoring.events.CALL, handle_call)
        monitoring.set_events(_TOOL_ID, monitoring.events.PY_START | monitoring.events.CALL)
        monitoring.restart_events()
        try:
            yield
        finally:
            monitoring.set_events(_TOOL_ID, 0)
            monitoring.free_tool_id(_TOOL_ID)

    def _handle_profile_event(self, frame: FrameType, event: str, argument: object) -> None:
        if event == "call" and id(frame.f_code) not in self.runs:
            self._add_frame(frame)
        elif event == "c_call":
            self._add_native_function(frame.f_code, argument)

    def _add_frame(self, frame: FrameType) -> None:
        code = frame.f_code
        if not code.co_filename.startswith(_RUNTIME_DIRECTORY):
            local_values = frame.f_locals.values() if code.co_flags & _FUNCTION_FLAG else ()
            local_modules = [value for value in local_values if issubclass(type(value), ModuleType)]
            self.runs[id(code)] = CodeRun(code, frame.f_globals, local_modules)

    def _add_native_function(self, caller: CodeType, function: Any) -> None:
        is_module_function = type(function) is BuiltinFunctionType and type(function.__self__) is ModuleType
        if is_module_function and not caller.co_filename.startswith(_RUNTIME_DIRECTORY):
            self.native_functions.add(function)
