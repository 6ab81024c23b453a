"""The workspace of `hpo init` and of a dry run, which leave the user's files as they were."""

import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from hpo_cli.backends.watchdog_client import WatchdogClient
from hpo_cli.tracking.findings import describe_findings
from hpo_cli.tracking.registry import open_workspace


class TemporaryWorkspace(NamedTuple):
    directory: str
    scratch_directory: str
    """Holds the trials' own directories."""
    watchdog: WatchdogClient


@contextmanager
def open_temporary_workspace(project_directory: str, notify: Callable[[str], None]) -> Iterator[TemporaryWorkspace]:
    """On leaving the block, undo every change that its trials made, and pass `notify` a description of that.

    SIGTERM and SIGHUP leave the block as Ctrl-C does. After SIGKILL, the watchdog undoes the changes.
    """
    workspace = None
    with (
        _exit_on_signals(),
        closing(WatchdogClient()) as watchdog,
        tempfile.TemporaryDirectory(prefix="hpo-scratch-") as scratch_directory,
    ):
        try:
            with open_workspace(None, project_directory) as workspace:
                yield TemporaryWorkspace(workspace.directory, scratch_directory, watchdog)
        finally:
            for message in describe_findings(workspace).values() if workspace else ():
                notify(message)


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    def exit_process(signal_number: int, frame: object) -> None:
        for number in previous_handlers:
            signal.signal(number, signal.SIG_IGN)  # A second signal must not interrupt the cleanup.
        raise SystemExit(128 + signal_number)

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # As under `nohup`.
                previous_handlers[number] = signal.signal(number, exit_process)
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
