"""Recognizes a command line that runs a Python script or module, which a fork server can run instead."""

import os
import re
import shutil
from collections.abc import Sequence
from typing import NamedTuple

_INTERPRETER_NAME_PATTERN = re.compile(r"python[\d.]*t?")
_SWITCH_PATTERN = re.compile(r"-[bBEIOPqsSu]+|-[WX].+")
_OPTIONS_WITH_VALUE = ("-W", "-X")
_MAX_SHEBANG_BYTES = 256


class PythonCommand(NamedTuple):
    """`python [options] script_path arguments`, or the same with `-m module_name`."""

    interpreter: tuple[str, ...]
    """The executable and its options."""
    script_path: str | None
    module_name: str | None
    arguments: Sequence[str]

    @property
    def argv(self) -> list[str]:
        """The initial `sys.argv`."""
        return [self.script_path or "-m", *self.arguments]

    @property
    def command_line(self) -> list[str]:
        program = [self.script_path] if self.script_path else ["-m", str(self.module_name)]
        return [*self.interpreter, *program, *self.arguments]


def parse_python_command(arguments: Sequence[str], search_path: str | None) -> PythonCommand | None:
    """Return the parts of the command line `arguments`, or None if it must be started as it is.

    An executable file with a Python shebang line, such as a console script, is looked up on `search_path`.
    """
    if not is_interpreter(arguments[0]):
        executable_path = shutil.which(arguments[0], path=search_path)
        interpreter = _read_shebang(executable_path) if executable_path else []
        if not (executable_path and interpreter and is_interpreter(interpreter[0])):
            return None
        arguments = [*interpreter, executable_path, *arguments[1:]]
    index = 1
    while index < len(arguments):
        argument = arguments[index]
        if argument in _OPTIONS_WITH_VALUE:
            index += 2
        elif _SWITCH_PATTERN.fullmatch(argument):
            index += 1
        elif argument == "-m" and index + 1 < len(arguments):
            return PythonCommand(tuple(arguments[:index]), None, arguments[index + 1], arguments[index + 2 :])
        elif not argument.startswith("-") and _is_source_file(argument):
            return PythonCommand(tuple(arguments[:index]), argument, None, arguments[index + 1 :])
        else:
            break
    return None


def is_interpreter(executable: str) -> bool:
    return bool(_INTERPRETER_NAME_PATTERN.fullmatch(os.path.basename(executable)))


def _is_source_file(path: str) -> bool:
    """Python also runs directories, zip files and bytecode. A console script has no suffix."""
    if not os.path.isfile(path):
        return False
    import zipfile

    return path.endswith(".py") or not (path.endswith(".pyc") or zipfile.is_zipfile(path))


def _read_shebang(path: str) -> list[str]:
    """Return the program that the first line of `path` names, and its one optional argument."""
    try:
        with open(path, "rb") as file:
            line = os.fsdecode(file.readline(_MAX_SHEBANG_BYTES))
    except OSError:
        return []
    if not (line.startswith("#!") and line.endswith("\n")) or "\r" in line:
        return []
    words = line[2:].strip().split(maxsplit=1)
    return words[1:] if words[:1] == ["/usr/bin/env"] else words
