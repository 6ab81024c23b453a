"""The layout of a run directory, and opening it for reading or for writing."""

import contextlib
import errno
import itertools
import os
import re
import socket
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpo_cli.core.diagnostic_log import suppress_and_log
from hpo_cli.core.errors import UsageError
from hpo_cli.core.events import RunLaunched
from hpo_cli.core.filesystem import remove_trees
from hpo_cli.core.history import History
from hpo_cli.core.secrets import register_manifest
from hpo_cli.core.trial import Trial, TrialSuggestion
from hpo_cli.manifest.schema import Manifest
from hpo_cli.store import JOURNAL_NAME
from hpo_cli.store.atomic_write import write_atomically
from hpo_cli.store.journal import (
    LAUNCH_LINE_PREFIX,
    JournalWriter,
    WriteError,
    build_corruption_error,
    encode_event,
    read_events,
)
from hpo_cli.store.lease import LeasedJournal
from hpo_cli.store.secret_fingerprints import record_fingerprints
from hpo_cli.worker.job import CHECKPOINT_NAME, LOG_NAME

HEARTBEAT_INTERVAL_SECONDS = 30.0
"""A live runner writes to its journal at least this often."""
HEADER_NAME = "hpo-run.json"
CALLABLE_NAME = "callable.pkl"
_LOCK_TIMEOUT_SECONDS = 10.0
_LOCK_POLL_INTERVAL_SECONDS = 0.02
_MAX_NAME_LENGTH = 60
_DISK_PROBE_BYTES = 1 << 18


@dataclass(frozen=True)
class Run:
    """An opened run: its directory, its latest manifest and its history."""

    directory: RunDirectory
    manifest: Manifest
    history: History

    @property
    def engine(self) -> str:
        return self.history.launches[0].engine

    @property
    def status(self) -> str:
        """One of `running`, `finished`, `failed` and `interrupted`."""
        if self.history.end_event:
            return self.history.end_event.status
        return "running" if self.manifest.trial.is_external or self._is_runner_alive() else "interrupted"

    @property
    def has_reached_target(self) -> bool:
        incumbent = self.history.incumbent
        return bool(incumbent and self.manifest.budget.check_target(incumbent.loss))

    def _is_runner_alive(self) -> bool:
        """Check the runner's process if it is on this host, and otherwise the age of its last write."""
        runner = self.history.launches[-1].runner
        assert runner
        if runner["host"] == socket.gethostname():
            return bool(runner == get_process_identity(runner["pid"]))
        journal_path = self.directory.journal_path
        if not journal_path.exists():
            return False
        return time.time() - journal_path.stat().st_mtime < 3 * HEARTBEAT_INTERVAL_SECONDS


