"""Decides which matches of a metric are the steps of one learning curve, and aborts if they form several."""

import re
from collections import deque
from collections.abc import Sequence

from hpo_cli.worker.errors import MAX_QUOTED_CHARS, TrialError
from hpo_cli.worker.fixes import FixableError
from hpo_cli.worker.metrics.announcements import AnnouncementReader
from hpo_cli.worker.metrics.match_errors import build_ambiguity_error, build_meter_error, build_number_format_error
from hpo_cli.worker.metrics.matches import MatchFormat, MetricMatch
from hpo_cli.worker.metrics.meters import MeterDetector
from hpo_cli.worker.metrics.report_gate import ReportGate
from hpo_cli.worker.metrics.tables import find_distinguishing_labels
from hpo_cli.worker.reporter import Reporter, TrainingPosition

_MISSING_VALUE_PATTERN = re.compile(r"(?i)['\"]?(?:none|null|n/?a|-+|undefined|masked|error|<na>|\?+|\[\])['\"}.]*\Z")
_NUMBER_LIKE_PATTERN = re.compile(r"[\w.]*\(?[\['\"$]*[-+]?\.?\d")
_CLOSING_WORD_PATTERN = re.compile(r"(?i)final|best|restor|load|finished|complete|done|result|after")
_DEDUPLICATION_WINDOW_LINES = 64
_MAX_OTHER_METRICS = 100


