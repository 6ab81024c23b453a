"""A seccomp filter that suspends file system calls until a listener answers. See seccomp_unotify(2)."""

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import struct
import sys
from collections.abc import Mapping
from typing import NamedTuple

type Instruction = tuple[int, int, int, int]
"""Classic BPF: the opcode, the jump offsets for true and false, and the operand."""


class _Architecture(NamedTuple):
    audit_id: int
    seccomp_number: int
    syscall_numbers: Mapping[str, int]


_ARCHITECTURES = {
    "x86_64": _Architecture(
        0xC000003E,
        317,
        {
            "open": 2,
            "stat": 4,
            "lstat": 6,
            "access": 21,
            "execve": 59,
            "truncate": 76,
            "rename": 82,
            "mkdir": 83,
            "rmdir": 84,
            "creat": 85,
            "link": 86,
            "unlink": 87,
            "symlink": 88,
            "getdents64": 217,
            "openat": 257,
            "mkdirat": 258,
            "newfstatat": 262,
            "unlinkat": 263,
            "renameat": 264,
            "linkat": 265,
            "symlinkat": 266,
            "faccessat": 269,
            "utimensat": 280,
            "renameat2": 316,
            "statx": 332,
            "openat2": 437,
            "faccessat2": 439,
        },
    ),
    "aarch64": _Architecture(
        0xC00000B7,
        277,
        {
            "mkdirat": 34,
            "unlinkat": 35,
            "symlinkat": 36,
            "linkat": 37,
            "renameat": 38,
            "truncate": 45,
            "faccessat": 48,
            "openat": 56,
            "getdents64": 61,
            "newfstatat": 79,
            "utimensat": 88,
            "execve": 221,
            "renameat2": 276,
            "statx": 291,
            "openat2": 437,
            "faccessat2": 439,
        },
    ),
}
_IO_URING_SETUP_NUMBER = 425
_STAT_FLAGS_INDEX = {"newfstatat": 3, "statx": 2}
_AT_EMPTY_PATH = 0x1000
"""It marks an `fstat`, which names no path."""

_LOAD_WORD = 0x20
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_ANY_BIT = 0x45
_RETURN = 0x06
_ALLOW: Instruction = (_RETURN, 0, 0, 0x7FFF0000)
_NOTIFY: Instruction = (_RETURN, 0, 0, 0x7FC00000)
_FAIL_AS_UNSUPPORTED: Instruction = (_RETURN, 0, 0, 0x00050000 | errno.ENOSYS)

_PR_SET_NO_NEW_PRIVS = 38
_SET_MODE_FILTER = 1
_FLAG_SPEC_ALLOW = 4  # Without it, kernels before 5.16 enable a Spectre mitigation that slows all computation.
_FLAG_NEW_LISTENER = 8
_FLAG_WAIT_KILLABLE_RECV = 32
_IOCTL_RECEIVE = 0xC0502100
_IOCTL_SEND = 0xC0182101
_IOCTL_ID_VALID = 0x40082102
_IOCTL_SET_FLAGS = 0x40082104
_SYNC_WAKE_UP = 1
_RESPONSE_CONTINUE = 1
_NOTIFICATION = struct.Struct("=QIIiIQ6Q")
_RESPONSE = struct.Struct("=QqiI")
_MIN_KERNEL_VERSION = (5, 5)
_PAGE_BYTES = 4096

_libc = ctypes.CDLL(None, use_errno=True)


class Notification(NamedTuple):
    """A suspended system call."""

    id: int
    thread_id: int
    syscall: str
    arguments: tuple[int, ...]


class _IoVector(ctypes.Structure):
    _fields_ = (("base", ctypes.c_void_p), ("length", ctypes.c_size_t))


