"""Validates a trial's reports, assigns their steps, and buffers them until they are sent."""

import math
import reprlib
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from hpo_cli.core.aggregation import ReportBatch, ResetMode
from hpo_cli.core.noise import compute_mean
from hpo_cli.runtime.reports import to_scalar
from hpo_cli.worker.errors import TrialError
from hpo_cli.worker.fixes import AGGREGATE_KEY, Fix, FixableError
from hpo_cli.worker.job import JobSpec
from hpo_cli.worker.report_log import LoggedReport, ReportLog
from hpo_cli.worker.report_store import ReportStore, StoredReport

DEFAULT_METRIC_NAME = "value"
"""The name of a report that is a bare number, if the objective has no name."""
_MAX_EXACT_STEP = 2**53
_MAX_LISTED_METRICS = 20


def extract_metrics(report: Any, default_name: str) -> dict[str, float]:
    """Return the numeric items of the mapping `report`. A bare number is returned under `default_name`."""
    items = report.items() if isinstance(report, Mapping) else [(default_name, report)]
    return {str(name): number for name, value in items if (number := to_scalar(value)) is not None}


class TrainingPosition(NamedTuple):
    """The fold and the epoch that a report states."""

    signature: object
    """Equal for reports that come from the same statement in the user's code."""
    fold: float | None = None
    epoch: float | None = None


