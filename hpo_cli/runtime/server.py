"""The fork server: imports once what every trial would import, and forks one child for each trial.

It receives a `ServerConfig` from the worker, and then sends it these messages:

- `("ready", pid, reason)` with a channel to a child that waits for its trial. If the server cannot fork, it runs the
  trial itself: `pid` is None, and `reason` may say why.
- `("exited", return_code)` when that child has ended.
- `("replace", requests, reason)` before it exits, because an import has made it unfit to fork.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import gc
import os
import pickle
import signal
import socket
import sys
from collections.abc import Callable, Collection, Iterable
from importlib.machinery import PathFinder
from typing import Any, NamedTuple, NoReturn

from . import audit_hook, import_inputs, script, shutdown
from .channel import Channel, create_socket_pair, wait_for_input
from .fork_safety import find_fork_hazard, fork_process, list_descriptors, read_file_offsets
from .hidden_modules import HiddenModules
from .leading_imports import iter_leading_imports
from .preloading import ImportRequest, Preloader, UnsafeImportError
from .server_config import ServerConfig
from .target_import import extend_search_path, is_file_reference
from .target_session import TargetSession
from .trial_process import FUNCTION_THREAD_TIMEOUT_SECONDS, abandon_trial, adopt_trial, serve_calls

_MAX_NOTE_BYTES = 1 << 16
_REAP_INTERVAL_SECONDS = 1.0


class _Child(NamedTuple):
    pid: int
    descriptor: int
    """The worker's end of the channel to it."""


