"""Concludes from one trial's reports, output and framework which model its script ends with."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from hpo_cli.core.aggregation import Objective
from hpo_cli.core.final_model import CandidateReport, FinalModel, describe_report_position
from hpo_cli.core.noise import compute_mean
from hpo_cli.worker.framework_evaluations import FrameworkTraining, select_framework_report
from hpo_cli.worker.job import JobSpec
from hpo_cli.worker.report_log import Fold, ReportLog, Selection
from hpo_cli.worker.reporter import DEFAULT_METRIC_NAME
from hpo_cli.worker.save_evidence import SaveEvidence
from hpo_cli.worker.secondary_metric import SecondaryMetric

_MAX_MONITOR_COUNT = 3
_NO_EVIDENCE = SaveEvidence()
_HELD_OUT_PATTERN = re.compile(r"(?i)val|dev|test")
_MONITOR_PATTERNS: dict[Literal["minimize", "maximize"], re.Pattern[str]] = {
    "minimize": re.compile(r"(?i)loss|err|mse|mae|ppl|perplexity"),
    "maximize": re.compile(r"(?i)acc|auc|f1|iou|dice|bleu"),
}


def resolve_final_model(
    spec: JobSpec,
    log: ReportLog,
    trainings: Sequence[FrameworkTraining] = (),
    secondary_metrics: Sequence[SecondaryMetric] = (),
    evidence: SaveEvidence = _NO_EVIDENCE,
) -> FinalModel | None:
    """Return what `log` and `trainings` show about the final model, or None if the manifest determines the value.

    `evidence` is what the script was observed to save.
    """
    if not (log.folds[-1].reports and _is_selection_allowed(spec, log)):
        return None
    folds = log.folds if spec.objective.aggregate == "mean" else log.folds[-1:]
    name = spec.objective.metric or next(iter(folds[-1].reports[-1].metrics), DEFAULT_METRIC_NAME)
    objective = replace(spec.objective, metric=name)
    for metric in secondary_metrics:
        _merge_secondary_reports(log, metric)
    for fold in folds:
        if not (fold.selection and fold.selection.is_final_evaluation):
            fold.selection = select_framework_report(fold, name, trainings) or fold.selection

    if len(folds) > 1:
        final_model = _average_folds(folds, objective, [metric.name for metric in secondary_metrics], evidence)
    else:
        final_model = _resolve_fold(folds[0], objective, evidence)
    if final_model:
        own_aggregation_names = {
            str(other.metric)
            for other in spec.secondary_objectives
            if other.window or other.aggregate not in (None, objective.aggregate)
        }
        for metrics in (final_model.metrics, *(candidate["metrics"] for candidate in final_model.candidates)):
            for excluded_name in own_aggregation_names:
                metrics.pop(excluded_name, None)
    return final_model


def _is_selection_allowed(spec: JobSpec, log: ReportLog) -> bool:
    """Return whether the manifest leaves the choice of report open. With folds, `aggregate` only combines them."""
    objective = spec.objective
    if spec.saves_checkpoints or objective.window or objective.aggregate == "best":
        return False
    return objective.aggregate is None or len(log.folds) > 1


def _merge_secondary_reports(log: ReportLog, metric: SecondaryMetric) -> None:
    """Add `metric` to the reports in `log`, if it was reported as often as they were, on other lines."""
    for fold, secondary_fold in zip(log.folds, metric.reporter.log.folds, strict=False):
        if len(fold.reports) == len(secondary_fold.reports):
            for report, secondary_report in zip(fold.reports, secondary_fold.reports, strict=True):
                report.metrics[metric.name] = secondary_report.metrics[metric.name]


def _resolve_fold(fold: Fold, objective: Objective, evidence: SaveEvidence) -> FinalModel | None:
    last_report = fold.reports[-1]
    if selection := fold.selection:
        report = selection.report
        note = None
        if report.step != last_report.step:
            note = f"{describe_report_position(report.step, last_report.step or 0)}, as {selection.reason}"
        return FinalModel(dict(report.metrics), note, selection.keeps_best)
    if len(fold.reports) == 1:
        return None
    candidates = [_build_candidate(fold, monitor, evidence) for monitor in _list_monitors(fold, objective)]
    return FinalModel(keeps_best=fold.has_announced_stop, candidates=candidates)


def _average_folds(
    folds: Sequence[Fold], objective: Objective, other_names: Sequence[str], evidence: SaveEvidence
) -> FinalModel | None:
    """Average `objective` and `other_names` over the final models of `folds`. Return None if all are the last."""
    losses_by_fold = [_list_losses(fold, objective) for fold in folds]
    has_announced_stop = any(fold.has_announced_stop for fold in folds)
    if has_announced_stop and evidence.classify_saved_model(losses_by_fold) in ("best", "none"):
        for fold in folds:
            fold.selection = fold.selection or Selection(fold.find_best_report(objective), "the script stops itself")
    reason = next((fold.selection.reason for fold in folds if fold.selection and fold.selection.keeps_best), None)
    if reason is None:
        return None
    reports = [fold.get_final_report() for fold in folds]
    metrics = {
        name: compute_mean([report.metrics[name] for report in reports])
        for name in (str(objective.metric), *other_names)
        if all(name in report.metrics for report in reports)
    }
    return FinalModel(metrics, f"the mean of the best models of {len(folds)} folds, as {reason}")


def _list_monitors(fold: Fold, objective: Objective) -> list[Objective]:
    """Return the metrics on which the script may stop itself: `objective`, and others on held-out data."""
    monitors = [objective]
    for name in fold.reports[-1].metrics:
        if name != objective.metric and _HELD_OUT_PATTERN.search(name):
            monitors += [Objective(name, goal) for goal, pattern in _MONITOR_PATTERNS.items() if pattern.search(name)][
                :1
            ]
    return monitors[:_MAX_MONITOR_COUNT]


def _list_losses(fold: Fold, monitor: Objective) -> list[float]:
    return [monitor.to_loss(report.metrics.get(str(monitor.metric), math.nan)) for report in fold.reports]


def _build_candidate(fold: Fold, monitor: Objective, evidence: SaveEvidence) -> CandidateReport:
    losses = _list_losses(fold, monitor)
    best_loss = min(losses)
    best_index = losses.index(best_loss)
    report = fold.reports[best_index]
    trailing_counts = [losses[::-1].index(best_loss), len(losses) - 1 - best_index]
    return {
        "monitor": monitor.metric,
        "step": report.step,
        "trailing": trailing_counts,
        "saved": evidence.classify_saved_model([losses]),
        "metrics": dict(report.metrics),
    }
