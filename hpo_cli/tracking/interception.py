"""The two ways to intercept a process tree's file operations. Each serves a handler from threads of this process."""

import contextlib
import errno
import os
import select
import shutil
import signal
import socket
import stat
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator
from io import BufferedReader
from queue import SimpleQueue
from typing import Protocol

from hpo_cli.tracking.listings import ListingEmulator
from hpo_cli.tracking.operations import READ_ONLY_ACTIONS, Action, FileOperation, decode_open_flags
from hpo_cli.tracking.seccomp import Listener, Notification
from hpo_cli.tracking.syscalls import decode_syscall

ABORT = 255
"""In place of an error number: the calling process must be killed, since its trial is void."""
SATISFIED = 254
"""In place of an error number: the call must succeed without taking effect."""
_DAEMON_CLIENTS = ("docker", "nerdctl", "kubectl", "srun", "sbatch", "ssh", "systemd-run")
"""These have another process tree do the work."""


class OperationHandler(Protocol):
    def handle_operations(self, operations: list[FileOperation]) -> int:
        """Return 0 to allow `operations`, an error number to refuse them, SATISFIED or ABORT."""

    def has_outputs_in(self, directory: str) -> bool:
        """Return whether a listing of the real `directory` may have to omit names."""

    def find_hidden_names(self, directory: str, names: Collection[str]) -> Collection[str]:
        """Return those of `names`, which have just been listed in the real `directory`, to omit."""

    def report_unseen_process(self, description: str) -> None: ...

    def fall_back_to_audit_hook(self, reason: str) -> None: ...


class SeccompUnavailableError(Exception):
    """The message says why."""


def start_under_seccomp[T](start_process: Callable[[], T], handler: OperationHandler) -> T:
    """Call `start_process` on a new thread that has the filter, so that only the new process tree inherits it."""
    listeners = SimpleQueue[Listener | None]()
    results: list[T] = []
    errors: list[BaseException] = []

    def install_and_start() -> None:
        # The first time that glibc shrinks a thread's heap, it opens a file. Under the filter, that could wait forever
        # for the listener, which needs the GIL.
        [bytearray(1 << 16) for _ in range(16)]
        try:
            listeners.put(Listener())
        except OSError as error:
            listeners.put(None)
            errors.append(SeccompUnavailableError(error.strerror))
            return
        try:
            results.append(start_process())
        except BaseException as error:
            errors.append(error)

    def serve_when_installed() -> None:
        if listener := listeners.get():
            with contextlib.closing(listener):
                _serve_listener(listener, handler)

    threading.Thread(target=serve_when_installed, daemon=True).start()
    starter = threading.Thread(target=install_and_start, daemon=True)
    starter.start()
    starter.join()
    if errors:
        raise errors[0]
    return results[0]


def _serve_listener(listener: Listener, handler: OperationHandler) -> None:
    """Answer system calls until no process has the filter any more."""
    listings = ListingEmulator(handler.has_outputs_in, handler.find_hidden_names)
    poller = select.poll()
    poller.register(listener.descriptor, select.POLLIN)
    while poller.poll()[0][1] & select.POLLIN:
        notification = listener.receive_notification()
        if notification is None:
            continue
        if notification.syscall == "getdents64":
            listener.send_response(notification, result=_emulate_listing(listener, notification, listings))
            continue
        listings.discard_closed_listings(notification.thread_id)
        verdict = _handle_notification(listener, notification, handler)
        if verdict == SATISFIED:
            listener.send_response(notification, result=0)
            continue
        if verdict == ABORT and not os.path.exists(f"/proc/self/task/{notification.thread_id}"):
            with contextlib.suppress(OSError):
                os.kill(notification.thread_id, signal.SIGKILL)
        listener.send_response(notification, errno.EPERM if verdict == ABORT else verdict)


def _emulate_listing(listener: Listener, notification: Notification, listings: ListingEmulator) -> int | None:
    """Return the number of bytes that it has put into the call's buffer, or None to leave the call to the kernel."""
    descriptor, address, max_bytes, *_ = notification.arguments
    try:
        data = listings.read_records(notification.thread_id, descriptor & 0xFFFFFFFF, max_bytes & 0xFFFFFFFF)
        if data:
            listener.write_memory(notification, address, data)
    except OSError:
        return None
    return None if data is None else len(data)


