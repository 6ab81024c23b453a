"""Reads a script's printed output as a worker does, without a process."""

from hpo_cli.core.aggregation import MetricAggregator, Objective
from hpo_cli.worker.fixes import FixableError
from hpo_cli.worker.job import Job, JobSpec
from hpo_cli.worker.metrics.fix_replay import FixReplayer
from hpo_cli.worker.metrics.printed_metrics import PrintedMetricReader
from hpo_cli.worker.metrics.series import MetricSeries
from hpo_cli.worker.metrics.streams import LineSplitter
from hpo_cli.worker.model_selection import resolve_final_model
from hpo_cli.worker.reporter import Reporter
from hpo_cli.worker.save_evidence import SaveEvidence


class PrintedTrial:
    """A trial that printed `text`. `objective_options` are fields of its `Objective`."""

    def __init__(self, text, metric="val_loss", pattern=None, **objective_options):
        objective = Objective(metric, **objective_options)
        self.spec = JobSpec("command", "", "", "", 0, objective, patterns={metric: pattern} if pattern else {})
        self.lines = list(LineSplitter([b""]).split_chunk(f"{text}\n".encode()))

    def read_reports(self):
        reporter = Reporter(self.spec)
        metric = self.spec.objective.metric
        series = MetricSeries(metric, reporter, metric in self.spec.patterns)
        reader = PrintedMetricReader(series, self.spec.patterns)
        for line in self.lines:
            list(reader.process_line(line))
        list(reader.flush_reports())
        series.finalize_reports()
        reporter.check_folds()
        return reporter

    def read_curve(self):
        aggregator = MetricAggregator(self.spec.objective)
        for batch in self.read_reports().pop_unsent_reports():
            aggregator.add_reports(batch)
        return [value for _, value in aggregator.curve]

    def resolve_final_model(self, trainings=(), save_counts=None):
        return resolve_final_model(self.spec, self.read_reports().log, trainings, (), SaveEvidence(save_counts))

    def read_value(self, trainings=()):
        final_model = self.resolve_final_model(trainings)
        if final_model and final_model.metrics:
            return final_model.metrics[self.spec.objective.metric]
        return self.read_curve()[-1]

    def list_working_fixes(self):
        """Return the replayed fixes of the error that the output must raise."""
        try:
            self.read_reports()
        except FixableError as error:
            job = Job(0, self.spec, {}, 0, "")
            return FixReplayer(job, self.spec.objective, self.lines).verify_fixes(error.fixes)
        raise AssertionError("the output was accepted")
