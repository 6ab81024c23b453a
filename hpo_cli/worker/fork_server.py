"""The worker's handles on a fork server and on its children. `runtime/server.py` describes the messages."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from hpo_cli import runtime
from hpo_cli.runtime.channel import Channel, create_socket_pair, wait_for_input
from hpo_cli.runtime.patches import SHARED_GPU_VARIABLE
from hpo_cli.runtime.server_config import ServerConfig
from hpo_cli.tracking.tracker import FileTracker
from hpo_cli.worker.processes import EXIT_GRACE_SECONDS, terminate_process_tree
from hpo_cli.worker.script_trace import build_hook_search_path

HEARTBEAT_SECONDS = 0.1

_BOOTSTRAP_PATH = os.path.join(os.path.dirname(runtime.__file__), "bootstrap.py")


class AttemptLostError(Exception):
    """The attempt has no result because of how it was started, and must run again."""


class ForkServer:
    """Starts the runtime in `interpreter`, and reads its messages.

    Args:
        interpreter: The executable and its options.
        config: What it runs. It forks unless `should_fork` is false or the platform is not Linux.
        environment: Its environment variables.
        output: The descriptor for its output until it is ready, or DEVNULL.
        tracker: Tracks the files of the server and its children.
    """

    def __init__(
        self,
        interpreter: Sequence[str],
        config: ServerConfig,
        should_fork: bool,
        environment: dict[str, str],
        output: int,
        tracker: FileTracker,
    ) -> None:
        self.environment = environment
        self.ready_child: TrialProcess | None = None
        self.replacement: tuple[list[Any], str] | None = None
        """Once it has given up: the imports that its successor can preload, and why not the next one."""
        self.has_exited = False
        self.has_been_ready = False
        self.is_idle = False
        """Whether the last child has said that it left the server nothing to import."""
        self.has_target = config.target is not None and config.shares_target
        self.varied_names: set[str] = set()
        """The variables that have differed from `environment` in some trial."""
        self._running_child: TrialProcess | None = None
        own_end, server_end = create_socket_pair()
        self._control = Channel(own_end)

        def start_process(tracking_variables: dict[str, str]) -> subprocess.Popen[bytes]:
            # A function's patches are loaded as a command's are.
            if config.target and (tracking_variables or SHARED_GPU_VARIABLE in environment):
                tracking_variables = tracking_variables | {"PYTHONPATH": build_hook_search_path()}
            return subprocess.Popen(
                [*interpreter, _BOOTSTRAP_PATH, str(server_end)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment | tracking_variables,
                pass_fds=[server_end],
            )

        try:
            self.process = tracker.start_process(start_process)
        finally:
            os.close(server_end)
        pid = self.process.pid if should_fork and sys.platform == "linux" else None
        with contextlib.suppress(ConnectionError):
            self._control.send(tuple(config._replace(pid=pid)))

    @property
    def has_crashed(self) -> bool:
        """Whether it has exited although it had been forking, and had not asked to be replaced."""
        has_forked = self._running_child is not None and self._running_child.is_forked
        return self.has_exited and has_forked and not self.replacement

    def list_descriptors(self) -> list[int]:
        """Return the descriptors on which a message can arrive."""
        return [] if self.has_exited else [self._control.fileno()]

    def read_messages(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for a message, and handle all that have arrived."""
        while not self.has_exited and self._control.poll(timeout):
            timeout = 0
            try:
                kind, *fields = self._control.receive()
            except EOFError:
                self.has_exited = True
                self.process.wait()
                return
            if kind == "ready":
                pid, fork_hazard = fields
                self.has_been_ready = True
                channel = Channel(self._control.pop_descriptor())
                self.ready_child = self._running_child = TrialProcess(self, pid, channel, fork_hazard)
            elif kind == "exited" and self._running_child:
                self._running_child.returncode = fields[0]
                if self.ready_child:  # It died while it was idle.
                    self.ready_child.channel.close()
                    self.ready_child = None
            else:
                self.replacement = (fields[0], fields[1])

    def close(self) -> None:
        """Let the server run its exit handlers, or terminate it if it is still starting or takes too long."""
        if self.ready_child:
            self.ready_child.channel.close()
        self._control.close()
        self.has_exited = True
        try:
            self.process.wait(EXIT_GRACE_SECONDS if self.has_been_ready else 0)
        except subprocess.TimeoutExpired:
            terminate_process_tree(self.process.pid)
            self.process.wait()


class TrialProcess:
    """A process that `server` provides for a trial, with the part of `Popen`'s interface that a command needs.

    `pid` is None if the server runs the trial itself. `fork_hazard` may then say why.
    """

    def __init__(self, server: ForkServer, pid: int | None, channel: Channel, fork_hazard: str | None) -> None:
        self.is_forked = pid is not None
        self.has_target = self.is_forked and server.has_target
        self.pid = pid or server.process.pid
        self.channel = channel
        self.fork_hazard = fork_hazard
        self.returncode: int | None = None
        self._server = server
        self._environment: Mapping[str, str] = server.environment

    def start_trial(self, environment: Mapping[str, str], outputs: Sequence[int], **settings: Any) -> None:
        """Start a trial with `environment`, and with `outputs` as its standard output and error."""
        names = {name for name, _ in environment.items() ^ self._environment.items()}
        self._environment = environment
        settings["has_new_variables"] = not names <= self._server.varied_names
        self._server.varied_names |= names
        try:
            self.channel.send(
                ("start", {"variables": {name: environment.get(name) for name in names}, **settings}), outputs
            )
        except ConnectionError:
            raise AttemptLostError from None

    def finish_trial(self) -> bool:
        """Tell a function's or trainer's process to exit. Return whether it has promptly confirmed that it is done.

        Then there is no need to wait for the kernel to tear it down.
        """
        with contextlib.suppress(EOFError, OSError):
            self.channel.close_output()
            self._server.is_idle = self.channel.poll(HEARTBEAT_SECONDS) and self.channel.receive() == ("finished",)
        return self._server.is_idle

    def poll(self, timeout: float = 0.0) -> int | None:
        """Return the process's return code, waiting up to `timeout` seconds, or None if it is still running."""
        if self.returncode is None:
            self._server.read_messages(timeout)
        if self.returncode is None and self._server.has_exited:
            self.returncode = self._reap_orphan(timeout) if self.is_forked else self._server.process.returncode
        return self.returncode

    def wait(self) -> int:
        while (return_code := self.poll(HEARTBEAT_SECONDS)) is None:
            pass
        return return_code

    def wait_for_exit(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while self.poll(HEARTBEAT_SECONDS) is None and time.monotonic() < deadline:
            pass
        return self.returncode is not None

    def wait_for_message(self, timeout: float) -> bool:
        """Return whether `channel` is readable, after up to `timeout` seconds or a message from the server."""
        descriptor = self.channel.fileno()
        if self.channel.poll(0):
            return True
        return descriptor in wait_for_input([descriptor, *self._server.list_descriptors()], timeout)

    def _reap_orphan(self, timeout: float) -> int | None:
        """The server has died, so the worker has adopted the process, and its result is still valid."""
        try:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
        except ChildProcessError:  # The server took the return code with it.
            self.returncode = 0
            raise AttemptLostError from None
        if not pid:
            wait_for_input([], timeout / 10)
        return os.waitstatus_to_exitcode(status) if pid else None
