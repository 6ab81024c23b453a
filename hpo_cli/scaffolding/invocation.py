"""The command that `hpo init` tunes, and the notebook or script behind it."""

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hpo_cli.scaffolding.options import parse_scalar
from hpo_cli.worker.python_command import is_interpreter

_ASSIGNMENT_PATTERN = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_SHELL_NAMES = ("sh", "bash", "zsh", "dash", "ksh")
_NOTEBOOK_RUNNER_PATTERN = re.compile(r"papermill|jupyter.*|ipython3?|.*\.ipynb")
_FORWARDING_PATTERN = re.compile(r"\$\{?[@*]")
_SHELL_VARIABLES = ("_", "SHLVL", "PWD", "OLDPWD", "PS1", "MAKEFLAGS", "MAKELEVEL", "MFLAGS", "LC_CTYPE")
_MAX_WRAPPER_BYTES = 1 << 16


@dataclass(frozen=True)
class Invocation:
    """A `command`, the variables that it adds to the environment, and its working directory."""

    command: tuple[str, ...]
    environment: Mapping[str, str] = field(default_factory=dict)
    cwd: str = "."
    notebook_parameters: Mapping[str, Any] = field(default_factory=dict)
    """The constants that papermill's `-p NAME VALUE` sets."""

    def read_wrapper(self) -> str | None:
        """Return the text of the shell script that the command runs, or None if it runs no wrapper."""
        program = os.path.basename(self.command[0])
        if program == "make":
            return ""
        if program in _SHELL_NAMES:
            path = next((argument for argument in self.command[1:] if not argument.startswith("-")), "")
            if not os.path.isfile(path):
                return path  # The text of `sh -c`.
        else:
            path = shutil.which(self.command[0]) or ""
        if not path:
            return None
        with Path(path).open(errors="replace") as file:
            text = file.read(_MAX_WRAPPER_BYTES)
        is_shell_script = program in _SHELL_NAMES or re.match(r"#!.*\b(?:ba|z|da|k)?sh\b", text)
        return text if is_shell_script else None

    @property
    def forwards_arguments(self) -> bool:
        """False for a wrapper that does not pass further arguments on to its script."""
        wrapper = self.read_wrapper()
        return wrapper is None or bool(_FORWARDING_PATTERN.search(wrapper))


def parse_invocation(arguments: Sequence[str]) -> Invocation:
    """Split the variables off the front of `arguments`, and complete a command that only names a script or notebook."""
    command = list(arguments)
    environment = {}
    if len(command) > 1 and command[0] == "env" and not command[1].startswith("-"):
        del command[0]
    while len(command) > 1 and (assignment := _ASSIGNMENT_PATTERN.fullmatch(command[0])):
        environment[assignment[1]] = assignment[2]
        del command[0]

    notebook_path = next((argument for argument in command if argument.endswith(".ipynb")), None)
    is_runner = any(_NOTEBOOK_RUNNER_PATTERN.fullmatch(os.path.basename(argument)) for argument in command[:3])
    if notebook_path and is_runner and not (is_interpreter(command[0]) and command[1] == notebook_path):
        parameters = {
            name: parse_scalar(text)
            for flag, name, text in zip(command, command[1:], command[2:], strict=False)
            if flag in ("-p", "--parameters")
        }
        return Invocation((_find_interpreter(command[0]), notebook_path), environment, ".", parameters)
    if command[0].endswith(".py") and not shutil.which(command[0]):
        command.insert(0, _find_interpreter(command[0]))
    return Invocation(tuple(command), environment)


def _find_interpreter(program: str) -> str:
    """Return the interpreter that `program` is or is installed beside, or else the one on PATH."""
    if is_interpreter(program):
        return program
    sibling_path = os.path.join(os.path.dirname(program), "python")
    return next(filter(shutil.which, (sibling_path, "python", "python3")), sys.executable)


def unwrap_invocation(
    invocation: Invocation, process: Mapping[str, Any], initial_environment: Mapping[str, str]
) -> Invocation:
    """Return the invocation of the Python `process` that a wrapper started, from the runtime's record of it.

    `initial_environment` is the one that the wrapper of `invocation` was started with.
    """
    changed_variables = {
        name: value
        for name, value in process["environment"].items()
        if initial_environment.get(name) != value and name not in _SHELL_VARIABLES and not name.startswith("HPO_")
    }
    if "PYTHONPATH" in changed_variables:
        hook_directory = initial_environment["PYTHONPATH"].split(os.pathsep)[0]
        directories = changed_variables["PYTHONPATH"].split(os.pathsep)
        changed_variables["PYTHONPATH"] = os.pathsep.join(filter(hook_directory.__ne__, directories))
    return replace(
        invocation,
        command=tuple(process["command"]),
        environment={**invocation.environment, **changed_variables},
        cwd=os.path.relpath(process["cwd"]),
    )
