"""Reads a command's primary objective and each of its secondary metrics, all by the same rules."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from hpo_cli.core.aggregation import Objective
from hpo_cli.worker.attempt import Attempt
from hpo_cli.worker.fixes import FixableError
from hpo_cli.worker.metrics.file_metrics import FileMetricReader
from hpo_cli.worker.metrics.fix_replay import FixReplayer, OutputRecording
from hpo_cli.worker.metrics.printed_metrics import PrintedMetricReader
from hpo_cli.worker.metrics.series import MetricSeries
from hpo_cli.worker.objective_expression import ExpressionReporter
from hpo_cli.worker.reporter import Reporter

type MetricReader = FileMetricReader | PrintedMetricReader

_DRAIN_SECONDS = 1.0
"""After an error, output is recorded this much longer, so that fixes are replayed over the rest of an evaluation."""


class _Pipeline(NamedTuple):
    """The path of one metric from a command's output to `reporter`."""

    reader: MetricReader
    series: MetricSeries
    reporter: Reporter


class _ObjectiveSource:
    """Feeds `reporter` from one pipeline, or from one for each operand if its objective has an `expr`."""

    def __init__(self, attempt: Attempt, reporter: Reporter) -> None:
        spec = attempt.spec
        is_primary = reporter is attempt.reporter
        max_steps = attempt.job.steps if is_primary and not spec.resumable else None
        self.expression = ExpressionReporter(reporter, attempt.job, max_steps) if reporter.objective.expr else None
        self.pipelines: list[_Pipeline] = []
        for metric_reporter in self.expression.operands if self.expression else [reporter]:
            name = str(metric_reporter.objective.metric)
            series = MetricSeries(
                name,
                metric_reporter,
                needs_pattern_fix=metric_reporter is not attempt.reporter or name in spec.patterns,
                max_steps=None if self.expression else max_steps,
            )
            reader = _create_reader(series, attempt, spec.step_metric if is_primary else None)
            self.pipelines.append(_Pipeline(reader, series, metric_reporter))
        self.active_objective = reporter.objective
        """The objective or operand that was read last, to which an error belongs."""

    def process_line(self, line: str | None) -> Iterator[None]:
        """Process `line`, or the end of the output if it is None. Yield after each report."""
        for reader, _, reporter in self.pipelines:
            self.active_objective = reporter.objective
            for _report in reader.flush_reports() if line is None else reader.process_line(line):
                if not self.expression:
                    yield
        while self.expression and self.expression.combine_operands():
            self.pipelines[0].series.exceeded_max_steps = self.expression.exceeded_max_steps
            yield

    def flush_reports(self) -> None:
        for reader, series, reporter in self.pipelines:
            self.active_objective = reporter.objective
            for _report in reader.flush_reports():
                pass
            series.release_matches()
        while self.expression and self.expression.combine_operands():
            pass

    def finalize_reports(self) -> None:
        for _, series, reporter in self.pipelines:
            self.active_objective = reporter.objective
            series.finalize_reports()
        if self.expression:
            self.expression.finalize_reports()


class MetricSource:
    """Distributes a command's output to one reader and one series for each metric that `attempt` requires."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._primary_source = _ObjectiveSource(attempt, attempt.reporter)
        self._secondary_sources = {
            metric: _ObjectiveSource(attempt, metric.reporter) for metric in attempt.secondary_metrics
        }
        sources = (self._primary_source, *self._secondary_sources.values())
        pipelines = [pipeline for source in sources for pipeline in source.pipelines]
        self._recording = OutputRecording([pipeline.series.metric for pipeline in pipelines])
        self.series = pipelines[0].series
        """The series of the primary objective, or of its first operand."""
        self.prefilter_substrings: list[bytes] = []
        """Output that contains none of these holds no report. All readers share this list, and may append to it."""
        for reader, _, _ in pipelines:
            self.prefilter_substrings += reader.prefilter_substrings
            reader.prefilter_substrings = self.prefilter_substrings

    def iter_reports(self, lines: Iterator[str]) -> Iterator[None]:
        """Process `lines`. Yield after each report of the primary objective, and at each empty heartbeat line."""
        source = self._primary_source
        try:
            for line in lines:
                if line:
                    self._recording.add_line(line)
                yield from source.process_line(line)
                for metric, source in self._secondary_sources.items():
                    for _report in source.process_line(line):
                        metric.aggregate_reports()
                source = self._primary_source
                if not line:
                    yield
            yield from source.process_line(None)
        except FixableError as error:
            self._record_remaining_lines(lines)
            raise self._verify_error(error, source.active_objective) from None

    def flush_reports(self) -> None:
        """While the command is blocked between two training steps, add every report that it has output."""
        for source in (self._primary_source, *self._secondary_sources.values()):
            with self._verify_fixes(source):
                source.flush_reports()

    def discard_reports(self) -> None:
        for source in (self._primary_source, *self._secondary_sources.values()):
            for pipeline in source.pipelines:
                pipeline.series.discard_reports()

    def finalize_reports(self) -> None:
        """After the command has succeeded, raise TrialError unless its last value of each metric was accepted."""
        with self._verify_fixes(self._primary_source):
            self._primary_source.finalize_reports()
            self._attempt.reporter.check_folds()
        for metric, source in self._secondary_sources.items():
            with self._verify_fixes(source):
                for _ in source.process_line(None):
                    metric.aggregate_reports()
                source.finalize_reports()

    def get_missing_operands(self) -> list[str]:
        """Return the metrics in the primary objective's `expr` that have no report."""
        expression = self._primary_source.expression
        return [operand.name for operand in expression.operands if not operand.reports] if expression else []

    def _record_remaining_lines(self, lines: Iterator[str]) -> None:
        deadline = time.monotonic() + _DRAIN_SECONDS
        for line in lines:
            if line:
                self._recording.add_line(line)
            elif time.monotonic() > deadline:
                return

    @contextmanager
    def _verify_fixes(self, source: _ObjectiveSource) -> Iterator[None]:
        try:
            yield
        except FixableError as error:
            raise self._verify_error(error, source.active_objective) from None

    def _verify_error(self, error: FixableError, objective: Objective) -> FixableError:
        """Return `error` with only those of its fixes for `objective` that work on the recorded output."""
        attempt = self._attempt
        replayer = FixReplayer(attempt.job, objective, self._recording.lines, attempt.tracker.is_own_file)
        return FixableError(error.problem, replayer.verify_fixes(error.fixes), error.advice)


def _create_reader(series: MetricSeries, attempt: Attempt, step_metric: str | None) -> MetricReader:
    job = attempt.job
    if job.spec.metrics_from:
        return FileMetricReader(series, job, attempt.tracker.is_own_file)
    return PrintedMetricReader(series, job.spec.patterns, step_metric)