class Reporter:
    """Collects the reports of one objective, and detects when training restarts, as it does for each fold.

    With a `store`, the reports of an interrupted attempt precede this attempt's.
    """

    def __init__(self, spec: JobSpec, store: ReportStore | None = None) -> None:
        self._store = store
        self.objective = spec.objective
        self._metric = spec.objective.metric
        self._step_metric = spec.step_metric
        self._aggregate = spec.objective.aggregate
        self.start_time = time.perf_counter()
        self.unsent_reports: list[ReportBatch] = []
        self.report_count = 0
        self.discard_reports()

    @property
    def elapsed_seconds(self) -> float:
        return time.perf_counter() - self.start_time

    def discard_reports(self) -> None:
        """Restart at step 0. The next batch tells the runner to discard the earlier reports."""
        self._next_reset_mode: ResetMode = "void" if self.report_count else "kept"
        self.report_count = 0
        self.step = 0
        self.log = ReportLog()
        self._fold_start_step = 0
        self._position: TrainingPosition | None = None
        self._restart_reason: str | None = None
        """The evidence that training restarted, until a summary of the folds follows."""

    def add_report(self, report: Any, step: int | None = None, position: TrainingPosition | None = None) -> bool:
        """Buffer `report`, and return whether it was kept. Raise TrialError if it lacks the objective.

        Args:
            report: A number, or a mapping of metric names to numbers.
            step: The report's step. If None, it is read from the step metric, or else is the next step.
            position: Used to detect folds if `step` is None. By default it is read from `report`.
        """
        metrics = extract_metrics(report, self._metric or DEFAULT_METRIC_NAME)
        if self._metric not in metrics and (self._metric or len(metrics) != 1):
            raise TrialError(self._describe_missing_objective(report, metrics))
        if step is None:
            position = position or TrainingPosition(tuple(metrics), metrics.get("fold"), metrics.get("epoch"))
            if self._store and not self.report_count:
                first_report = StoredReport(metrics, position.fold, position.epoch)
                self._restore_reports(self._store.select_reports_before(first_report), position.signature)
            if not self._update_position(metrics, position):
                return False
            step = self._compute_step(metrics)
        self._append_report(metrics, step, position)
        return True

    def restore_earlier_reports(self) -> None:
        """If this attempt has ended without a report, adopt those of the interrupted one."""
        if self._store and not self.report_count:
            self._restore_reports(self._store.earlier_reports, signature=None)

    def _restore_reports(self, reports: list[StoredReport], signature: object) -> None:
        """Add the stored `reports`, as if they came from the statement with `signature`."""
        for report in reports:
            position = TrainingPosition(signature, report.fold, report.epoch)
            if report.is_correction:
                self._append_report(report.metrics, self.step, position)
            elif self._update_position(report.metrics, position):
                self._append_report(report.metrics, self._compute_step(report.metrics), position)

    def _append_report(self, metrics: dict[str, float], step: int, position: TrainingPosition | None) -> None:
        """Log, store and buffer the report of `metrics` at `step`."""
        names = tuple(metrics)
        if self._store:
            is_first = not self.report_count
            fold, epoch = (position.fold, position.epoch) if position else (None, None)
            self._store.write_report(StoredReport(metrics, fold, epoch, step == self.step and not is_first), is_first)
        # Without a step metric, a second report at the same step is a correction and not a new report.
        if step != self.step or not self.report_count or self._step_metric is not None:
            self.report_count += 1
        self.log.add_report(LoggedReport(step, metrics, position and position.epoch), is_correction=step == self.step)
        self.step = step
        if self._next_reset_mode != "kept" or not self.unsent_reports or self.unsent_reports[-1].names != names:
            self.unsent_reports.append(ReportBatch(names, [], self._next_reset_mode))
            self._next_reset_mode = "kept"
        self.unsent_reports[-1].rows.append((step, int(1000 * self.elapsed_seconds) / 1000, *metrics.values()))

    def is_past_current_step(self, metrics: dict[str, float], position: TrainingPosition) -> bool:
        """Return whether a report of `metrics` at `position` would advance the step or restart training.

        This is for a report after `max_steps`, which is not added. A restart is still recorded for `check_folds`.
        """
        self._restart_reason = self._detect_restart(metrics, position) or self._restart_reason
        return self._restart_reason is not None or self._compute_step(metrics) > self.step

    def check_folds(self) -> None:
        """Raise FixableError if training restarted and `objective.aggregate` does not say how to combine the folds."""
        if self._restart_reason and self._aggregate not in ("last", "mean"):
            values = self.log.get_final_values(self._metric)
            fixes = [Fix({AGGREGATE_KEY: "mean"}, compute_mean(values)), Fix({AGGREGATE_KEY: "last"}, values[-1])]
            raise FixableError(
                f"the trial starts over as it goes ({self._restart_reason}), as in cross-validation, "
                "so its value may be the mean of the folds or the last",
                fixes,
                "report one value for all the folds at the end",
            )

    def get_latest_report(self) -> ReportBatch:
        """Return the report that was just added, as a batch of one row."""
        batch = self.unsent_reports[-1]
        return ReportBatch(batch.names, batch.rows[-1:])

    def pop_unsent_reports(self) -> list[ReportBatch]:
        reports = self.unsent_reports
        self.unsent_reports = []
        return reports

    def _update_position(self, metrics: dict[str, float], position: TrainingPosition) -> bool:
        """Move to `position`, starting a new fold if training restarted. Return whether to keep the report.

        A summary of the folds is dropped under `aggregate: mean`, where hpo computes the mean itself.
        """
        previous = self._position
        if previous and self._restart_reason and position.signature != previous.signature and position.epoch is None:
            if self._aggregate == "mean":
                return False
            self._restart_reason = None
        elif restart_reason := self._detect_restart(metrics, position):
            self._restart_reason = restart_reason
            self._next_reset_mode = "fold"
            self.log.start_fold()
            self._fold_start_step = self.step if self._step_metric else 0
        self._position = position
        return True

    def _detect_restart(self, metrics: dict[str, float], position: TrainingPosition) -> str | None:
        """Return a description if the fold changed, or if the step or the epoch decreased, since the last report."""
        previous = self._position
        if previous is None or position.signature != previous.signature:
            return None
        if position.fold != previous.fold and None not in (position.fold, previous.fold):
            return f"fold {position.fold:g} follows fold {previous.fold:g}"
        step_metric = self._step_metric
        step_in_fold = self.step - self._fold_start_step
        if step_metric and metrics.get(step_metric, math.inf) < step_in_fold:
            return f"{step_metric} goes back from {step_in_fold} to {metrics[step_metric]:g}"
        if position.epoch is not None and previous.epoch is not None and position.epoch < previous.epoch:
            return f"the epoch goes back from {previous.epoch:g} to {position.epoch:g}"
        return None

    def _describe_missing_objective(self, report: Any, metrics: dict[str, float]) -> str:
        name = self._metric
        if not isinstance(report, Mapping):
            return f"reported {reprlib.repr(report)}; report a number, or a mapping of names to numbers"
        if name in report:
            return f"reported {name} = {reprlib.repr(report[name])}, which is not a number"
        reported_names = ", ".join(list(metrics)[:_MAX_LISTED_METRICS]) or "no numbers"
        if self.objective.expr:
            return f"reported {reported_names}; each report needs every metric in objective.expr ({name})"
        missing_clause = f" but no {name}" if name else ""
        return f"reported {reported_names}{missing_clause}; name one as objective.metric"

    def _compute_step(self, metrics: dict[str, float]) -> int:
        """Return the step of a report of `metrics`. Steps accumulate over folds, and never decrease."""
        step_metric = self._step_metric
        if step_metric is None:
            return self.step + 1
        if not 0 <= metrics.get(step_metric, math.nan) < _MAX_EXACT_STEP:
            raise TrialError(f"a report came without a step in {step_metric}; check objective.step_metric")
        return max(self.step, self._fold_start_step + int(metrics[step_metric]))
