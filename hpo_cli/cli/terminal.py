"""Terminal output. Results go to stdout, and progress and errors to stderr.

Text is sanitized, so that a user's strings are never interpreted as control codes.
"""

import contextlib
import sys
from collections.abc import Callable

import typer

from hpo_cli.core.formatting import sanitize_text


def print_output(text: str, bold: bool = False) -> None:
    """Print a result for a person to stdout."""
    typer.secho(sanitize_text(text), bold=bold or None)


def print_data(text: str) -> None:
    """Print machine-readable `text` to stdout: verbatim to a pipe or file, and sanitized to a terminal."""
    print(sanitize_text(text) if sys.stdout.isatty() else text)


def print_status(text: str, color: str | None = None) -> None:
    """Print `text` to stderr. Write errors are ignored, so that a closed terminal does not abort a run."""
    with contextlib.suppress(OSError):
        typer.secho(sanitize_text(text), err=True, fg=color)


def print_warning(text: str) -> None:
    print_status(text, "yellow")


def print_error(text: str) -> None:
    print_status(text, "red")


def create_confirmation_prompt(assume_yes: bool) -> Callable[[str], bool] | None:
    """Return a function that asks the user to confirm, or None if there is no terminal and no `assume_yes`."""

    def ask_confirmation(question: str) -> bool:
        print_warning(question)
        return assume_yes or typer.confirm("Run it?", err=True)

    return ask_confirmation if assume_yes or sys.stdin.isatty() else None
