"""Finds the labelled numbers in a script's output that are not `name=value` pairs, and a pattern for each.

A number's label is the text since the previous value, as in "Accuracy on the 10000 test images: 92 %", or the words
after it, as in "92% accuracy on the test set". One label may list several values, as in "loss, accuracy: (0.3, 92)".
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hpo_cli.scaffolding.metric_names import EXCLUDED_TOKENS, SPLIT_BY_TOKEN, classify_name, split_tokens
from hpo_cli.worker.errors import render_terminal_line
from hpo_cli.worker.metrics.discovery import DiscoveredMetric
from hpo_cli.worker.metrics.matches import MatchFormat, MetricMatch
from hpo_cli.worker.metrics.printed_metrics import parse_metric_pairs

_MAX_LINE_CHARS = 300
_MAX_NAME_WORDS = 3
_VALUE_REGEX = r"([-+]?\d*\.?\d+(?:e[-+]?\d+)?|nan)"
_NUMBER_PATTERN = re.compile(
    r"(?i)(?<![\w.@^-])(?<!\d:)(?P<number>[-+]?(?:\d++\.\d++|\d++|\.\d++)(?:e[-+]?\d++)?+)(?![\w]|[.:-]\d|%\|)"
    r"(?P<suffix> ?%| ?/ ?\d++(?![\w.]))?"
)
_SEPARATOR_REGEX = r"""(?:[:=]|[-=]>|\b(?:is|was|are|were))[\s(\["']*"""
_SEPARATOR_PATTERN = re.compile(rf"{_SEPARATOR_REGEX}\Z")
_LIST_DELIMITER_PATTERN = re.compile(r"\s*(?:[,/|;]|and)?\s*")
_DURATION_PATTERN = re.compile(r" ?(?:m?s|secs?|seconds|mins?|minutes)\b")
_WORD_PATTERN = re.compile(r"[A-Za-z]\w*(?:[@^]\d+|-\d\b)?")
_SPLIT_REGEX = rf"(?P<split>{'|'.join(SPLIT_BY_TOKEN)})"
_TRAILING_SPLIT_PATTERN = re.compile(rf"(?i)(?: [a-z]+)? (?:(?:on|for|in) (?:the )?|\((?=\w+\))){_SPLIT_REGEX}\b")
_TRAILING_MEASURE_PATTERN = re.compile(rf"(?i) (?:{_SPLIT_REGEX} )?(?P<measure>[a-z]\w*+)(?!\W*\d)")
_FILLER_WORDS = ("is", "was", "are", "were", "of", "on", "for", "in", "the", "and", "set", "data")


@dataclass(frozen=True)
class PhraseMetric(DiscoveredMetric):
    """A metric whose name is made up, and which only `pattern` reads."""

    pattern: str = ""


class _Label(NamedTuple):
    """What the text of a line says about one of its values."""

    measure: str | None
    """The word that names a loss, a score or a reward."""
    split: str | None
    suffix: str = ""
    """The text after the value that belongs to its label."""


def discover_phrase_metrics(lines: Iterable[str]) -> list[PhraseMetric]:
    """Return a metric for each labelled number of each print statement in `lines`, unless a pair already names it."""
    values_by_key: dict[tuple[str, str], list[float]] = {}
    line_by_key = {}
    for line in lines:
        line = render_terminal_line(line).strip()
        for name, pattern, value in _iter_named_values(line) if len(line) <= _MAX_LINE_CHARS else ():
            values_by_key.setdefault((name, pattern), []).append(value)
            line_by_key[name, pattern] = line
    return [
        PhraseMetric(name, None, len(values), tuple(values), line_by_key[name, pattern], pattern)
        for (name, pattern), values in values_by_key.items()
    ]


def build_value_pattern(line: str, value_start: int, label_start: int | None = None) -> str:
    """Return a pattern that captures the number at `value_start` in lines like `line`.

    Digits from `label_start` up to the end of that word, as in `Acc@1`, are literal.
    """
    word = _WORD_PATTERN.match(line, label_start) if label_start is not None else None
    name, name_start = (word[0], word.start()) if word else ("", value_start)
    occurrence = MetricMatch(name, line, name_start, "", None, MatchFormat.PAIR, captured_start=value_start)
    return occurrence.build_pattern(_VALUE_REGEX)


def _iter_named_values(line: str) -> Iterator[tuple[str, str, float]]:
    """Yield a name, a pattern and the value of each labelled number in `line` that the built-in rules would miss."""
    groups = list(_iter_value_groups(line))
    pairs = parse_metric_pairs(line, MatchFormat.BARE, keep_labels=True) if groups else {}
    heading = None
    for label_start, numbers in groups:
        text = line[label_start : numbers[0].start()]
        words = _WORD_PATTERN.findall(text)
        labels = _parse_listed_labels(words, len(numbers))
        is_list = bool(labels)
        labels = labels or [_parse_label(line, text, numbers[0], heading)]
        # In "Accuracy: train 0.9, test 0.8", one measure heads the values of several splits.
        has_split_last = bool(labels[0].suffix) or any(word.lower() in SPLIT_BY_TOKEN for word in words[-1:])
        heading = labels[0].measure if has_split_last else None
        for label, number in zip(labels, numbers, strict=False):
            value = float(number["number"])
            pair_names = [name for name, pair_value in pairs.items() if pair_value == value]
            is_named = any(classify_name(name)[1] or not label.measure for name in pair_names)
            name = _build_name(label, words)
            if name and (is_list or label.suffix or not is_named):
                word_starts = [word.start() for word in _WORD_PATTERN.finditer(line, label_start, number.start())]
                literal_start = next(
                    (start for start in word_starts if line.startswith(f"{label.measure}", start)), None
                )
                pattern = build_value_pattern(line, number.start(), literal_start)
                if "/" in (number["suffix"] or ""):
                    pattern += r" ?/ ?\d+" if label.suffix else " ?/"
                elif label.suffix:
                    pattern += " ?%" if number["suffix"] else ""
                yield name, pattern + re.escape(label.suffix), value


def _iter_value_groups(line: str) -> Iterator[tuple[int, list[re.Match[str]]]]:
    """Yield the index at which each label in `line` starts, and the consecutive values that follow the label."""
    label_start = 0
    numbers: list[re.Match[str]] = []
    for number in _NUMBER_PATTERN.finditer(line):
        if numbers and _LIST_DELIMITER_PATTERN.fullmatch(line, numbers[-1].end(), number.start()):
            numbers.append(number)
            continue
        if numbers:
            yield label_start, numbers
            label_start, numbers = numbers[-1].end(), []
        if _DURATION_PATTERN.match(line, number.end()):
            label_start = number.end()
        elif _is_value(line, number):
            numbers = [number]
    if numbers:
        yield label_start, numbers


def _is_value(line: str, number: re.Match[str]) -> bool:
    """Return False if `number` is a count within a label, as in "after epoch 3" and "on the 10000 test images"."""
    if not number["number"].lstrip("+-").isdecimal() or "%" in (number["suffix"] or ""):
        return True
    has_separator = _SEPARATOR_PATTERN.search(line, 0, number.start())
    return bool(has_separator) and not re.match(r" [a-z]{4}", line[number.end() :])


def _parse_listed_labels(words: Sequence[str], value_count: int) -> list[_Label]:
    """Return a label for each of `value_count` values, if `words` list that many measures or that many splits."""
    measures = [word for word in words if _is_measure(word)]
    splits = [word for word in words if word.lower() in SPLIT_BY_TOKEN]
    if value_count < 2:
        return []
    if len(measures) == value_count:
        return [_Label(measure, splits[-1] if splits else None) for measure in measures]
    if len(splits) == value_count:
        return [_Label(measures[-1] if measures else None, split) for split in splits]
    return []


def _parse_label(line: str, text: str, number: re.Match[str], heading: str | None) -> _Label:
    """Return the label of `number`, which follows `text` in `line`. `heading` is its measure if `text` has none."""
    words = _WORD_PATTERN.findall(text)
    content_words = [word for word in words if word.lower() not in (*_FILLER_WORDS, *SPLIT_BY_TOKEN)]
    # Without a separator, a word between the measure and the value changes its meaning, as in "loss decreased 0.1".
    measure_words = content_words if _SEPARATOR_PATTERN.search(text) else content_words[-1:]
    measure = next(filter(_is_measure, reversed(measure_words)), None) if content_words else heading
    split = MetricMatch("", line, number.start(), "", None, MatchFormat.PAIR).split_label
    split = next((word for word in reversed(words) if word.lower() in SPLIT_BY_TOKEN), split)
    suffix = ""
    trailing = _TRAILING_MEASURE_PATTERN.match(line, number.end())
    if not measure and trailing and _is_measure(trailing["measure"]):
        measure, split, suffix = trailing["measure"], trailing["split"] or split, trailing[0]
    if trailing := _TRAILING_SPLIT_PATTERN.match(line, number.end()):
        split, suffix = trailing["split"], trailing[0]
    return _Label(measure, split, suffix)


def _is_measure(word: str) -> bool:
    return classify_name(word)[1] is not None


def _build_name(label: _Label, words: Sequence[str]) -> str:
    """Return the name of the value that has `label`. `words` are those before it, and may give no name."""
    if label.measure:
        tokens = [token for word in words for token in split_tokens(word) if token in EXCLUDED_TOKENS]
        tokens = [token for token in tokens if token not in split_tokens(label.measure)] + [label.measure]
    else:
        tokens = [word for word in words if word.lower() not in _FILLER_WORDS and word != label.split]
        tokens = [
            word for word in tokens[-_MAX_NAME_WORDS:] if not (_is_measure(word) or word.lower() in SPLIT_BY_TOKEN)
        ]
    if not (tokens or label.split in words):
        return ""
    has_own_split = any(token in SPLIT_BY_TOKEN for word in tokens for token in split_tokens(word))
    return "_".join(filter(None, [None if has_own_split else label.split, *tokens])).lower()
