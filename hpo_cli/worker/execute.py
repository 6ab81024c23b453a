"""Runs jobs of any kind (command, function or trainer) from this process."""

import contextlib
import math
import os
import time
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator

from hpo_cli.core.filesystem import sync_tree
from hpo_cli.runtime.process_state import pending_warnings
from hpo_cli.tracking.records import TrialFailure
from hpo_cli.tracking.tracker import FileTracker
from hpo_cli.worker.attempt import Attempt
from hpo_cli.worker.errors import ManifestMismatchError, TrialError, UserCodeError, describe_failure
from hpo_cli.worker.fork_server import AttemptLostError
from hpo_cli.worker.job import Job, JobMessage, JobOutcome, JobProgress
from hpo_cli.worker.launcher import Launcher
from hpo_cli.worker.model_selection import resolve_final_model
from hpo_cli.worker.ports import reserve_master_port
from hpo_cli.worker.processes import terminate_leftover_children
from hpo_cli.worker.python import run_target
from hpo_cli.worker.save_evidence import SaveEvidence
from hpo_cli.worker.template import TERMINAL_COLUMNS, build_environment

_SEND_INTERVAL_SECONDS = 0.1
_MAX_BURST_MESSAGES = 20
"""After an idle period, this many reports are sent without delay, since the next one may be a long time away."""


class JobRunner:
    """Runs one job at a time, and keeps a fork server between jobs.

    Args:
        is_inline: Whether this is the runner's own process. Functions and trainers then run in it, and commands cold.
        is_cancelled: Returns whether the current job should be interrupted.
        propagated_errors: Exception types that are re-raised instead of failing the trial.
    """

    def __init__(
        self,
        is_inline: bool = False,
        is_cancelled: Callable[[], bool] = lambda: False,
        propagated_errors: tuple[type[BaseException], ...] = (),
    ) -> None:
        self._is_inline = is_inline
        self._is_cancelled = is_cancelled
        self._propagated_errors: tuple[type[BaseException], ...] = (GeneratorExit, *propagated_errors)
        self._tracker: FileTracker | None = None
        self._launcher: Launcher | None = None
        self._is_importing = True
        """What the last message said, or what the backend assumes of a new worker."""
        self._next_send_time = -math.inf

    def close(self) -> None:
        if self._launcher:
            self._launcher.close()
            terminate_leftover_children()
        if self._tracker:
            self._tracker.close()

    def run_job(self, job: Job) -> Generator[JobMessage, bool | None]:
        """Yield progress messages for `job`, and then one outcome.

        After a message with `awaits_decision`, the caller must send whether the trial should continue.
        """
        spec = job.spec
        if not self._tracker:
            self._tracker = FileTracker(
                spec.workspace_directory, spec.run_dir, spec.cwd, spec.outputs, spec.checks_untracked_writes
            )
            self._launcher = None if self._is_inline else Launcher(self._tracker)
        tracker = self._tracker
        attempt = Attempt(job, tracker)
        try:
            for _ in tracker.begin_trial(job.directory, job.params | {"{seed}": job.seed}, bool(spec.metrics_from)):
                yield JobProgress(job.trial_id, is_waiting_for_files=True)
            outcome = yield from self._run_attempt(attempt)
            if self._launcher:
                terminate_leftover_children(self._launcher.server_pid)
            if self._launcher and not attempt.is_cancelled:
                for _ in self._launcher.finish_trial():
                    yield from self._report_importing(job, True, outcome.seconds)
        except BaseException:
            tracker.end_trial(is_interrupted=True)
            raise
        yield _settle_files(attempt, outcome)

    def _run_attempt(self, attempt: Attempt) -> Generator[JobMessage, bool | None, JobOutcome]:
        job = attempt.job
        reporter = attempt.reporter
        try:
            _create_trial_directory(attempt)
            with reserve_master_port() as port_variables, _set_trial_environment(attempt, port_variables):
                was_pruned = yield from self._forward_reports(attempt, self._create_adapter(attempt))
            reporter.check_folds()
            outcome = JobOutcome(job.trial_id, "stopped") if was_pruned else _complete_attempt(attempt)
            outcome.final_model = attempt.final_model or resolve_final_model(
                job.spec, reporter.log, (), attempt.secondary_metrics, _collect_save_evidence(attempt, self._is_inline)
            )
        except self._propagated_errors:
            raise
        except AttemptLostError:
            return JobOutcome(job.trial_id, "lost")
        except BaseException as error:
            outcome = _handle_failure(attempt, error)
        outcome.reports = reporter.pop_unsent_reports()
        outcome.steps = reporter.step
        attempt.exclude_wait_time()
        outcome.seconds = reporter.elapsed_seconds
        outcome.startup_seconds = attempt.startup_seconds or 0.0
        outcome.matched_line = attempt.matched_line
        outcome.warnings = sorted(pending_warnings)
        pending_warnings.clear()
        return outcome

    def _create_adapter(self, attempt: Attempt) -> Generator[None]:
        if attempt.spec.kind != "command":
            return run_target(attempt, self._launcher)
        from hpo_cli.worker.command import run_command  # Its regular expressions take 20 ms to compile.

        return run_command(attempt, self._launcher)

    def _forward_reports(self, attempt: Attempt, adapter: Generator[None]) -> Generator[JobMessage, bool | None, bool]:
        """Advance `adapter`, and yield its reports. Return whether the trial was pruned.

        A token bucket limits the message rate, so frequent reports are batched. The first report, and one that
        reaches a rung, are sent immediately.
        """
        job = attempt.job
        reporter = attempt.reporter
        rung_count = 0
        is_first_report = True
        with contextlib.closing(adapter):
            for _ in adapter:
                attempt.is_cancelled = self._is_cancelled()
                if attempt.is_cancelled:
                    raise AttemptLostError
                if attempt.tracker.is_void:
                    return True
                yield from self._report_importing(job, attempt.startup_seconds is None, reporter.elapsed_seconds)
                if attempt.exclude_wait_time():
                    yield JobProgress(job.trial_id, seconds=reporter.elapsed_seconds, is_waiting_for_files=True)
                if attempt.is_holding_reports or not reporter.unsent_reports:
                    continue
                previous_rung_count = rung_count
                rung_count = bisect_right(job.rungs, reporter.step)
                is_at_rung = rung_count > previous_rung_count
                if not (is_at_rung or is_first_report or time.monotonic() > self._next_send_time):
                    continue
                seconds = reporter.elapsed_seconds
                should_continue = yield JobProgress(job.trial_id, reporter.pop_unsent_reports(), is_at_rung, seconds)
                # Exclude the time spent waiting for the runner from the trial's duration.
                reporter.start_time += reporter.elapsed_seconds - seconds
                is_first_report = False
                now = time.monotonic()
                burst_start_time = now - _MAX_BURST_MESSAGES * _SEND_INTERVAL_SECONDS
                self._next_send_time = min(max(self._next_send_time, burst_start_time), now) + _SEND_INTERVAL_SECONDS
                if is_at_rung and not should_continue:
                    return True
        return False

    def _report_importing(self, job: Job, is_importing: bool, seconds: float) -> Iterator[JobProgress]:
        """Yield a message if `is_importing` has changed, since the backend's timeout depends on it."""
        if is_importing != self._is_importing:
            self._is_importing = is_importing
            yield JobProgress(job.trial_id, seconds=seconds, is_importing=is_importing)


