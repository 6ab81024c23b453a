"""A run's entire state, reconstructed by applying its events in order."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hpo_cli.core import events
from hpo_cli.core.aggregation import MetricAggregator
from hpo_cli.core.gpu_usage import GpuUsage
from hpo_cli.core.objectives import Objectives
from hpo_cli.core.pareto_front import ParetoFront
from hpo_cli.core.report_timing import ReportTiming
from hpo_cli.core.trial import Trial, TrialRole, TrialState
from hpo_cli.core.worker_timeline import WorkerTimeline


class History:
    """The trials and totals of a run. Only `apply` modifies them.

    Times are seconds on the run's clock, which advances only while a runner is alive.
    """

    def __init__(self, objectives: Objectives) -> None:
        self.objectives = objectives
        self.event_count = 0
        self.time = 0.0

        self.trials_by_id: list[Trial] = []
        """Every trial, including auxiliary and replaced ones."""
        self.trials: list[Trial] = []
        """The latest search trial for each trial number."""
        self.auxiliary_trials: dict[tuple[TrialRole, int, int], Trial] = {}
        """The latest trial of any other role, by `Trial.key`."""
        self.unfinished_trials: dict[int, Trial] = {}
        """The queued and running trials, by id."""
        self._replacement_by_id: dict[int, int] = {}
        """For the id of each search trial that a rerun or a further repeat has replaced, the id of that trial."""
        self.aggregators: dict[int, MetricAggregator] = {}
        """The aggregator of each running attempt, by trial id."""
        self.change_log: list[int] = []
        """The number of each search trial as it ends or is replaced. Engines keep a cursor into it."""

        self.incumbent: Trial | None = None
        """The first eligible trial by `Objectives.get_sort_key`."""
        self.lowest_loss_trial: Trial | None = None
        """The same as `incumbent`, except under PBT, where it can belong to an earlier generation."""
        self._pareto_front: ParetoFront | None = None
        """Computed on first use, and then updated incrementally."""

        self.monitor: str | None = None
        """The metric on which the script stops itself or selects its best model, if it is known to."""

        self.spent_steps = 0
        """The total steps of the finished `trials`."""
        self.spent_cost = 0.0
        self.retried_seconds = 0.0
        self.worker_timeline = WorkerTimeline()

        self.launches: list[events.RunLaunched] = []
        self.end_event: events.RunEnded | None = None
        """How the latest launch ended, or None if its runner is alive or was killed."""
        self.failure_abort_count = 0
        """The number of launches that were aborted because trials failed."""
        self.warnings: list[str] = []
        """The warnings of the latest launch."""
        self.gpu_usage: list[GpuUsage] = []
        """The latest measurement of each GPU that has run trials."""

        self.source_versions: list[dict[str, str]] = [{}]
        """Each set of source files that a trial read, as digests by path from the manifest's directory."""
        self.source_digests: dict[str, str] = {}
        """The latest digest of each source file."""
        self.edit_log: list[str] = []
        """The path of each source file as it is edited."""
        self.source_task_results: dict[str, list[tuple[dict[str, Any], float]]] = {}
        """The imported (params, value) pairs of each warm-start source task."""

        self.requests: dict[str, events.ControlRequest] = {}
        self.enqueued_configs: dict[str, events.ControlRequest] = {}
        """The accepted `hpo add` requests that have no trial yet, by name."""
        self.added_trial_count = 0
        """The number of trials that `hpo add` has added to the search."""

    def get_pareto_front(self) -> list[Trial]:
        """Return the non-dominated eligible trials, sorted by their losses."""
        members = self.get_pareto_front_by_number().values()
        return sorted(members, key=lambda trial: (trial.losses, trial.number))

    def get_pareto_front_by_number(self) -> Mapping[int, Trial]:
        """Return the Pareto front by trial number, in constant time once it is cached."""
        if self._pareto_front is None:
            self._pareto_front = ParetoFront(self.objectives, self.trials)
        return self._pareto_front.members

    def get_latest_results(self, trial: Trial) -> tuple[list[float], dict[str, float]]:
        """Return the objective values and the metrics of `trial`, which are intermediate until it ends."""
        if trial.is_finished:
            return list(trial.values), trial.metrics
        aggregator = self.aggregators.get(trial.id)
        metrics = aggregator.metrics if aggregator else {}
        secondary_values = [metrics.get(str(objective.metric), math.nan) for objective in self.objectives.all[1:]]
        return [trial.value, *secondary_values], metrics

    def get_top_trials(self, count: int) -> list[Trial]:
        """Return the best `count` eligible trials, best first."""
        return self.objectives.select_top_trials(self.trials, count)

    def get_auxiliary_trial(self, role: TrialRole, trial_number: int, repeat: int = 0) -> Trial | None:
        return self.auxiliary_trials.get((role, trial_number, repeat))

    def get_pending_trials(self) -> list[Trial]:
        """Return the unfinished search trials."""
        return [trial for trial in self.unfinished_trials.values() if trial.role == "search"]

    def can_resume(self, trial: Trial) -> bool:
        """Return whether the latest attempt of `trial` was interrupted, and no input has been edited since it began."""
        return trial.resumable_edit_count == len(self.edit_log)

    def get_parent(self, trial: Trial) -> Trial | None:
        """Return the trial whose checkpoint `trial` starts from, or None if it starts from scratch.

        A rerun or a further repeat replaces its predecessor's checkpoint, so it inherits the unfinished children.
        """
        parent_id = trial.parent_id
        if parent_id is None:
            return None
        while not trial.is_finished and parent_id in self._replacement_by_id:
            parent_id = self._replacement_by_id[parent_id]
        return self.trials_by_id[parent_id]

    def get_parent_number(self, trial: Trial) -> int | None:
        parent = self.get_parent(trial)
        return parent.number if parent else None

    def get_lineage(self, trial: Trial) -> list[Trial]:
        """Return the chain of checkpoint parents that ends with `trial`, oldest first."""
        lineage = [trial]
        while parent := self.get_parent(lineage[-1]):
            lineage.append(parent)
        return lineage[::-1]

    def iter_changed_trials(self, cursor: int) -> Iterator[Trial]:
        """Iterate over the trials in `change_log` from index `cursor`."""
        return (self.trials[trial_number] for trial_number in self.change_log[cursor:])

    def apply(self, event: events.Event) -> None:
        """Apply `event`. Raises LookupError, TypeError or ValueError if it contradicts earlier events."""
        self.event_count += 1
        match event:
            case events.TrialSuggested():
                self._add_trial(event)
            case events.TrialStarted():
                trial = self._reset_attempt(event.trial_id)
                trial.worker = event.worker
                trial.start_time = event.time
                trial.resumable_edit_count = len(self.edit_log)
                trial.is_cold_start = self.worker_timeline.record_start(
                    event.worker, event.time, event.dispatch_seconds
                )
                self.time = max(self.time, event.time)
                self.aggregators[trial.id] = self.objectives.create_aggregator()
            case events.MetricsReported():
                trial = self._get_unfinished_trial(event.trial_id)
                aggregator = self.aggregators[event.trial_id]
                aggregator.add_reports(event)
                trial.timing.add_reports(event)
                trial.curve = aggregator.curve
                trial.steps = aggregator.curve[-1][0]
                trial.value = aggregator.value
            case events.TrialEnded():
                self._finish_trial(event)
            case events.TrialsRevalued():
                self._revalue_trials(event)
            case events.TrialRetried():
                self._retry_trial(event)
            case events.RunLaunched():
                self._apply_launch(event)
            case events.SourceTaskImported():
                self.source_task_results[event.source_task] = event.results
            case events.SourceVersionAdded():
                self.source_versions.append(event.source_digests)
                self.source_digests = event.source_digests | self.source_digests
            case events.SourcesEdited():
                self.source_digests |= event.source_digests
                self.edit_log.extend(event.source_digests)
                for trial in self.trials_by_id:
                    trial.is_outdated = trial.is_finished and self._is_outdated(trial)
                self._rebuild_ranking()
            case events.ControlRequest():
                self.requests[event.name] = event
                if event.action == "add" and not event.rejection_reason:
                    self.enqueued_configs[event.name] = event
                else:
                    self.enqueued_configs.pop(event.name, None)
            case events.WarningLogged():
                self.warnings.append(event.text)
            case events.RunEnded():
                self.end_event = event
                self.time = max(self.time, event.time)
                if event.status == "failed" and event.rerun_ids:
                    self.failure_abort_count += 1
            case events.GpuUsageMeasured():
                self.gpu_usage = [GpuUsage(**fields) for fields in event.gpus]
                self.time = max(self.time, event.time)
            case events.Heartbeat():
                self.time = max(self.time, event.time)
            case events.HistoryPatch():
                event.modify_history(self)

    def _apply_launch(self, event: events.RunLaunched) -> None:
        """Adopt the manifest of `event`, and discard the attempts that the previous launch left running."""
        self.launches.append(event)
        if event.workers:  # A `Study` has none, and its attempts go on elsewhere.
            self._discard_running_attempts(event.workers)
        previous_constraints = [constraint.text for constraint in self.objectives.outcome_constraints]
        self.objectives = Objectives.from_manifest(event.manifest)
        # After a failed launch the manifest may define another trial. `edit_log` covers only finished trials' inputs.
        has_failed = self.end_event and self.end_event.status == "failed"
        if has_failed or any(launch.source_digests != event.source_digests for launch in self.launches[-2:]):
            for trial in self.unfinished_trials.values():
                trial.resumable_edit_count = None
        self.end_event = None
        self.warnings = []
        if previous_constraints != [constraint.text for constraint in self.objectives.outcome_constraints]:
            for trial in self.trials_by_id:
                if trial.state is not TrialState.CANCELLED:
                    trial.violation = self.objectives.compute_violation(trial)
            self._rebuild_ranking()

    def _discard_running_attempts(self, new_worker_count: int) -> None:
        self.worker_timeline.record_launch(new_worker_count, self.time)
        for trial_id in self.unfinished_trials:
            self._reset_attempt(trial_id)

    def _is_outdated(self, trial: Trial) -> bool:
        """Return whether any repeat of `trial` read a source file that has changed since."""
        return not all(
            self.source_versions[repeat.source_version_id].items() <= self.source_digests.items()
            for repeat in trial.get_repeats()
        )

    def _rebuild_ranking(self) -> None:
        self._pareto_front = None
        self._select_incumbent(self.trials)

    def _select_incumbent(self, trials: Iterable[Trial | None]) -> None:
        """Set `incumbent` and `lowest_loss_trial` to the best of `trials`."""
        eligible_trials = [trial for trial in trials if trial and self.objectives.is_eligible(trial)]
        self.incumbent = min(eligible_trials, key=self.objectives.get_sort_key, default=None)
        self.lowest_loss_trial = min(eligible_trials, key=lambda trial: (trial.loss, trial.number), default=None)

    @property
    def _unknown_violation(self) -> float:
        """The violation of a trial that has no result."""
        return math.inf if self.objectives.outcome_constraints else 0.0

    def _add_trial(self, event: events.TrialSuggested) -> None:
        trial = Trial(**event.get_suggestion_fields(), id=event.trial_id, violation=self._unknown_violation)
        if trial.id != len(self.trials_by_id) or trial.number > len(self.trials):
            raise ValueError(f"trial {trial.name} is out of order")
        if trial.parent_id is not None and not 0 <= trial.parent_id < trial.id:
            raise ValueError(f"trial {trial.name} has an unknown parent")
        trial.is_valued_at_best = self.monitor is not None
        self.trials_by_id.append(trial)
        self.unfinished_trials[trial.id] = trial
        if event.request_name:
            del self.enqueued_configs[event.request_name]
        if trial.role != "search":
            self.auxiliary_trials[trial.key] = trial
        elif trial.number == len(self.trials):
            self.trials.append(trial)
            if trial.origin == "added":
                self.added_trial_count += 1
        else:
            self._replace_trial(trial)

    def _replace_trial(self, trial: Trial) -> None:
        """Make `trial`, which continues, repeats or reruns the latest trial with its number, the latest."""
        predecessor = self.trials[trial.number]
        self.trials[trial.number] = trial
        if trial.parent_id == predecessor.id:  # A continuation builds on its predecessor's steps and checkpoint.
            trial.previous_repeat = predecessor.previous_repeat
            trial.replaced_trial = predecessor.replaced_trial
        elif trial.repeat:
            self._replacement_by_id[predecessor.id] = trial.id
            trial.previous_repeat = predecessor
            trial.replaced_trial = predecessor.replaced_trial
        else:
            self._replacement_by_id[predecessor.id] = trial.id
            trial.replaced_trial = predecessor
            self.spent_steps -= sum(repeat.steps for repeat in predecessor.get_repeats())
            self.spent_cost -= sum(repeat.cost for repeat in predecessor.get_repeats())
        self.change_log.append(trial.number)
        was_on_front = self._pareto_front is not None and trial.number in self._pareto_front.members
        if was_on_front or predecessor in (self.incumbent, self.lowest_loss_trial):
            self._rebuild_ranking()

    def _get_unfinished_trial(self, trial_id: int) -> Trial:
        if trial_id not in self.unfinished_trials:
            raise ValueError(f"trial {trial_id} is not running")
        return self.unfinished_trials[trial_id]

    def _reset_attempt(self, trial_id: int) -> Trial:
        """Discard the progress of the trial with `trial_id`, and return that trial."""
        trial = self._get_unfinished_trial(trial_id)
        trial.value = math.nan
        trial.steps = 0
        trial.curve = []
        trial.timing = ReportTiming()
        trial.worker = None
        trial.start_time = None
        self.aggregators.pop(trial_id, None)
        return trial

    def _retry_trial(self, event: events.TrialRetried) -> None:
        trial = self._get_unfinished_trial(event.trial_id)
        if trial.worker is not None and trial.start_time is not None:
            self.worker_timeline.record_discard(trial.worker, max(self.time, trial.start_time + event.seconds))
        self._reset_attempt(trial.id)
        if not event.can_resume:
            trial.resumable_edit_count = None
        if event.error is not None:
            trial.retry_count += 1
        self.retried_seconds += event.seconds

    def _finish_trial(self, event: events.TrialEnded) -> None:
        trial = self._get_unfinished_trial(event.trial_id)
        if trial.worker is not None:
            self.worker_timeline.record_end(trial.worker, event.time)
        if parent := self.get_parent(trial):
            trial.parent_id = parent.id
        self._store_result(trial, event)
        self.time = max(self.time, event.time)
        del self.unfinished_trials[trial.id]
        self.aggregators.pop(trial.id, None)
        if trial.role != "search":
            return
        self.spent_steps += trial.steps
        self.spent_cost += trial.cost
        self.change_log.append(trial.number)
        incumbent = self.incumbent
        cannot_improve = incumbent and trial.loss > incumbent.loss and trial.end_step <= incumbent.end_step
        if not cannot_improve:
            self._select_incumbent([incumbent, self.lowest_loss_trial, trial])
        if self._pareto_front is not None:
            self._pareto_front.add_trial(trial)

    def _revalue_trials(self, event: events.TrialsRevalued) -> None:
        self.monitor = event.monitor
        for trial_id, values, metrics, value_note in event.results:
            trial = self.trials_by_id[trial_id]
            self._store_values(trial, values, metrics)
            trial.value_note = value_note
            trial.loss = trial.losses[0]
            trial.violation = self.objectives.compute_violation(trial)
        for trial in self.trials_by_id:
            trial.is_valued_at_best = event.monitor is not None
        self.change_log += [trial.number for trial in self.trials if trial.is_finished]
        self._rebuild_ranking()

    def _store_values(self, trial: Trial, values: Iterable[float], metrics: Mapping[str, float]) -> None:
        padded_values = [float(value) for value in values]
        padded_values += [math.nan] * (len(self.objectives.all) - len(padded_values))
        trial.values = padded_values
        trial.value = padded_values[0]
        trial.losses = self.objectives.to_losses(padded_values)
        trial.metrics = {name: float(value) for name, value in metrics.items()}

    def _store_result(self, trial: Trial, event: events.TrialEnded) -> None:
        """Copy the result in `event` to `trial`, and derive its losses and its constraint violation."""
        trial.state = event.state
        self._store_values(trial, event.values, event.metrics)
        trial.value_note = event.value_note
        trial.keeps_best = event.keeps_best
        trial.candidates = event.candidates
        trial.steps = event.steps
        trial.seconds = event.seconds
        trial.end_time = event.time
        trial.has_checkpoint = event.has_checkpoint
        trial.parameter_evidence = event.parameter_evidence
        trial.error = event.error
        trial.detail = event.detail
        trial.phase = event.phase
        trial.source_version_id = event.source_version_id
        trial.is_outdated = self._is_outdated(trial)
        trial.cost = event.seconds if event.cost is None else event.cost
        trial.violation = self.objectives.compute_violation(trial)
        if trial.state is TrialState.CANCELLED:
            trial.losses = [math.inf] * len(trial.losses)
            trial.violation = self._unknown_violation
        elif trial.state is not TrialState.FAILED:
            trial.loss = trial.losses[0]
            trial.curve = trial.curve or [(trial.steps, trial.value)]
