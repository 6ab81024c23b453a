"""A trial's recent reports by fold, and which of them describes the model that the trial ends with."""

import math
import re
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hpo_cli.core.aggregation import Objective

_MAX_REPORTS = 20_000
_MAX_REPORTS_PER_CLOSED_FOLD = 2000
_MAX_RETAINED_FOLDS = 100
# The relative difference between a float32 and its shortest decimal text.
_FLOAT32_TOLERANCE = 2e-7
_DECIMALS_PATTERN = re.compile(r"-?\d*(?:\.(?P<decimals>\d*?)0*)?(?:e(?P<exponent>[-+]?\d+))?\Z")


class LoggedReport(NamedTuple):
    step: int | None
    """None for an evaluation that the script did not report."""
    metrics: dict[str, float]
    epoch: float | None = None
    """The epoch or boosting round that the report states."""


class Selection(NamedTuple):
    """The `report` that describes a fold's final model."""

    report: LoggedReport
    reason: str
    """A clause for the summary, such as "LightGBM keeps its best model"."""
    keeps_best: bool = True
    is_final_evaluation: bool = False
    """Whether the script measured `report` after training, which no other evidence overrides."""


@dataclass
class Fold:
    """One training from scratch. A trial without cross-validation has one."""

    reports: deque[LoggedReport] = field(default_factory=lambda: deque(maxlen=_MAX_REPORTS))
    selection: Selection | None = None
    has_announced_stop: bool = False
    """Whether the script mentioned its own early stopping after the last report."""

    def get_final_report(self) -> LoggedReport:
        return self.selection.report if self.selection else self.reports[-1]

    def find_best_report(self, objective: Objective) -> LoggedReport:
        """Return the first report with the best value of `objective`."""
        name = str(objective.metric)
        return min(self.reports, key=lambda report: objective.to_loss(report.metrics.get(name, math.nan)))

    def find_report(self, name: str, value: float) -> LoggedReport | None:
        """Return the first report whose metric `name` is nearest to `value`, if they differ only by rounding."""
        reports = [report for report in self.reports if math.isfinite(report.metrics.get(name, math.nan))]
        if not (reports and math.isfinite(value)):
            return None
        nearest = min(reports, key=lambda report: abs(report.metrics[name] - value))
        report_tolerance = estimate_rounding_error(report.metrics[name] for report in reports)
        tolerance = max(report_tolerance, estimate_rounding_error([value]))
        return nearest if is_within(nearest.metrics[name], value, tolerance) else None


class ReportLog:
    """The latest reports of each fold, in bounded memory."""

    def __init__(self) -> None:
        self.folds = [Fold()]

    def add_report(self, report: LoggedReport, is_correction: bool) -> None:
        """Append `report`, or with `is_correction` replace the last one. Training went on, so a selection is void."""
        fold = self.folds[-1]
        if is_correction and fold.reports:
            fold.reports.pop()
        fold.reports.append(report)
        fold.selection = None
        fold.has_announced_stop = False

    def start_fold(self) -> None:
        closed_fold = self.folds[-1]
        max_length = _MAX_REPORTS_PER_CLOSED_FOLD if len(self.folds) <= _MAX_RETAINED_FOLDS else 1
        closed_fold.reports = deque(closed_fold.reports, maxlen=max_length)
        self.folds.append(Fold())

    def get_final_values(self, name: str | None) -> Sequence[float]:
        """Return the metric `name` of each fold's final model. With None, the reports hold only one metric."""
        final_metrics = (fold.get_final_report().metrics for fold in self.folds if fold.reports)
        return [metrics[name or next(iter(metrics))] for metrics in final_metrics]


def estimate_rounding_error(values: Iterable[float]) -> float:
    """Return half a unit in the last decimal that any of `values` uses, which were printed with one precision."""
    decimal_count = 2
    for value in values:
        if number_match := _DECIMALS_PATTERN.match(repr(value)):
            decimal_count = max(decimal_count, len(number_match["decimals"] or "") - int(number_match["exponent"] or 0))
    return 0.5001 * 10.0**-decimal_count


def is_within(first: float, second: float, tolerance: float) -> bool:
    """Return whether `first` and `second` differ by at most `tolerance`, beyond float32 rounding. NaN equals NaN."""
    if not (math.isfinite(first) and math.isfinite(second)):
        return repr(first) == repr(second)
    return abs(first - second) <= tolerance + _FLOAT32_TOLERANCE * abs(first)
