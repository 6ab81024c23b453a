"""Parses numbers in the formats that scripts print."""

import re
from typing import Any

from hpo_cli.runtime.reports import to_scalar

_MANTISSA_REGEX = r"(?:\d{1,3}+(?:,\d{3})++\.\d++|\d{1,3}+(?:,\d{3}){2,}+|\d++(?:\.\d++|\.(?!\.))?+|\.\d++)"
_POWER_OF_TEN_REGEX = r" ?[x×*·] ?10(?:(?:\^|\*\*)[({]?[-+−]?\d++[)}]?|[⁻⁺]?[⁰¹²³⁴⁵⁶⁷⁸⁹]++)"
_EXPONENT_REGEX = rf"(?:[eE][-+−]?\d++|{_POWER_OF_TEN_REGEX})"
# Julia writes a Float32 as `4.0f-5`, and Fortran a double as `4.0D-05`.
_NUMBER_REGEX = (
    rf"[-+−]?+(?:\d++\.\d*+[fdD][-+]?\d++|{_MANTISSA_REGEX}{_EXPONENT_REGEX}?+|(?i:nan(?:32)?+|inf(?:inity|32)?+))"
)
VALUE_REGEX = (
    r"(?:[A-Za-z_][\w.]{0,30}+\(){0,2}+(?P<list>(?:\[\s*+){1,4}+)?+['\"]?+\s*+"
    rf"(?P<number>{_NUMBER_REGEX})"
    r"(?![\w/#]|[.,:\u202f-]\d|['\u2019]\d\d\d| /\s*+\d++(?![\w.])| \*+ [\w(])(?(list)['\"]?+\s*+\])"
)
"""Captures a number in the group `number`. It may be wrapped in `np.float32(...)`, `tensor(...)`, brackets or quotes.

It does not match the start of `9897/10000`, `1.2.3`, `1,234`, `12:30`, `5ms`, `2 * x` or a list of several numbers.
"""
_LEADING_VALUE_PATTERN = re.compile(rf"\s*+{VALUE_REGEX}(?!\W\d)")  # Rejects the `1` of `1 234,5` and `1'234.5`.
_THOUSANDS_PATTERN = re.compile(r"\s*+[-+]?\d{1,3}(?:,\d{3})+(?:\.\d+)?\s*+\Z")
_NUMBER_TOKEN_PATTERN = re.compile(
    r"(?:(?<![\w)\]-])[-+−])?(?:\d{1,3}(?:[,'\u2019_\u202f]\d{3})+(?!\d)(?:\.\d+)?|\d+(?::\d\d)+|\d+,\d+(?![\d.,])|\d*\.\d+|\d+)"
    rf"(?:{_EXPONENT_REGEX}|[fdD][-+]?\d+|[kKM]\b)?"
)
"""Everything that a reader would take for one number, whether or not `VALUE_REGEX` accepts it."""
_EXPONENT_MARK_PATTERN = re.compile(r"(?<=[\d.])(?:[fdD]| ?[x×*·] ?10(?:\^|\*\*)?)")
_PLAIN_DIGITS = str.maketrans("−⁻⁺⁰¹²³⁴⁵⁶⁷⁸⁹", "--+0123456789", ",(){}")
_MAX_NUMBER_CHARS = 40


def to_float(text: str) -> float:
    """Convert `text`, which `VALUE_REGEX` has captured."""
    try:
        return float(text)
    except ValueError:
        plain_text = _EXPONENT_MARK_PATTERN.sub("e", text).translate(_PLAIN_DIGITS)
        return float(re.sub(r"(?i)(nan|inf)32", r"\1", plain_text))


def find_enclosing_number(
    line: str, captured_span: tuple[int, int], matched_span: tuple[int, int], pattern: str
) -> tuple[int, int]:
    """Return the span of the number in `line` of which `captured_span` is only a part, or else `captured_span`.

    `pattern` matched `matched_span`. If it matches a comma, a colon or a hyphen next to its group, that is a delimiter.
    """
    start, end = captured_span
    window_start = max(0, start - _MAX_NUMBER_CHARS)
    window_end = end + _MAX_NUMBER_CHARS
    if start == end:
        return captured_span
    if end < matched_span[1] and line[end] in ",:kKM":
        window_end = end
    if start > matched_span[0] and line[start - 1] in ",:-" and f"{line[start - 1]}(" in pattern:
        window_start = start
    for token in _NUMBER_TOKEN_PATTERN.finditer(line, window_start, window_end):
        token_start = token.start() + token[0].startswith("+")
        overlaps = token.start() < end and start < token.end()
        if overlaps and (token_start < start or end < token.end()):
            return token.span()
    return captured_span


def parse_number(value: Any) -> float | None:
    """Return the number in `value`, which is a table cell or a record's value, or None if it holds none."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, str):
        match = _LEADING_VALUE_PATTERN.match(value)
        return to_float(match["number"]) if match else None
    return to_scalar(value)


def parse_captured_number(text: str) -> float | None:
    """Parse the `text` that a user's pattern captured. `1,234` is accepted here, since the user chose to capture it."""
    return to_float(text) if _THOUSANDS_PATTERN.match(text) else parse_number(text)
