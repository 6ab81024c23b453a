"""A two-way stream of messages and file descriptors between two processes, whose Python versions may differ."""

from __future__ import annotations

import array
import os
import pickle
import select
import socket
import struct
from collections.abc import Sequence
from typing import Any

_HEADER = struct.Struct("=Q")
_PICKLE_PROTOCOL = 4
_CHUNK_BYTES = 1 << 16
_DESCRIPTOR_BUFFER_BYTES = socket.CMSG_SPACE(8 * array.array("i").itemsize)


class Channel:
    """One end of a Unix socket pair. It takes ownership of `descriptor`. Messages hold only built-in types."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptor)
        self._socket.settimeout(None)  # The user's code may have changed the default.
        self._buffer = bytearray()
        self._descriptors: list[int] = []

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Any, descriptors: Sequence[int] = ()) -> None:
        """Send `message`, and duplicates of `descriptors`. Raises ConnectionError if the peer has closed its end."""
        payload = pickle.dumps(message, _PICKLE_PROTOCOL)
        data = _HEADER.pack(len(payload)) + payload
        if descriptors:
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))
            data = data[self._socket.sendmsg([data], [rights]) :]
        if data:
            self._socket.sendall(data)

    def poll(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds, and return whether a message or the end of the stream has arrived."""
        return bool(self._buffer) or bool(wait_for_input([self.fileno()], timeout))

    def receive(self) -> Any:
        """Wait for the next message. Raises EOFError if the peer has closed its end."""
        self._fill_buffer(_HEADER.size)
        end = _HEADER.size + _HEADER.unpack_from(self._buffer)[0]
        self._fill_buffer(end)
        message = pickle.loads(self._buffer[_HEADER.size : end])
        del self._buffer[:end]
        return message

    def pop_descriptor(self) -> int:
        """Return the oldest received descriptor, which the caller must close."""
        return self._descriptors.pop(0)

    def close_output(self) -> None:
        """Make the peer read the end of the stream. It can still send."""
        self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        while self._descriptors:
            os.close(self.pop_descriptor())
        self._socket.close()

    def _fill_buffer(self, byte_count: int) -> None:
        while len(self._buffer) < byte_count:
            try:
                data, ancillary_items, _, _ = self._socket.recvmsg(_CHUNK_BYTES, _DESCRIPTOR_BUFFER_BYTES)
            except ConnectionError:
                raise EOFError from None
            if not data:
                raise EOFError
            self._buffer += data
            for _, _, packed_descriptors in ancillary_items:
                for descriptor in array.array("i", packed_descriptors):
                    os.set_inheritable(descriptor, False)
                    self._descriptors.append(descriptor)


def create_socket_pair(kind: int = socket.SOCK_STREAM) -> tuple[int, int]:
    """Return the descriptors of two connected Unix sockets."""
    first, second = socket.socketpair(socket.AF_UNIX, kind)
    return first.detach(), second.detach()


def wait_for_input(descriptors: Sequence[int], timeout: float | None) -> list[int]:
    """Return those of `descriptors` that are readable or closed, after up to `timeout` seconds."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poller.poll(None if timeout is None else 1000 * timeout)]
