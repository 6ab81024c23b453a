"""Applies the isolation rules to the creation and removal of directories, which several trials may need at once."""

import os
import time
from collections.abc import Callable

from hpo_cli.tracking.file_state import CALL_LATENCY_SECONDS, is_absent
from hpo_cli.tracking.locations import Locations
from hpo_cli.tracking.operations import Action
from hpo_cli.tracking.registry import WorkspaceRegistry
from hpo_cli.tracking.visibility import CallSatisfiedError, VisibilityGuard
from hpo_cli.tracking.writes import WriteGuard


class DirectoryGuard:
    """`consume_new_claims` catches up with the claims of other trials."""

    def __init__(
        self,
        registry: WorkspaceRegistry,
        locations: Locations,
        writes: WriteGuard,
        visibility: VisibilityGuard,
        consume_new_claims: Callable[[], None],
    ) -> None:
        self._registry = registry
        self._locations = locations
        self._writes = writes
        self._visibility = visibility
        self._consume_new_claims = consume_new_claims

    def make_directory(self, path: str) -> bool:
        """Return whether `mkdir` will fail because `path` is another trial's numbered directory.

        Raises CallSatisfiedError if it is any other directory of another trial's.
        """
        if self._locations.is_ignored(path):
            return False
        if not os.path.lexists(path):
            self._visibility.numbering.record_creation(path)
            self.claim_directory(path, Action.MAKE_DIRECTORY)
            if path in self._writes.claimed_paths:
                self._visibility.record_write(f"{path}/")
                return False
        self._consume_new_claims()
        if not self._visibility.is_foreign(path):
            return False
        self._visibility.join_directory(path)
        exists = _wait_until_created(path)
        if exists and self._visibility.numbering.show_directory(path):
            return True
        self._visibility.record_write(f"{path}/")
        if exists:
            raise CallSatisfiedError
        return False

    def remove_directory(self, path: str) -> None:
        """Raises CallSatisfiedError if another trial still needs `path`."""
        self._consume_new_claims()
        if self._registry.has_claim(path) and os.path.isdir(path) and self._visibility.is_used_by_others(path):
            self._visibility.own_directories.discard(path)
            raise CallSatisfiedError
        self.claim_directory(path, Action.REMOVE_DIRECTORY)

    def claim_directory(self, path: str, action: Action) -> None:
        """Claim `path` for `action`, unless the call will fail by itself."""
        if action == Action.MAKE_DIRECTORY:
            can_succeed = not os.path.lexists(path) and os.access(os.path.dirname(path), os.W_OK)
        else:
            can_succeed = os.path.isdir(path) and not os.path.islink(path)
        if can_succeed and not self._locations.is_ignored(path):
            self._writes.claim_directory(path, action)


def _wait_until_created(directory: str) -> bool:
    """Return whether the claimed `directory` exists, once its creator's call has had time to reach the kernel."""
    deadline = time.monotonic() + CALL_LATENCY_SECONDS
    while is_absent(directory) and time.monotonic() < deadline:
        time.sleep(0.001)
    return os.path.isdir(directory)
