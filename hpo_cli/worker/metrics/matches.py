"""One occurrence of a metric in a trial's output, and what the surrounding text says about it."""

import re
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "validating", "dev", "eval", "evaluation", "evaluating"), "val"),
}
"""Maps each label of a data split to `train`, `val` or `test`."""

_CONTEXT_CHARS = 300
_COUNTER_SEARCH_CHARS = 1000
_SPLIT_LABEL_PATTERN = re.compile(
    rf"(?i)(?<![\w/.-])(?<!after )(?<!before )(?<!finished )(?<!of )({'|'.join(SPLIT_ALIASES)})(?![\w/-]|\.\w)"
    r"(?! +(?:is |was )?(?:complete|finish|done|end|stop|time|took|step|epoch\w* (?:done|end)))"
)
"""A split label that stands alone, except in prose such as "after training" or "training is done"."""
_SPLIT_IN_NAME_PATTERN = re.compile(rf"(?i)(?<![a-z])({'|'.join(SPLIT_ALIASES)})(?![a-z])")
_SUMMARY_WORDS = frozenset({"best", "min", "minimum", "max", "maximum", "lowest", "highest", "previous", "far"})
_STOP_WORD_PATTERN = re.compile(
    r"(?i)final|last|current|new|the|a|with|and|of|at|is|set|model|mean|average|avg|total|overall|cv|epoch|step|batch"
    r"|info|debug|\w+ed|done"
)
"""Words that do not change the meaning of the metric that follows them."""
_TRAILING_WORD_PATTERN = re.compile(r"(?<![\w=/.'\"-])([A-Za-z][A-Za-z0-9]*|\w+'s) \Z")
_INDEX_SUFFIX = r"(?![a-z])['\"]?\s*+[=:#]?\s*+\[?\s*+(\d++(?:\.\d++)?)"
_COUNTER_PATTERN = re.compile(
    rf"(?i)(?<![a-z])(epoch|round|step|iter(?:ation)?|episode|batch|update){_INDEX_SUFFIX}|^\[?(\d++)(?:\]|:\t)"
)
"""A counter such as `epoch 3`, or the `[3]` or `3:` with which boosting libraries start the line of a round."""
_WHOLE_NUMBER_PATTERN = re.compile(r"\d++(?:\.0)?+(?!\.?\d|e-)")
_FOLD_PATTERN = re.compile(rf"(?i)(?<![\w-])(?:fold|split|seed){_INDEX_SUFFIX}")
_PROCESS_RANK_PATTERN = re.compile(
    rf"(?i)(?<![a-z])(?<!lora_)(?:rank|\[default|\[gpu|\[worker|\[process){_INDEX_SUFFIX}"
)
_NUMBER_PATTERN = re.compile(r"[-+]?\d[\d.,]*+(?:e[-+]?\d++)?")
_NON_LETTERS_PATTERN = re.compile(r"[\W\d]++")
_PATTERN_TOKEN_PATTERN = re.compile(
    r"(?P<timestamp>\d{4}[-/]\d\d[-/]\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d++)?)|"
    rf"(?P<bar>[▀-▟━╸╺]++)|(?P<number>{_NUMBER_PATTERN.pattern}|\b(?i:nan|inf)\b)|(?P<space>\s++)|."
)
_REGEX_BY_TOKEN_KIND = {"timestamp": r"[-\d/ T:.,]+", "bar": r"[^|]*?", "number": r"\s*[-+\w.,]+", "space": r"\s*"}


class MatchFormat(IntEnum):
    """The syntax of a match, in increasing priority. After a match in one format, lower ones are not reports."""

    LOG_MESSAGE = 0
    """Text in the message of a JSON log record."""
    BARE = 1
    """`loss 0.3`"""
    TABLE = 2
    """A cell of a printed table."""
    PAIR = 3
    """`loss=0.3` or `loss: 0.3`"""
    RECORD = 4
    """A JSON object, or a record of a metric file."""


