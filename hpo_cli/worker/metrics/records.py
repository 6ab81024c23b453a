"""Records are mappings of names to values: JSON objects, table rows, and the entries of metric files."""

import json
import re
from collections.abc import Mapping
from typing import Any

from hpo_cli.worker.metrics.matches import SPLIT_ALIASES, MatchFormat, MetricMatch, parse_metric_name
from hpo_cli.worker.metrics.numbers import parse_number

type Record = dict[str, Any]

POSITION_KEYS = ("epoch", "round", "step", "global_step", "iteration", "fold", "split", "seed", "rank")
_STRING_VALUE_PATTERN = re.compile(
    r"""(?P<key>"[^"\\]{1,100}+"|'[^'\\]{1,100}+')\s*+:\s*+(?P<string>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
)
_ASSIGNMENT_PATTERN = re.compile(r"[^\W\d][\w'\"\\]*+(?:\s*+[=:]|\s++[-+.]?\d)")
_LOG_MESSAGE_KEYS = frozenset({"message", "msg", "event", "text", "log"})


def parse_json_record(line: str) -> Record:
    """Return the JSON object that `line` consists of, or an empty record."""
    try:
        return dict(json.loads(line)) if line.startswith("{") and line.endswith("}") else {}
    except ValueError, RecursionError:
        return {}


def mask_string_values(line: str) -> tuple[str, str | None]:
    """Blank out the string values in the JSON objects or Python dicts in `line` that could be mistaken for reports.

    Returns:
        The masked line, and the masked text that is a structured log record's message, if any.
    """
    messages = []

    def mask_string(match: re.Match[str]) -> str:
        text = match["string"][1:-1]
        if not _ASSIGNMENT_PATTERN.search(text) or (text.startswith("tensor(") and parse_number(text) is not None):
            return match[0]
        if match["key"][1:-1].lower() in _LOG_MESSAGE_KEYS:
            messages.append(text.replace('\\"', '"'))
        return f'{match["key"]}: "..."'

    masked_line = _STRING_VALUE_PATTERN.sub(mask_string, line) if "{" in line else line
    return masked_line, messages[0] if messages else None


def flatten_record(record: Mapping[str, Any], prefix: str = "") -> Record:
    """Return `record` with its nested dicts replaced by dotted keys, each starting with `prefix`."""
    flat_record: Record = {}
    for name, value in record.items():
        if isinstance(value, dict):
            flat_record |= flatten_record(value, f"{prefix}{name}.")
        else:
            flat_record[f"{prefix}{name}"] = value
    return flat_record


def extract_numbers(record: Record) -> dict[str, float]:
    return {name: number for name, value in record.items() if (number := parse_number(value)) is not None}


def _is_stage_label(text: str) -> bool:
    return text in SPLIT_ALIASES or text.startswith("sanity")


def match_record(record: Record, metric: str, match_format: MatchFormat, line: str | None = None) -> MetricMatch | None:
    """Return the match for `metric` in `record`. `val loss` also matches the `loss` of a record labeled `val`.

    `line` is the JSON text of `record`. Without it, a line is synthesized from the position and the split label.
    """
    split_label, base_name = parse_metric_name(metric)
    name = metric if metric in record else base_name
    if name not in record:
        return None
    if line is None:
        value_text = str(record[name]).strip("[]")
        prefix = "".join(
            f"{key}={value} "
            for key, value in record.items()
            if key.lower() in POSITION_KEYS or (isinstance(value, str) and _is_stage_label(value.lower()))
        )
        line = f"{prefix}{name}={value_text}"
        name_start = len(prefix)
    else:
        value_text = json.dumps(record[name]).strip('"[]')
        name_start = line.find(f'"{name}"') + 1
    metrics = extract_numbers(record)
    match = MetricMatch(name, line, name_start, value_text, metrics.get(name), match_format, metrics)
    if name == metric or (match.split_label or "").lower() == split_label:
        return match
    return None
