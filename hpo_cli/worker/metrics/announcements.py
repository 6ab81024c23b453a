"""Reads what a script prints about its own early stopping, and about the model that it keeps."""

import re
from collections import Counter

from hpo_cli.core.aggregation import Objective
from hpo_cli.worker.metrics.matches import MetricMatch, build_signature
from hpo_cli.worker.report_log import Fold, LoggedReport, Selection
from hpo_cli.worker.reporter import Reporter

PREFILTER_SUBSTRINGS = (b"best", b"Best", b"topping", b"estor", b"anity")
"""Output that announces something contains one of these, or is near a line that does."""

_MAX_LINE_CHARS = 500
_MAX_COUNTED_SIGNATURES = 1000
_KEEPS_BEST_REASON = "the script keeps its best model"
_KEYWORD_PATTERN = re.compile(r"best|stop|shrink|patience|restor|load|revert")
_EPOCH_HEADER_PATTERN = re.compile(r"\W*epoch (\d+)(?: ?/ ?\d+)?\W*\Z")
_STOP_PATTERN = re.compile(
    r"early[ _-]?stop|stop\w* (?:training )?early|overfitting detector|trainer to stop|patience (?:\w+ )?\w+ed\b"
    r"|(?:no|not) improve.*\bstop|\bstop.*(?:no|not) improve"
)
_NEGATION_PATTERN = re.compile(
    r"\b(?:no|without) early|disabled|\bnot (?:used|available|restor|load)|[=:] ?(?:false|none)"
)
_BEST_PATTERN = re.compile(r"(?<![a-z])best(?![a-z])")
_RESTORE_PATTERN = re.compile(r"(?<![a-z])(?:restor|(?:re)?load|revert|roll\w* back)")
_COUNTER_REGEX = r"(?:epoch|iteration|round|step)"
_BEST_COUNTER_PATTERN = re.compile(rf"best[ _]{_COUNTER_REGEX}(?![a-z])")
_BEST_RESULT_PATTERN = re.compile(rf"best[ _](?:{_COUNTER_REGEX}|model|checkpoint)(?![a-z])")
_BEST_EPOCH_PATTERN = re.compile(
    rf"(?:best\D*?|from |back to )(?<![a-z])(?P<unit>{_COUNTER_REGEX})(?: is| was)?\W{{0,3}}(?P<number>\d+)(?!\.?\d)"
)
_DECIMAL_PATTERN = re.compile(r"(?<![\w.=-])-?\d+\.\d{2,}(?:e[-+]?\d+)?(?![\w.]\w)")
# CatBoost prints the best score, and then whether it discards the later trees.
_BEST_TEST_PATTERN = re.compile(r"besttest = (-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)\Z")
_SHRINK_PATTERN = re.compile(r"shrink model to first (\d+) iterations")