class ForkServer:
    """Serves the worker at the other end of `control`, until that closes."""

    def __init__(self, control: Channel, config: ServerConfig) -> None:
        self._control = control
        self._config = config
        self._session = TargetSession(*config.target) if config.target else None
        self._resources = shutdown.InheritedResources()
        self._target_inputs: import_inputs.ImportInputs | None = None
        self._file_offsets: dict[int, int] = {}
        self._has_sent_note = False
        self._running_pid: int | None = None
        self._spare_child: _Child | None = None
        self._original_child_handler: Any = signal.SIG_DFL

    def serve(self) -> NoReturn:
        if self._config.pid != os.getpid():
            self._run_trial_here(None)
        self._note_reader, self._note_writer = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        for endpoint in (self._note_reader, self._note_writer, self._wakeup_reader, self._wakeup_writer):
            endpoint.setblocking(False)
        own_descriptors = set(list_descriptors())
        self._list_own_descriptors: Callable[[], set[int]] = lambda: own_descriptors | audit_hook.open_descriptors
        self._preloader = Preloader(self._list_own_descriptors)
        try:
            if self._session and self._config.shares_target:
                self._import_target(self._session)
            self._silence_output()
            for request in self._list_initial_requests():
                self._preloader.run_request(request)
            self._prepare_to_fork()
            self._original_child_handler = signal.signal(signal.SIGCHLD, lambda *_: self._reap_child())
            signal.siginterrupt(signal.SIGCHLD, False)
            signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
            while True:
                self._serve_trial()
        except UnsafeImportError as error:
            while self._running_pid:
                self._wait_for_event()
                self._read_notes()
            with contextlib.suppress(ConnectionError):
                self._control.send(("replace", [tuple(step.request) for step in self._preloader.steps], str(error)))
            self._exit()
        except ConnectionError:  # The worker has closed the channel after its last trial.
            self._exit()

    def _import_target(self, session: TargetSession) -> None:
        """Import the target's module for all children. If they could not inherit it, run this one trial here."""
        inputs = self._target_inputs = import_inputs.ImportInputs(dict(os.environ))
        try:
            with self._resources.record_resources(), self._preloader.observe_import(inputs):
                session.import_target()
        except BaseException:  # The session raises it again when the worker asks.
            self._run_trial_here(None)
        inputs.forget_all_but_variables()
        self._resources.flush_files()
        hazard = find_fork_hazard(self._list_own_descriptors())
        if hazard or self._resources.has_exit_handler:
            self._run_trial_here(hazard or "registers an exit handler")

    def _list_initial_requests(self) -> Iterable[ImportRequest]:
        """Return the imports to preload before the first trial. Each must run before the next is taken."""
        config = self._config
        if config.requests is not None:
            return [ImportRequest(*fields) for fields in config.requests]
        if self._target_inputs:
            return []
        path, module_name = config.script_path, config.module_name
        if self._session:
            module_name = self._session.reference.rpartition(":")[0]
            target_path = extend_search_path(self._session.reference, self._session.base_directory)
            path = target_path if is_file_reference(module_name) else None
        return map(self._preloader.add_earlier_effects, iter_leading_imports(path, module_name))

    def _silence_output(self) -> None:
        descriptor = os.open(os.devnull, os.O_WRONLY)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        os.close(descriptor)

    def _prepare_to_fork(self) -> None:
        self._preloader.take_snapshots()
        self._resources.flush_files()
        self._environment = dict(os.environ)
        self._module_names = set(sys.modules)
        self._file_offsets = {**read_file_offsets(), **self._file_offsets}
        gc.freeze()

    def _serve_trial(self) -> None:
        """Hand a child to the worker, and preload what it imports, until it has exited."""
        child = self._spare_child or self._fork_child()
        self._spare_child = None
        self._control.send(("ready", child.pid, None), [child.descriptor])
        os.close(child.descriptor)
        self._running_pid = child.pid
        self._spare_child = self._fork_child()
        has_imported = False
        while True:
            self._reap_child()
            has_exited = self._running_pid is None
            requests = self._read_notes()
            for request in requests:
                if request.module_name not in sys.modules:
                    self._discard_spare_child()
                    self._preloader.run_request(request)
                    has_imported = True
            if has_exited:
                break
            if self._running_pid and not requests:
                self._wait_for_event()
        if has_imported:
            self._prepare_to_fork()

    def _wait_for_event(self) -> None:
        endpoints = (self._control, self._note_reader, self._wakeup_reader)
        readable = wait_for_input([endpoint.fileno() for endpoint in endpoints], _REAP_INTERVAL_SECONDS)
        if self._control.fileno() in readable:  # The worker sends nothing after the configuration.
            self._exit()
        if self._wakeup_reader.fileno() in readable:
            self._wakeup_reader.recv(_MAX_NOTE_BYTES)
        self._reap_child()

    def _read_notes(self) -> list[ImportRequest]:
        """Return the imports that children have reported, and take over what they found out about native libraries."""
        requests = []
        with contextlib.suppress(BlockingIOError):
            while True:
                kind, content = pickle.loads(self._note_reader.recv(_MAX_NOTE_BYTES))
                if kind == "unread":
                    import_inputs.unread_variables.update(content)
                elif self._config.requests is None:
                    requests.append(content)
        return requests

    def _send_note(self, pid: int, kind: str, content: Any) -> None:
        """From the child `pid`, send the server a note. If it does not fit, a later trial repeats it."""
        self._has_sent_note = True
        data = pickle.dumps((kind, content))
        if os.getpid() == pid and len(data) <= _MAX_NOTE_BYTES:
            with contextlib.suppress(OSError):
                self._note_writer.send(data, socket.MSG_NOSIGNAL)

    def _reap_child(self) -> None:
        """Report the running child's exit, if it has ended. As the SIGCHLD handler, this also runs during imports."""
        with contextlib.suppress(ChildProcessError, ConnectionError):
            pid, status = os.waitpid(self._running_pid, os.WNOHANG) if self._running_pid else (0, 0)
            if pid:
                self._running_pid = None
                return_code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                self._control.send(("exited", return_code))

    def _discard_spare_child(self) -> None:
        if self._spare_child:
            os.close(self._spare_child.descriptor)
            os.waitpid(self._spare_child.pid, 0)
            self._spare_child = None

    def _fork_child(self) -> _Child:
        worker_end, child_end = create_socket_pair()
        pid = fork_process()
        if pid == 0:
            try:
                self._running_pid = None
                os.close(worker_end)
                self._run_child(Channel(child_end))
            finally:
                os._exit(1)
        os.close(child_end)
        return _Child(pid, worker_end)

    def _run_child(self, channel: Channel) -> NoReturn:
        """Prepare for a trial, which may begin much later, and run it."""
        pid = os.getpid()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, self._original_child_handler)
        for endpoint in (self._control, self._note_reader, self._wakeup_reader, self._wakeup_writer):
            endpoint.close()
        self._resources.disown()
        self._preloader.unseeded_generators.reseed()
        unread_variable_count = len(import_inputs.unread_variables)
        hidden_modules = HiddenModules(
            self._preloader,
            functools.partial(abandon_trial, channel, pid),
            functools.partial(self._send_note, pid, "import"),
        )
        settings = channel.receive()[1]
        adopt_trial(channel, settings)
        for descriptor, offset in self._file_offsets.items():
            os.lseek(descriptor, offset, os.SEEK_SET)
        if self._target_inputs and (deleted_path := self._target_inputs.find_deleted_path()):
            abandon_trial(channel, pid, None, f"creates {deleted_path}")
        if self._target_inputs and settings["has_new_variables"]:
            difference = self._target_inputs.find_difference(dict(os.environ))
            if difference:
                abandon_trial(channel, pid, None, f"reads {difference}, which differs between trials")
        hidden_modules.install(self._environment, settings["variables"])
        exit_code = 0
        if self._session:
            serve_calls(channel, self._session)
        else:
            exit_code = script.run_main(self._config.module_name)
        shutdown.join_threads(FUNCTION_THREAD_TIMEOUT_SECONDS if self._session else None)
        hidden_modules.reveal_all()
        if len(import_inputs.unread_variables) > unread_variable_count:
            self._send_note(pid, "unread", import_inputs.unread_variables)
        has_new_modules = len(sys.modules) != len(self._module_names)
        new_names = [name for name in list(sys.modules) if name not in self._module_names] if has_new_modules else []
        own_modules = [sys.modules.get(name) for name in (*new_names, "__main__")]
        shutdown.exit_process(exit_code, own_modules, self._resources, functools.partial(self._confirm_end, channel))

    def _confirm_end(self, channel: Channel) -> None:
        """Let the worker proceed before this child has exited, unless it leaves behind imports or processes."""
        try:
            os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            if self._session and not self._has_sent_note:
                channel.send(("finished",))

    def _run_trial_here(self, reason: str | None) -> NoReturn:
        if self._session:
            worker_end, own_end = create_socket_pair()
            self._control.send(("ready", None, reason), [worker_end])
            os.close(worker_end)
            serve_calls(Channel(own_end), self._session)
        self._exit()

    def _exit(self) -> NoReturn:
        self._discard_spare_child()
        shutdown.join_threads(FUNCTION_THREAD_TIMEOUT_SECONDS)
        shutdown.exit_process(0, list(sys.modules.values()), self._resources)


def main(descriptor: int, startup_modules: Collection[str]) -> NoReturn:
    """Serve the worker at `descriptor`. `startup_modules` were imported before the runtime."""
    control = Channel(descriptor)
    config = ServerConfig(*control.receive())
    runtime_modules = {name.partition(".")[0] for name in sys.modules.keys() - startup_modules}
    script.reset_main_module()
    if config.target:
        faulthandler.enable()
        sys.argv[:] = [config.target[0].rpartition(":")[0]]
    else:
        script.prepare_main_module(config.script_path)
        sys.argv[:] = [config.script_path or "-m"]
        if any(PathFinder.find_spec(name, sys.path[:1]) for name in runtime_modules - set(sys.builtin_module_names)):
            os._exit(0)  # The project shadows a module that the runtime has imported, so its trials start cold.
    try:
        ForkServer(control, config).serve()
    except ConnectionError:
        os._exit(0)
