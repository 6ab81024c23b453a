"""Makes calls on a `TargetSession`, in a trial's process or, under the inline backend, in this one."""

import contextlib
import functools
import os
import sys
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple, Protocol

from hpo_cli.runtime.audit_hook import AuditHook
from hpo_cli.runtime.failures import PACKAGE_DIRECTORY
from hpo_cli.runtime.libraries import get_namespace, is_library_path
from hpo_cli.runtime.preloading import apply_variables, diff_variables
from hpo_cli.runtime.process_state import pending_warnings
from hpo_cli.runtime.target_session import TargetSession
from hpo_cli.worker.attempt import Attempt
from hpo_cli.worker.environment import copy_environment
from hpo_cli.worker.errors import UserCodeError, build_exit_error
from hpo_cli.worker.fork_server import HEARTBEAT_SECONDS, TrialProcess
from hpo_cli.worker.launcher import Launcher
from hpo_cli.worker.processes import interrupt_process_tree, terminate_process_tree

_EXIT_TIMEOUT_SECONDS = 60.0


class Session(Protocol):
    def call(self, method_name: str, *arguments: Any) -> Generator[Any, None, Any]:
        """Call a method of the `TargetSession`, and return its result. Yield its reports, and None as a heartbeat."""

    def close(self, is_failed: bool) -> None:
        """End the trial, and interrupt the current call if there is one."""


class ProcessSession:
    """A session in `process`, which `launcher` has started for `attempt`."""

    def __init__(self, attempt: Attempt, launcher: Launcher, process: TrialProcess) -> None:
        self._attempt = attempt
        self._launcher = launcher
        self._process = process
        self._is_in_call = False

    def call(self, method_name: str, *arguments: Any) -> Generator[Any, None, Any]:
        if method_name == "import_target" and self._process.has_target:
            return None
        self._is_in_call = True
        with contextlib.suppress(ConnectionError):  # The process has died, as the next read shows.
            self._process.channel.send((method_name, *arguments))
        while True:
            message = self._receive_message()
            if message is None:
                yield None
                continue
            self._launcher.check_mismatch(self._attempt.spec, message)
            kind, content, *_ = message
            if kind == "report":
                yield content
            elif kind == "warning":
                pending_warnings.add(content)
            else:
                self._is_in_call = False
                if kind == "error":
                    raise UserCodeError(content, message[2])
                return content

    def close(self, is_failed: bool) -> None:
        process = self._process
        if self._attempt.spec.reuses_process and not (is_failed or self._is_in_call):
            with contextlib.suppress(UserCodeError):
                for _ in self.call("end_trial"):
                    pass
                self._launcher.reuse_process(process)
                return
        self._launcher.reuse_process(None)
        has_finished = not self._is_in_call and process.finish_trial()
        process.channel.close()
        if has_finished:
            return
        if self._attempt.tracker.is_void:
            terminate_process_tree(process.pid)
        elif self._is_in_call and process.poll() is None:
            interrupt_process_tree(process.pid, process.poll, wait_for_writes=False)
        elif not process.wait_for_exit(_EXIT_TIMEOUT_SECONDS):
            terminate_process_tree(process.pid)
        process.wait()

    def _receive_message(self) -> tuple[Any, ...] | None:
        """Return the next message, or None after a heartbeat's interval. Raise TrialError if the process has died."""
        process = self._process
        with contextlib.suppress(EOFError):
            # A process that the trial forked may keep the channel open after the trial's own has died.
            if not process.wait_for_message(HEARTBEAT_SECONDS):
                if process.poll() is None:
                    return None
                if not process.channel.poll(0):
                    raise EOFError
            message: tuple[Any, ...] = process.channel.receive()
            return message
        raise build_exit_error(process.wait(), self._attempt.log_path)


class _Snapshot(NamedTuple):
    module_names: set[str]
    environment: dict[str, str]
    arguments: list[str]


class InlineSession:
    """A session in this process. Closing it unloads the project's modules, so the next trial imports them again."""

    def __init__(self, attempt: Attempt) -> None:
        spec = attempt.spec
        self._tracker = attempt.tracker
        self._snapshot = _Snapshot(set(sys.modules), copy_environment(), list(sys.argv))
        self._session = TargetSession(str(spec.target), spec.base_directory, spec.import_seed, spec.objective.metric)

    def call(self, method_name: str, *arguments: Any) -> Generator[Any, None, Any]:
        with self._track_files():
            result = getattr(self._session, method_name)(*arguments)
        if not isinstance(result, Iterator):
            return result
        while True:
            with self._track_files():
                report = next(result, None)
            if report is None:
                return None
            yield report

    def close(self, is_failed: bool) -> None:
        try:
            with self._track_files():
                self._session.end_trial()
        finally:
            for name in sys.modules.keys() - self._snapshot.module_names:
                path = get_namespace(sys.modules[name]).get("__file__")
                if isinstance(path, str) and os.path.isabs(path) and _is_project_source(path):
                    del sys.modules[name]
            apply_variables(diff_variables(copy_environment(), self._snapshot.environment))
            sys.argv[:] = self._snapshot.arguments

    @contextlib.contextmanager
    def _track_files(self) -> Iterator[None]:
        """Report file operations only while the user's code runs, since the runner shares this process."""
        hook = _install_audit_hook()
        hook.report, hook.find_hidden_names = self._tracker.handle_audit_request, self._tracker.find_hidden_names
        try:
            yield
        finally:
            hook.report = None


@functools.cache
def _install_audit_hook() -> AuditHook:
    return AuditHook()


def _is_project_source(path: str) -> bool:
    return path.endswith(".py") and not (is_library_path(path) or path.startswith(PACKAGE_DIRECTORY))