class AnnouncementReader:
    """Sets the selection of the current fold in the log of `reporter`. Any later report clears it."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._objective: Objective = reporter.objective
        self._metric = str(reporter.objective.metric)
        self._statement_counts = Counter[tuple[int, str]]()
        """How often each statement has printed in each fold. One that repeats shows a running best."""
        self.introduces_best_report = False
        """Whether the previous line says that the best iteration follows, as LightGBM does after training."""
        self._best_test_value: float | None = None
        self._header_epoch: int | None = None
        """The number in the latest line such as `Epoch 3/10`, under which Keras prints that epoch's metrics."""
        self._report_by_header_epoch: dict[int, LoggedReport] = {}

    @property
    def _fold(self) -> Fold:
        return self._reporter.log.folds[-1]

    def process_line(self, line: str, has_match: bool) -> None:
        """Apply what `line` announces. `has_match` is whether it holds the metric, and was processed as a report."""
        self.introduces_best_report = False
        text = line[-_MAX_LINE_CHARS:].lower()
        if has_match and self._header_epoch is not None and self._fold.reports:
            self._report_by_header_epoch[self._header_epoch] = self._fold.reports[-1]
        elif not has_match and (header_match := _EPOCH_HEADER_PATTERN.match(text)):
            self._header_epoch = int(header_match[1])
        if not _KEYWORD_PATTERN.search(text) or _NEGATION_PATTERN.search(text):
            return
        fold = self._fold
        if _BEST_COUNTER_PATTERN.search(text) and text.endswith(":"):
            self.introduces_best_report = True
        if not fold.reports:
            return
        has_stopped = bool(_STOP_PATTERN.search(text))
        fold.has_announced_stop |= has_stopped
        if fold.selection and (has_match or fold.selection.is_final_evaluation):
            return
        if best_test_match := _BEST_TEST_PATTERN.match(text):
            self._best_test_value = float(best_test_match[1])
        elif shrink_match := _SHRINK_PATTERN.search(text):
            self._select_catboost_iteration(int(shrink_match[1]) - 1)
        elif _BEST_PATTERN.search(text) or _BEST_EPOCH_PATTERN.search(text):
            is_closing_line = _BEST_RESULT_PATTERN.search(text) and self._count_statement(build_signature(text)) == 1
            if has_stopped or is_closing_line or _RESTORE_PATTERN.search(text):
                report = self._find_named_report(text)
                if report or not fold.selection:
                    fold.selection = Selection(report or fold.find_best_report(self._objective), _KEEPS_BEST_REASON)

    def process_summary(self, match: MetricMatch) -> bool:
        """Select `match`, such as `best val_loss`, and return True, unless it is a running best or spans the folds."""
        fold = self._fold
        if match.value is None or not fold.reports:
            return False
        if self._count_statement(match.signature) > 1:
            return False
        if len(self._reporter.log.folds) > 1 and not fold.find_report(self._metric, match.value):
            return False
        self.select_match(match)
        return True

    def mark_final_evaluation(self) -> None:
        """Record that the latest report was measured after training."""
        fold = self._fold
        report = fold.reports[-1]
        nearest_report = fold.find_report(self._metric, report.metrics[self._metric])
        keeps_best = nearest_report is not report and nearest_report is fold.find_best_report(self._objective)
        fold.selection = Selection(report, "the script evaluates it last", keeps_best, is_final_evaluation=True)

    def _count_statement(self, signature: str) -> int:
        if len(self._statement_counts) > _MAX_COUNTED_SIGNATURES:
            self._statement_counts.clear()
        key = len(self._reporter.log.folds), signature
        self._statement_counts[key] += 1
        return self._statement_counts[key]

    def select_match(self, match: MetricMatch) -> None:
        """Select the report that `match` restates, with the metrics of both."""
        fold = self._fold
        value = match.value
        if value is None:
            return
        earlier_report = fold.find_report(self._metric, value) or LoggedReport(None, {})
        metrics = earlier_report.metrics | match.metrics | {self._metric: value}
        fold.selection = Selection(LoggedReport(earlier_report.step, metrics), _KEEPS_BEST_REASON)

    def _select_catboost_iteration(self, iteration: int) -> None:
        fold = self._fold
        report = next((report for report in fold.reports if report.epoch == iteration), None)
        if report is None and self._best_test_value is not None and self._metric == "test":
            report = LoggedReport(None, {self._metric: self._best_test_value})
        fold.selection = Selection(report or fold.find_best_report(self._objective), _KEEPS_BEST_REASON)

    def _find_named_report(self, text: str) -> LoggedReport | None:
        """Return the report that `text` names, by its epoch or by its value of any metric."""
        fold = self._fold
        best_report = fold.find_best_report(self._objective)
        if epoch_match := _BEST_EPOCH_PATTERN.search(text):
            number = int(epoch_match["number"])
            unit = epoch_match["unit"]
            if any(unit in report.metrics or report.epoch is not None for report in fold.reports):
                reports = [report for report in fold.reports if report.metrics.get(unit, report.epoch) == number]
            elif unit == "epoch" and number in self._report_by_header_epoch:
                reports = [self._report_by_header_epoch[number]]
            elif unit == "epoch":  # Reports are numbered from 1, unless counting from 0 gives the best.
                reports = list(fold.reports)[max(0, number - 1) : number + 1]
            else:
                reports = []
            if reports:
                return best_report if any(report is best_report for report in reports) else reports[0]
        for value_text in _DECIMAL_PATTERN.findall(text):
            for name in (self._metric, *best_report.metrics):
                if report := fold.find_report(name, float(value_text)):
                    return report
        return None
