"""Pydantic types for manifest values, with lenient parsing: quoted numbers, durations and any letter case."""

import math
import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator, WithJsonSchema

from hpo_cli.core.secrets import mask_secrets

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER_PATTERN = re.compile(rf"[-+]?{_DIGITS}\Z")
DECIMAL_PATTERN = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?\Z")
_MAX_INTEGER_LENGTH = 100
_MAX_MAGNITUDE = 1e300
_MAX_QUOTED_LENGTH = 60

_DURATION_TERM_PATTERN = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,12})?) ?([a-z]{1,8}) ?")
_SECONDS_BY_UNIT = {
    "ms": 0.001,
    **dict.fromkeys(("s", "sec", "second"), 1),
    **dict.fromkeys(("m", "min", "minute"), 60),
    **dict.fromkeys(("h", "hr", "hour"), 3600),
    **dict.fromkeys(("d", "day"), 86400),
}


def format_for_error(value: object) -> str:
    """Format `value` for an error message: truncated, and with secrets masked."""
    if value is None:
        return "nothing"
    if isinstance(value, bool):
        return "true" if value else "false"
    text = mask_secrets(repr(value))
    return text if len(text) <= _MAX_QUOTED_LENGTH else text[: _MAX_QUOTED_LENGTH - 3] + "..."


def is_numeric_string(value: object) -> bool:
    return isinstance(value, str) and DECIMAL_PATTERN.match(value) is not None


def parse_decimal(text: str) -> int | float:
    """Convert `text`, which matches `DECIMAL_PATTERN`, to an int if it has that form, or else to a float."""
    if _INTEGER_PATTERN.match(text) and len(text) < _MAX_INTEGER_LENGTH:
        return int(text)
    return float(text)


def parse_number(value: Any) -> int | float:
    """Return `value` as a finite number, or raise ValueError. An int stays an int, so rules can tell 1 from 1.0."""
    if isinstance(value, str) and is_numeric_string(value.strip()):
        value = parse_decimal(value.strip())
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f"must be a number such as 3, 0.5 or 1e-4, not {format_for_error(value)}")
    if not abs(value) <= _MAX_MAGNITUDE:  # Also rejects NaN.
        raise ValueError(f"must be a finite number, at most {_MAX_MAGNITUDE} in size")
    return value


def _parse_integer(value: Any) -> int:
    number = parse_number(value)
    if number != int(number):
        raise ValueError(f"must be an integer, not {format_for_error(number)}")
    return int(number)


def _parse_duration(value: Any) -> float:
    """Convert `value`, a number of seconds or a string such as `1h30m`, to seconds."""
    if not isinstance(value, str) or is_numeric_string(value.strip()):
        return float(parse_number(value))
    text = value.strip().lower()
    terms = [(float(count), _get_unit_seconds(unit)) for count, unit in _DURATION_TERM_PATTERN.findall(text)]
    unparsed_text = _DURATION_TERM_PATTERN.sub("", text)
    if not terms or unparsed_text or not all(unit_seconds for _, unit_seconds in terms):
        raise ValueError(f"must be a duration such as 90s, 10m or 1h30m, not {format_for_error(value)}")
    return float(parse_number(sum(count * unit_seconds for count, unit_seconds in terms)))


def _get_unit_seconds(unit: str) -> float:
    """Return the length of the singular or plural `unit` in seconds, or 0 if it is unknown."""
    return _SECONDS_BY_UNIT.get(unit) or _SECONDS_BY_UNIT.get(unit.removesuffix("s"), 0)


def _validate_json_value(value: Any) -> Any:
    """Return a copy of `value` that survives a round trip through the journal's JSON, or raise ValueError."""
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise ValueError(f"keys must be text: put {format_for_error(key)} in quotes")
        return {key: _validate_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_validate_json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("numbers must be finite")
    if value is not None and not isinstance(value, str | int | float):
        expected = "a number, text, true, false, null, a list or a mapping"
        raise ValueError(f"must be {expected}, not {format_for_error(value)}")
    return value


def _normalize_keyword(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _convert_number_to_string(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


AsNumber = BeforeValidator(parse_number)
AsInteger = BeforeValidator(_parse_integer)
AsKeyword = BeforeValidator(_normalize_keyword)
AsString = BeforeValidator(_convert_number_to_string)

# `Field` must precede the validator, or its bounds are omitted from the JSON Schema.
Number = Annotated[int | float, PlainValidator(parse_number), WithJsonSchema({"type": "number"})]
Float = Annotated[float, AsNumber]
PositiveFloat = Annotated[float, Field(gt=0), AsNumber]
Probability = Annotated[float, Field(ge=0, le=1), AsNumber]
PositiveInt = Annotated[int, Field(ge=1, le=2**53), AsInteger]
NonNegativeInt = Annotated[int, Field(ge=0, le=2**63 - 1), AsInteger]
DurationSeconds = Annotated[
    float, Field(gt=0), BeforeValidator(_parse_duration), WithJsonSchema({"type": ["number", "string"]})
]
JsonValue = Annotated[Any, BeforeValidator(_validate_json_value)]
NonEmptyString = Annotated[str, Field(min_length=1), AsString]
