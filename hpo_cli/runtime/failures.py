"""Describes an exception from a function or trainer in terms of the user's code alone."""

from __future__ import annotations

import os

MAX_REASON_CHARS = 4000
PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
OPTUNA_HINT = (
    "a function receives a dict of the parameters in `search_space`; to keep an Optuna objective as it is, "
    "use optuna.create_study(sampler=hpo_cli.OptunaSampler())"
)

_BUILTIN_TRAINER_DIRECTORY = os.path.join(PACKAGE_DIRECTORY, "mnist")
_MAX_DETAIL_CHARS = 8000


class TargetError(Exception):
    """The function or trainer does not follow its protocol. It is shown without a traceback."""


def describe_exception(error: BaseException) -> tuple[str, str | None]:
    """Return a short reason for `error`, and its traceback without hpo's frames."""
    import traceback

    if isinstance(error, TargetError):
        return str(error)[:MAX_REASON_CHARS], None
    exception = traceback.TracebackException.from_exception(error)
    exception.stack[:] = [frame for frame in exception.stack if _is_user_file(frame.filename)]
    reason = ": ".join(filter(None, [type(error).__name__, str(error)]))
    if isinstance(error, SystemExit):
        reason = f"exited: {error.code}" if isinstance(error.code, str) else f"exited with code {error.code or 0}"
    elif isinstance(error, MemoryError):
        reason += " (out of memory)"
    elif isinstance(error, AttributeError) and "'dict' object has no attribute 'suggest_" in reason:
        reason += f" ({OPTUNA_HINT})"
    elif isinstance(error, EOFError) and "reading a line" in reason:
        reason += " (a trial has no stdin)"
    return reason[:MAX_REASON_CHARS], "".join(exception.format())[-_MAX_DETAIL_CHARS:].rstrip()


def _is_user_file(path: str) -> bool:
    """Return whether frames in `path` belong in a trial's traceback. Those of the built-in trainer do."""
    if path.startswith(_BUILTIN_TRAINER_DIRECTORY):
        return True
    is_import_machinery = path.startswith("<frozen ") or path.endswith(os.path.join("importlib", "__init__.py"))
    return not (is_import_machinery or path.startswith(PACKAGE_DIRECTORY))
