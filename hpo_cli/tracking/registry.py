"""Opens and closes workspaces, and lets each see the claims of this user's other runs."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from hpo_cli.core.diagnostic_log import suppress_and_log
from hpo_cli.core.errors import HpoError
from hpo_cli.core.filesystem import get_state_directory
from hpo_cli.tracking.records import Claim
from hpo_cli.tracking.workspace import BACKUP_DIRECTORY_NAME, TABLES_NAME, Workspace

_OWNER_LOCK_NAME = "owner"


class WorkspaceRegistry:
    """One workspace, and the others that are open. Without a writable state directory, it sees no others."""

    def __init__(self, directory: str) -> None:
        self.own = Workspace(directory)
        self.own.store.change_log = []
        self._workspaces = {directory: self.own}
        self._index_directory = _get_index_directory()
        self._link_name = _get_link_name(directory)
        self._link_names = {self._link_name}
        self._lock_descriptor: int | None = None
        with suppress_and_log(OSError):
            os.makedirs(self._index_directory, 0o700, exist_ok=True)
            self._lock_descriptor = os.open(f"{self._index_directory}.lock", os.O_RDWR | os.O_CREAT, 0o600)

    @property
    def workspaces(self) -> list[Workspace]:
        return list(self._workspaces.values())

    def register(self) -> None:
        """Make the own workspace visible to other runs on this machine, and to recovery."""
        with suppress_and_log(OSError):
            os.symlink(self.own.directory, os.path.join(self._index_directory, self._link_name))

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the write lock of every workspace. The user-wide lock keeps a new workspace from being missed."""
        with ExitStack() as stack:
            if self._lock_descriptor is not None:
                fcntl.flock(self._lock_descriptor, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, self._lock_descriptor, fcntl.LOCK_UN)
            self.discover_workspaces()
            for directory in sorted(self._workspaces):
                stack.enter_context(self._workspaces[directory].store.lock())
            yield

    def discover_workspaces(self) -> None:
        """Open the workspaces that have registered, and drop those that have closed and whose changes are consumed."""
        link_names = set(_list_link_names(self._index_directory)) | {self._link_name}
        if link_names == self._link_names and len(link_names) >= len(self._workspaces):
            return
        self._link_names = link_names
        directories = {os.path.realpath(os.path.join(self._index_directory, name)) for name in link_names}
        for directory, workspace in list(self._workspaces.items()):
            workspace.store.refresh()
            if directory not in directories and workspace is not self.own and not workspace.store.change_log:
                self._workspaces.pop(directory).store.close()
        for directory in directories - self._workspaces.keys():
            if os.path.exists(os.path.join(directory, TABLES_NAME)):
                workspace = self._workspaces[directory] = Workspace(directory)
                workspace.store.change_log = [("claims", path, claim) for path, claim in workspace.claims.items()]

    def pop_new_claims(self) -> list[tuple[str, Claim]]:
        """Return the claims that other processes have recorded since the last call. It needs no lock."""
        new_claims = []
        for workspace in self._workspaces.values():
            workspace.store.refresh()
            if changes := workspace.store.change_log:
                new_claims += [(path, claim) for table, path, claim in changes if table == "claims" and claim]
                changes.clear()
        return new_claims

    def is_running(self, attempt_id: str) -> bool:
        return any(workspace.is_running(attempt_id) for workspace in self._workspaces.values())

    def has_claim(self, path: str) -> bool:
        return any(path in workspace.claims for workspace in self._workspaces.values())

    def has_ever_claimed(self, path: str) -> bool:
        directory = os.path.dirname(path)
        return any(path in workspace.paths_by_directory.get(directory, ()) for workspace in self._workspaces.values())

    def has_ever_claimed_in(self, directory: str) -> bool:
        return any(directory in workspace.paths_by_directory for workspace in self._workspaces.values())

    def list_claimed_entries(self, directory: str, includes_released: bool = False) -> list[str]:
        """Return the paths directly in `directory` that have a claim, or with `includes_released` ever had one."""
        return [
            path
            for workspace in self._workspaces.values()
            for path in workspace.paths_by_directory.get(directory, ())
            if includes_released or path in workspace.claims
        ]

    def find_claim(self, path: str) -> tuple[Workspace, Claim] | None:
        """Return the valid claim on `path` with its workspace. It needs the lock."""
        found = [(w, claim) for w in self._workspaces.values() if (claim := w.get_valid_claim(path))]
        return max(found, key=lambda pair: pair[1]["time"], default=None)

    def close(self) -> None:
        for workspace in self._workspaces.values():
            workspace.store.close()
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)


