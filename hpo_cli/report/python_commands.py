"""Writes the commands that a report suggests as calls of the Python interface."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import batched
from typing import Any

from hpo_cli.core.formatting import command_formatter, format_shell_command
from hpo_cli.manifest.diagnostics import SourceMap
from hpo_cli.manifest.yaml_reader import read_yaml
from hpo_cli.store.run_dir import Run


def use_python_commands(run: Run) -> AbstractContextManager[object]:
    """Return a context in which `format_command` gives the Python calls that apply to `run`."""
    return command_formatter.set(partial(_format_python_call, is_study=run.manifest.trial.is_external))


def use_cli_commands(run: Run) -> AbstractContextManager[object]:
    """Return the context for the command line's output about `run`. A `Study` can only be continued from Python."""
    return use_python_commands(run) if run.manifest.trial.is_external else nullcontext()


def _format_python_call(arguments: Sequence[str], is_study: bool) -> str:
    """Return the call that is equivalent to `hpo` with `arguments`, or the shell command if there is none."""
    command, path, *options = arguments
    if command not in ("run", "replay"):
        return format_shell_command(arguments)
    keywords: dict[str, Any] = {}
    for option, text in batched(options, 2, strict=True):
        if option == "--set":
            key, _, value_text = text.partition("=")
            keywords.setdefault("overrides", {})[key] = _parse_value(value_text)
        else:
            keywords[option.removeprefix("--").replace("-", "_")] = _parse_value(text)
    function_name = "Study" if is_study and command == "run" else command
    call_arguments = [repr(path), *(f"{name}={value!r}" for name, value in keywords.items())]
    return f"hpo_cli.{function_name}({', '.join(call_arguments)})"


def _parse_value(text: str) -> Any:
    value, _ = read_yaml(text, SourceMap(""))
    return value
