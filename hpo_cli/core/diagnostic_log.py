"""The diagnostic log of `--verbose`: errors that hpo recovers from, and what its processes do.

The log is a file, because a worker's standard error belongs to its trial. Workers and the watchdog
inherit its path through `LOG_PATH_VARIABLE`. While that is unset, `logging` is not even imported.
"""

import contextlib
import functools
import os
import sys
from types import TracebackType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import logging

LOG_PATH_VARIABLE = "HPO_DIAGNOSTIC_LOG"
_RECORD_FORMAT = "%(asctime)s pid %(process)d %(module)s:%(lineno)d %(message)s"


class suppress_and_log(contextlib.suppress):
    """A `contextlib.suppress` that writes each suppressed error to the diagnostic log."""

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if not super().__exit__(error_type, error, traceback):
            return False
        _write_record("ignored an error", error)
        return True


def log_diagnostic(message: str, error: BaseException | None = None) -> None:
    """Write `message` and the traceback of `error` to the diagnostic log, if there is one."""
    _write_record(message, error)


def create_log_file() -> str:
    """Enable the log for this process and its children, and return its path.

    Unless `LOG_PATH_VARIABLE` is already set, the log is a new temporary file.
    """
    log_path = os.environ.get(LOG_PATH_VARIABLE)
    if not log_path:
        import tempfile

        descriptor, log_path = tempfile.mkstemp(prefix="hpo-", suffix=".log")
        os.close(descriptor)
    os.environ[LOG_PATH_VARIABLE] = os.path.abspath(log_path)  # A worker changes its working directory.
    return os.environ[LOG_PATH_VARIABLE]


def _write_record(message: str, error: BaseException | None) -> None:
    log_path = os.environ.get(LOG_PATH_VARIABLE)
    if not log_path:
        return
    import traceback

    from hpo_cli.core import secrets

    if error:
        message += "\n" + "".join(traceback.format_exception(error)).rstrip()
    secrets.register_secrets()
    _create_logger(log_path).debug(secrets.mask_secrets(message), stacklevel=3)


@functools.cache
def _create_logger(log_path: str) -> logging.Logger:
    import logging

    # Unlike one from `getLogger`, this logger is outside the hierarchy that a trial's code configures.
    logger = logging.Logger("hpo")
    try:
        handler: logging.Handler = logging.FileHandler(log_path, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        print(f"cannot open {LOG_PATH_VARIABLE}={log_path}: {error.strerror}", file=sys.stderr)
        handler = logging.NullHandler()
    handler.setFormatter(logging.Formatter(_RECORD_FORMAT))
    logger.addHandler(handler)
    return logger
