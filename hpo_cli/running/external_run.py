"""A run without a runner, whose trials are launched elsewhere. It is the core of `hpo_cli.Study`.

Any number of processes may have it open. Each operation locks the journal, applies what the others have appended,
appends its own events, and syncs them.
"""

import itertools
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from hpo_cli.backends.slots import SlotAllocation
from hpo_cli.core.budget import StopReason
from hpo_cli.core.errors import UsageError
from hpo_cli.core.events import ControlRequest, Event, Heartbeat, RunEnded, RunLaunched, TrialStarted, TrialSuggested
from hpo_cli.core.trial import Trial, TrialSuggestion
from hpo_cli.engines.base import Engine
from hpo_cli.engines.factory import create_search_engine
from hpo_cli.engines.phases import run_phase_sequence
from hpo_cli.manifest.loading import LoadedManifest
from hpo_cli.manifest.schema import Manifest
from hpo_cli.running.control_requests import ControlRequestHandler
from hpo_cli.running.external_results import build_told_event
from hpo_cli.running.launch import read_source_tasks, record_launch
from hpo_cli.running.recording import record_events
from hpo_cli.running.resume import resolve_resumed_manifest
from hpo_cli.store.follower import HistoryFollower
from hpo_cli.store.journal import JournalWriter
from hpo_cli.store.run_dir import Run, RunDirectory

_NO_WORKERS = SlotAllocation(worker_count=0, thread_count=1)

type _EngineResponse = Sequence[TrialSuggestion] | StopReason


def open_external_run(loaded: LoadedManifest, run_directory: RunDirectory | None) -> ExternalRun:
    """Create a run of `loaded`, or open the one in `run_directory`, which then adopts any allowed change."""
    import_events = read_source_tasks(loaded, run_directory)
    run_directory = run_directory or RunDirectory.create_numbered(loaded.manifest.name)
    saved_run = read_external_run(run_directory) if run_directory.is_run() else None
    if saved_run and not import_events and _has_manifest(saved_run, loaded):
        return ExternalRun(saved_run)
    run_directory.prepare_directory()
    with closing(run_directory.wait_for_journal()) as journal:
        run = read_external_run(run_directory) if run_directory.is_run() else None  # It may have changed meanwhile.
        if run is None or not _has_manifest(run, loaded):
            run, _ = record_launch(loaded, run_directory, journal, _NO_WORKERS)
        record_events(journal, run.history, import_events)
    return ExternalRun(run)


def _has_manifest(run: Run, loaded: LoadedManifest) -> bool:
    return resolve_resumed_manifest(run, loaded).model_dump() == run.manifest.model_dump()


def read_external_run(run_directory: RunDirectory) -> Run:
    """Return the run in `run_directory`, or raise UsageError if hpo launches its trials."""
    run = run_directory.read_run()
    if not run.manifest.trial.is_external:
        path = run_directory.display_path
        raise UsageError(
            f"{path} launches its own trials, so it cannot be a Study; choose another run_dir, "
            f"and learn from this one with `warm_start: [{path}]`"
        )
    return run


