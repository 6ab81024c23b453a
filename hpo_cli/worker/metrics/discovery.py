"""Lists every metric that a trial printed or wrote, for `hpo init` and for a trial that lacks the objective."""

import difflib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from hpo_cli.core.diagnostic_log import suppress_and_log
from hpo_cli.worker.errors import TrialError, render_terminal_line
from hpo_cli.worker.fixes import METRIC_KEY, SOURCE_KEY, Fix
from hpo_cli.worker.metrics.file_metrics import FileTailer
from hpo_cli.worker.metrics.matches import SPLIT_ALIASES, MatchFormat, MetricMatch
from hpo_cli.worker.metrics.metric_files import detect_format, infer_metric_source
from hpo_cli.worker.metrics.printed_metrics import parse_metric_pairs
from hpo_cli.worker.metrics.records import extract_numbers, mask_string_values, parse_json_record
from hpo_cli.worker.metrics.streams import LineSplitter
from hpo_cli.worker.metrics.tables import TableParser

MAX_LOG_BYTES = 1 << 19
_MAX_LINE_CHARS = 2000
_MAX_DIRECTORIES = 200
_MAX_FILES = 20
_MAX_RECORDS_PER_FILE = 20_000
_MAX_LISTED_SOURCES = 4
_MAX_LISTED_NAMES = 12
_MAX_REPLAYED_METRICS = 5
_GENERATED_FILE_NAMES = ("params.json", "config.json")
"""hpo writes these into the trial's directory."""
_PERCENTAGE_BAR_PATTERN = re.compile(r":? *\d{1,3}%\||: \d+ ?[a-z]+ \[(?=\d\d:)")
"""The progress that tqdm prints after a bar's description, as in `Map: 100%|` or `Map: 32 examples [00:00`."""
_LEADING_SPLIT_PATTERN = re.compile(rf"(?i)\W*({'|'.join(SPLIT_ALIASES)})\b")


@dataclass(frozen=True)
class DiscoveredMetric:
    """A metric that occurred `count` times in a trial's output or in one of its files."""

    name: str
    metric_source: str | None
    """The value of `trial.metrics_from` that would read it, or None if it was printed."""
    count: int
    values: tuple[float, ...] = field(default=(), compare=False)
    line: str = field(default="", compare=False)
    """The last line on which it was printed, unless that is a table's row."""


def discover_metrics(
    log_path: str, trial_directory: str, other_paths: Iterable[str] = (), cwd: str = ""
) -> list[DiscoveredMetric]:
    """Return the metrics in `log_path`, in the files under `trial_directory`, and in `other_paths` under `cwd`."""
    discovered = _group_by_name(_iter_printed_numbers(log_path), None)
    paths = []
    for directory, _, file_names in islice(os.walk(trial_directory), _MAX_DIRECTORIES):
        paths += [os.path.join(directory, file_name) for file_name in sorted(file_names)]
    paths += other_paths
    for path in islice(filter(_is_metric_file, paths), _MAX_FILES):
        with suppress_and_log(ImportError, OSError, TrialError):
            records = islice(FileTailer(path, None).read_records(is_complete=True), _MAX_RECORDS_PER_FILE)
            numbers = ((extract_numbers(record), "") for record in records)
            discovered += _group_by_name(numbers, infer_metric_source(path, trial_directory, cwd))
    return discovered


def _group_by_name(
    numbers: Iterable[tuple[dict[str, float], str]], metric_source: str | None
) -> list[DiscoveredMetric]:
    """Return a metric of `metric_source` for each name in `numbers`, which has each line's values and its text."""
    values_by_name: dict[str, list[float]] = {}
    line_by_name = {}
    for line_values, line in numbers:
        for name, value in line_values.items():
            values_by_name.setdefault(name, []).append(value)
            line_by_name[name] = line
    return [
        DiscoveredMetric(name, metric_source, len(values), tuple(values), line_by_name[name])
        for name, values in values_by_name.items()
    ]


