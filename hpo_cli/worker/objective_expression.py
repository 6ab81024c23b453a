"""Computes an objective that has an `expr` from the metrics that it names, which are its operands."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from hpo_cli.core.aggregation import Objective
from hpo_cli.core.expressions import Expression, ExpressionError, InactiveParameterError
from hpo_cli.runtime.reports import to_scalar
from hpo_cli.worker.job import Job
from hpo_cli.worker.reporter import Reporter, TrainingPosition, extract_metrics


class ObjectiveExpression:
    """The expression `text`, with the parameters and constants of `job` bound. Its other names are metrics."""

    def __init__(self, text: str, job: Job) -> None:
        self._expression = Expression(text)
        self._bindings = job.spec.args | job.params
        self.operand_names = sorted(self._expression.names - job.spec.searched_names - job.spec.args.keys())

    def extend_report(self, report: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return `report` with the expression's value under its text, if it has every operand.

        The value is NaN where the expression is undefined.
        """
        operands = {name: to_scalar(report.get(name)) for name in self.operand_names}
        if None in operands.values():
            return report
        try:
            value = float(self._expression(self._bindings | operands))
        except ExpressionError, InactiveParameterError, TypeError, ValueError:
            value = math.nan
        return {**report, self._expression.text: value}


class _OperandReport(NamedTuple):
    metrics: dict[str, float]
    position: TrainingPosition | None


class OperandReporter(Reporter):
    """Collects the reports of the operand `name`, for an `ExpressionReporter` to combine."""

    def __init__(self, job: Job, name: str, objective: Objective) -> None:
        self.name = name
        operand = replace(objective, metric=name, expr=None, aggregate="last")
        super().__init__(replace(job.spec, objective=operand, step_metric=None))

    def discard_reports(self) -> None:
        super().discard_reports()
        self.reports: list[_OperandReport] = []
        self.combined_count = 0
        """The length of `reports` when it last contributed to a step."""
        self.has_correction = False

    def add_report(self, report: Any, step: int | None = None, position: TrainingPosition | None = None) -> bool:
        metrics = extract_metrics(report, self.name)
        if step == self.step and self.reports:
            self.reports[-1] = self.reports[-1]._replace(metrics=metrics)
            self.has_correction = True
        else:
            self.reports.append(_OperandReport(metrics, position))
        was_added = super().add_report(report, step, position)
        self.unsent_reports.clear()
        return was_added


class ExpressionReporter:
    """Adds a report to `reporter` whenever a command has output a new value of every operand, on any lines.

    Args:
        max_steps: The step after which further reports are not added.
    """

    def __init__(self, reporter: Reporter, job: Job, max_steps: int | None = None) -> None:
        self._reporter = reporter
        self._max_steps = max_steps
        self._expression = ObjectiveExpression(str(reporter.objective.expr), job)
        self._has_combined = False
        self.operands = [OperandReporter(job, name, reporter.objective) for name in self._expression.operand_names]
        self.exceeded_max_steps = False

    def combine_operands(self) -> bool:
        """Add a step if every operand has a new report, or correct the current one. Return whether either happened."""
        operands = self.operands
        if self._has_combined and not all(operand.combined_count for operand in operands):
            self._has_combined = False  # An operand's reports were discarded, as those of a sanity check are.
            self._reporter.discard_reports()
        new_report_flags = [len(operand.reports) > operand.combined_count for operand in operands]
        is_new_step = all(new_report_flags)
        has_correction = any(operand.has_correction for operand in operands)
        if not (is_new_step or (has_correction and self._has_combined and not any(new_report_flags))):
            return False
        # A metric file delivers several steps at once, so the shortest backlog is paired with the end of the others.
        backlog = min(len(operand.reports) - operand.combined_count for operand in operands)
        for operand in operands:
            operand.combined_count = len(operand.reports) - max(0, backlog - 1)
            operand.has_correction = False
        self._add_report([operand.reports[operand.combined_count - 1] for operand in operands], not is_new_step)
        self._has_combined = True
        return True

    def finalize_reports(self) -> None:
        """After the command has ended, add the reports that still wait for a new value of another operand."""
        while self.combine_operands():
            pass
        if not all(operand.reports for operand in self.operands):
            return
        longest = max(self.operands, key=lambda operand: len(operand.reports))
        report_counts = {len(operand.reports) for operand in self.operands}
        if report_counts == {1, len(longest.reports)} and len(longest.reports) > 1:
            # An operand with one report, such as the model's size, is constant over all steps.
            self._reporter.discard_reports()
            for index in range(len(longest.reports)):
                self._add_report([operand.reports[index % len(operand.reports)] for operand in self.operands])
        elif not self.exceeded_max_steps and any(
            len(operand.reports) > operand.combined_count for operand in self.operands
        ):
            self._add_report([operand.reports[-1] for operand in self.operands])
        self._copy_model_selection(longest)

    def _add_report(self, operand_reports: list[_OperandReport], is_correction: bool = False) -> None:
        """Add the expression's value for `operand_reports`, which has one report of each operand."""
        metrics: dict[str, float] = {}
        for report in operand_reports:
            metrics |= report.metrics
        for operand, report in zip(self.operands, operand_reports, strict=True):
            metrics[operand.name] = report.metrics[operand.name]
        positions = [report.position for report in operand_reports if report.position]
        fold = next((position.fold for position in positions if position.fold is not None), None)
        epoch = max((position.epoch for position in positions if position.epoch is not None), default=None)
        position = TrainingPosition(tuple(position.signature for position in positions), fold, epoch)
        reporter = self._reporter
        if not is_correction and self._max_steps is not None and reporter.step >= self._max_steps:
            self.exceeded_max_steps = reporter.is_past_current_step(metrics, position)
            return
        reporter.add_report(self._expression.extend_report(metrics), reporter.step if is_correction else None, position)

    def _copy_model_selection(self, operand: OperandReporter) -> None:
        """Apply what the script announced about its best model, which only the logs of the operands have seen."""
        for fold, operand_fold in zip(self._reporter.log.folds, operand.log.folds, strict=False):
            fold.has_announced_stop = operand_fold.has_announced_stop
            selection = operand_fold.selection
            if selection and len(fold.reports) == len(operand_fold.reports):
                for report, operand_report in zip(fold.reports, operand_fold.reports, strict=True):
                    if operand_report.step == selection.report.step:
                        fold.selection = selection._replace(report=report)
