"""Relates a trial's reports to the evaluations that the runtime observed inside a training framework.

A script may print a metric under any name, rounded, and only at some iterations. So the two are matched by value.
"""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hpo_cli.runtime.frameworks import EVALUATIONS_RECORD
from hpo_cli.worker.report_log import Fold, LoggedReport, Selection, estimate_rounding_error, is_within

_COMPARED_REPORT_COUNT = 5
# Scripts print at least this many significant digits, when they print few decimals of a large value.
_MIN_SIGNIFICANT_DIGITS = 4


@dataclass
class FrameworkTraining:
    """One call of a framework's training loop. `runtime/frameworks.py` writes these fields."""

    framework: str
    curves: dict[str, list[float]]
    """Each metric's value at every evaluation."""
    final_index: int
    """The evaluation of the model that the script is left with."""
    keeps_best: bool


def parse_trainings(trace_records: Iterable[tuple[str, str, str]]) -> list[FrameworkTraining]:
    """Return the trainings in `trace_records`, in order. A later record of one training replaces an earlier one."""
    trainings = {
        training_id: FrameworkTraining(**json.loads(detail))
        for kind, training_id, detail in trace_records
        if kind == EVALUATIONS_RECORD
    }
    return list(trainings.values())


def select_framework_report(fold: Fold, metric: str, trainings: Sequence[FrameworkTraining]) -> Selection | None:
    """Return the final model's evaluation in the last of `trainings` that produced `metric` in `fold`."""
    for training in reversed(trainings):
        value = _find_final_value(fold, metric, training)
        if value is None:
            continue
        last_report = fold.reports[-1]
        printed_report = fold.find_report(metric, value) if training.keeps_best else last_report
        if _has_every_evaluation(fold, training):
            printed_report = fold.reports[training.final_index]
        metrics = dict(printed_report.metrics) if printed_report else {}
        for name in last_report.metrics:
            if (final_value := _find_final_value(fold, name, training)) is not None:
                metrics[name] = final_value
        return _build_selection(LoggedReport(printed_report and printed_report.step, metrics), training)
    # The script reports a metric of its own, such as an accuracy in percent, at each of the framework's evaluations.
    if len(trainings) == 1 and len(fold.reports) > 1 and _has_every_evaluation(fold, trainings[0]):
        return _build_selection(fold.reports[trainings[0].final_index], trainings[0])
    return None


def _build_selection(report: LoggedReport, training: FrameworkTraining) -> Selection:
    reason = f"{training.framework} keeps its {'best' if training.keeps_best else 'last'} model"
    return Selection(report, reason, training.keeps_best)


def _has_every_evaluation(fold: Fold, training: FrameworkTraining) -> bool:
    return all(len(curve) == len(fold.reports) for curve in training.curves.values())


def _find_final_value(fold: Fold, name: str, training: FrameworkTraining) -> float | None:
    """Return the final model's value on the curve of `training` that the last reports of `name` in `fold` follow."""
    recent_reports = [fold.reports[index] for index in range(-min(len(fold.reports), _COMPARED_REPORT_COUNT), 0)]
    values = [report.metrics[name] for report in recent_reports if name in report.metrics]
    if name in training.curves:
        curves = [training.curves[name]]
    elif len(values) > 1:
        curves = list(training.curves.values())
    else:  # A single value under another name is the script's own final evaluation.
        return None
    errors = [_compute_alignment_error(values[-len(curve) :], curve) for curve in curves]
    if name in training.curves and min(errors) == math.inf:  # The script may have evaluated the restored model again.
        errors = [_compute_alignment_error(values[-1:], [curves[0][training.final_index]])]
    if min(errors, default=math.inf) == math.inf:
        return None
    return curves[errors.index(min(errors))][training.final_index]


def _compute_alignment_error(values: Sequence[float], curve: Sequence[float]) -> float:
    """Return the total error of `values` as a rounded subsequence of `curve`, or infinity if they are none.

    A value may repeat, since a progress bar shows an evaluation until the next one.
    """
    rounding_error = estimate_rounding_error(values)
    index = len(curve) - 1
    total_error = 0.0
    for value in reversed(values):
        is_significant_digit_format = float(f"{value:.{_MIN_SIGNIFICANT_DIGITS}g}") == value
        tolerance = rounding_error
        if is_significant_digit_format and math.isfinite(value):
            tolerance = max(tolerance, 5 * 10.0**-_MIN_SIGNIFICANT_DIGITS * abs(value))
        while index >= 0 and not is_within(curve[index], value, tolerance):
            index -= 1
        if index < 0:
            return math.inf
        if math.isfinite(value):
            total_error += abs(curve[index] - value)
    return total_error
