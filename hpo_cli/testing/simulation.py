"""Drive the real runner and engines through a simulated backend, without processes, files or real time."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

from hpo_cli.backends.base import Backend
from hpo_cli.core.aggregation import ReportBatch
from hpo_cli.core.events import Event, RunLaunched, SourceTaskImported
from hpo_cli.core.history import History
from hpo_cli.core.trial import Trial, TrialSuggestion
from hpo_cli.engines.base import Engine
from hpo_cli.engines.factory import create_engines, resolve_engine_name, resolve_engine_options
from hpo_cli.manifest.schema import Manifest
from hpo_cli.running.jobs import build_spec
from hpo_cli.running.runner import Runner
from hpo_cli.running.signals import StopRequest
from hpo_cli.running.workspace_monitor import WorkspaceMonitor
from hpo_cli.store.journal import FORMAT_VERSION, JournalWriter
from hpo_cli.store.run_dir import Run, RunDirectory
from hpo_cli.tracking.records import InputReport
from hpo_cli.worker.job import Job, JobMessage, JobOutcome, JobProgress

type Report = float | dict[str, float]
"""The objective's value, or metric values by name."""
type ObjectiveFunction = Callable[[Trial], Report | list[Report]]
"""Returns a trial's only report, or a list with one report per step."""
type DurationFunction = Callable[[Trial], float]
"""Returns the simulated seconds that each report of a trial takes."""
type SourceTaskResults = list[tuple[dict[str, Any], float]]


class _ScheduledMessage(NamedTuple):
    """A heap entry. A job has at most one, so a comparison never reaches `message`."""

    time: float
    trial_id: int
    message: JobMessage


class SimulatedBackend(Backend):
    """A discrete-event simulation of `workers` workers, whose clock jumps to the next message."""

    def __init__(
        self,
        history: History,
        objective: ObjectiveFunction,
        workers: int,
        duration: DurationFunction,
        startup_seconds: float = 0.0,
    ) -> None:
        self.history = history
        self._objective = objective
        self._worker_count = workers
        self._duration = duration
        self._startup_seconds = startup_seconds
        self._free_workers = list(range(workers))  # A heap.
        self._worker_by_trial_id: dict[int, int] = {}
        self._time = 0.0
        self._message_heap: list[_ScheduledMessage] = []
        self._message_generators: dict[int, Iterator[tuple[float, JobMessage]]] = {}
        self._pruned_ids: set[int] = set()

    def get_time(self) -> float:
        return self._time

    def has_free_slot(self) -> bool:
        return len(self._message_generators) < self._worker_count

    def submit(self, job: Job) -> int:
        trial = self.history.trials_by_id[job.trial_id]
        self._message_generators[job.trial_id] = self._generate_messages(job, trial)
        self._schedule_next_message(job.trial_id)
        self._worker_by_trial_id[job.trial_id] = heapq.heappop(self._free_workers)
        return self._worker_by_trial_id[job.trial_id]

    def poll(self, timeout: float) -> list[JobMessage]:
        time, trial_id, message = heapq.heappop(self._message_heap)
        self._time = max(self._time, time)
        if isinstance(message, JobOutcome):
            self._release_worker(trial_id)
        elif not message.awaits_decision:
            self._schedule_next_message(trial_id)
        return [message]

    def send_decision(self, trial_id: int, should_continue: bool) -> None:
        if not should_continue:
            self._pruned_ids.add(trial_id)
        self._schedule_next_message(trial_id)

    def cancel(self, *trial_ids: int) -> None:
        # A sorted list is a valid heap.
        self._message_heap = sorted(entry for entry in self._message_heap if entry.trial_id not in trial_ids)
        for trial_id in trial_ids:
            if trial_id in self._message_generators:
                self._release_worker(trial_id)

    def close(self) -> None:
        pass

    def _release_worker(self, trial_id: int) -> None:
        del self._message_generators[trial_id]
        heapq.heappush(self._free_workers, self._worker_by_trial_id.pop(trial_id))

    def _schedule_next_message(self, trial_id: int) -> None:
        delay, message = next(self._message_generators[trial_id])
        heapq.heappush(self._message_heap, _ScheduledMessage(self.get_time() + delay, trial_id, message))

    def _generate_messages(self, job: Job, trial: Trial) -> Iterator[tuple[float, JobMessage]]:
        """Yield each message of `job` with its delay in seconds. Reports are sent at rungs and at the end."""
        metric = job.spec.objective.metric or "value"
        if trial.role in ("test", "probe"):
            # The trial id as the value makes probe results differ, so the mutation check passes.
            yield 0, JobOutcome(job.trial_id, "completed", [ReportBatch([metric], [(1, 0, job.trial_id)])])
            return

        result = self._objective(trial)
        step_seconds = self._duration(trial)
        raw_reports = result if isinstance(result, list) else [result]
        reports = [report if isinstance(report, dict) else {metric: report} for report in raw_reports]
        metric_names = tuple(reports[0])
        startup_seconds = self._startup_seconds
        rows = [
            (step, startup_seconds + step * step_seconds, *report.values()) for step, report in enumerate(reports, 1)
        ]
        if startup_seconds:
            yield startup_seconds, JobProgress(job.trial_id)

        sent_count = 0
        for step in sorted({max(1, rung) for rung in job.rungs if rung <= len(rows)}):
            batch = ReportBatch(metric_names, list(rows[sent_count:step]))
            yield (step - sent_count) * step_seconds, JobProgress(job.trial_id, [batch], awaits_decision=True)
            sent_count = step
            if job.trial_id in self._pruned_ids:
                yield 0, JobOutcome(job.trial_id, "stopped", steps=step, seconds=startup_seconds + step * step_seconds)
                return

        unsent_rows = rows[sent_count:]
        training_seconds = len(rows) * step_seconds
        outcome = JobOutcome(
            job.trial_id,
            "completed",
            [ReportBatch(metric_names, list(unsent_rows))] if unsent_rows else [],
            steps=(job.steps or 0) if job.spec.resumable else len(rows),
            seconds=startup_seconds + training_seconds,
            has_checkpoint=job.spec.resumable and job.save_dir is not None,
        )
        yield training_seconds - sent_count * step_seconds, outcome


