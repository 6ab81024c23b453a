"""The claims, preserved files and evicted versions of one run or dry run. Methods that write need its lock."""

import contextlib
import fcntl
import filecmp
import os
import re
import socket
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import count
from typing import Any

from hpo_cli.tracking import originals
from hpo_cli.tracking.file_state import get_signature, is_closed
from hpo_cli.tracking.locations import to_mirror_path
from hpo_cli.tracking.records import AttemptRecord, Claim, ClaimKind, Finding, ReusableCopy, Scope, Version
from hpo_cli.tracking.shared_tables import SharedTables

TABLES_NAME = "file-claims.jsonl"
BACKUP_DIRECTORY_NAME = "overwritten"
VERSIONS_DIRECTORY_NAME = "files"
SHARED_DIRECTORY_NAME = "shared-files"
_LOCK_DIRECTORY_NAME = "locks"
_HEARTBEAT_TIMEOUT_SECONDS = 30.0
_MAX_FINDINGS_PER_KIND = 20


@dataclass(frozen=True)
class AttemptEnding:
    is_void: bool = False
    """It has no result, so nothing that it created may stay."""
    foreign_writes: Collection[str] = ()
    """The paths that another program has written too. They are left as they are."""


class Workspace:
    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.paths_by_directory: dict[str, set[str]] = {}
        """Every path that has ever been claimed, by its parent."""
        self.store = SharedTables(os.path.join(directory, TABLES_NAME), self._index_claim)
        self.store.refresh()
        tables = self.store.tables
        self.claims: dict[str, Claim] = tables["claims"]
        self.attempts: dict[str, AttemptRecord] = tables["attempts"]
        self.versions: dict[str, Version] = tables["versions"]
        self.scopes: dict[str, Scope] = tables["scopes"]
        self.reusable_copies: dict[str, ReusableCopy] = tables["reusable_copies"]
        self.markers: dict[str, bool] = tables["markers"]
        """The paths that trials write identically, and of which they use only the existence."""
        self.sequences: dict[str, bool] = tables["sequences"]
        """Whether trials may see each other's directories, for each sequence of numbered names that has been tried."""
        self.running_ids = tables["running"].keys()
        self._settings = tables["settings"]

    def _index_claim(self, table: str, path: str) -> None:
        if table == "claims":
            self.paths_by_directory.setdefault(os.path.dirname(path), set()).add(path)

    @property
    def project_directory(self) -> str:
        return str(self._settings.get("project_directory", ""))

    @property
    def is_temporary(self) -> bool:
        """Whether everything that its trials create is removed when it closes, as for a dry run."""
        return bool(self._settings.get("is_temporary"))

    def set_claim(self, path: str, claim: Claim | None) -> None:
        self.store.set_value("claims", path, claim)

    def add_finding(self, kind: Finding, subject: str, detail: str = "") -> None:
        findings = self.store.tables[kind]
        if subject not in findings and (len(findings) < _MAX_FINDINGS_PER_KIND or kind == Finding.NOT_RESTORED):
            with contextlib.suppress(OSError):  # The disk is full. The finding is still reported by this process.
                self.store.set_value(kind, subject, detail)
            findings[subject] = detail

    def get_lock_path(self, name: str) -> str:
        return os.path.join(self.directory, _LOCK_DIRECTORY_NAME, name)

    def acquire_liveness_lock(self, name: str) -> int:
        """Return a descriptor that shows this process to be alive for as long as it stays open."""
        os.makedirs(os.path.dirname(self.get_lock_path(name)), exist_ok=True)
        descriptor = os.open(self.get_lock_path(name), os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        return descriptor

    def is_lock_held(self, name: str) -> bool:
        try:
            with open(self.get_lock_path(name), "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except OSError:
            return True
        return False

    def is_running(self, attempt_id: str) -> bool:
        """Return whether the attempt has not ended. Its worker may have died."""
        return attempt_id in self.running_ids

    def recover_attempts(self, attempt_ids: Iterable[str] | None = None) -> None:
        """End those of `attempt_ids`, by default all, whose worker has died."""
        for attempt_id in list(self.running_ids if attempt_ids is None else attempt_ids):
            if not self.is_running(attempt_id):
                continue
            attempt = self.attempts[attempt_id]
            if self.is_lock_held(attempt["tracker_id"]):
                continue
            lock_signature = get_signature(self.get_lock_path(attempt["tracker_id"]))
            deadline = lock_signature[1] / 1e9 + _HEARTBEAT_TIMEOUT_SECONDS if lock_signature else time.time()
            if attempt["host"] != socket.gethostname() and time.time() < deadline:
                continue  # File locks may not reach across machines.
            paths = [path for path, claim in self.claims.items() if attempt_id in claim["writers"]]
            # What was written long after the worker's last heartbeat is the user's own work.
            later_writes = {path for path in paths if (get_signature(path) or [0, 0])[1] / 1e9 > deadline}
            with contextlib.suppress(OSError):  # Only a void attempt's output could not be kept.
                self.end_attempt(attempt_id, paths, AttemptEnding(is_void=True, foreign_writes=later_writes))

    def get_valid_claim(self, path: str) -> Claim | None:
        """Return the claim on `path`, after recovering dead writers and releasing a file that the user has changed."""
        if path in self.claims:
            self.recover_attempts(self.claims[path]["writers"])
        claim = self.claims.get(path)
        if claim and "signature" in claim and claim["signature"] != get_signature(path):
            self.set_claim(path, None)
            return None
        return claim

    def allocate_backup(self, path: str) -> str:
        """Return an unused backup path for `path`, relative to the workspace."""
        return os.path.relpath(self._allocate_copy_path(path, BACKUP_DIRECTORY_NAME), self.directory)

    def _allocate_copy_path(self, path: str, directory_name: str) -> str:
        """Return an unused location for a copy of `path`, under `directory_name` in the workspace."""
        root = os.path.join(self.directory, directory_name)
        os.makedirs(root, 0o700, exist_ok=True)  # The original may have been protected by its directory alone.
        copy_paths = (to_mirror_path(path, self.project_directory, f"{root}/{number}") for number in count(1))
        return next(copy_path for copy_path in copy_paths if not os.path.lexists(copy_path))

    def discard_reusable_copy(self, path: str) -> None:
        if copy := self.reusable_copies.get(path):
            self.store.set_value("reusable_copies", path, None)
            os.unlink(self.to_absolute_path(copy["backup"]))

    def to_absolute_path(self, relative_path: str) -> str:
        return os.path.normpath(os.path.join(self.directory, relative_path))

    def verify_claim(self, path: str) -> dict[str, Any] | None:
        """Return the parameters that `path` may depend on, if another trial has written the same bytes; else None."""
        claim, version = self.claims[path], self.versions.get(path)
        if claim.get("is_rewritten") or claim.get("is_log") or "backup" in claim:
            return None
        if "common_params" in claim:
            return claim["common_params"]
        if version is None or not version["is_write_once"]:
            return None
        try:
            if not filecmp.cmp(path, self.to_absolute_path(version["copy"]), shallow=False):
                return None
        except OSError:
            return None
        params = self.attempts[claim["writers"][-1]]["params"]
        common_params = {name: value for name, value in version["params"].items() if params.get(name) == value}
        self.set_claim(path, claim | {"common_params": common_params})
        return common_params

    def end_attempt(self, attempt_id: str, paths: Iterable[str], ending: AttemptEnding) -> None:
        """Restore the user's files, and move the attempt's versions of shared `paths` into its directory.

        Every path is handled even if one fails. The first OSError is raised at the end.
        """
        errors = []
        del self.store.tables["running"][attempt_id]  # Recorded last, so that a crash in between is recovered.
        # Deepest first, so that a directory that the trial put in a file's place is empty by its turn.
        for path in sorted(paths, reverse=True):
            claim = self.claims.get(path)
            if claim and attempt_id in claim["writers"] and not any(map(self.is_running, claim["writers"])):
                try:
                    self._settle_claim(path, claim, ending)
                except OSError as error:
                    errors.append(error)
        self.store.set_value("running", attempt_id, None)
        if errors:
            raise errors[0]

    def _settle_claim(self, path: str, claim: Claim, ending: AttemptEnding) -> None:
        if claim["kind"] == ClaimKind.DIRECTORY:
            if "original_mode" in claim:
                os.makedirs(path, exist_ok=True)
                os.chmod(path, claim["original_mode"])
            if "original_mode" in claim or not os.path.isdir(path):
                self.set_claim(path, None)
        elif claim["kind"] == ClaimKind.UNMODIFIED:
            self._settle_unmodified_claim(path, claim, ending)
        elif path in ending.foreign_writes and os.path.lexists(path):
            self._abandon_claim(path, claim)
        elif "backup" in claim:
            self._restore_original(path, claim, ending)
        elif self._must_evict(path, claim, ending):
            self.evict_version(path, is_result=not ending.is_void)
        else:
            if path in self.versions and claim["kind"] == ClaimKind.FILE:  # The trial's directory has all its outputs.
                originals.link_or_copy(path, self._prepare_version_path(path, claim))
            self.set_claim(path, self.claims[path] | {"signature": get_signature(path) or []})

    def _settle_unmodified_claim(self, path: str, claim: Claim, ending: AttemptEnding) -> None:
        if get_signature(path) == claim["original_signature"]:
            self.set_claim(path, None)
            return
        self.store.set_value("reusable_copies", path, None)
        # The writes of other trials count as foreign too. No trial can have replaced the inode.
        is_written_by_user = path in ending.foreign_writes and len(claim["writers"]) == 1
        if is_written_by_user or not originals.has_inode(path, claim["original_inode"]):
            self._abandon_claim(path, claim)
        else:
            self._restore_original(path, claim | {"kind": ClaimKind.FILE}, ending)

    def _must_evict(self, path: str, claim: Claim, ending: AttemptEnding) -> bool:
        if not os.path.lexists(path) or self._is_in_permanent_scope(path):
            return True
        if claim["kind"] == ClaimKind.SYMLINK or self.verify_claim(path) is not None:
            return False
        if ending.is_void and not claim.get("is_log"):
            return True
        if path in self.versions:
            self.add_finding(Finding.RELOCATED, path)
            return True
        return False

    def is_private(self, path: str) -> bool:
        """Return whether each trial gets its own version of `path`, even if it only appends."""
        return path in self.versions or self._is_in_permanent_scope(path)

    def _is_in_permanent_scope(self, path: str) -> bool:
        return any(scope["is_permanent"] and re.match(pattern, path) for pattern, scope in self.scopes.items())

    def _abandon_claim(self, path: str, claim: Claim) -> None:
        if "backup" in claim and os.path.lexists(backup_path := self.to_absolute_path(claim["backup"])):
            self.add_finding(Finding.NOT_RESTORED, path, backup_path)
        self.set_claim(path, None)

    def _restore_original(self, path: str, claim: Claim, ending: AttemptEnding) -> None:
        """The user's file comes first: it is restored even if the trial's version cannot be kept."""
        backup_path = self.to_absolute_path(claim["backup"])
        if not os.path.lexists(backup_path):  # The write was never allowed, or the original is back already.
            self.set_claim(path, None)
            return
        is_changed = not originals.is_same_file(path, backup_path)
        try:
            if is_changed and os.path.lexists(path):
                self._save_version(path, claim, not ending.is_void, originals.has_inode(path, claim["original_inode"]))
        finally:
            try:
                originals.restore_original(backup_path, path, claim["original_inode"])
            except OSError:
                self._abandon_claim(path, claim)
            else:
                if is_changed and claim["kind"] == ClaimKind.FILE:
                    self.add_finding(Finding.RESTORED, path)
                self.set_claim(path, None)

    def evict_version(self, path: str, is_result: bool = True, displaces: bool = False) -> None:
        """Move the claimed content of `path` into its writer's directory, and release the claim.

        Unless `displaces`, the version of a live attempt that this one had displaced takes its place.
        """
        claim = self.claims[path]
        if "original_size" in claim:
            if is_closed(path):  # Otherwise another program appends to it too.
                self._save_version(path, claim, is_result, keeps_file=True)
                os.truncate(path, claim["original_size"])
        elif os.path.lexists(path):
            self._save_version(path, claim, is_result, keeps_file=False)
        self.set_claim(path, None)
        displaced = list(filter(self.is_running, claim.get("displaced", ())))
        if displaced and not displaces:
            self._reinstate_version(path, displaced[-1], displaced[:-1])

    def swap_version(self, path: str, attempt_id: str) -> None:
        """Displace the claimed content of `path` with the version of `attempt_id`, which it had displaced."""
        claim = self.claims[path]
        self.evict_version(path, displaces=True)
        displaced = [other_id for other_id in (*claim["displaced"], *claim["writers"]) if other_id != attempt_id]
        self._reinstate_version(path, attempt_id, displaced)

    def _reinstate_version(self, path: str, attempt_id: str, displaced: list[str]) -> None:
        claim = Claim(kind=ClaimKind.FILE, writers=[attempt_id], time=time.time(), displaced=displaced)
        self.set_claim(path, claim)
        originals.move_file(self._prepare_version_path(path, claim), path)

    def keep_version(self, path: str) -> None:
        """Link the claimed content of `path` into its writer's directory, before another trial deletes it."""
        originals.link_or_copy(path, self._prepare_version_path(path, self.claims[path]))

    def _save_version(self, path: str, claim: Claim, is_result: bool, keeps_file: bool) -> None:
        try:
            copy_path = self._prepare_version_path(path, claim)
            (originals.copy_file if keeps_file else originals.move_file)(path, copy_path)
        except OSError:
            if not self.is_temporary:
                raise
            if not keeps_file:
                os.unlink(path)
            return
        if is_result and claim["kind"] == ClaimKind.FILE:
            version = Version(
                copy=os.path.relpath(copy_path, self.directory),
                params=claim.get("common_params", self.attempts[claim["writers"][-1]]["params"]),
                is_write_once=not (claim.get("is_rewritten") or claim.get("is_log")),
            )
            self.store.set_value("versions", path, version)

    def _prepare_version_path(self, path: str, claim: Claim) -> str:
        """Return where the content of `claim` is kept. A trial's directory gets no bytes of another trial's."""
        if len(claim["writers"]) > 1:
            copy_path = self._allocate_copy_path(path, SHARED_DIRECTORY_NAME)
            self.add_finding(Finding.SHARED_CONTENT, path, copy_path)
            return copy_path
        trial_directory = self.to_absolute_path(self.attempts[claim["writers"][0]]["directory"])
        root = os.path.join(trial_directory, VERSIONS_DIRECTORY_NAME)
        os.makedirs(root, 0o700, exist_ok=True)
        return to_mirror_path(path, self.project_directory, root)

    def evict_scope(self, pattern: str) -> None:
        """Evict what ended attempts left at the paths that match `pattern`, and remove their directories."""
        for path in sorted(filter(re.compile(pattern).match, self.claims), reverse=True):
            claim = self.get_valid_claim(path)
            if claim is None or any(map(self.is_running, claim["writers"])):
                continue
            if claim["kind"] == ClaimKind.DIRECTORY:
                self._remove_directory(path)
            else:
                self.evict_version(path)

    def _remove_directory(self, path: str) -> None:
        with contextlib.suppress(OSError):  # It holds a file that no trial wrote.
            os.rmdir(path)
            self.set_claim(path, None)

    def finalize(self) -> None:
        """Once no trial runs, empty the exclusive scopes. In a temporary workspace, remove all that trials created."""
        self.recover_attempts()
        if self.running_ids:
            return
        for path in sorted(self.claims, reverse=True) if self.is_temporary else ():
            with contextlib.suppress(OSError):  # The other paths must still be handled, even on a full disk.
                if claim := self.get_valid_claim(path):
                    self._remove_created_path(path, claim)
        for path in list(self.reusable_copies):
            self.discard_reusable_copy(path)
        for pattern, scope in self.scopes.items():
            if scope["is_permanent"]:
                self.evict_scope(pattern)
        for directory, _, _ in os.walk(os.path.join(self.directory, BACKUP_DIRECTORY_NAME), topdown=False):
            with contextlib.suppress(OSError):  # It holds a preserved file.
                os.rmdir(directory)

    def _remove_created_path(self, path: str, claim: Claim) -> None:
        if claim["kind"] == ClaimKind.DIRECTORY:
            self._remove_directory(path)
            return
        os.unlink(path)
        self.add_finding(Finding.REMOVED, path)
        self.set_claim(path, None)
