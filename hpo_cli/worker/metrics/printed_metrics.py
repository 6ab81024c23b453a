"""Finds the objective and other metrics in a command's printed lines. docs/trials.md specifies the rules."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice

from hpo_cli.worker.errors import MAX_QUOTED_CHARS, render_terminal_line
from hpo_cli.worker.fixes import METRIC_KEY, PATTERN_KEY_PREFIX, Fix, FixableError
from hpo_cli.worker.metrics import announcements
from hpo_cli.worker.metrics.matches import SPLIT_ALIASES, MatchFormat, MetricMatch, parse_fold_index, parse_metric_name
from hpo_cli.worker.metrics.numbers import VALUE_REGEX, find_enclosing_number, parse_captured_number, to_float
from hpo_cli.worker.metrics.patterns import compile_pattern, search_with_timeout
from hpo_cli.worker.metrics.records import Record, extract_numbers, mask_string_values, match_record, parse_json_record
from hpo_cli.worker.metrics.series import MetricSeries
from hpo_cli.worker.metrics.tables import TableParser, has_label

_MAX_MATCHES_PER_LINE = 200
_MAX_STANDALONE_LINE_CHARS = 200
_MAX_NAME_CHARS = 100
_MAX_VALUE_TEXT_CHARS = 60
_MATCH_ALL_SUBSTRING = b""

_NAME_BOUNDARY_REGEX = r"(?<![\w/@-])(?<!\w\.)"
_LABEL_REGEX = rf"(?:(?P<label>(?i:{'|'.join(SPLIT_ALIASES)})|\w{{1,40}}+'s) )?"
"""An optional split label, or a data set's name as LightGBM prints it: `valid_0's`."""
_NAME_REGEX = rf"{_NAME_BOUNDARY_REGEX}{_LABEL_REGEX}(?P<name>[^\W\d][\w/.@-]{{0,200}}+)"
_SEPARATOR_REGEXES = {
    MatchFormat.PAIR: r"['\"]?+\s*+[=:]\s*+",
    MatchFormat.BARE: r"[ \t]++(?=[-+\[]?\.?\d|(?i:nan|inf|none)\b)",
}
"""The text between a name and its value, in decreasing priority."""
_ANY_METRIC_PATTERNS = {
    match_format: re.compile(rf"{_NAME_REGEX}{separator}{VALUE_REGEX}")
    for match_format, separator in _SEPARATOR_REGEXES.items()
}
_CURSOR_UP_PATTERN = re.compile(r"\x1b\[\d{0,3}A\s*+\Z")


class PrintedMetricReader:
    """Adds reports to `series` from printed lines.

    Args:
        patterns: The user's regular expressions by metric name. Each replaces the built-in rules for its metric.
        step_metric: The name of the metric that holds a report's step.
    """

    def __init__(self, series: MetricSeries, patterns: Mapping[str, str], step_metric: str | None = None) -> None:
        self._series = series
        self._metric = series.metric
        self._step_metric = step_metric
        self._user_patterns = {name: compile_pattern(pattern) for name, pattern in patterns.items()}
        # `val loss` also matches the `loss` in "Val: epoch 3, loss=0.3".
        self._split_label, self._base_name = parse_metric_name(self._metric)
        names = {name for name in (self._metric, self._base_name, step_metric) if name}
        self._name_patterns = {
            (name, match_format): re.compile(rf"{_NAME_BOUNDARY_REGEX}{re.escape(name)}{separator}(?:{VALUE_REGEX})?")
            for name in names
            for match_format, separator in _SEPARATOR_REGEXES.items()
        }
        # `bbox AP` also matches the column `AP` in a table whose title or row is labeled `bbox`.
        words = self._metric.split(" ")
        self._label_by_column = {" ".join(words[index:]): " ".join(words[:index]) for index in range(1, len(words))}
        can_prefilter = not patterns and all(name.isascii() and "/" not in name for name in names)
        substrings = [name.encode() for name in (*names, words[-1])] + list(announcements.PREFILTER_SUBSTRINGS)
        self.prefilter_substrings = substrings if can_prefilter else [_MATCH_ALL_SUBSTRING]
        """Output that contains none of these holds no report."""
        self._table_parser = TableParser([self._metric, *self._label_by_column])
        self._current_fold: float | None = None

    def process_line(self, line: str) -> Iterator[None]:
        """Parse `line`, and yield once if it contains the objective."""
        # A line that moves the cursor up is one of several stacked progress bars, which will be redrawn.
        if not line or _CURSOR_UP_PATTERN.search(line[-64:]):
            return
        line = render_terminal_line(line).strip()
        matches = self._parse_line(line)
        if matches:
            self._series.add_matches(matches, self._current_fold)
        self._series.add_context_line(line, has_match=bool(matches))
        if matches:
            yield

    def flush_reports(self) -> Iterator[None]:
        """End a table that is still open when the output ends, by processing a blank line."""
        return self.process_line(" ")

    def _parse_line(self, line: str) -> list[MetricMatch]:
        """Return the objective's matches in `line`. Without any, pass the line's other metrics to the series."""
        if line.lstrip("=-*#[ ").lower().startswith("fold"):
            self._current_fold = parse_fold_index(line)
        if self._metric in self._user_patterns:
            captured_match = self._capture_value(self._metric, line)
            matches = [captured_match] if captured_match else []
        elif record_match := match_record(parse_json_record(line), self._metric, MatchFormat.RECORD, line):
            return [record_match]
        elif table_match := self._match_table(line):
            return [table_match]
        else:
            line, log_message = mask_string_values(line)
            matches = self._match_objective_name(line)
            if not matches and log_message and (matches := self._match_objective_name(log_message)):
                line = log_message
                for match in matches:
                    match.format = MatchFormat.LOG_MESSAGE
        self._update_carried_metrics(line)
        metrics = parse_metric_pairs(line, matches[0].format) if matches else _parse_standalone_metrics(line)
        metrics = {name: value for name, value in metrics.items() if name not in self._user_patterns}
        for match in matches:
            match.metrics = metrics
        if metrics and not matches:
            self._series.add_other_metrics(metrics)
        return matches

    def _match_table(self, line: str) -> MetricMatch | None:
        """Pass `line` to the table parser, and return the objective's match in the record that it completes."""
        record = self._table_parser.parse_line(line)
        if self._table_parser.headers and _MATCH_ALL_SUBSTRING not in self.prefilter_substrings:
            self.prefilter_substrings.append(_MATCH_ALL_SUBSTRING)  # A table's rows do not contain the name.
        if not record:
            return None
        for name in filter(None, (self._metric, self._step_metric)):
            _add_unqualified_key(record, name)
        match = match_record(record, self._metric, MatchFormat.TABLE)
        row = self._table_parser.latest_row
        for column, label in self._label_by_column.items():
            if not match and row and has_label(row, label):
                match = match_record(record, column, MatchFormat.TABLE)
        if match:
            match.table_row = row
        else:
            self._series.add_other_metrics(extract_numbers(record))
        return match

    def _update_carried_metrics(self, line: str) -> None:
        """Read the step and the metrics with user patterns from `line`. They need not be on the objective's line."""
        step_metric = self._step_metric
        if step_metric and step_metric not in self._user_patterns and step_metric in line:
            step = self._find_first_value(step_metric, line)
            if step is not None:
                self._series.carried_metrics[step_metric] = step
        for name in self._user_patterns:
            if name != self._metric and (match := self._capture_value(name, line)) and match.value is not None:
                self._series.carried_metrics[name] = match.value

    def _find_first_value(self, name: str, line: str) -> float | None:
        for match_format in _SEPARATOR_REGEXES:
            for match in self._iter_matches(name, line, match_format):
                if match.value is not None:
                    return match.value
        return None

    def _capture_value(self, metric: str, line: str) -> MetricMatch | None:
        """Return what the pattern for `metric` captures in `line`. Raise FixableError if that is part of a number."""
        pattern = self._user_patterns[metric]
        regex_match = search_with_timeout(metric, pattern, line)
        if not regex_match:
            return None
        captured_text = regex_match[1] or ""
        value_text = captured_text.strip()
        value_start = max(0, regex_match.start(1)) + len(captured_text) - len(captured_text.lstrip())
        value_span = value_start, value_start + len(value_text)
        number_span = find_enclosing_number(line, value_span, regex_match.span(), pattern.pattern)
        match = _build_captured_match(line, *number_span)
        if number_span == value_span:
            return match
        problem = (
            f"trial.patterns.{metric} captures only {value_text} of {match.value_text} in `{line[:MAX_QUOTED_CHARS]}`"
        )
        fixes = [Fix({PATTERN_KEY_PREFIX + metric: match.build_pattern()}, match.value, line)]
        raise FixableError(problem, fixes, "print the number in full, with a decimal point")

    def _match_objective_name(self, line: str) -> list[MetricMatch]:
        """Return the matches in `line` of the objective's full name, or else of its base name under its split label."""
        if self._base_name not in line:
            return []
        for match_format in _SEPARATOR_REGEXES:
            matches = list(self._iter_matches(self._metric, line, match_format))
            if not matches and self._split_label:
                matches = [
                    match
                    for match in self._iter_matches(self._base_name, line, match_format)
                    if (match.split_label or "").lower() == self._split_label
                ]
            if matches:
                return matches
        return []

    def _iter_matches(self, name: str, line: str, match_format: MatchFormat) -> Iterator[MetricMatch]:
        for regex_match in islice(self._name_patterns[name, match_format].finditer(line), _MAX_MATCHES_PER_LINE):
            value_text = regex_match["number"]
            value = to_float(value_text) if value_text else None
            if value is None:
                following_text = line[regex_match.end() : regex_match.end() + _MAX_VALUE_TEXT_CHARS]
                value_text = following_text.split(" ")[0].rstrip(",;")
            yield MetricMatch(name, line, regex_match.start(), value_text, value, match_format)


def _build_captured_match(line: str, value_start: int, value_end: int) -> MetricMatch:
    """Return the match for a value that a pattern captured in `line`. The word before it serves as the name."""
    text_before_value = line[:value_start].rstrip(" \t=:'\"[(")
    name = text_before_value[-_MAX_NAME_CHARS:].rpartition(" ")[2]
    name_start = len(text_before_value) - len(name)
    value_text = line[value_start:value_end]
    value = parse_captured_number(value_text)
    return MetricMatch(name, line, name_start, value_text, value, MatchFormat.PAIR, captured_start=value_start)


def _add_unqualified_key(record: Record, name: str) -> None:
    """If `record` lacks `name` but has one key such as `eval/{name}`, copy its value. Raise if it has several."""
    if name in record:
        return
    keys = [key for key in record if key.endswith(f"/{name}")]
    if len(keys) > 1:
        fixes = [Fix({METRIC_KEY: key}) for key in keys]
        raise FixableError(f"`{name}` matches different things", fixes, f"name one of {', '.join(keys)}")
    if keys:
        record[name] = record[keys[0]]


def parse_metric_pairs(line: str, match_format: MatchFormat, keep_labels: bool = False) -> dict[str, float]:
    """Return every `name=value` metric in `line`, and also every `name value` if `match_format` is BARE.

    A name keeps a preceding label such as `val` if it occurs more than once, or if `keep_labels` is set.
    """
    pair_formats = (MatchFormat.BARE, MatchFormat.PAIR) if match_format == MatchFormat.BARE else (MatchFormat.PAIR,)
    regex_matches: list[re.Match[str]] = []
    for pair_format in pair_formats:
        regex_matches += islice(_ANY_METRIC_PATTERNS[pair_format].finditer(line), _MAX_MATCHES_PER_LINE)
    name_counts = Counter(regex_match["name"] for regex_match in regex_matches)
    metrics = {}
    for regex_match in regex_matches:
        name = regex_match["name"]
        if regex_match["label"] and (keep_labels or name_counts[name] > 1):
            name = f"{regex_match['label']} {name}"
        metrics[name] = to_float(regex_match["number"])
    return metrics


def _parse_standalone_metrics(line: str) -> dict[str, float]:
    """Return the metrics in `line` if it contains no other words or numbers."""
    if len(line) > _MAX_STANDALONE_LINE_CHARS or not ("=" in line or ":" in line):
        return {}
    if record := parse_json_record(line):
        return extract_numbers(record)
    remaining_text = _ANY_METRIC_PATTERNS[MatchFormat.PAIR].sub("", line)
    if re.search(r"\w{3}|\d", remaining_text):
        return {}
    return parse_metric_pairs(line, MatchFormat.PAIR, keep_labels=True)
