"""Reserves a rendezvous port for each trial, since `torch.distributed` and torchrun default to 29500."""

import contextlib
import os
import socket
from collections.abc import Iterator

_PORT_RANGE = range(20000, 29000)
"""Below the ephemeral range, so that no outgoing connection is assigned the port before the trial binds it."""
_MAX_ATTEMPTS = 100


@contextlib.contextmanager
def reserve_master_port() -> Iterator[dict[str, str]]:
    """Yield the environment variables that name a free TCP port, or none if there is no loopback interface.

    The UDP port of the same number is held as a lock between workers, which leaves the TCP port to the trial.
    """
    for _ in range(_MAX_ATTEMPTS):
        # Not `random`, whose state belongs to the trial under the inline backend.
        port = _PORT_RANGE[int.from_bytes(os.urandom(4)) % len(_PORT_RANGE)]
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", port))
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            yield {"MASTER_PORT": str(port), "PET_MASTER_PORT": str(port)}
            return
    yield {}
