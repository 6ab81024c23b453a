"""The errors for output in which a metric's name does not determine one number, each with the fixes to try."""

import re
from collections.abc import Sequence

from hpo_cli.worker.errors import MAX_QUOTED_CHARS
from hpo_cli.worker.fixes import METRIC_KEY, PATTERN_KEY_PREFIX, Fix, FixableError
from hpo_cli.worker.metrics.matches import MatchFormat, MetricMatch

_RENAME_ADVICE = "report the one that you mean under a name of its own"
_THOUSANDS_PATTERN = re.compile(r"-?\d{1,3},\d{3}\b")
_PARTIAL_NUMBER_PATTERN = re.compile(r"-?\d+,\d|-?[\d.]+[kKMBG]\b")
_UNIT_PATTERN = re.compile(r"(?P<opening>[^-+.\d]*+)[-+]?[\d.]++(?:e[-+]?\d++)?+(?P<unit>[^\W\d]*+)")


def build_ambiguity_error(
    metric: str, matches: Sequence[MetricMatch], needs_pattern_fix: bool, labels: Sequence[str] | None = None
) -> FixableError:
    """Return an error that offers a fix to select each of `matches`.

    Args:
        needs_pattern_fix: Whether `metric` cannot be replaced by a longer name, such as `val loss`.
        labels: The word that distinguishes each match. By default it is its qualifier or its split.
    """
    match_labels = list(labels or (match.qualifier or match.split_label for match in matches))
    fixes = []
    for match, label in zip(matches, match_labels, strict=True):
        if label and match_labels.count(label) == 1 and match.name == metric and not needs_pattern_fix:
            fixes.append(Fix({METRIC_KEY: f"{label} {metric}"}, match.value, match.displayed_line))
        else:
            fixes.append(_build_pattern_fix(metric, match))
    quoted_lines = " and ".join(f"`{match.displayed_line[:MAX_QUOTED_CHARS]}`" for match in matches[:2])
    return FixableError(f"`{metric}` matches different things", fixes, f"of {quoted_lines}, {_RENAME_ADVICE}")


def build_meter_error(metric: str, offered_matches: Sequence[MetricMatch]) -> FixableError:
    """Return the error for one batch's value beside a running average, with a fix for each of `offered_matches`."""
    problem = f"`{metric}` matches different things: one batch's value, and after it a running average"
    return FixableError(problem, [_build_pattern_fix(metric, match) for match in offered_matches], _RENAME_ADVICE)


def build_number_format_error(metric: str, match: MetricMatch) -> FixableError:
    """Return the error for `match`, whose value only starts like a number. The fix reads its first number."""
    problem = f"{metric} is not a plain number in `{match.displayed_line[:MAX_QUOTED_CHARS]}`"
    fixes = []
    if _THOUSANDS_PATTERN.match(match.value_text):
        fixes.append(_build_pattern_fix(metric, match, r"([-\d,.]*\d)"))
    elif (unit_match := _UNIT_PATTERN.match(match.value_text)) and not _PARTIAL_NUMBER_PATTERN.match(match.value_text):
        # A value in another unit is captured with it, so that it fails and is never taken for this one.
        number_pattern = rf"[-+\d.e]+(?={unit_match['unit']}\b)|\S+" if unit_match["unit"] else r"[-+\d.e]+"
        fixes.append(_build_pattern_fix(metric, match, f"{re.escape(unit_match['opening'])}({number_pattern})"))
    return FixableError(problem, fixes, "print it as one number, with a decimal point")


def _build_pattern_fix(metric: str, match: MetricMatch, value_pattern: str | None = None) -> Fix:
    default_pattern = r"([^\s,}]+)" if match.format == MatchFormat.RECORD else r"(\S+)"
    pattern = match.build_pattern(value_pattern or default_pattern)
    return Fix({PATTERN_KEY_PREFIX + metric: pattern}, match.value, match.displayed_line)
