"""The mutable state of one running job."""

import contextlib
import os
import time
import zlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from hpo_cli.core.final_model import FinalModel
from hpo_cli.core.trial import FailurePhase, ParameterEvidence
from hpo_cli.runtime.reports import to_scalar
from hpo_cli.tracking.tracker import FileTracker
from hpo_cli.worker.job import LOG_NAME, Job
from hpo_cli.worker.report_store import ReportStore
from hpo_cli.worker.reporter import Reporter
from hpo_cli.worker.secondary_metric import SecondaryMetric
from hpo_cli.worker.template import build_context, fill_constants

if TYPE_CHECKING:
    from hpo_cli.worker.objective_expression import ObjectiveExpression


class Attempt:
    """One execution of `job`. An adapter updates it, and `JobRunner` builds the outcome from it."""

    def __init__(self, job: Job, tracker: FileTracker) -> None:
        self.job = job
        self.spec = job.spec
        self.context = build_context(job)
        self.log_path = os.path.join(job.directory, LOG_NAME)
        self.reporter = Reporter(job.spec, _open_report_store(job, 0, job.spec.step_metric))
        self.secondary_metrics = [
            SecondaryMetric(job.spec, objective, _open_report_store(job, zlib.crc32(str(objective.metric).encode())))
            for objective in job.spec.secondary_objectives
        ]
        self.final_metrics: dict[str, float] = {}
        """Metrics that belong to the whole trial and not to one report."""
        self.final_model: FinalModel | None = None
        self.tracker = tracker
        self._excluded_wait_seconds = 0.0
        self.matched_line: str | None = None
        self.phase: FailurePhase = "setup"
        """The phase that a failure would be attributed to."""
        self.has_checkpoint = False
        self.parameter_evidence: dict[str, ParameterEvidence] | None = None
        self.startup_seconds: float | None = None
        """None until the user's script, function or trainer begins."""
        self.is_holding_reports = False
        self.is_cancelled = False

    def end_startup(self) -> None:
        """Start to count the trial's duration."""
        self.exclude_wait_time()
        self.startup_seconds = self.reporter.elapsed_seconds
        self.reporter.start_time = time.perf_counter()

    @contextlib.contextmanager
    def hold_reports(self) -> Iterator[None]:
        """Send no reports during the block, so that the trial cannot be pruned in it."""
        self.is_holding_reports = True
        try:
            yield
        finally:
            self.is_holding_reports = False

    def exclude_wait_time(self) -> bool:
        """Take the time spent waiting for other trials' files out of the duration. Return whether it has grown."""
        new_wait_seconds = self.tracker.wait_seconds - self._excluded_wait_seconds
        if new_wait_seconds <= 0:
            return False
        self._excluded_wait_seconds += new_wait_seconds
        self.reporter.start_time += new_wait_seconds
        return True

    def copy_params(self) -> dict[str, Any]:
        """Return the searched parameters and the constants, as a deep copy that user code may modify."""
        return {**fill_constants(self.job.params, {}), **fill_constants(self.spec.args, self.context)}

    def add_report(self, report: Any, step: int | None = None) -> None:
        """Record `report`, which a Python trial returned or yielded, at `step` or else at the next step.

        Without `step`, a report that holds only secondary metrics does not count as a step.
        """
        report = self.evaluate_expressions(report)
        has_secondary_metric = False
        for metric in self.secondary_metrics:
            if isinstance(report, Mapping) and to_scalar(report.get(metric.name)) is not None:
                has_secondary_metric = True
                metric.reporter.add_report(report)
                metric.aggregate_reports()
        if not has_secondary_metric or step is not None or self.spec.objective.metric in report:
            self.reporter.add_report(report, step)

    def evaluate_expressions(self, report: Any) -> Any:
        """Return `report` with the value of each objective's `expr` whose operands it holds."""
        if isinstance(report, Mapping):
            for expression in self._expressions:
                report = expression.extend_report(report)
        return report

    @cached_property
    def _expressions(self) -> list[ObjectiveExpression]:
        texts = [
            objective.expr for objective in (self.spec.objective, *self.spec.secondary_objectives) if objective.expr
        ]
        if not texts:
            return []
        from hpo_cli.worker.objective_expression import ObjectiveExpression  # Most workers never need a parser.

        return [ObjectiveExpression(text, self.job) for text in texts]

    def restore_earlier_reports(self) -> None:
        """After the trial has ended, adopt an interrupted attempt's reports of each metric that this one lacks."""
        self.reporter.restore_earlier_reports()
        for metric in self.secondary_metrics:
            metric.reporter.restore_earlier_reports()

    @property
    def has_reached_max_steps(self) -> bool:
        """Always False for a resumable job, which is told its step count and stops by itself."""
        return not self.spec.resumable and self.job.steps is not None and self.reporter.step >= self.job.steps


def _open_report_store(job: Job, metric_key: int, step_metric: str | None = None) -> ReportStore | None:
    """Return the store for the metric with `metric_key`, or None unless `job` keeps its directory."""
    if not job.spec.keeps_trial_directory:
        return None
    return ReportStore(os.path.join(job.directory, f".hpo-reports-{metric_key}"), step_metric)