class TableRow(NamedTuple):
    """A row of a column table, with the text that may tell it from the rows of other metrics."""

    line: str
    title: str
    """The last line of text above the table's header."""
    label: str | None
    """The first cell, if it is a name such as a class or a data set."""


@dataclass
class MetricMatch:
    """An occurrence of the metric `name` in `line`."""

    name: str
    line: str
    name_start: int
    """The index of `name` in `line`."""
    value_text: str
    """The text at the position of the value. It may not be a number."""
    value: float | None
    format: MatchFormat
    metrics: dict[str, float] = field(default_factory=dict)
    """All the metrics on the line."""
    captured_start: int | None = None
    """The index of `value_text` in `line`, if a pattern selected it and it need not follow the name."""
    table_row: TableRow | None = None
    """The row that a column table's match is in. `line` is then synthesized."""

    @property
    def displayed_line(self) -> str:
        """The output to quote in a message."""
        return f"{self.table_row.title} {self.table_row.line}".strip() if self.table_row else self.line

    @property
    def value_start(self) -> int:
        """The index of `value_text` in `line`."""
        if self.captured_start is not None:
            return self.captured_start
        return self.line.find(self.value_text, self.name_start + len(self.name))

    @property
    def text_before_value(self) -> str:
        return self.line[: self.value_start]

    @property
    def prefix(self) -> str:
        """The text before the name."""
        return self.line[max(0, self.name_start - _CONTEXT_CHARS) : self.name_start]

    @cached_property
    def signature(self) -> str:
        """The words of `prefix`, which are the same for all lines from one print statement."""
        return build_signature(self.prefix)

    @cached_property
    def split_label(self) -> str | None:
        """The nearest label such as `train` or `Validation` before the name, or else one that no number follows."""
        if preceding_labels := list(_SPLIT_LABEL_PATTERN.finditer(self.prefix)):
            return preceding_labels[-1][0]
        context_end = self.name_start + _CONTEXT_CHARS
        following_label = _SPLIT_LABEL_PATTERN.search(self.line, self.name_start + len(self.name), context_end)
        if following_label and not _NUMBER_PATTERN.search(self.line, following_label.end(), context_end):
            return following_label[0]
        return None

    @cached_property
    def split(self) -> str | None:
        """The value's data split. A name such as `val_loss` determines it, unless a test label directly precedes."""
        label_split = SPLIT_ALIASES.get((self.split_label or "").lower())
        label_in_name = _SPLIT_IN_NAME_PATTERN.search(self.name)
        if not label_in_name:
            return label_split
        if label_split == "test":
            text_after_label = self.prefix.rpartition(self.split_label or " ")[2]
            if not _NUMBER_PATTERN.search(text_after_label):
                return label_split
        return SPLIT_ALIASES[label_in_name[0].lower()]

    @cached_property
    def qualifier(self) -> str | None:
        """A word directly before the name that may denote a different metric, as in `generator loss`."""
        word_match = _TRAILING_WORD_PATTERN.search(self.prefix)
        if not word_match:
            return None
        word = word_match[1]
        return None if _STOP_WORD_PATTERN.fullmatch(word) or word.lower() in SPLIT_ALIASES else word

    @property
    def is_summary(self) -> bool:
        """Whether the value summarizes earlier reports, as in `best val_loss`."""
        text_after_last_number = _NUMBER_PATTERN.split(self.prefix)[-1]
        return not _SUMMARY_WORDS.isdisjoint(_NON_LETTERS_PATTERN.split(text_after_last_number.lower()))

    @cached_property
    def counters(self) -> dict[str, float]:
        """The progress counters on the line, such as `{"epoch": 3}`."""
        return {
            (counter[1] or "round").lower(): float(counter[2] or counter[3])
            for counter in _COUNTER_PATTERN.finditer(self.line[:_COUNTER_SEARCH_CHARS])
            if not self._is_metric_suffix(counter)
        }

    def _is_metric_suffix(self, counter: re.Match[str]) -> bool:
        """Return whether `counter` ends a metric's name, as in `val_loss_epoch=0.3` but not in `global_step=3`."""
        if not self.line.endswith("_", 0, counter.start()):
            return False
        is_own_name = self.name_start < counter.start() < self.name_start + len(self.name)
        return is_own_name or not _WHOLE_NUMBER_PATTERN.match(self.line, counter.start(2))

    @property
    def fold(self) -> float | None:
        return parse_fold_index(self.line)

    @property
    def process_rank(self) -> int:
        """The rank of the process that printed the line in distributed training, or 0."""
        rank_match = _PROCESS_RANK_PATTERN.search(self.prefix)
        return int(float(rank_match[1])) if rank_match else 0

    def is_later_than(self, other: MetricMatch) -> bool:
        """Return whether a counter is greater here than in `other`."""
        return any(count > other.counters.get(name, count) for name, count in self.counters.items())

    def has_same_value(self, other: MetricMatch) -> bool:
        """Return whether the value equals that of `other`, to the precision that either was printed with."""
        if self.value is None or other.value is None:
            return False
        if repr(self.value) == repr(other.value):  # Also true for two NaNs.
            return True
        difference = abs(self.value - other.value)
        return any(difference <= _compute_rounding_tolerance(match.value_text) for match in (self, other))

    def build_pattern(self, value_pattern: str = r"(\S+)") -> str:
        """Return a regular expression for lines like this one. It ends with `value_pattern`, which has the group."""
        # Digits in the name, as in `Acc@1`, are literal. The name that a pattern implies may be another number.
        name_end = self.name_start + (len(self.name) if self.name[:1].isalpha() else 0)
        text_before_name = _generalize_numbers(self.line[: self.name_start])
        name = re.escape(self.line[self.name_start : name_end])
        text_after_name = _generalize_numbers(self.line[name_end : self.value_start].rstrip())
        return re.sub(r"(?:\\s\*)+", r"\\s*", rf"^{text_before_name}{name}{text_after_name}\s*") + value_pattern


