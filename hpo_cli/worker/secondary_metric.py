"""Aggregates a metric that a trial must report in addition to its primary objective."""

from dataclasses import replace

from hpo_cli.core.aggregation import MetricAggregator, Objective
from hpo_cli.worker.job import JobSpec
from hpo_cli.worker.report_store import ReportStore
from hpo_cli.worker.reporter import Reporter


class SecondaryMetric:
    """The reports of `objective`, which may come at every step or only once. They are aggregated in the worker."""

    def __init__(self, spec: JobSpec, objective: Objective, store: ReportStore | None = None) -> None:
        self.name = str(objective.metric)
        self.reporter = Reporter(replace(spec, objective=objective, step_metric=None), store)
        self._aggregator = MetricAggregator(objective)
        has_own_aggregation = bool(objective.aggregate or objective.window)
        self._follows_best_report = spec.objective.aggregate == "best" and not has_own_aggregation

    def aggregate_reports(self) -> None:
        for batch in self.reporter.pop_unsent_reports():
            self._aggregator.add_reports(batch)

    def compute_final_metrics(self) -> dict[str, float]:
        """Return `{name: value}`, or `{}` if there is no value or the primary objective's best report supplies it."""
        self.aggregate_reports()
        self.reporter.check_folds()
        report_count = self.reporter.report_count
        if not report_count or (self._follows_best_report and report_count > 1):
            return {}
        return {self.name: self._aggregator.value}