class ExternalRun:
    """Hands out the trials of `run`, and records their results. Its clock is the wall clock since the first launch."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._follower: HistoryFollower | None = HistoryFollower(run)
        """None if an interrupted operation may have left the history inconsistent."""
        self._header_identity = self._read_header_identity()
        self._start_timestamp = datetime.fromisoformat(run.history.launches[0].date).timestamp()
        self._end_event_at_open = run.history.end_event
        self._engine: Engine | None = None
        self._unused_response: tuple[int, _EngineResponse] | None = None
        """The engine's latest response if it has not been recorded, with the event count at which it was made."""

    def start_trial(self) -> Trial | None:
        """Record the start of the next trial and return it, or return None if there will be no more.

        After `hpo stop`, only an object that was opened later continues the run.
        """
        with self._open_journal() as journal:
            history = self.run.history
            end_event = history.end_event
            if end_event and end_event.status == "interrupted" and end_event != self._end_event_at_open:
                return None
            events: list[Event] = []
            trial_id = next((trial.id for trial in history.get_pending_trials() if trial.start_time is None), None)
            if trial_id is None:
                response = self._get_engine_response(journal)
                if isinstance(response, StopReason):
                    self._end_if_complete(journal)
                    return None
                assert response, "the engine of a study never waits for a result"
                self._unused_response = None
                trial_id = len(history.trials_by_id)
                for new_id, suggestion in enumerate(response, trial_id):
                    events.append(TrialSuggested(**suggestion.get_suggestion_fields(), trial_id=new_id))
            if end_event:
                events.insert(0, replace(history.launches[-1], date=datetime.now(UTC).isoformat()))
            busy_workers = {trial.worker for trial in history.unfinished_trials.values()}
            worker = next(index for index in itertools.count() if index not in busy_workers)
            record_events(journal, history, [*events, TrialStarted(trial_id, worker, self._get_run_time())])
            return history.trials_by_id[trial_id]

    def end_trial(self, trial_number: int, report: Any, error: str | None) -> None:
        """Record `report` as the result of trial `trial_number`, or a failure with `error` if it is None."""
        with self._open_journal() as journal:
            history = self.run.history
            trial = history.trials[trial_number] if 0 <= trial_number < len(history.trials) else None
            if trial and trial.is_finished:
                raise UsageError(f"trial {trial_number} has ended already, with the status {trial.status}")
            if trial is None or trial.start_time is None:
                raise UsageError(f"trial {trial_number} has not been asked for; Study.pending lists those that have")
            end_event = build_told_event(self.run.manifest, trial, report, error, self._get_run_time())
            record_events(journal, history, [end_event])
            self._end_if_complete(journal)

    @contextmanager
    def read_current_run(self) -> Iterator[Run]:
        """Yield the up-to-date run, which no other thread or process modifies during the block."""
        with self._open_journal():
            yield self.run

    def apply_requests(self) -> None:
        """Apply the queued requests of `hpo stop` and `hpo add`, as every other operation does first."""
        with self._open_journal() as journal:
            if self.run.history.end_event is None:
                self._end_if_complete(journal)

    @contextmanager
    def _open_journal(self) -> Iterator[JournalWriter]:
        """Lock the journal for the block, with the history up to date and the control requests applied."""
        if self._read_header_identity() != self._header_identity:
            raise UsageError(f"{self.run.directory.display_path} was deleted or replaced; create the Study again")
        with closing(self.run.directory.wait_for_journal()) as journal:
            try:
                self._read_new_events()
                self._record_requests(journal)
                yield journal
                journal.sync()
            except UsageError:
                raise
            except BaseException:
                self._follower = None
                raise

    def _read_new_events(self) -> None:
        if self._follower is None:
            self.run = self.run.directory.read_run()
            self._follower = HistoryFollower(self.run)
            self._engine = None
        for event in self._follower.read_new_events():
            if isinstance(event, RunLaunched):
                self.run = replace(self.run, manifest=Manifest.model_validate(event.manifest))
                self._engine = None

    def _record_requests(self, journal: JournalWriter) -> None:
        history = self.run.history
        for event in ControlRequestHandler(self.run, journal).poll_events(self._get_run_time()):
            record_events(journal, history, [event])
            if isinstance(event, ControlRequest) and event.action == "stop" and not event.rejection_reason:
                record_events(journal, history, [RunEnded("interrupted", "stopped by hpo stop", self._get_run_time())])

    def _get_engine_response(self, journal: JournalWriter) -> _EngineResponse:
        """Return the next suggestions, or why there are none. They are computed once for each state of the journal."""
        history = self.run.history
        budget = self.run.manifest.budget
        best_trial = history.lowest_loss_trial
        now = self._get_run_time()
        if reason := (best_trial and budget.check_target(best_trial.loss)) or budget.check_time(now):
            return reason
        if budget.max_time:  # The engine plans by the time that is left.
            record_events(journal, history, [Heartbeat(now)])
        if self._unused_response:
            event_count, response = self._unused_response
            if event_count == history.event_count:
                return response
            self._engine = None  # An engine expects each of its suggestions to be recorded.
        response = self._get_engine().suggest()
        self._unused_response = (history.event_count, response)
        return response

    def _get_engine(self) -> Engine:
        self._engine = self._engine or create_search_engine(self.run.manifest, self.run.history)
        return self._engine

    def _end_if_complete(self, journal: JournalWriter) -> None:
        """Record the end of the run if no trial is unfinished, and there will be no more."""
        history = self.run.history
        if history.unfinished_trials or (history.end_event and history.end_event.status != "interrupted"):
            return
        response = self._get_engine_response(journal)
        if isinstance(response, StopReason):
            reason = run_phase_sequence([self._get_engine()], history, lambda engine: response)
            end_event = RunEnded("failed" if reason.failed else "finished", reason.message, self._get_run_time())
            record_events(journal, history, [end_event])

    def _read_header_identity(self) -> tuple[int, int] | None:
        try:
            status = os.stat(self.run.directory.header_path)
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns

    def _get_run_time(self) -> float:
        """Return the seconds since the first launch. They never decrease, even if the machines' clocks differ."""
        return round(max(self.run.history.time, time.time() - self._start_timestamp), 6)