def suggest_metrics(
    missing_name: str, discovered: list[DiscoveredMetric], verify_fixes: Callable[[list[Fix]], list[Fix]]
) -> str:
    """List the `discovered` metrics, and offer the one most similar to `missing_name` that `verify_fixes` accepts."""
    if not discovered:
        return f"No metric was found. Print one, as in `{missing_name}=0.31`, or write it to a file in HPO_TRIAL_DIR."

    def get_sort_key(metric: DiscoveredMetric) -> tuple[float, int]:
        return difflib.SequenceMatcher(None, missing_name.lower(), metric.name.lower()).ratio(), metric.count

    ranked = sorted(discovered, key=get_sort_key, reverse=True)
    lines = ["It did give these:"]
    for metric_source in islice(dict.fromkeys(metric.metric_source for metric in ranked), _MAX_LISTED_SOURCES):
        names = dict.fromkeys(metric.name for metric in ranked if metric.metric_source == metric_source)
        location = f"in {metric_source}" if metric_source else "printed"
        lines.append(f"  {location}: {', '.join(islice(names, _MAX_LISTED_NAMES))}")
    for metric in ranked[:_MAX_REPLAYED_METRICS]:
        if fixes := verify_fixes([Fix({METRIC_KEY: metric.name, SOURCE_KEY: metric.metric_source})]):
            for fix in fixes:
                lines += [f"To use {metric.name}, add: {fix.format_options()}", f"  That gives {fix.describe_result()}"]
            break
    return "\n".join(lines)


def read_log_lines(log_path: str) -> list[str]:
    """Return the last lines of `log_path`, without warnings and tracebacks."""
    with open(log_path, "rb") as file:
        file.seek(max(0, os.path.getsize(log_path) - MAX_LOG_BYTES))
        data = file.read(MAX_LOG_BYTES)
    splitter = LineSplitter([b""])  # The empty substring disables the prefilter.
    return list(splitter.split_chunk(data + b"\n"))


def _iter_printed_numbers(log_path: str) -> Iterator[tuple[dict[str, float], str]]:
    """Yield the numbers by name on each line in the tail of `log_path`, and the line unless it ends a table or row."""
    lines = [render_terminal_line(line).strip() for line in read_log_lines(log_path)]
    table_parser = TableParser()
    for line in (*lines, ""):  # The empty line ends a table that is still open.
        json_record = parse_json_record(line)
        record = json_record or table_parser.parse_line(line)
        # Any line of prose can pass for a header, so a line with `name: value` is not taken for a row.
        is_false_row = record and not json_record and parse_metric_pairs(line, MatchFormat.PAIR)
        if record and not (is_false_row and table_parser.latest_row):
            yield extract_numbers(record), line if json_record else ""
            continue
        leading_split = _LEADING_SPLIT_PATTERN.match(line)  # As in "Test set: loss 0.3".
        line = line[:_MAX_LINE_CHARS]
        pairs = parse_metric_pairs(
            mask_string_values(_PERCENTAGE_BAR_PATTERN.sub(" |", line))[0], MatchFormat.BARE, keep_labels=True
        )
        yield {_qualify_name(name, line) if leading_split else name: value for name, value in pairs.items()}, line


def _qualify_name(name: str, line: str) -> str:
    """Return the one-word `name` after the split label that is nearest to it in `line`, as the reader matches it."""
    occurrence = re.search(rf"\b{name}\b", line) if name.isalpha() else None
    label = MetricMatch(name, line, occurrence.start(), "", None, MatchFormat.BARE).split_label if occurrence else None
    return f"{label} {name}" if label else name


def _is_metric_file(path: str) -> bool:
    file_name = os.path.basename(path)
    file_format = detect_format(path)
    if file_format is None or file_name in _GENERATED_FILE_NAMES:
        return False
    return file_format != "tensorboard" or "tfevents" in file_name