def build_signature(text: str) -> str:
    """Return the words of `text`, without numbers and punctuation."""
    return _NON_LETTERS_PATTERN.sub(" ", text).strip()


def _generalize_numbers(text: str) -> str:
    """Return a regular expression for `text` with any numbers, padded to any width, and with any progress bar."""
    parts = []
    for token in _PATTERN_TOKEN_PATTERN.finditer(text):
        parts.append(_REGEX_BY_TOKEN_KIND.get(token.lastgroup or "") or re.escape(token[0]))
    return "".join(parts)


def parse_metric_name(metric: str) -> tuple[str | None, str]:
    """Return the split label and the base name of `metric`: `val loss` gives `val` and `loss`."""
    label, _, base_name = metric.partition(" ")
    if base_name and label.lower() in SPLIT_ALIASES:
        return label.lower(), base_name
    return None, metric


def parse_fold_index(line: str) -> float | None:
    """Return the number after `fold`, `split` or `seed` in `line`."""
    fold_match = _FOLD_PATTERN.search(line[:_CONTEXT_CHARS])
    return float(fold_match[1]) if fold_match else None


def _compute_rounding_tolerance(value_text: str) -> float:
    """Return half a unit in the last digit of `value_text`, or 0 if it has fewer than two decimals."""
    number_match = re.match(r"[-+]?[\d,]*(?:\.(?P<decimals>\d+))?(?:e(?P<exponent>[-+]?\d{1,4}))?", value_text.lower())
    if not number_match:
        return 0.0
    decimal_count = len(number_match["decimals"] or "")
    exponent = min(int(number_match["exponent"] or 0), 300)
    return 0.5001 * 10.0 ** (exponent - decimal_count) if decimal_count > 1 else 0.0