def _handle_notification(listener: Listener, notification: Notification, handler: OperationHandler) -> int:
    try:
        operations = decode_syscall(listener, notification)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EACCES, errno.ENOSYS):
            return 0  # The address or descriptor is invalid, so the call fails by itself, or the caller is gone.
        handler.fall_back_to_audit_hook("the system does not let hpo read the trial's system calls")
        return ABORT
    if not operations:
        return 0
    action, path, *_ = operations[-1]
    if action == Action.EXECUTE and os.path.exists(path):
        if listener.blocks_setuid and _needs_privileges(path):
            handler.fall_back_to_audit_hook(f"{path} needs setuid privileges")
            return ABORT
        if os.path.basename(path) in _DAEMON_CLIENTS:
            handler.report_unseen_process(f"what `{os.path.basename(path)}` starts")
    elif action not in READ_ONLY_ACTIONS and not _is_same_directory_for(notification.thread_id, os.path.dirname(path)):
        handler.report_unseen_process("a container with its own file system")
        return 0
    verdict = handler.handle_operations(operations)
    if verdict == errno.ENOENT and not _is_same_directory_for(notification.thread_id, os.path.dirname(path)):
        return 0  # The path is absent here, but may exist in the trial's own file system.
    return verdict


def _needs_privileges(program_path: str) -> bool:
    status = os.stat(program_path)
    return bool(status.st_mode & stat.S_ISUID) and status.st_uid != os.geteuid()


def _is_same_directory_for(thread_id: int, directory: str) -> bool:
    """Return whether `directory` means the same to the thread as here, unlike in a container or a chroot."""
    try:
        is_same_namespace = os.readlink(f"/proc/{thread_id}/ns/mnt") == os.readlink("/proc/self/ns/mnt")
        if is_same_namespace and os.readlink(f"/proc/{thread_id}/root") == "/":
            return True
        trial_status = os.stat(f"/proc/{thread_id}/root{directory}")
    except OSError:
        return True
    return os.path.exists(directory) and os.path.samestat(trial_status, os.stat(directory))


class AuditServer:
    """Answers the audit hooks of Python processes, over a Unix socket in a private directory.

    A request is three NUL-terminated fields, as `decode_audit_request` takes them. The response is one byte. To
    a request of the kind "hidden_names", it is those names, separated by slashes and terminated by NUL.
    """

    def __init__(self, handler: OperationHandler) -> None:
        self._handler = handler
        self.socket_path = os.path.join(tempfile.mkdtemp(prefix="hpo-"), "audit")
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(self.socket_path)
        self._socket.listen()
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        shutil.rmtree(os.path.dirname(self.socket_path), ignore_errors=True)

    def _accept_connections(self) -> None:
        with contextlib.suppress(OSError):  # The server has been closed.
            while True:
                threading.Thread(target=self._serve_connection, args=self._socket.accept()[:1], daemon=True).start()

    def _serve_connection(self, connection: socket.socket) -> None:
        with connection, connection.makefile("rb") as stream, contextlib.suppress(ConnectionError):
            fields = _iter_fields(stream)
            for request in zip(fields, fields, fields, strict=False):
                if request[0] == "hidden_names":
                    hidden_names = self._handler.find_hidden_names(request[1], request[2].split("/"))
                    connection.sendall(os.fsencode("/".join(hidden_names) + "\0"))
                else:
                    connection.send(bytes([self._handler.handle_operations(decode_audit_request(*request))]))


def decode_audit_request(kind: str, path: str, argument: str) -> list[FileOperation]:
    """`kind` is "open", with the flags as `argument`, or an Action, with its source path if it has one."""
    if kind == "open":
        return decode_open_flags(path, int(argument))
    return [FileOperation(Action(kind), path, argument)]


def _iter_fields(stream: BufferedReader) -> Iterator[str]:
    remainder = b""
    while chunk := stream.read1():
        *fields, remainder = (remainder + chunk).split(b"\0")
        yield from map(os.fsdecode, fields)
