"""Decides how each trial's process is started: forked from a server, from one that preloads less, or cold."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

from hpo_cli.core.diagnostic_log import log_diagnostic
from hpo_cli.runtime.process_state import pending_warnings
from hpo_cli.runtime.server_config import ServerConfig
from hpo_cli.tracking.tracker import FileTracker
from hpo_cli.worker.environment import copy_environment
from hpo_cli.worker.errors import TrialError, build_exit_error
from hpo_cli.worker.fork_server import HEARTBEAT_SECONDS, AttemptLostError, ForkServer, TrialProcess
from hpo_cli.worker.job import JobSpec
from hpo_cli.worker.python_command import parse_python_command

_STARTUP_PREFIXES = ("PYTHON", "LD_", "LC_", "LANG", "TZ", "MALLOC_", "GLIBC_")
"""The loader, the C library and the interpreter read variables with these prefixes when a process starts."""
_MAX_SERVER_CRASHES = 3
_PRELOAD_TIMEOUT_SECONDS = 50.0
"""How long a server may still be importing after its trial. The backend allows a minute for imports."""


class _ServerRequest(NamedTuple):
    """The server that a trial needs."""

    interpreter: Sequence[str]
    config: ServerConfig
    environment: dict[str, str]

    @property
    def key(self) -> object:
        """What all trials of one server must have in common."""
        variables = {name: value for name, value in self.environment.items() if name.startswith(_STARTUP_PREFIXES)}
        return self.interpreter, self.config, variables, os.getcwd()


class Launcher:
    """Keeps one fork server between trials. The generator methods yield heartbeats while they wait."""

    def __init__(self, tracker: FileTracker) -> None:
        self._tracker = tracker
        self._server: ForkServer | None = None
        self._server_key: object = None
        """None if the server must not start another trial."""
        self._reused_process: TrialProcess | None = None
        self._requests: list[Any] | None = None
        """The imports that are safe to preload, once some import has proved not to be."""
        self._shares_target = True
        self._can_fork = sys.platform == "linux"
        self._crash_count = 0

    @property
    def server_pid(self) -> int | None:
        return self._server.process.pid if self._server else None

    def fork_command(
        self, arguments: Sequence[str], environment: dict[str, str], outputs: Sequence[int]
    ) -> Generator[None, None, TrialProcess | None]:
        """Run the command line `arguments` in a forked process, or return None if it must start cold."""
        command = parse_python_command(arguments, environment.get("PATH"))
        if not command:
            return None
        request = _ServerRequest(
            command.interpreter, ServerConfig(command.script_path, command.module_name), environment
        )
        while self._can_fork and (not self._server or self._server_key == request.key):
            server = self._get_server(request, subprocess.DEVNULL, should_fork=True)
            if process := (yield from self._take_process(server)):
                process.start_trial(environment, outputs, arguments=command.argv, command_line=command.command_line)
                return process
            if not (server.has_been_ready or server.replacement):
                log_diagnostic("starting trials cold, because the fork server exited before it was ready")
                self._can_fork = False  # If the program is at fault, a cold start shows its error.
        return None

    def release_command(self, spec: JobSpec, process: TrialProcess) -> None:
        """Close the channel to `process`, which has exited. Raises AttemptLostError if it asked to run again."""
        with contextlib.closing(process.channel), contextlib.suppress(EOFError):
            if process.channel.poll(0):
                self.check_mismatch(spec, process.channel.receive())

    def start_target(self, spec: JobSpec, log_path: str) -> Generator[None, None, TrialProcess]:
        """Return a process for the function or trainer of `spec`, with this process's environment."""
        environment = copy_environment()
        config = ServerConfig(target=(str(spec.target), spec.base_directory, spec.import_seed, spec.objective.metric))
        request = _ServerRequest((spec.python or sys.executable,), config, environment)
        if self._server_key != request.key:
            self.close()
        should_fork = not (spec.fresh_process or spec.reuses_process)
        with open(log_path, "ab", buffering=0) as log_file:
            process = None
            while not process:
                try:
                    server = self._get_server(request, log_file.fileno(), should_fork)
                except OSError as error:
                    raise TrialError(f"cannot start {spec.python} (trial.python): {error.strerror}") from None
                process = self._reused_process or (yield from self._take_process(server))
                if not (process or server.has_been_ready or server.replacement):
                    raise build_exit_error(server.process.returncode, log_path)
            process.start_trial(environment, [log_file.fileno()] * 2)
        if process.fork_hazard:
            self._stop_sharing_target(spec, process.fork_hazard)
        return process

    def reuse_process(self, process: TrialProcess | None) -> None:
        """Keep `process`, which is not forked, for the next trial. None stops doing so."""
        self._reused_process = process
        if process:
            self._tracker.retain_inputs()

    def check_mismatch(self, spec: JobSpec, message: tuple[Any, ...]) -> None:
        """If a trial's `message` says that a preloaded import does not fit it, raise AttemptLostError."""
        if message[0] != "mismatch":
            return
        _, requests, reason = message
        if requests is None:
            self._stop_sharing_target(spec, reason)
        else:
            self._limit_requests(requests, reason)
        self._server_key = None
        raise AttemptLostError

    def finish_trial(self) -> Generator[None]:
        """Wait until the server is idle, since it may only import while a trial is being tracked."""
        server = self._server
        if not server or self._reused_process or (self._server_key and server.is_idle):
            return
        deadline = time.monotonic() + _PRELOAD_TIMEOUT_SECONDS
        while self._server_key and server.has_been_ready and not (server.ready_child or server.has_exited):
            server.read_messages(HEARTBEAT_SECONDS)
            if time.monotonic() > deadline:
                self._count_crash()
                break
            if not (server.ready_child or server.has_exited):
                yield
        if not (self._server_key and server.ready_child):
            self._retire_server(server)

    def close(self) -> None:
        """End the server. The next trial starts another."""
        if self._reused_process:
            self._reused_process.channel.close()
        if self._server:
            self._server.close()
        self._server = None
        self._server_key = None
        self._reused_process = None

    def _get_server(self, request: _ServerRequest, output: int, should_fork: bool) -> ForkServer:
        """Return the current server if it is still valid, and otherwise start one that writes to `output`."""
        has_died = self._reused_process and self._reused_process.poll() is not None
        if self._server and (has_died or self._tracker.is_stale):
            self.close()
        if not self._server:
            self._tracker.release_inputs()
            config = request.config._replace(requests=self._requests, shares_target=self._shares_target)
            should_fork &= self._can_fork
            self._server = ForkServer(
                request.interpreter, config, should_fork, request.environment, output, self._tracker
            )
            self._server_key = request.key
        return self._server

    def _take_process(self, server: ForkServer) -> Generator[None, None, TrialProcess | None]:
        """Return the next process of `server`, or None if it has exited."""
        is_new = not server.has_been_ready
        server.read_messages(0)
        deadline = time.monotonic() + (0 if is_new else HEARTBEAT_SECONDS)
        while not (server.ready_child or server.has_exited):
            if time.monotonic() >= deadline:
                yield
            server.read_messages(HEARTBEAT_SECONDS)
        process = server.ready_child
        if not process or server.has_exited:
            self._retire_server(server)
            return None
        server.ready_child = None
        server.is_idle = False
        if is_new:
            self._tracker.retain_inputs()
        return process

    def _retire_server(self, server: ForkServer) -> None:
        if server.replacement:
            self._limit_requests(*server.replacement)
        elif server.has_crashed:
            self._count_crash()
        self.close()

    def _count_crash(self) -> None:
        log_diagnostic("the fork server has crashed or hung")
        self._crash_count += 1
        self._can_fork &= self._crash_count < _MAX_SERVER_CRASHES

    def _limit_requests(self, requests: list[Any], reason: str) -> None:
        log_diagnostic(f"preloading only {len(requests)} imports, because {reason}")
        if self._requests is None or len(requests) < len(self._requests):
            self._requests = requests

    def _stop_sharing_target(self, spec: JobSpec, reason: str) -> None:
        self._shares_target = False
        location = str(spec.target).rpartition(":")[0]
        pending_warnings.add(
            f"Each trial imports {location} again, because its top-level code {reason}. "
            f"To load its data only once, move that into the {spec.kind}."
        )