def get_process_identity(pid: int) -> dict[str, Any] | None:
    """Return an identity of process `pid` that is robust to pid reuse, or None if it is not alive."""
    import psutil

    with suppress_and_log(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            # The start time is relative to boot, so that setting the system clock does not change it.
            start_seconds = round(process.create_time() - psutil.boot_time(), 2)
            return {"host": socket.gethostname(), "pid": pid, "born": start_seconds}
    return None


class RunDirectory:
    """The paths in the run directory at `path`, which need not exist yet."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.display_path = os.fspath(path)
        """The path as the user gave it, for messages."""
        self.path = Path(os.path.abspath(path))
        self.journal_path = self.path / JOURNAL_NAME
        self.header_path = self.path / HEADER_NAME
        """A copy of the journal's first line, which marks the directory as a run."""
        self.callable_path = self.path / CALLABLE_NAME
        """The pickled function or trainer, if it was an object from Python."""
        self.report_path = self.path / "report.html"
        self.comparison_path = self.path / "comparison.html"
        self.secret_fingerprints_path = self.path / "secret-fingerprints.json"
        self._temporary_header_path = self.path / "hpo-run.json.tmp"
        self._lease_path = self.path / "hpo-run.lease"

    @classmethod
    def create_numbered(cls, name: str, parent: Path = Path("runs")) -> RunDirectory:
        """Create the directory `<parent>/<name>-<n>`, where n is higher than any existing number."""
        stem = re.sub(r"[^\w.-]+", "-", name).strip(".-")[:_MAX_NAME_LENGTH] or "run"
        suffixes = [entry.name.removeprefix(f"{stem}-") for entry in parent.glob(f"{stem}-*")]
        number = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0)
        try:
            parent.mkdir(parents=True, exist_ok=True)
            while True:
                number += 1
                path = parent / f"{stem}-{number}"
                with contextlib.suppress(FileExistsError):  # Another process created it first.
                    path.mkdir()
                    return cls(path)
        except OSError as error:
            raise UsageError(
                f"cannot create a directory in {parent}: {error.strerror}; choose one with --run-dir"
            ) from None

    def get_trial_directory(self, trial: TrialSuggestion) -> str:
        return f"{self.path}/trials/{trial.name}" if trial.role == "search" else f"{self.path}/{trial.name}"

    def get_log_path(self, trial: TrialSuggestion) -> str:
        return f"{self.get_trial_directory(trial)}/{LOG_NAME}"

    def get_checkpoint_directory(self, trial_number: int) -> str:
        return f"{self.path}/trials/{trial_number}/{CHECKPOINT_NAME}"

    def has_checkpoint(self, trial_number: int) -> bool:
        return os.path.isdir(self.get_checkpoint_directory(trial_number))

    def remove_checkpoints(self, trial_numbers: Iterable[int]) -> None:
        remove_trees(map(self.get_checkpoint_directory, trial_numbers))

    def remove_probe_checkpoint(self, probe: TrialSuggestion) -> None:
        remove_trees([f"{self.get_trial_directory(probe)}/{CHECKPOINT_NAME}"])

    def archive_previous_attempt(self, trial: Trial, saves_checkpoint: bool) -> None:
        """Move the directory of an earlier attempt of `trial` to `earlier/`.

        Nothing is deleted except, if the trial `saves_checkpoint`, a partially written checkpoint.
        """
        trial_directory = self.get_trial_directory(trial)
        if not os.path.lexists(trial_directory):
            return
        has_complete_checkpoint = trial.replaced_trial and trial.replaced_trial.has_checkpoint
        may_have_partial_checkpoint = saves_checkpoint and trial.role == "search" and not has_complete_checkpoint
        if may_have_partial_checkpoint and not os.path.islink(trial_directory):
            self.remove_checkpoints([trial.number])
        numbered_paths = (f"{self.path}/earlier/{trial.name}-{number}" for number in itertools.count(1))
        archive_path = next(path for path in numbered_paths if not os.path.lexists(path))
        try:
            os.makedirs(os.path.dirname(archive_path), exist_ok=True)
            os.rename(trial_directory, archive_path)
        except OSError as error:
            raise WriteError(self.display_path, error) from None

    def record_inherited_secrets(self) -> None:
        """Store fingerprints of the credentials in the environment, which trials inherit and may print."""
        try:
            record_fingerprints(self.secret_fingerprints_path)
        except OSError as error:
            raise WriteError(self.display_path, error) from None

    def restrict_permissions(self) -> None:
        """Make the run accessible only to its owner, for a manifest that contains a secret."""
        for path, mode in ((self.path, 0o700), (self.journal_path, 0o600), (self.header_path, 0o600)):
            with contextlib.suppress(FileNotFoundError):
                path.chmod(mode)

    def to_display_path(self, path: str | Path) -> str:
        """Express `path`, which is inside the run directory, with `display_path` as its prefix."""
        return os.path.normpath(os.path.join(self.display_path, os.path.relpath(path, self.path)))

    def create_replay_directory(self) -> Path:
        return RunDirectory.create_numbered("replay", self.path / "replays").path

    def is_run(self) -> bool:
        """Return whether the directory has a journal or a header file."""
        with suppress_and_log(OSError), self.journal_path.open("rb") as file:
            if file.read(len(LAUNCH_LINE_PREFIX)) == LAUNCH_LINE_PREFIX:
                return True
        return os.path.isfile(self.header_path)

    def read_run(self) -> Run:
        """Load the run from its journal. This takes no lock, so it is safe while a runner is writing."""
        if not self.is_run():
            raise UsageError(
                f"{self.display_path} is not a run directory; give one that `hpo run` made, such as runs/name-1"
            )
        history = _load_history(self.journal_path) or _load_history(self.header_path)
        if history is None:
            raise build_corruption_error(self.header_path, 1, "it is empty")
        for launch in history.launches:  # An earlier launch's secret may have been rotated, and still be in a log.
            register_manifest(launch.manifest)
        manifest = Manifest.model_validate(history.launches[-1].manifest)
        return Run(self, manifest, history)

    def acquire_journal(self) -> JournalWriter:
        """Create the directory if needed, and return its journal with the lock and the lease held."""
        self.prepare_directory()
        journal = LeasedJournal(self.journal_path, self._lease_path)
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        in_use_error = UsageError(
            f"{self.display_path} is already running in another hpo; stop that, or use `hpo report`"
        )
        try:
            # A killed runner's watchdog holds the lock until its workers have exited.
            while not journal.try_lock():
                if time.monotonic() > deadline or (self.is_run() and self.read_run().status == "running"):
                    raise in_use_error
                time.sleep(_LOCK_POLL_INTERVAL_SECONDS)
            if not journal.try_acquire_lease(get_process_identity):
                raise in_use_error
        except BaseException:
            journal.close()
            raise
        return journal

    def wait_for_journal(self) -> JournalWriter:
        """Like `acquire_journal`, but wait for other writers, which in a `Study` hold it for one operation each."""
        journal = LeasedJournal(self.journal_path, self._lease_path)
        try:
            journal.try_lock(should_block=True)
            while not journal.try_acquire_lease(get_process_identity):
                time.sleep(_LOCK_POLL_INTERVAL_SECONDS)
        except BaseException:
            journal.close()
            raise
        return journal

    def write_header(self, journal: JournalWriter, header: RunLaunched) -> None:
        """Write `header` to the header file and as the first line of `journal`, where it is missing."""
        try:
            if not self.header_path.exists():
                write_atomically(
                    self.header_path,
                    encode_event(header),
                    is_durable=True,
                    mode=self.journal_path.stat().st_mode,
                    temporary_path=self._temporary_header_path,  # `prepare_directory` allows this name.
                )
        except OSError as error:
            raise WriteError(self.display_path, error) from None
        if next(read_events(self.journal_path), None) is None:
            journal.append([header])

    def check_disk_space(self, trial_error: str = "") -> None:
        """Raise WriteError if a test write fails, or if `trial_error` reports a full disk or quota."""
        for error_number in (errno.ENOSPC, errno.EDQUOT):
            error_text = os.strerror(error_number)
            if error_text in trial_error:
                destination = f"{self.display_path} or another disk that the trial uses"
                raise WriteError(destination, OSError(error_number, error_text))
        try:
            with tempfile.TemporaryFile(dir=self.path) as file:
                file.write(bytes(_DISK_PROBE_BYTES))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise WriteError(self.display_path, error) from None

    def prepare_directory(self) -> None:
        """Create the directory, or raise UsageError if it has unrelated files and is not a run."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            is_journal_empty = not self.journal_path.exists() or not self.journal_path.stat().st_size
            # A runner that is starting, or was killed while starting, has created only these.
            startup_paths = (self._temporary_header_path, self._lease_path, self.journal_path)
            allowed_paths = startup_paths if is_journal_empty else ()
            if any(entry not in allowed_paths for entry in self.path.iterdir()) and not self.is_run():
                raise UsageError(
                    f"{self.display_path} is not empty and is not a run; give --run-dir a new or empty directory"
                )
        except OSError as error:
            raise UsageError(
                f"cannot use {self.display_path} as a run directory: {error.strerror}; choose another"
            ) from None


def _load_history(path: Path) -> History | None:
    """Replay the events in `path`. Return None if the file is missing or has no complete line."""
    history = None
    try:
        for line_number, event in read_events(path):
            try:
                if history is None:
                    if not isinstance(event, RunLaunched):
                        raise ValueError("the first is not a launch")
                    history = History(Manifest.model_validate(event.manifest).objectives)
                history.apply(event)
            except (LookupError, TypeError, ValueError) as error:
                raise build_corruption_error(path, line_number, f"a line is missing or repeated: {error}") from None
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    return history