@contextmanager
def open_workspace(directory: str | None, project_directory: str) -> Iterator[Workspace]:
    """Own the workspace in `directory`, or a temporary one, and finalize it on leaving. Its trials must have ended."""
    recover_workspaces()
    try:
        workspace, owner_lock = _acquire_workspace(directory, os.path.realpath(project_directory))
    except OSError as error:
        location = directory or get_state_directory()
        raise HpoError(f"cannot write to {location}: {error.strerror}; free some disk space or fix the cause") from None
    try:
        yield workspace
    finally:
        os.close(owner_lock)
        with suppress_and_log(OSError):  # It stays registered, so the next command finalizes it.
            _finalize_if_unowned(workspace)


def _acquire_workspace(directory: str | None, project_directory: str) -> tuple[Workspace, int]:
    """Return the workspace, and the descriptor of the lock that marks it as in use."""
    workspace = Workspace(os.path.realpath(directory or _create_temporary_directory()))
    if workspace.project_directory not in ("", project_directory):
        # The project has been moved or copied, so the claims are about another directory's files.
        workspace.store.close()
        os.unlink(os.path.join(workspace.directory, TABLES_NAME))
        workspace = Workspace(workspace.directory)
    with workspace.store.lock():
        if not workspace.project_directory:
            workspace.store.set_value("settings", "is_temporary", directory is None)
            workspace.store.set_value("settings", "project_directory", project_directory)
        workspace.recover_attempts()
        return workspace, workspace.acquire_liveness_lock(_OWNER_LOCK_NAME)


def recover_workspaces() -> None:
    """Restore the user's files for every worker on this machine that has died, and finalize unowned workspaces."""
    index_directory = _get_index_directory()
    for name in _list_link_names(index_directory):
        link_path = os.path.join(index_directory, name)
        with suppress_and_log(OSError):  # Another process has just finalized it, or its disk is gone.
            if os.path.exists(os.path.join(link_path, TABLES_NAME)):
                _finalize_if_unowned(Workspace(os.path.realpath(link_path)))
            else:
                os.unlink(link_path)


def _finalize_if_unowned(workspace: Workspace) -> None:
    with contextlib.closing(workspace.store), workspace.store.lock():
        workspace.recover_attempts()
        if workspace.is_lock_held(_OWNER_LOCK_NAME):
            return
        workspace.finalize()
        if workspace.running_ids:
            return
        with suppress_and_log(OSError):  # No trial has written anything, so it was never registered.
            os.unlink(os.path.join(_get_index_directory(), _get_link_name(workspace.directory)))
        shutil.rmtree(workspace.get_lock_path(""), ignore_errors=True)
        if workspace.is_temporary and not os.path.exists(os.path.join(workspace.directory, BACKUP_DIRECTORY_NAME)):
            shutil.rmtree(workspace.directory, ignore_errors=True)


def _create_temporary_directory() -> str:
    """Prefer the state directory, where preserved files survive a reboot."""
    try:
        os.makedirs(get_state_directory(), exist_ok=True)
        return tempfile.mkdtemp(prefix="dry-run-", dir=get_state_directory())
    except OSError:
        return tempfile.mkdtemp(prefix="hpo-dry-run-")


def _get_index_directory() -> str:
    """Machines that share a home directory each have their own index."""
    return os.path.join(get_state_directory(), f"workspaces-{socket.gethostname()}")


def _get_link_name(directory: str) -> str:
    return hashlib.sha256(os.fsencode(directory)).hexdigest()[:16]


def _list_link_names(index_directory: str) -> list[str]:
    try:
        return os.listdir(index_directory)
    except OSError:
        return []
