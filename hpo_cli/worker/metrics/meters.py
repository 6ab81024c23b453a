"""Recognizes a meter: one batch's value followed by a running average, as in `Loss 0.5 (0.91)`."""

import re
from collections import deque

from hpo_cli.worker.metrics.matches import MetricMatch
from hpo_cli.worker.metrics.numbers import to_float

_AVERAGE_LABEL_REGEX = r"(?i:avg|average|mean|running(?: avg| average| mean)?|ema|smoothed)[ :=]*+"
_DECIMAL_REGEX = r"[-+]?\d++\.\d++(?:[eE][-+]?\d++)?+"
_SECOND_VALUE_PATTERN = re.compile(
    rf"%?[ ,]*+(?:[(\[] *+(?P<label>{_AVERAGE_LABEL_REGEX})?|(?P<bare_label>{_AVERAGE_LABEL_REGEX}))"
    rf"(?P<number>{_DECIMAL_REGEX})(?(bare_label)|%? *+[)\]])"
)
_AVERAGE_PREFIX_PATTERN = re.compile(rf"\d%?[ ,]*+(?:[(\[] *+(?:{_AVERAGE_LABEL_REGEX})?|{_AVERAGE_LABEL_REGEX})\Z")
_BATCH_PROGRESS_PATTERN = re.compile(r"(?i)(epoch\W*+)?(?<![\d/])(\d++) ?/ *+(\d++)(?![\d/])")
_RETAINED_VALUE_COUNT = 1000
# A number in parentheses that is smaller than this fraction of the value may be its standard deviation.
_MIN_AVERAGE_RATIO = 0.4


class MeterDetector:
    """Follows the matches of one metric, to tell a running average from a deviation or a best value beside them."""

    def __init__(self) -> None:
        self._recent_values = deque[float](maxlen=_RETAINED_VALUE_COUNT)
        self.is_certain = False
        """Whether the second number is labeled as an average, or has equaled the first, as after one batch."""

    def find_average(self, match: MetricMatch) -> MetricMatch | None:
        """Return the running average that follows the value of `match`, if there is one and it differs."""
        second_match = _SECOND_VALUE_PATTERN.match(match.line, match.value_start + len(match.value_text))
        if not second_match or match.value is None:
            return None
        average = to_float(second_match["number"])
        is_first_match = not self._recent_values
        self._recent_values.append(match.value)
        if average == match.value:
            self.is_certain = True
            return None
        if second_match["label"] or second_match["bare_label"]:
            self.is_certain = True
        else:
            is_similar = match.value != 0 and _MIN_AVERAGE_RATIO < average / match.value < 1 / _MIN_AVERAGE_RATIO
            if is_first_match or average in self._recent_values or not (is_similar or self.is_certain):
                return None
        return MetricMatch(
            match.name,
            match.line,
            match.name_start,
            second_match["number"],
            average,
            match.format,
            captured_start=second_match.start("number"),
        )


def get_evaluation_progress(match: MetricMatch) -> tuple[int, int] | None:
    """Return the batch index and the batch count, if `match` is a running average within a held-out evaluation."""
    if match.captured_start is None or not _AVERAGE_PREFIX_PATTERN.search(match.text_before_value[-40:]):
        return None
    if match.split not in ("val", "test"):
        return None
    progress_matches = [found for found in _BATCH_PROGRESS_PATTERN.finditer(match.prefix) if not found[1]]
    return (int(progress_matches[-1][2]), int(progress_matches[-1][3])) if progress_matches else None