def _collect_save_evidence(attempt: Attempt, is_inline: bool) -> SaveEvidence:
    """Return what `attempt` has saved. An inline function's native code may have saved a model unseen."""
    save_counts = attempt.tracker.list_save_counts()
    return SaveEvidence(None if is_inline and not save_counts else save_counts)


def _create_trial_directory(attempt: Attempt) -> None:
    """Only the owner can read the log, since a trial may print a secret from any source."""
    os.makedirs(attempt.job.directory, 0o700 if attempt.spec.has_inherited_secrets else 0o777, exist_ok=True)
    os.close(os.open(attempt.log_path, os.O_WRONLY | os.O_CREAT, 0o600))


def _settle_files(attempt: Attempt, outcome: JobOutcome) -> JobOutcome:
    """End the tracking of `attempt`, and return `outcome` with its inputs, or the outcome that replaces it."""
    failure = None
    if outcome.status == "failed":
        failure = TrialFailure(f"{outcome.error}\n{outcome.detail or ''}", not attempt.reporter.report_count)
    files = attempt.tracker.end_trial(failure, is_interrupted=outcome.status == "lost")
    if error := files.error:
        reason = f"hpo cannot keep a copy of {error.filename or 'a file that the trial writes'}: {error.strerror}"
        return JobOutcome(outcome.trial_id, "failed", error=reason, phase="setup")
    if files.is_void:
        return JobOutcome(outcome.trial_id, "lost", is_void=True)
    if files.undeclared_outputs and outcome.phase != "manifest":
        from hpo_cli.tracking.findings import describe_undeclared_outputs

        reason = describe_undeclared_outputs(files.undeclared_outputs, attempt.spec.outputs)
        return JobOutcome(outcome.trial_id, "failed", error=reason, phase="manifest", seconds=outcome.seconds)
    if outcome.status != "lost":
        outcome.inputs = files.inputs
    return outcome


def _complete_attempt(attempt: Attempt) -> JobOutcome:
    """Sync the checkpoint of `attempt` to disk, finalize its secondary metrics, and return its outcome."""
    job = attempt.job
    if job.save_dir and attempt.has_checkpoint:
        sync_tree(job.save_dir, parent_levels=2)
    for metric in attempt.secondary_metrics:
        attempt.final_metrics |= metric.compute_final_metrics()
    outcome = JobOutcome(job.trial_id, "completed", metrics=attempt.final_metrics)
    outcome.has_checkpoint = attempt.has_checkpoint
    outcome.parameter_evidence = attempt.parameter_evidence
    return outcome


def _handle_failure(attempt: Attempt, error: BaseException) -> JobOutcome:
    """Append the traceback of `error` to the log of `attempt`, and return the failed outcome."""
    reason, detail = describe_failure(error)
    if detail and (isinstance(error, UserCodeError) or not isinstance(error, TrialError)):
        # A write error is ignored: the outcome carries the same text, and the runner reports a full disk.
        with contextlib.suppress(OSError), open(attempt.log_path, "a", encoding="utf-8", errors="replace") as file:
            print(detail, file=file)
    return JobOutcome(
        attempt.job.trial_id,
        "failed",
        error=reason,
        detail=detail,
        phase="manifest" if isinstance(error, ManifestMismatchError) else attempt.phase,
        signal_number=error.signal_number if isinstance(error, TrialError) else None,
    )


@contextlib.contextmanager
def _set_trial_environment(attempt: Attempt, port_variables: dict[str, str]) -> Iterator[None]:
    """Change to the working directory of `attempt`, and set its environment variables until the block ends.

    `port_variables` override inherited values, which all trials would share, but not `trial.env`.
    """
    variables = port_variables | {f"HPO_{name.upper()}": str(value) for name, value in attempt.context.items()}
    if attempt.spec.kind == "command":
        variables["COLUMNS"] = TERMINAL_COLUMNS
    variables |= build_environment(attempt.job)
    previous_values = {name: os.environ[name] for name in variables if name in os.environ}
    os.chdir(attempt.spec.cwd)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous_values)
