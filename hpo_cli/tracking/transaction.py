"""Applies the isolation rules to each file operation of one attempt, and settles its files when it ends.

The rules: no trial reads bytes that another trial wrote, except in a cache; two trials never hold one path at once,
except a log; and each file of the user's is as it was once the trial has ended.
"""

import os
import stat
import time
from collections.abc import Collection

from hpo_cli.tracking.attempt import ConflictError, TrackedAttempt
from hpo_cli.tracking.declared_outputs import DeclaredOutputs
from hpo_cli.tracking.directories import DirectoryGuard
from hpo_cli.tracking.file_state import CALL_LATENCY_SECONDS, get_signature, is_absent, is_closed
from hpo_cli.tracking.inputs import InputRecorder
from hpo_cli.tracking.locations import Locations
from hpo_cli.tracking.operations import Action, FileOperation
from hpo_cli.tracking.path_resolver import PathResolver
from hpo_cli.tracking.records import ClaimKind, TrialFailure
from hpo_cli.tracking.scopes import acquire_scopes, conclude_scopes, create_scope, find_leftover, is_verified_for
from hpo_cli.tracking.visibility import PathAbsentError, VisibilityGuard
from hpo_cli.tracking.workspace import AttemptEnding
from hpo_cli.tracking.writes import WriteGuard, is_finished_write

_DISCOVERY_INTERVAL_SECONDS = 0.05


