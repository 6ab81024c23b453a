"""A lease that excludes a second runner where file locks are node-local (Lustre `localflock`, NFS `nolock`).

The holder writes its identity to the lease file, and periodically updates a counter there. Another
runner watches for the file to change, so the machines' clocks need not be synchronized.
"""

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from hpo_cli.core.diagnostic_log import suppress_and_log
from hpo_cli.core.errors import HpoError
from hpo_cli.core.events import Event
from hpo_cli.store.journal import JournalWriter, WriteError

type _IdentityLookup = Callable[[int], dict[str, Any] | None]

_RENEWAL_INTERVAL_SECONDS = 1.0
_POLL_INTERVAL_SECONDS = 0.1
_LEASE_TIMEOUT_SECONDS = 15.0
"""A lease that is not renewed for this long has expired."""


class LeasedJournal(JournalWriter):
    """A journal writer that appends only while it holds the lease at `lease_path`."""

    def __init__(self, path: Path, lease_path: Path) -> None:
        super().__init__(path)
        self._lease_path = lease_path
        self._holder_line = b""
        """The first line of the lease file while this writer holds it."""
        self._last_renewal_time = 0.0
        self._closing = threading.Event()
        self._renewal_thread = threading.Thread(target=self._run_renewal_loop, daemon=True)

    def try_acquire_lease(self, get_identity: _IdentityLookup) -> bool:
        """Acquire the lease unless a live runner holds it. The caller must hold the file lock.

        `get_identity` returns the identity of the live process with a given pid, or None.
        """
        holder = {"runner": get_identity(os.getpid()), "token": os.urandom(8).hex()}
        self._holder_line = json.dumps(holder).encode() + b"\n"
        try:
            try:
                with self._lease_path.open("xb") as file:
                    file.write(self._holder_line)
            except FileExistsError:
                if not self._try_take_over(get_identity):
                    return False
        except OSError as error:
            raise WriteError(self._lease_path, error) from None
        if self._renew_lease():
            self._renewal_thread.start()
        return self._renewal_thread.is_alive()

    def append(self, events: Iterable[Event]) -> None:
        # While this process was suspended, as by Ctrl-Z, another runner may have taken the lease.
        is_renewal_overdue = time.time() - self._last_renewal_time > 3 * _RENEWAL_INTERVAL_SECONDS
        if is_renewal_overdue and not self._renew_lease():
            raise HpoError(f"{self._lease_path} was deleted, or another hpo took it while this one was paused")
        super().append(events)

    def close(self) -> None:
        """Release the lease before the lock, so that a writer that waits for the lock does not find it taken."""
        with contextlib.suppress(WriteError):
            self.sync()
        self._closing.set()
        if self._renewal_thread.is_alive():
            self._renewal_thread.join()
        if self._holder_line and self._read_lease().startswith(self._holder_line):
            with suppress_and_log(OSError):
                self._lease_path.unlink()
        super().close()

    def _try_take_over(self, get_identity: _IdentityLookup) -> bool:
        """Overwrite the lease once it has expired or its holder is dead. Return False if it is renewed."""
        initial_contents = self._read_lease()
        is_holder_dead = False
        with suppress_and_log(ValueError, LookupError, TypeError):
            holder = json.loads(initial_contents.partition(b"\n")[0])["runner"]
            is_holder_dead = holder["host"] == socket.gethostname() and get_identity(holder["pid"]) != holder
        deadline = time.monotonic() + _LEASE_TIMEOUT_SECONDS
        while not is_holder_dead and time.monotonic() < deadline and self._lease_path.exists():
            time.sleep(_POLL_INTERVAL_SECONDS)
            if self._read_lease() not in (initial_contents, b""):
                return False
        self._lease_path.write_bytes(self._holder_line)
        if not is_holder_dead:
            # If two runners race, the delay lets only the last writer succeed in its first renewal.
            time.sleep(_RENEWAL_INTERVAL_SECONDS)
        return True

    def _run_renewal_loop(self) -> None:
        while not self._closing.wait(_RENEWAL_INTERVAL_SECONDS):
            if not self._renew_lease():
                return

    def _renew_lease(self) -> bool:
        """Update the lease's counter, or return False if the lease was lost."""
        try:
            # Reopening the file makes other machines' writes visible on NFS.
            with self._lease_path.open("r+b") as file:
                if file.readline() != self._holder_line:
                    return False
                file.write(b"%20d\n" % time.monotonic_ns())
        except FileNotFoundError:
            return False
        except OSError:
            return True  # Writes to the journal itself report a failing disk.
        self._last_renewal_time = time.time()
        return True

    def _read_lease(self) -> bytes:
        try:
            return self._lease_path.read_bytes()
        except OSError:
            return b""
