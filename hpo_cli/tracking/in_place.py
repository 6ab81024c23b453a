"""The user's files that trials open for writing in place, often only to read them, as SQLite and numpy.memmap do.

Each is copied once and then shared. A trial that finds one changed is void, and from then on each trial gets a version
of its own.
"""

import os
import time

from hpo_cli.tracking import originals
from hpo_cli.tracking.attempt import ConflictError, TrackedAttempt
from hpo_cli.tracking.file_state import get_signature
from hpo_cli.tracking.records import Claim, ClaimKind, Signature
from hpo_cli.tracking.workspace import Workspace


class InPlaceFiles:
    """Its methods need the registry's lock."""

    def __init__(self, attempt: TrackedAttempt) -> None:
        self._attempt = attempt
        self._workspace = attempt.registry.own
        self.original_signatures: dict[str, Signature] = {}
        """Of each shared file that the attempt has opened."""

    def build_shared_claim(self, path: str, found: tuple[Workspace, Claim] | None) -> Claim | None:
        """Return the claim under which the attempt may open `path`, which has the claim `found`, or else None."""
        workspace, claim = found or (None, None)
        has_data = os.path.isfile(path) and os.path.getsize(path) > 0
        if claim is None and has_data and not self._workspace.is_private(path):
            claim = self._build_unmodified_claim(path)
        elif claim is None or claim["kind"] != ClaimKind.UNMODIFIED or workspace is not self._workspace:
            return None
        self.original_signatures[path] = claim["original_signature"]
        other_writers = [writer for writer in claim["writers"] if writer != self._attempt.id]
        running_writers = [writer for writer in other_writers if self._workspace.is_running(writer)]
        return claim | {"writers": [*(running_writers or other_writers[-1:]), self._attempt.id]}

    def find_modification(self) -> ConflictError | None:
        """Return a conflict if a shared file has been changed, or was and has since been restored."""
        for path, signature in self.original_signatures.items():
            was_changed = any(workspace.is_private(path) for workspace in self._attempt.registry.workspaces)
            if was_changed or get_signature(path) != signature:
                return ConflictError(path, may_be_cache=False)
        return None

    def _build_unmodified_claim(self, path: str) -> Claim:
        """Reuse the copy that an earlier trial made, if the file is still the same."""
        workspace = self._workspace
        status = os.stat(path)
        signature = [status.st_size, status.st_mtime_ns]
        copy = workspace.reusable_copies.get(path)
        if copy is None or copy["signature"] != signature:
            workspace.discard_reusable_copy(path)
            copy = {"backup": workspace.allocate_backup(path), "signature": signature}
            originals.copy_file(path, workspace.to_absolute_path(copy["backup"]))
            workspace.store.set_value("reusable_copies", path, copy)
            workspace.store.sync()
        return Claim(
            kind=ClaimKind.UNMODIFIED,
            writers=[],
            time=time.time(),
            backup=copy["backup"],
            original_inode=status.st_ino,
            original_signature=signature,
        )
