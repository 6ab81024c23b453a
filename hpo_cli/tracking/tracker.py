"""The entry point of file tracking in a worker: attributes each intercepted operation to its current trial."""

import contextlib
import errno
import os
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from hpo_cli.tracking.attempt import AttemptEndedError, ConflictError, TrackedAttempt
from hpo_cli.tracking.declared_outputs import DeclaredOutputs
from hpo_cli.tracking.inputs import InputRecorder
from hpo_cli.tracking.interception import (
    ABORT,
    SATISFIED,
    AuditServer,
    SeccompUnavailableError,
    decode_audit_request,
    start_under_seccomp,
)
from hpo_cli.tracking.locations import Locations, is_within
from hpo_cli.tracking.operations import READ_ONLY_ACTIONS, Action, FileOperation
from hpo_cli.tracking.read_watch import ReadWatch
from hpo_cli.tracking.records import AttemptRecord, Finding, InputReport, TrialFailure
from hpo_cli.tracking.registry import WorkspaceRegistry
from hpo_cli.tracking.saved_files import SaveCounter
from hpo_cli.tracking.transaction import FileTransaction
from hpo_cli.tracking.untracked_files import ProjectScan
from hpo_cli.tracking.visibility import CallSatisfiedError, PathAbsentError

MECHANISM_VARIABLE = "HPO_FILE_TRACKING"
"""The value `audit` selects the audit hook even where seccomp is available."""
AUDIT_SOCKET_VARIABLE = "HPO_AUDIT_SOCKET"
_HEARTBEAT_INTERVAL_SECONDS = 5.0
_WAIT_POLL_SECONDS = 0.1


@dataclass
class TrialFiles:
    """What tracking concluded about one attempt."""

    inputs: InputReport = field(default_factory=dict)
    is_void: bool = False
    """It has no result, through no fault of its own, and must run again."""
    error: OSError | None = None
    """Why its files could not be tracked or kept."""
    undeclared_outputs: Sequence[str] = ()
    """Patterns for the files that an untracked process seems to write, which trials may have shared."""