class _NullRunDirectory(RunDirectory):
    """A run directory that performs no I/O, and reports every checkpoint as present."""

    def has_checkpoint(self, trial_number: int) -> bool:
        return True

    def remove_checkpoints(self, trial_numbers: Iterable[int]) -> None:
        pass

    def remove_probe_checkpoint(self, probe: TrialSuggestion) -> None:
        pass

    def archive_previous_attempt(self, trial: Trial, saves_checkpoints: bool) -> None:
        pass

    def check_disk_space(self, error_text: str = "") -> None:
        pass


class _NullWorkspaceMonitor(WorkspaceMonitor):
    """Detects no change to the project's files."""

    def __init__(self) -> None:
        pass

    def record_start(self, trial: Trial) -> None:
        pass

    def record_end(self, trial: Trial, inputs: InputReport) -> tuple[list[Event], int]:
        return [], 0

    def poll_changes(self, force: bool = False) -> list[Event]:
        return []

    def poll_findings(self) -> list[Event]:
        return []

    def finalize(self) -> list[Event]:
        return []


class _NullJournalWriter:
    """A stub for `JournalWriter` that discards events."""

    has_unsynced_writes = False

    def append(self, events: Iterable[Event]) -> None:
        pass

    def sync(self) -> None:
        pass


class _RebuildingEngineProxy:
    """A proxy for the engine of one phase, which rebuilds it from the history on every attribute access."""

    def __init__(self, run: Run, phase_index: int) -> None:
        self._run = run
        self._phase_index = phase_index

    def __getattr__(self, name: str) -> Any:
        engines = create_engines(self._run.manifest, self._run.history)
        return getattr(engines[self._phase_index], name)


def simulate(
    manifest: Manifest,
    objective: ObjectiveFunction,
    workers: int = 1,
    duration: DurationFunction = lambda trial: 1.0,
    rebuild: bool = False,
    history: History | None = None,
    imported: Mapping[str, SourceTaskResults] | None = None,
    startup_seconds: float = 0.0,
) -> Run:
    """Run `manifest` to its end on a simulated backend, and return the run.

    Args:
        objective: Computes a trial's reports.
        workers: The number of concurrent trials.
        duration: Computes the simulated seconds per report.
        rebuild: Rebuild the engines for every decision, to check that no decision depends on cached state.
        history: The history of a run to continue. It is modified in place.
        imported: Warm-start configurations and losses, by the name of their source task.
        startup_seconds: The simulated seconds before each trial's first step.
    """
    history = history or History(manifest.objectives)
    engine_name = "pbt" if manifest.is_pbt else resolve_engine_name(manifest)
    launch_event = RunLaunched(
        FORMAT_VERSION,
        manifest.to_dict(),
        engine_name,
        resolve_engine_options(engine_name, manifest),
        manifest_location={"file": None},
        workers=workers,
    )
    history.apply(launch_event)
    for source_task, results in (imported or {}).items():
        history.apply(SourceTaskImported(source_task, results))

    run = Run(_NullRunDirectory("run"), manifest, history)
    engines = create_engines(manifest, history)
    if rebuild:
        engines = [cast(Engine, _RebuildingEngineProxy(run, index)) for index in range(len(engines))]
    runner = Runner(
        run,
        cast(JournalWriter, _NullJournalWriter()),
        SimulatedBackend(history, objective, workers, duration, startup_seconds),
        build_spec(manifest, Path()),
        StopRequest(),
        lambda trial, now: None,
        _NullWorkspaceMonitor(),
    )
    runner.run_phases(engines)
    return run