class FileTransaction:
    """`resident_directories` were created by a process that serves several trials, as a fork server does."""

    def __init__(
        self,
        attempt: TrackedAttempt,
        locations: Locations,
        inputs: InputRecorder,
        resident_directories: Collection[str],
        outputs: DeclaredOutputs,
    ) -> None:
        self._outputs = outputs
        self.attempt = attempt
        self.conflict: ConflictError | None = None
        self.has_seen_marker = False
        """It has seen a file that it must not, and later attempts will not. It has no result."""
        self._registry = attempt.registry
        self._locations = locations
        self._inputs = inputs
        self._writes = WriteGuard(attempt)
        self.visibility = VisibilityGuard(attempt, self._writes, resident_directories)
        self._directories = DirectoryGuard(
            self._registry, locations, self._writes, self.visibility, self._consume_new_claims
        )
        self._held_scopes: list[str] = []
        self._read_times: dict[str, float] = {}
        self._shared_reads: set[str] = set()
        """The caches of other trials that it has read."""
        self._raced_reads: set[str] = set()
        """The paths that another trial claimed just as this one opened them."""
        self._resolver = PathResolver(locations)
        self._next_discovery_time = 0.0
        self._refused_directory: str | None = None
        """Another trial's directory, if the latest operation was a `mkdir` that failed on it."""

    @property
    def written_paths(self) -> set[str]:
        return self._writes.claimed_paths

    def begin(self) -> None:
        """Wait until the trial may start."""
        self._held_scopes = acquire_scopes(self.attempt)
        self._outputs.remove_existing_files(self._writes)

    def claim_outputs(self) -> None:
        """Once the trial's processes have ended, claim what they left at the declared outputs."""
        if self._held_scopes:
            with self._registry.lock():
                self._outputs.claim_new_files(self.attempt, self._writes)

    def try_group_read(self, path: str) -> bool:
        """Record a read of `path`, which is in a known group of inputs. Return False if it needs the full check."""
        self._consume_new_claims()
        real_path = self._resolver.resolve_entry(path)
        if self._registry.has_claim(real_path):
            return False
        self._inputs.record_group_read(path)
        self._read_times[real_path] = time.time()
        return True

    def apply_operations(self, operations: list[FileOperation]) -> None:
        """Return once `operations` may proceed, or raise the exception that stands for their outcome."""
        if len(operations) == 1 and operations[0].action == Action.READ:
            self._refused_directory = None
            self._read_file(operations[0].path, may_hide=True)
            return
        for operation in operations:
            self._apply_operation(operation)

    def _apply_operation(self, operation: FileOperation) -> None:
        action = operation.action
        refused_directory, self._refused_directory = self._refused_directory, None
        if action in (Action.READ, Action.EXECUTE):
            self._read_file(operation.path)
        elif action in (Action.STAT, Action.LSTAT, Action.TOUCH):
            self._stat_file(operation.path, action, refused_directory)
        elif action == Action.LIST:
            self._list_directory(operation.path)
        elif action == Action.RENAME:
            self._resolver.clear_cache()
            self._rename_path(
                self._resolver.resolve_entry(operation.source), self._resolver.resolve_entry(operation.path)
            )
        elif action == Action.MAKE_DIRECTORY:
            if self._directories.make_directory(path := self._resolver.resolve_entry(operation.path)):
                self._refused_directory = path
        elif action == Action.REMOVE_DIRECTORY:
            self._directories.remove_directory(self._resolver.resolve_entry(operation.path))
        elif action in (Action.TRUNCATE, Action.UPDATE, Action.APPEND):
            path = self._resolver.resolve_file(operation.path)
            if not operation.may_create and not self._check_exists(path):
                return
            if os.access(path, os.W_OK) or not os.path.lexists(path):  # Otherwise the call fails by itself.
                self._write_file(path, action)
        elif action == Action.DELETE:
            self._resolver.clear_cache()
            if self._check_exists(path := self._resolver.resolve_entry(operation.path)):
                self._write_file(path, action)
        elif not os.path.lexists(path := self._resolver.resolve_entry(operation.path)) or self._is_vacant(path):
            if action == Action.HARD_LINK:
                self._read_file(operation.source)
            self._write_file(path, action, is_symlink=action == Action.SYMLINK)

    def _stat_file(self, path: str, action: Action, refused_directory: str | None = None) -> None:
        """Raises PathAbsentError unless `path` exists. A trial's link is not followed, so `latest` leads somewhere."""
        if self._locations.is_installed_software(path):
            return
        was_absent = is_absent(path)  # A claim precedes its file, so the claims that are read next cover this.
        self._consume_new_claims()
        real_path = self._resolver.resolve_entry(path)
        if real_path == refused_directory:  # This is `mkdir -p` or `exist_ok=True`, which shows the script nothing.
            self.visibility.numbering.seen_directories.pop(real_path, None)
            self.visibility.record_write(f"{real_path}/")
        if action != Action.LSTAT and not self._registry.has_claim(real_path):
            real_path = self._resolver.resolve_file(real_path)
        if self._registry.has_claim(real_path):
            # A touched cache would pass for the user's file, by its new time.
            self.visibility.check_path(real_path, shows_caches=action != Action.TOUCH)
        elif was_absent or is_absent(path):
            self.visibility.numbering.record_absence(real_path)
            raise PathAbsentError

    def _list_directory(self, path: str) -> None:
        if not self._locations.is_installed_software(os.path.join(path, "")):
            self._stat_file(path, Action.STAT)
            self.visibility.prepare_listing(self._resolver.resolve_file(path))
        self._inputs.record_listing(path)

    def has_outputs_in(self, directory: str) -> bool:
        """Return whether a trial has created the real `directory`, or has written an entry of it."""
        self._consume_new_claims()
        return self._registry.has_claim(directory) or self._registry.has_ever_claimed_in(directory)

    def find_hidden_names(self, directory: str, names: Collection[str]) -> set[str]:
        """Return those of `names`, which have just been listed in the real `directory`, to omit."""
        self._consume_new_claims()
        return self.visibility.find_hidden_names(directory, names)

    def _is_vacant(self, path: str) -> bool:
        """Return whether `path` is absent by now, or is another trial's hidden file, which a claim will move aside."""
        with self._registry.lock():
            found = self._registry.find_claim(path)
            return is_absent(path) or bool(found and os.path.isfile(path) and self.visibility.is_output(path, found[1]))

    def _check_exists(self, path: str) -> bool:
        """Return whether `path` exists. Finding it absent is a read, since another trial may have removed it."""
        if not os.path.lexists(path):
            self._read_file(path)
        return os.path.lexists(path)

    def is_own_file(self, path: str) -> bool:
        """Return whether `path` holds no other trial's bytes. Raises ConflictError if it holds this one's too."""
        self._consume_new_claims()
        real_path = self._resolver.resolve_file(os.path.abspath(path))
        if not self._registry.has_claim(real_path):
            return True
        with self._registry.lock():
            found = self._registry.find_claim(real_path)
        writers = found[1]["writers"] if found else [self.attempt.id]
        if self.attempt.id in writers and len(writers) > 1:
            raise ConflictError(real_path, may_be_cache=False)
        return self.attempt.id in writers

    def _read_file(self, path: str, may_hide: bool = False) -> None:
        """With `may_hide`, raises PathAbsentError for another trial's file rather than ConflictError, if it can."""
        input_path = self._inputs.to_input_path(path)
        if input_path is None:
            return
        was_absent = may_hide and is_absent(path)
        self._consume_new_claims()
        real_path = self._resolver.resolve_file(input_path)
        # An absent file is refused here. If the call went ahead, another trial could create it just before.
        is_missing = may_hide and real_path == path and (was_absent or is_absent(path))
        if is_missing or self._registry.has_claim(real_path):
            # A script that has been told of the file, by a link or by another of that trial's, expects it to exist.
            may_hide &= not (self._shared_reads or self.visibility.has_shown_paths or self._is_behind_link(input_path))

            def try_read() -> Collection[str]:
                # Under the lock, so that only the claims that this check takes into account are skipped.
                self._consume_new_claims(except_path=real_path)
                return self._try_read(real_path, may_hide)

            self.attempt.wait_until_unblocked(real_path, try_read)
        is_tracked = real_path == input_path or not self._locations.is_ignored(real_path)
        if is_tracked and not self._is_trial_output(real_path):
            self._inputs.record_read(input_path)
        self._read_times[real_path] = time.time()

    def _is_behind_link(self, path: str) -> bool:
        """Return whether `path` leads through a symbolic link that a trial has made."""
        while path != "/":
            if os.path.islink(path) and self._registry.has_claim(self._resolver.resolve_entry(path)):
                return True
            path = os.path.dirname(path)
        return False

    def _is_trial_output(self, path: str) -> bool:
        claims = (workspace.claims.get(path) for workspace in self._registry.workspaces)
        return any(claim and claim["kind"] != ClaimKind.UNMODIFIED for claim in claims)

    def _consume_new_claims(self, except_path: str = "") -> None:
        """Catch up with other trials, and note each claim that came too late for the check of an earlier read."""
        if time.monotonic() > self._next_discovery_time:
            self._registry.discover_workspaces()
            self._next_discovery_time = time.monotonic() + _DISCOVERY_INTERVAL_SECONDS
        for path, claim in self._registry.pop_new_claims():
            if claim["kind"] == ClaimKind.SYMLINK:
                self._resolver.clear_cache()
            if claim["kind"] == ClaimKind.UNMODIFIED and path in self._read_times:
                self._writes.in_place_files.original_signatures.setdefault(path, claim["original_signature"])
            if claim["kind"] != ClaimKind.FILE or path == except_path or path not in self._read_times:
                continue
            is_other_trials = any(writer != self.attempt.id for writer in claim["writers"])
            # A log is written in place, so its new bytes reach a descriptor that was opened at any earlier time.
            can_reach_read = claim.get("is_log") or claim["time"] < self._read_times[path] + CALL_LATENCY_SECONDS
            if is_other_trials and can_reach_read:
                self._raced_reads.add(path)

    def _try_read(self, path: str, may_hide: bool) -> Collection[str]:
        """Return the attempts to wait for before `path` may be read. Raises ConflictError if it may not."""
        found = self._registry.find_claim(path)
        if found is None:
            if may_hide and is_absent(path):
                raise PathAbsentError
            return ()
        workspace, claim = found
        if claim["kind"] == ClaimKind.UNMODIFIED:
            self._writes.in_place_files.original_signatures.setdefault(path, claim["original_signature"])
        if claim["kind"] != ClaimKind.FILE or claim["writers"] == [self.attempt.id]:
            return ()
        running_writers = list(filter(workspace.is_running, claim["writers"]))
        is_displaced = self.attempt.id in claim.get("displaced", ())
        if is_displaced and workspace.verify_claim(path) is None:
            if not running_writers:
                workspace.evict_version(path)
            elif is_finished_write(workspace, path, claim) and os.path.getsize(path):  # If empty, it may be opening.
                workspace.swap_version(path, self.attempt.id)
            else:
                return running_writers
            return self._try_read(path, may_hide)
        if is_displaced or is_verified_for(self.attempt, workspace, path):
            if running_writers and not claim.get("is_deleted") and not is_closed(path):
                return running_writers
            self.attempt.update_record(reads_shared_files=True)
            self._shared_reads.add(path)
            return ()
        if running_writers and self.visibility.has_seen_cache(path) and not claim.get("is_deleted"):
            return running_writers  # A late builder is writing it again.
        if may_hide and self.visibility.is_output(path, claim):
            raise PathAbsentError
        if self._carries_no_data(path, has_original="backup" in claim):
            return ()
        raise ConflictError(path)

    def _carries_no_data(self, path: str, has_original: bool) -> bool:
        """Return whether reading `path` shows nothing of another trial: it is empty, as a lock file is, or absent."""
        signature = get_signature(path)
        if signature is None:
            return not has_original
        return signature[0] == 0 and not has_original

    def _write_file(self, path: str, action: Action, is_symlink: bool = False) -> None:
        if self._locations.is_ignored(path):
            return
        try:
            file_type = stat.S_IFMT(os.lstat(path).st_mode)
        except OSError:
            if not os.access(os.path.dirname(path), os.W_OK):
                return  # The call fails by itself.
        else:
            if file_type not in (stat.S_IFREG, stat.S_IFLNK):
                return
        if path in self._shared_reads and path not in self._writes.claimed_paths:
            raise ConflictError(path, may_be_cache=False)  # Its new content may build on another trial's.
        self._consume_new_claims()
        self.visibility.record_write(path)
        try:
            self._writes.claim_file(path, action, is_symlink, self.visibility.numbering.retry_with_visible_directory)
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from error

    def _rename_path(self, source: str, destination: str) -> None:
        """A rename reads and deletes its source, and replaces its destination. A directory's entries follow it."""
        if not self._check_exists(source) or not os.access(os.path.dirname(destination), os.W_OK):
            return
        if os.path.isdir(source) and not os.path.islink(source):
            self._rename_directory(source, destination)
        elif not os.path.isdir(destination) or os.path.islink(destination):
            self._remove_source(source)
            self._write_file(destination, Action.RENAME, is_symlink=os.path.islink(source))

    def _rename_directory(self, source: str, destination: str) -> None:
        is_destination_tracked = not self._locations.is_ignored(destination)
        if not is_destination_tracked and self._locations.is_ignored(source):
            return
        if self.visibility.is_foreign(destination):
            raise ConflictError(destination, may_be_cache=os.path.isdir(destination))
        for directory, directory_names, file_names in os.walk(source):
            new_directory = destination + directory[len(source) :]
            self._directories.claim_directory(directory, Action.REMOVE_DIRECTORY)
            if is_destination_tracked:
                self.visibility.record_write(f"{new_directory}/")
                self._writes.claim_directory(new_directory, Action.MAKE_DIRECTORY)
            for name in [*file_names, *(n for n in directory_names if os.path.islink(f"{directory}/{n}"))]:
                self._remove_source(f"{directory}/{name}")
                if is_destination_tracked:
                    is_symlink = os.path.islink(f"{directory}/{name}")
                    self._writes.claim_file(f"{new_directory}/{name}", Action.HARD_LINK, is_symlink)

    def _remove_source(self, path: str) -> None:
        if not os.path.islink(path):
            self._read_file(path)
        self._write_file(path, Action.DELETE)
        self._writes.protect_renamed_original(path)

    def end(self, failure: TrialFailure | None, is_void: bool = False) -> None:
        """Settle the attempt's files, and set `conflict` if its result may not be its own.

        Raises OSError if an output could not be kept.
        """
        try:
            self._next_discovery_time = 0.0
            if self._read_times:
                self._consume_new_claims()
            has_failed_early = failure is not None and failure.is_before_first_report
            markers = [] if is_void else self.visibility.find_markers(self._shared_reads, has_failed_early)
            needs_check = self._raced_reads or self._writes.in_place_files.original_signatures or failure or markers
            if self.attempt.is_recorded or self.conflict or needs_check or self.visibility.numbering.seen_directories:
                with self._registry.lock():
                    self._consume_new_claims()
                    for path in markers:
                        self.has_seen_marker = True
                        self._registry.own.store.set_value("markers", path, True)
                    self._settle_files(failure, is_void or self.has_seen_marker)
        finally:
            self._writes.detector.close()

    def _settle_files(self, failure: TrialFailure | None, is_void: bool) -> None:
        error = failure.error if failure and failure.is_before_first_report else None
        workspace = self._registry.own
        self.conflict = (
            self.conflict
            or self._writes.in_place_files.find_modification()
            or self._find_raced_read(has_failed=failure is not None)
            or (find_leftover(self.attempt, error, self._shared_reads, self._held_scopes) if error else None)
            or (None if is_void or error else self.visibility.numbering.find_marker_use())
        )
        is_void = is_void or self.conflict is not None
        try:
            if self.conflict and self.conflict.needs_scope:
                create_scope(self.attempt, self.conflict)
            conclude_scopes(self.attempt, self._held_scopes, has_failed=is_void or error is not None)
        finally:
            if self.attempt.is_recorded:
                ending = AttemptEnding(is_void, self._writes.detector.get_foreign_writes())
                workspace.end_attempt(self.attempt.id, self._writes.claimed_paths, ending)

    def _find_raced_read(self, has_failed: bool) -> ConflictError | None:
        for path in sorted(self._raced_reads):
            if found := self._registry.find_claim(path):
                workspace, claim = found
                if has_failed and path in self._shared_reads:  # It may have opened a cache that was being rebuilt.
                    return ConflictError(path, needs_scope=False)
                if claim["kind"] != ClaimKind.FILE or workspace.verify_claim(path) is not None:
                    continue
                if self._carries_no_data(path, "backup" in claim):
                    continue
            return ConflictError(path)
        return None
