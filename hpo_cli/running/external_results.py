"""Converts a result that is told to a `Study` to its event, by the rules for a function's return value."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hpo_cli.core.errors import UsageError
from hpo_cli.core.events import TrialEnded, TrialStarted, TrialSuggested
from hpo_cli.core.history import History
from hpo_cli.core.trial import Trial
from hpo_cli.manifest.schema import Manifest
from hpo_cli.running.jobs import build_end_event, build_report_events, build_spec
from hpo_cli.worker.errors import TrialError
from hpo_cli.worker.job import Job, JobOutcome, JobSpec
from hpo_cli.worker.objective_expression import ObjectiveExpression
from hpo_cli.worker.reporter import Reporter

_DEFAULT_ERROR = "it was told no result"


def build_told_event(manifest: Manifest, trial: Trial, report: Any, error: str | None, now: float) -> TrialEnded:
    """Return the event that ends `trial` at time `now` with `report`, or as failed with `error` if that is None.

    Raises:
        UsageError: `report` lacks a metric that the manifest needs. The caller can correct that.
    """
    assert trial.start_time is not None
    outcome = JobOutcome(0, "failed", seconds=now - trial.start_time, error=error or _DEFAULT_ERROR, phase="run")
    if report is not None:
        spec = build_spec(manifest, Path())
        reporter = Reporter(spec)
        try:
            reporter.add_report(_evaluate_expressions(spec, trial, report), step=1)
        except TrialError as trial_error:
            raise UsageError(f"trial {trial.number} is still pending: {trial_error}") from None
        outcome = JobOutcome(0, "completed", reporter.pop_unsent_reports(), steps=1, seconds=outcome.seconds)

    # A history of this trial alone, so that a rejected report leaves no trace in the run's.
    history = History(manifest.objectives)
    history.apply(TrialSuggested(0, trial.params, trial.seed, trial_id=0))
    history.apply(TrialStarted(0, 0, trial.start_time))
    for report_event in build_report_events(outcome):
        history.apply(report_event)
    event = build_end_event(history, outcome, now, manifest.secrets, manifest.training.cost_metric)
    if event.phase == "manifest":
        raise UsageError(f"trial {trial.number} is still pending: {event.error}")
    return replace(event, trial_id=trial.id)


def _evaluate_expressions(spec: JobSpec, trial: Trial, report: Any) -> Any:
    """Return `report` with the value of each objective's `expr`."""
    for objective in (spec.objective, *spec.secondary_objectives):
        if objective.expr and isinstance(report, Mapping):
            job = Job(trial.id, spec, trial.params, trial.seed, "")
            report = ObjectiveExpression(objective.expr, job).extend_report(report)
    return report