class MetricSeries:
    """Converts the matches of `metric` to reports for `reporter`.

    Args:
        needs_pattern_fix: Whether an ambiguity can only be resolved with `trial.patterns`, and not by a longer name.
        max_steps: The step after which the trial may evaluate and save, but not train.
    """

    def __init__(
        self, metric: str, reporter: Reporter, needs_pattern_fix: bool = False, max_steps: int | None = None
    ) -> None:
        self.metric = metric
        self.exceeded_max_steps = False
        self.carried_metrics: dict[str, float] = {}
        """The latest values of the metrics that precede the objective. They are attached to each of its reports."""
        self._trailing_metrics: dict[str, float] = {}
        """The latest values of the metrics that follow it. They can only be attributed to its last report."""
        self._recurring_names: set[str] = set()
        """The trailing metrics that occurred more than once."""
        self._reporter = reporter
        self._needs_pattern_fix = needs_pattern_fix
        self._max_steps = max_steps
        self._announcements = AnnouncementReader(reporter)
        self._gate = ReportGate()
        self._meter_detector = MeterDetector()
        self._reset_matches(priority=(MatchFormat.LOG_MESSAGE, 0))

    def _reset_matches(self, priority: tuple[int, int]) -> None:
        self._priority = priority
        """The (format, negated process rank) of the accepted matches."""
        self.latest_match: MetricMatch | None = None
        self._recent_matches = deque[MetricMatch](maxlen=_DEDUPLICATION_WINDOW_LINES)
        self._recent_lines = deque[str](maxlen=_DEDUPLICATION_WINDOW_LINES)
        self._training_index = 0
        """The number of boosting runs that have ended with their best iteration. It stands in for the fold."""
        self._has_training_ended = False
        self._latest_fold: float | None = None
        self._seen_qualifiers: set[str | None] = set()
        self._unparsable_match: MetricMatch | None = None
        self._closing_summary: MetricMatch | None = None
        """A line such as `best val_loss` that was printed once, after the last report."""
        self._lower_priority_matches = deque[MetricMatch](maxlen=2)

    def discard_reports(self) -> None:
        """Discard all reports, before a rewritten metric file is read again."""
        self._reporter.discard_reports()
        self._gate = ReportGate()
        self._reset_matches(self._priority)

    def add_other_metrics(self, metrics: dict[str, float]) -> None:
        """Record `metrics`, which come from a line or a record that does not contain the objective."""
        carried = self.carried_metrics
        trailing = self._trailing_metrics
        for name, value in metrics.items():
            if name in carried or (self.latest_match is None and len(carried) < _MAX_OTHER_METRICS):
                carried[name] = value
            elif name in trailing:
                self._recurring_names.add(name)
                trailing[name] = value
            elif len(trailing) < _MAX_OTHER_METRICS:
                trailing[name] = value

    def get_final_metrics(self, is_value_from_last_report: bool) -> dict[str, float]:
        """Return the metrics that apply to the trial's value and are not on the line of the last report.

        Unless `is_value_from_last_report`, only the metrics that occurred once apply, such as the model's size.
        """
        if is_value_from_last_report and not self.exceeded_max_steps:
            metrics = self.carried_metrics | self._trailing_metrics
        else:
            metrics = {
                name: value for name, value in self._trailing_metrics.items() if name not in self._recurring_names
            }
        line_metrics = self.latest_match.metrics if self.latest_match else {}
        return {name: value for name, value in metrics.items() if name != self.metric and name not in line_metrics}

    def find_line(self, value: float) -> str | None:
        """Return the output that a recent report with `value` was parsed from."""
        return next((match.displayed_line for match in reversed(self._recent_matches) if match.value == value), None)

    def add_context_line(self, line: str, has_match: bool) -> None:
        """Process what the printed `line` says about the reports around it, after its matches if it `has_match`."""
        if not has_match:
            self._gate.process_line(line)
        self._announcements.process_line(line, has_match)

    def add_matches(self, matches: Sequence[MetricMatch], current_fold: float | None = None) -> None:
        """Process the `matches` on one line. `current_fold` is the fold that an earlier line announced."""
        match = self._select_match(matches)
        if match.value is None:
            self._handle_unparsable_match(match)
            return
        for released_match in self._gate.release_matches(match):
            self._process_match(released_match, current_fold)

    def release_matches(self) -> None:
        """Process the matches that are withheld until more output follows, since their evaluation has ended."""
        for match in self._gate.flush_matches():
            self._process_match(match, None)

    def finalize_reports(self) -> None:
        """After the command has exited, raise TrialError unless its last value of the metric was accepted."""
        self.release_matches()
        latest = self.latest_match
        if latest and len(self._lower_priority_matches) >= min(2, self._reporter.report_count):
            raise self._build_ambiguity_error([latest, self._lower_priority_matches[-1]])
        if unparsable_match := self._unparsable_match:
            if _NUMBER_LIKE_PATTERN.match(unparsable_match.value_text):
                raise build_number_format_error(self.metric, unparsable_match)
            raise TrialError(f"{self.metric} is not a number in `{unparsable_match.line[:MAX_QUOTED_CHARS]}`")
        if self._closing_summary:  # It is the final value under any aggregate, as after restoring the best weights.
            fold = self._reporter.log.folds[-1]
            selection = fold.selection
            self._add_report(self._closing_summary, is_same_step=True)
            fold.selection = selection

    def _process_match(self, match: MetricMatch, current_fold: float | None) -> None:
        """Accept `match`, unless it has a lower priority than the earlier ones, or restates one of them."""
        priority = match.format, -match.process_rank  # In distributed training, only the lowest rank is used.
        if priority < self._priority and self.latest_match:
            accepted_format, _ = self._priority
            is_competing = MatchFormat.LOG_MESSAGE < match.format < accepted_format
            if is_competing and not (match.is_summary or self._is_duplicate(match)):
                self._lower_priority_matches.append(match)
            return
        if priority != self._priority:
            self._reporter.discard_reports()
            self._reset_matches(priority)
        latest = self.latest_match
        starts_training = self._has_training_ended and "round" in match.counters
        if starts_training:
            self._has_training_ended = False
            self._training_index += 1
        if self._announcements.introduces_best_report:
            if latest is None or starts_training:
                self._accept_match(match, current_fold)
            self._announcements.select_match(match)
            self._has_training_ended = True
        elif starts_training:
            self._accept_match(match, current_fold)
        elif latest and match.is_summary and not latest.is_summary and not match.is_later_than(latest):
            is_new_value = not self._is_duplicate(match)
            if is_new_value:
                self._check_same_split(match, latest)
            is_selected = self._announcements.process_summary(match)
            self._closing_summary = match if is_selected and is_new_value else None
        elif not self._is_duplicate(match):
            self._accept_match(match, current_fold)
        elif latest and "final" in match.signature.lower() and match.signature != latest.signature:
            self._announcements.mark_final_evaluation()

    def _accept_match(self, match: MetricMatch, current_fold: float | None) -> None:
        """Report `match` as a new step or as a correction of the current step, unless it is past `max_steps`."""
        latest = self.latest_match
        epoch = match.counters.get("epoch", match.counters.get("round"))
        fold = current_fold if match.fold is None else match.fold
        if fold is None and "round" in match.counters:
            fold = self._training_index
        position = TrainingPosition(match.signature, fold, epoch)
        is_same_step = False
        if latest:
            self._check_same_split(match, latest)
            self._check_same_qualifier(match, latest)
            self._check_same_table(match, latest)
            # Validation results under unchanged counters are updates within one evaluation.
            if match.counters and match.split == "val" and match.prefix == latest.prefix and fold == self._latest_fold:
                is_same_step = not match.is_later_than(latest)
            if is_same_step and self._reporter.report_count == 1:  # The first may be a sanity check.
                self._reporter.discard_reports()
                is_same_step = False
            if not is_same_step and self._max_steps is not None and self._reporter.step >= self._max_steps:
                if match.signature == latest.signature or match.is_later_than(latest):
                    metrics = self.carried_metrics | match.metrics
                    self.exceeded_max_steps = self._reporter.is_past_current_step(metrics, position)
                    return
                is_same_step = True  # A final evaluation, from a different print statement.
        if match.captured_start is None and (average := self._meter_detector.find_average(match)):
            raise build_meter_error(self.metric, [average] if self._meter_detector.is_certain else [average, match])
        is_final_evaluation = (
            latest
            and _follows_training(match, latest)
            and all(match.signature != earlier.signature for earlier in self._recent_matches)
        )
        if self._add_report(match, is_same_step, position) and is_final_evaluation:
            self._announcements.mark_final_evaluation()
        self._latest_fold = fold
        self._unparsable_match = self._closing_summary = None
        self._lower_priority_matches.clear()
        self._recent_lines.append(match.line)
        self._seen_qualifiers.add(match.qualifier)

    def _add_report(self, match: MetricMatch, is_same_step: bool, position: TrainingPosition | None = None) -> bool:
        """Report `match`, and return whether the reporter kept it."""
        step = self._reporter.step if is_same_step else None
        self.latest_match = match
        self._recent_matches.append(match)
        return self._reporter.add_report(
            self.carried_metrics | match.metrics | {self.metric: match.value}, step, position
        )

    def _select_match(self, matches: Sequence[MetricMatch]) -> MetricMatch:
        """Select one of a line's `matches`, preferring numbers that are not summaries. Raise if those disagree."""
        if len(matches) == 1:
            return matches[0]
        preferred = [match for match in matches if not match.is_summary] or list(matches)
        numeric = [match for match in preferred if match.value is not None]
        if not numeric:
            return preferred[0]
        first, *others = numeric
        if conflicting := [match for match in others if not match.has_same_value(first)]:
            raise self._build_ambiguity_error([first, *conflicting[:3]])
        return first

    def _is_duplicate(self, match: MetricMatch) -> bool:
        """Return whether `match` restates the latest value, or repeats a numbered line from another process."""
        latest = self.latest_match
        if latest is None or match.is_later_than(latest):
            return False
        if match.counters and match.line in self._recent_lines:
            return True
        is_other_statement = match.signature != latest.signature or match.format != latest.format
        return is_other_statement and match.has_same_value(latest)

    def _check_same_split(self, match: MetricMatch, latest: MetricMatch) -> None:
        """Raise if `match` is from a different data split than `latest`. A summary may omit its split."""
        if match.split != latest.split and (match.split or not match.is_summary):
            raise self._build_ambiguity_error([latest, match])

    def _check_same_qualifier(self, match: MetricMatch, latest: MetricMatch) -> None:
        """Raise if `match` has a different qualifier than `latest` within one step, as in `generator loss`.

        A match without a qualifier conflicts only if an earlier one had none either, so that the two alternate.
        """
        if match.qualifier == latest.qualifier or match.is_later_than(latest):
            return
        if match.qualifier or None in self._seen_qualifiers:
            raise self._build_ambiguity_error([latest, match])

    def _check_same_table(self, match: MetricMatch, latest: MetricMatch) -> None:
        """Raise if `match` and `latest` are in rows or tables with different labels within one step."""
        if not (match.table_row and latest.table_row) or match.is_later_than(latest) or match.name != self.metric:
            return
        if labels := find_distinguishing_labels(latest.table_row, match.table_row):
            raise build_ambiguity_error(self.metric, [latest, match], self._needs_pattern_fix, labels)

    def _handle_unparsable_match(self, match: MetricMatch) -> None:
        """Ignore `match` if it is prose, such as `saved best val_loss: model.pt`, or else record it as a bad report."""
        latest = self.latest_match
        if latest is None:
            self._unparsable_match = match
            return
        if match.format < latest.format or match.is_summary or match.split != latest.split:
            return
        is_same_statement = match.signature == latest.signature
        is_number_like = _NUMBER_LIKE_PATTERN.match(match.value_text)
        if is_same_statement and is_number_like:
            raise build_number_format_error(self.metric, match)
        if is_same_statement or is_number_like or _MISSING_VALUE_PATTERN.match(match.value_text):
            self._unparsable_match = match

    def _build_ambiguity_error(self, matches: Sequence[MetricMatch]) -> FixableError:
        return build_ambiguity_error(self.metric, matches, self._needs_pattern_fix)


def _follows_training(match: MetricMatch, latest: MetricMatch) -> bool:
    """Return whether `match` comes from a statement after the training loop that printed `latest`."""
    if match.signature == latest.signature or match.is_later_than(latest):
        return False
    closing_words = set(_CLOSING_WORD_PATTERN.findall(match.signature))
    has_new_closing_word = not closing_words.issubset(_CLOSING_WORD_PATTERN.findall(latest.signature))
    return has_new_closing_word or bool(latest.counters and not match.counters)