class FileTracker:
    """Trials may write freely under `run_directory`, which holds their own directories.

    `outputs` is `trial.outputs`, relative to `cwd`. `scans_project` enables the check for untracked writes.
    """

    def __init__(
        self,
        workspace_directory: str,
        run_directory: str,
        cwd: str = "",
        outputs: Sequence[str] = (),
        scans_project: bool = False,
    ) -> None:
        self._run_directory = run_directory
        self._cwd = os.path.realpath(cwd)
        self._outputs = DeclaredOutputs(outputs, self._cwd, run_directory)
        self._id = os.urandom(6).hex()
        self._registry = WorkspaceRegistry(workspace_directory)
        self._locations = Locations(self._registry.own.project_directory, (workspace_directory, run_directory))
        self._inputs = InputRecorder(self._locations)
        self._mutex = threading.RLock()
        """Serializes the threads that intercept operations."""
        self._transaction: FileTransaction | None = None
        self._result = TrialFiles()
        self._fallback_reason = f"{MECHANISM_VARIABLE} is set" if os.environ.get(MECHANISM_VARIABLE) == "audit" else ""
        self._audit_server: AuditServer | None = None
        self._liveness_lock: int | None = None
        self._is_closed = threading.Event()
        self._process_fallback_reason: str | None = None
        """The `_fallback_reason` when the process with retained inputs was started."""
        self._save_counter = SaveCounter(self._locations, run_directory)
        self._scans_project = scans_project and not self._registry.own.is_temporary
        self._scan: ProjectScan | None = None
        self._was_last_scan_clean = False
        self._read_watch: ReadWatch | None = None
        self._has_unseen_process = False
        self._resident_directories: set[str] = set()

    @property
    def is_void(self) -> bool:
        """Whether the current trial has no result, so that its processes should be killed."""
        return self._result.is_void or self._result.error is not None

    @property
    def is_stale(self) -> bool:
        """Whether a process with retained inputs must be replaced before the current trial uses it."""
        with self._mutex:
            has_mode_changed = self._process_fallback_reason not in (None, self._fallback_reason)
            return has_mode_changed or self._inputs.has_resident_input_changed(self._is_claimed)

    @property
    def wait_seconds(self) -> float:
        """How long the current trial has waited for other trials' files."""
        return self._transaction.attempt.wait_seconds if self._transaction else 0.0

    @property
    def read_paths(self) -> Collection[str]:
        """A live view of the inputs that the current trial has read."""
        return self._inputs.signatures.keys()

    @property
    def written_paths(self) -> list[str]:
        """The paths outside the run that the current trial has written."""
        return sorted(self._transaction.written_paths.copy()) if self._transaction else []

    @property
    def has_read_watched_file(self) -> bool | None:
        """Whether the current trial has read a file of `watch_reads`, or None if such a read could have gone unseen."""
        if self._read_watch and self._read_watch.has_read:
            return True
        return False if self._sees_all_files else None

    @property
    def _sees_all_files(self) -> bool:
        return not (self._fallback_reason or self._has_unseen_process)

    def watch_reads(self, paths: Collection[str]) -> None:
        """Watch `paths`, before the current trial starts."""
        self._read_watch = ReadWatch(paths)

    def list_save_counts(self, excluded_paths: Collection[str] = ()) -> list[int] | None:
        """Return how often the current trial has saved each file, or None if it may have saved only unseen ones."""
        with self._mutex:
            save_counts = self._save_counter.list_save_counts(excluded_paths)
        return save_counts if save_counts or self._sees_all_files else None

    def begin_trial(self, directory: str, params: dict[str, Any], is_followed: bool = False) -> Iterator[None]:
        """Start a trial in `directory`, and yield ten times a second while it waits its turn.

        `params` includes its seed. `is_followed` says that the worker will read its metric files.
        """
        workspace = self._registry.own
        workspace.store.refresh()
        traps_all_reads = not (self._fallback_reason or is_followed)
        record = AttemptRecord(directory=directory, params=params, tracker_id=self._id, traps_reads=traps_all_reads)
        attempt = TrackedAttempt(self._registry, record, self._acquire_liveness_lock)
        self._result = TrialFiles()
        self._read_watch = None
        self._save_counter = SaveCounter(self._locations, self._run_directory)
        self._scan = None
        self._transaction = transaction = FileTransaction(
            attempt, self._locations, self._inputs, self._resident_directories, self._outputs
        )
        self._outputs.create_scopes(attempt)
        if workspace.scopes:
            waiter = threading.Thread(target=self._run_step, args=(transaction, transaction.begin), daemon=True)
            waiter.start()
            waiter.join(_WAIT_POLL_SECONDS)
            while waiter.is_alive():
                yield
                waiter.join(_WAIT_POLL_SECONDS)
        self._inputs.begin_trial()
        if self._fallback_reason:
            self._scan_project()

    def end_trial(self, failure: TrialFailure | None = None, is_interrupted: bool = False) -> TrialFiles:
        """Settle the current trial's files."""
        transaction = self._transaction
        assert transaction
        transaction.attempt.is_ending.set()
        with self._mutex:
            result = self._result
            self._transaction = None
            try:
                try:
                    transaction.claim_outputs()
                    if self._scan and not (is_interrupted or self.is_void):
                        self._check_untracked_files(self._scan, has_failed=failure is not None)
                finally:
                    transaction.end(failure, is_void=is_interrupted or self.is_void)
            except OSError as settle_error:
                result.error = result.error or settle_error
            result.is_void |= transaction.conflict is not None or transaction.has_seen_marker
            result.inputs = self._inputs.build_report(self._is_claimed)
            return result

    def _scan_project(self) -> None:
        """Record the project's files, before an untracked process of the current trial can change one."""
        if self._scans_project and self._scan is None:
            self._scan = ProjectScan((self._cwd, self._registry.own.project_directory), self._locations)

    def _check_untracked_files(self, scan: ProjectScan, has_failed: bool) -> None:
        """Add the files of `scan` to the inputs. If one has changed, the trial's result may not be its own."""
        changed_paths = scan.find_changed_paths()
        with self._registry.lock():
            changed_paths = [path for path in changed_paths if not self._registry.has_ever_claimed(path)]
        if changed_paths and self._was_last_scan_clean:  # It may be the user's work, so the next attempt decides.
            self._result.is_void = True
        elif changed_paths:
            self._result.undeclared_outputs = scan.suggest_output_patterns(changed_paths, self._cwd)
        self._was_last_scan_clean = not changed_paths and (self._was_last_scan_clean or not has_failed)
        signatures = scan.list_possible_inputs()
        self._inputs.assume_reads(
            {path: signature for path, signature in signatures.items() if not self._registry.has_ever_claimed(path)},
            may_see_imports=not self._has_unseen_process,
        )

    def is_own_file(self, path: str) -> bool:
        """Return whether the worker may read `path` as the current trial's. One that trials share voids it."""
        transaction = self._transaction
        if transaction is None or self._locations.is_ignored(path):
            return True
        if not self._mutex.acquire(timeout=_WAIT_POLL_SECONDS):  # One of its operations waits for another trial.
            return False
        try:
            return transaction.is_own_file(path)
        except ConflictError as conflict:
            transaction.conflict = conflict
            self._result.is_void = True
            return False
        finally:
            self._mutex.release()

    def start_process[T](self, start: Callable[[dict[str, str]], T]) -> T:
        """Return `start(variables)`, which must start a process with those added to its environment."""
        if not self._fallback_reason:
            try:
                return start_under_seccomp(lambda: start({}), self)
            except SeccompUnavailableError as error:
                self._fallback_reason = f"seccomp is not available: {error}"
        self._record_finding(Finding.FALLBACK, self._fallback_reason)
        self._scan_project()
        self._audit_server = self._audit_server or AuditServer(self)
        return start({AUDIT_SOCKET_VARIABLE: self._audit_server.socket_path})

    def retain_inputs(self) -> None:
        """Count the files read so far as inputs of later trials, since a long-lived process has loaded them."""
        with self._mutex:
            self._inputs.retain_inputs()
            self._process_fallback_reason = self._fallback_reason
            if self._transaction:
                self._resident_directories |= self._transaction.visibility.own_directories

    def release_inputs(self) -> None:
        """Undo `retain_inputs`, once that process has ended. The current trial must not have read anything yet."""
        with self._mutex:
            self._inputs.release_inputs()
            self._inputs.begin_trial()
            self._process_fallback_reason = None
            if self._transaction:
                self._transaction.visibility.own_directories -= self._resident_directories
            self._resident_directories = set()

    def handle_audit_request(self, kind: str, path: str, argument: str) -> None:
        """Check an operation of a trial that runs in this process. Raises ConflictError or OSError to stop it."""
        verdict = self.handle_operations(decode_audit_request(kind, path, argument))
        if verdict == ABORT:
            raise ConflictError(path)
        if verdict:
            raise OSError(verdict, os.strerror(verdict), path)

    def handle_operations(self, operations: list[FileOperation]) -> int:
        """Return 0 to allow `operations`, an error number to refuse them, SATISFIED or ABORT."""
        if read_watch := self._read_watch:
            read_watch.observe_operations(operations)
        if len(operations) == 1 and self._try_group_read(operations[0]):
            return 0
        if all(map(self._is_untracked_read, operations)):
            return 0  # Most reads are of installed packages. They proceed even while another operation waits.
        with self._mutex:
            transaction = self._transaction
            if transaction is None:  # A process has outlived its trial, or a server is importing a library.
                return 0 if all(map(self._is_allowed_between_trials, operations)) else errno.EACCES
            if self.is_void:  # Under the inline backend, the runner's own threads go on using the run directory.
                return 0 if all(map(self._is_ignored, operations)) else ABORT
            verdict = self._run_step(transaction, lambda: transaction.apply_operations(operations))
            for operation in () if verdict else operations:
                self._save_counter.record_operation(operation)
            return verdict

    def _try_group_read(self, operation: FileOperation) -> bool:
        """Handle a read of a data set that an earlier trial has read, which needs few checks. Return whether it is."""
        if operation.action != Action.READ or not self._inputs.is_in_known_group(operation.path):
            return False
        with self._mutex:
            return self._transaction is not None and self._transaction.try_group_read(operation.path)

    def has_outputs_in(self, directory: str) -> bool:
        """Return whether a listing of the real `directory` may have to omit names."""
        if self._locations.is_ignored(directory):
            return False
        with self._mutex:
            return self._transaction is not None and self._transaction.has_outputs_in(directory)

    def find_hidden_names(self, directory: str, names: Collection[str]) -> Collection[str]:
        """Return those of `names`, which have just been listed in the real `directory`, to omit."""
        with self._mutex:
            return self._transaction.find_hidden_names(directory, names) if self._transaction else ()

    def report_unseen_process(self, description: str) -> None:
        self._has_unseen_process = True
        with self._mutex:
            self._scan_project()
        self._record_finding(Finding.UNSEEN_PROCESS, description)

    def fall_back_to_audit_hook(self, reason: str) -> None:
        self._fallback_reason = reason
        self._result.is_void = True

    def close(self) -> None:
        if self._transaction:
            self.end_trial(is_interrupted=True)
        self._is_closed.set()
        if self._audit_server:
            self._audit_server.close()
        if self._liveness_lock is not None:
            os.close(self._liveness_lock)
        self._registry.close()

    def _run_step(self, transaction: FileTransaction, step: Callable[[], None]) -> int:
        with self._mutex:
            try:
                step()
            except ConflictError as conflict:
                transaction.conflict = conflict
                self._result.is_void = True
                return ABORT
            except PathAbsentError:
                return errno.ENOENT
            except CallSatisfiedError:
                return SATISFIED
            except AttemptEndedError:
                return errno.EACCES
            except OSError as error:
                self._result.error = error
                return error.errno or errno.EIO
        return 0

    def _is_untracked_read(self, operation: FileOperation) -> bool:
        if operation.action not in READ_ONLY_ACTIONS:
            return False
        return not operation.path.endswith(".pyc") and self._locations.is_ignored(operation.path)

    def _is_allowed_between_trials(self, operation: FileOperation) -> bool:
        if operation.action in READ_ONLY_ACTIONS:
            return True
        if operation.action in (Action.DELETE, Action.REMOVE_DIRECTORY) and self._is_own_temporary(operation.path):
            return True  # A fork server deletes its imports' temporary files when it exits.
        return self._is_ignored(operation)

    def _is_ignored(self, operation: FileOperation) -> bool:
        return all(map(self._locations.is_ignored, filter(None, (operation.path, operation.source))))

    def _is_own_temporary(self, path: str) -> bool:
        """Return whether a trial of this worker created `path` in the temporary directory."""
        workspace = self._registry.own
        directory, name = os.path.split(path.rstrip("/"))
        real_path = os.path.join(os.path.realpath(directory), name)
        if not is_within(real_path, os.path.realpath(os.environ.get("TMPDIR") or "/tmp")):
            return False
        claim = workspace.claims.get(real_path)
        return claim is not None and all(workspace.attempts[w]["tracker_id"] == self._id for w in claim["writers"])

    def _is_claimed(self, path: str) -> bool:
        self._registry.discover_workspaces()
        self._registry.pop_new_claims()
        return self._registry.has_claim(path)

    def _record_finding(self, kind: Finding, subject: str) -> None:
        with self._mutex:
            if subject not in self._registry.own.store.tables[kind]:
                with self._registry.lock():
                    self._registry.own.add_finding(kind, subject)

    def _acquire_liveness_lock(self) -> None:
        """Other machines may not see the lock, so they watch its modification time."""
        if self._liveness_lock is not None:
            return
        self._liveness_lock = self._registry.own.acquire_liveness_lock(self._id)
        lock_path = self._registry.own.get_lock_path(self._id)

        def send_heartbeats() -> None:
            while not self._is_closed.wait(_HEARTBEAT_INTERVAL_SECONDS):
                with contextlib.suppress(OSError):  # The next one may succeed.
                    os.utime(lock_path)

        threading.Thread(target=send_heartbeats, daemon=True).start()
