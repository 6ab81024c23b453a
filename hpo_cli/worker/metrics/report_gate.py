"""Withholds matches that may not be reports: a sanity check before training, and an evaluation's partial averages."""

import re

from hpo_cli.worker.metrics.matches import MetricMatch
from hpo_cli.worker.metrics.meters import get_evaluation_progress

_CLASSIFIED_CHARS = 300
_SANITY_CHECK_PATTERN = re.compile(r"(?i)sanity[ _-]?(?:check|val)")
_SANITY_LABEL_PATTERN = re.compile(r"(?i)sanity\w*+(?!['\"]?\s*[=:]\s*(?:false|0(?![\d.%])))")
_UNTRAINED_PATTERN = re.compile(r"(?i)before (?:any )?(?:train|fine-?tun)|untrained|\binitial\b")
_PASSED_CHECK_PATTERN = re.compile(
    r"(?i)\b(?:pass(?:ed)?|ok|done|finished|complete\w*|skip\w*|disabled)\b|sanity_val_steps"
)
_TRAINING_PATTERN = re.compile(r"(?i)\b(?:epoch|step|iter\w*)\W{0,3}\d|^\W*(?:start\w* )?training\b")


class ReportGate:
    """Passes on each match of one metric once it is known to be a report."""

    def __init__(self) -> None:
        self._has_released = False
        self._is_in_sanity_check = False
        self._sanity_match: MetricMatch | None = None
        self._partial_average: MetricMatch | None = None
        self._batch_index = 0

    def process_line(self, line: str) -> None:
        """Follow whether `line`, which does not hold the metric, starts a sanity check or starts training."""
        if self._has_released:
            return
        text = line[:_CLASSIFIED_CHARS]
        if _SANITY_CHECK_PATTERN.search(text):
            self._is_in_sanity_check = not _PASSED_CHECK_PATTERN.search(text)
        elif _TRAINING_PATTERN.search(text):
            self._is_in_sanity_check = False

    def release_matches(self, match: MetricMatch) -> list[MetricMatch]:
        """Return the matches that are known to be reports, now that `match` has followed them."""
        matches = [] if self._has_released else self._filter_sanity_check(match)
        if not (self._has_released or matches):
            return []
        matches = matches or [match]
        self._has_released = True
        return [released for candidate in matches for released in self._filter_partial_average(candidate)]

    def flush_matches(self) -> list[MetricMatch]:
        """Return what is still withheld when the output ends. A script's only match is its report."""
        match = self._partial_average or (None if self._has_released else self._sanity_match)
        self._partial_average = self._sanity_match = None
        return [match] if match else []

    def _filter_sanity_check(self, match: MetricMatch) -> list[MetricMatch]:
        withheld = self._sanity_match
        # The check printed nothing if one statement goes from `epoch 0` to `epoch 1`.
        if (
            withheld
            and match.is_later_than(withheld)
            and _is_labeled_untrained(match) == _is_labeled_untrained(withheld)
        ):
            return [withheld, match]
        is_first_in_check = self._is_in_sanity_check and not any(match.counters.values())
        self._is_in_sanity_check = False
        if is_first_in_check or _is_labeled_untrained(match):
            self._sanity_match = match
            return []
        return [match]

    def _filter_partial_average(self, match: MetricMatch) -> list[MetricMatch]:
        """Return only the last running average of each evaluation."""
        progress = get_evaluation_progress(match)
        previous = self._partial_average
        self._partial_average = None
        if progress is None:
            return [previous, match] if previous else [match]
        batch_index, batch_count = progress
        matches = [previous] if previous and batch_index <= self._batch_index else []
        self._batch_index = batch_index
        if batch_index >= batch_count:
            return [*matches, match]
        self._partial_average = match
        return matches


def _is_labeled_untrained(match: MetricMatch) -> bool:
    return bool(
        _UNTRAINED_PATTERN.search(match.prefix) or _SANITY_LABEL_PATTERN.search(match.line, 0, _CLASSIFIED_CHARS)
    )
