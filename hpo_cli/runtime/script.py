"""Runs a script or a module as `__main__`, as the interpreter's command line does."""

from __future__ import annotations

import os
import runpy
import signal
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType

_RUNTIME_DIRECTORY = os.path.dirname(__file__) + os.sep


def reset_main_module() -> None:
    """Remove from `__main__` what the runtime's own program has put there."""
    namespace = vars(sys.modules["__main__"])
    for name in list(namespace):
        if not name.startswith("__") or name in ("__file__", "__cached__"):
            del namespace[name]
    namespace["__doc__"] = None


def prepare_main_module(script_path: str | None) -> None:
    """Set `sys.path[0]` and the attributes of `__main__` for `script_path`, or for `python -m` if it is None."""
    if script_path is not None:
        # Before Python 3.9, `__file__` is the path as it was typed.
        path = os.path.join(os.getcwd(), script_path) if sys.version_info >= (3, 9) else script_path
        vars(sys.modules["__main__"]).update(__file__=path, __loader__=SourceFileLoader("__main__", path))
        if sys.version_info < (3, 15):
            vars(sys.modules["__main__"]).update(__cached__=None)
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path.insert(0, os.getcwd() if script_path is None else os.path.dirname(os.path.realpath(script_path)))


def compile_script(path: str) -> CodeType:
    """Compile the main script at `path`. `ProgramLoader` replaces this function."""
    with open(path, "rb") as file:
        return compile(file.read(), path, "exec", dont_inherit=True)


def run_main(module_name: str | None) -> int:
    """Run the module `module_name`, or else the prepared script. Return its exit code, or minus a signal's number."""
    namespace = vars(sys.modules["__main__"])
    try:
        if module_name is None:
            exec(compile_script(namespace["__file__"]), namespace)
        else:
            runpy._run_module_as_main(module_name)  # type: ignore[attr-defined]
    except SystemExit as exit_request:
        if exit_request.code is None or isinstance(exit_request.code, int):
            return (exit_request.code or 0) & 0xFF
        print(exit_request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        traceback = error.__traceback__
        while traceback and traceback.tb_frame.f_code.co_filename.startswith(_RUNTIME_DIRECTORY):
            traceback = traceback.tb_next
        uncaught_error = error.with_traceback(traceback)
    else:
        return 0
    sys.excepthook(type(uncaught_error), uncaught_error, uncaught_error.__traceback__)
    return -signal.SIGINT if isinstance(uncaught_error, KeyboardInterrupt) else 1