class _FilterProgram(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


class Listener:
    """Installs the filter on the calling thread, from which child processes inherit it.

    Once the listener is closed, every trapped call fails, so a process that outlives it cannot modify another file.
    Raises OSError if the system does not allow the filter.
    """

    def __init__(self) -> None:
        architecture = _get_architecture()
        self._syscall_names = {number: name for name, number in architecture.syscall_numbers.items()}
        self._buffer = ctypes.create_string_buffer(_PAGE_BYTES)
        self._local_vector = _IoVector(ctypes.addressof(self._buffer), _PAGE_BYTES)
        self._remote_vector = _IoVector()
        self._vector_arguments = (ctypes.byref(self._local_vector), 1, ctypes.byref(self._remote_vector), 1, 0)
        self.blocks_setuid = False
        """Whether the filter needed `no_new_privs`, under which a setuid program gains no privileges."""
        program = _build_filter(architecture)
        try:
            self.descriptor = _install_filter(architecture, program)
        except PermissionError:
            _libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
            self.blocks_setuid = True
            self.descriptor = _install_filter(architecture, program)
        with contextlib.suppress(OSError):  # From Linux 6.6, switch directly between the caller and the listener.
            fcntl.ioctl(self.descriptor, _IOCTL_SET_FLAGS, _SYNC_WAKE_UP)

    def receive_notification(self) -> Notification | None:
        """Return the next suspended call, or None if its caller was interrupted."""
        data = bytearray(_NOTIFICATION.size)
        try:
            fcntl.ioctl(self.descriptor, _IOCTL_RECEIVE, data)
        except FileNotFoundError, InterruptedError:
            return None
        fields = _NOTIFICATION.unpack(data)
        return Notification(fields[0], fields[1], self._syscall_names[fields[3]], fields[6:])

    def send_response(self, notification: Notification, error_number: int = 0, result: int | None = None) -> None:
        """Let the call proceed, or make it fail with `error_number` or return `result`."""
        flags = 0 if error_number or result is not None else _RESPONSE_CONTINUE
        response = bytearray(_RESPONSE.pack(notification.id, result or 0, -error_number, flags))
        try:  # noqa: SIM105  This runs for every opened file, and contextlib.suppress is slower.
            fcntl.ioctl(self.descriptor, _IOCTL_SEND, response)
        except FileNotFoundError:
            pass  # The caller was killed.

    def write_memory(self, notification: Notification, address: int, data: bytes) -> None:
        """Fill a buffer of the suspended call. Raises OSError if the call is no longer waiting."""
        fcntl.ioctl(self.descriptor, _IOCTL_ID_VALID, struct.pack("=Q", notification.id))
        buffer = ctypes.create_string_buffer(data, len(data))
        local, remote = _IoVector(ctypes.addressof(buffer), len(data)), _IoVector(address, len(data))
        if _libc.process_vm_writev(notification.thread_id, ctypes.byref(local), 1, ctypes.byref(remote), 1, 0) < 0:
            raise _build_os_error()

    def read_memory(self, thread_id: int, address: int, byte_count: int) -> bytes:
        """Return `byte_count` bytes, at most a page, of another process's memory."""
        self._remote_vector.base = address
        self._remote_vector.length = byte_count
        if _libc.process_vm_readv(thread_id, *self._vector_arguments) < 0:
            raise _build_os_error()
        return ctypes.string_at(self._buffer, byte_count)

    def read_string(self, thread_id: int, address: int) -> str:
        """Return the NUL-terminated path at `address`, without reading into a page that may be unmapped."""
        data = b""
        while len(data) < _PAGE_BYTES:
            start = address + len(data)
            chunk = self.read_memory(thread_id, start, min(256, _PAGE_BYTES - start % _PAGE_BYTES))
            text, terminator, _ = chunk.partition(b"\0")
            data += text
            if terminator:
                break
        return os.fsdecode(data)

    def close(self) -> None:
        os.close(self.descriptor)


def _get_architecture() -> _Architecture:
    system = os.uname()
    version = tuple(map(int, re.findall(r"\d+", system.release)[:2]))
    if sys.platform != "linux" or version < _MIN_KERNEL_VERSION or system.machine not in _ARCHITECTURES:
        raise OSError(errno.ENOSYS, "it needs Linux 5.5 or later on x86-64 or Arm64")
    return _ARCHITECTURES[system.machine]


def _build_filter(architecture: _Architecture) -> list[Instruction]:
    """Return the BPF program. Offsets 0, 4 and 16 of its input hold the call number, architecture and arguments."""
    program = [(_LOAD_WORD, 0, 0, 4), (_JUMP_IF_EQUAL, 1, 0, architecture.audit_id), _ALLOW, (_LOAD_WORD, 0, 0, 0)]
    # io_uring would open files without a system call. Its users fall back to ordinary calls where it is unsupported.
    program += [(_JUMP_IF_EQUAL, 0, 1, _IO_URING_SETUP_NUMBER), _FAIL_AS_UNSUPPORTED]
    for name, number in architecture.syscall_numbers.items():
        branch = [_NOTIFY]
        if name in _STAT_FLAGS_INDEX:
            branch = _build_flag_test(_STAT_FLAGS_INDEX[name], _AT_EMPTY_PATH, _ALLOW, _NOTIFY)
        program += [(_JUMP_IF_EQUAL, 0, len(branch), number), *branch]
    return [*program, _ALLOW]


def _build_flag_test(argument_index: int, flags: int, if_any: Instruction, otherwise: Instruction) -> list[Instruction]:
    """Return instructions that end in `if_any` if the argument has one of `flags`, and in `otherwise` if not."""
    return [(_LOAD_WORD, 0, 0, 16 + 8 * argument_index), (_JUMP_IF_ANY_BIT, 0, 1, flags), if_any, otherwise]


def _install_filter(architecture: _Architecture, program: list[Instruction]) -> int:
    """Return the descriptor of the filter's listener."""
    code = b"".join(struct.pack("=HBBI", *instruction) for instruction in program)
    pointer = ctypes.byref(_FilterProgram(len(program), code))
    flags = _FLAG_SPEC_ALLOW | _FLAG_NEW_LISTENER
    # From Linux 5.19, a signal need not make a suspended call fail with EINTR. Older kernels reject the flag.
    for optional_flags in (_FLAG_WAIT_KILLABLE_RECV, 0):
        descriptor: int = _libc.syscall(architecture.seccomp_number, _SET_MODE_FILTER, flags | optional_flags, pointer)
        if descriptor >= 0:
            return descriptor
    raise _build_os_error()


def _build_os_error() -> OSError:
    error_number = ctypes.get_errno()
    return OSError(error_number, os.strerror(error_number))
