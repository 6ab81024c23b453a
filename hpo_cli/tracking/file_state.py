"""Queries about one file: whether it has changed, is open, or was written by another program."""

import ctypes
import fcntl
import os
import signal
import struct
import sys
from collections import Counter

from hpo_cli.tracking.records import Signature

CALL_LATENCY_SECONDS = 0.25
"""A bound on the time from allowing a system call to the kernel's executing it."""
_IN_CLOSE_WRITE = 0x8
_IN_OPEN = 0x20
_IN_MOVED_FROM = 0x40
_IN_MOVED_TO = 0x80
_IN_EXCL_UNLINK = 0x4000000
_EVENT_HEADER = struct.Struct("iIII")


def get_signature(path: str) -> Signature | None:
    """Return None if `path` does not exist."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def is_absent(path: str) -> bool:
    """Return whether looking up `path` fails with ENOENT. Another error, such as EACCES, is not absence."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def is_closed(path: str) -> bool:
    """Return whether no process has `path` open for writing. False where the system cannot tell.

    Linux grants a read lease only on a file that has no writer.
    """
    if sys.platform != "linux":
        return False
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGWINCH)  # The default for a broken lease, SIGIO, is fatal.
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        return False
    return True


class ForeignWriteDetector:
    """Detects that another program wrote a file too: inotify then reports more writes than the trial announced.

    It can miss a write, as on a network file system, but never reports one that did not happen.
    """

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._directory_by_watch: dict[int, str] = {}
        self._surplus_writes = Counter[str]()
        self._renamed_paths: set[str] = set()
        """The targets of renames that nobody has opened since. To close one only ends the write of its source."""

    def watch_file(self, path: str) -> None:
        """Count the writes to `path` from now on."""
        if sys.platform != "linux":
            return
        directory = os.path.dirname(path)
        if directory not in self._directory_by_watch.values():
            libc = ctypes.CDLL(None)
            if self._descriptor is None or self._descriptor < 0:
                self._descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            # inotify merges equal consecutive events. The open and move-from events keep the counted ones apart.
            mask = _IN_CLOSE_WRITE | _IN_MOVED_TO | _IN_OPEN | _IN_MOVED_FROM | _IN_EXCL_UNLINK
            self._directory_by_watch[libc.inotify_add_watch(self._descriptor, os.fsencode(directory), mask)] = directory
        self._read_events()
        self._surplus_writes[path] = 0

    def unwatch_file(self, path: str) -> None:
        self._surplus_writes.pop(path, None)

    def expect_write(self, path: str) -> None:
        """Announce one write-mode open of `path`, or one rename onto it, by the trial."""
        if path in self._surplus_writes:
            self._surplus_writes[path] -= 1

    def get_foreign_writes(self) -> set[str]:
        """Return the watched paths that another program has written."""
        self._read_events()
        return set(+self._surplus_writes)

    def close(self) -> None:
        if self._descriptor is not None and self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor = None

    def _read_events(self) -> None:
        while self._descriptor is not None and self._descriptor >= 0:
            try:
                data = os.read(self._descriptor, 1 << 16)
            except BlockingIOError:
                return
            offset = 0
            while offset < len(data):
                watch, mask, _, name_length = _EVENT_HEADER.unpack_from(data, offset)
                offset += _EVENT_HEADER.size + name_length
                name = os.fsdecode(data[offset - name_length : offset].rstrip(b"\0"))
                path = os.path.join(self._directory_by_watch.get(watch, ""), name)
                if path not in self._surplus_writes:
                    continue
                if mask & _IN_MOVED_TO or (mask & _IN_CLOSE_WRITE and path not in self._renamed_paths):
                    self._surplus_writes[path] += 1
                if mask & _IN_MOVED_TO:
                    self._renamed_paths.add(path)
                else:
                    self._renamed_paths.discard(path)
