"""Converts the parameter distributions of a W&B sweep to `search_space` entries."""

import math
from typing import Any

from hpo_cli.manifest.value_types import parse_number

_NORMAL_RANGE_STD_COUNT = 3
_LOG_GRID_INTERVAL_COUNT = 40
_UNIFORM_DISTRIBUTIONS = (
    "uniform",
    "int_uniform",
    "log_uniform",
    "log_uniform_values",
    "inv_log_uniform",
    "inv_log_uniform_values",
)


def convert_distribution(spec: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
    """Return the declaration for the W&B parameter `spec`, and a note if the conversion is approximate.

    Raise ValueError or KeyError for a `spec` that W&B would reject too.
    """
    if "values" in spec:
        note = "its probabilities have no counterpart" if "probabilities" in spec else None
        return {"values": _deduplicate_values(spec["values"])}, note
    has_integer_bounds = isinstance(spec.get("min"), int) and isinstance(spec.get("max"), int)
    name = str(spec.get("distribution", "int_uniform" if has_integer_bounds else "uniform")).lower()
    quantum = parse_number(spec.get("q", 1)) if name.startswith("q_") else None
    family = name.removeprefix("q_")
    low, high, note = _compute_bounds(spec, name, family)
    is_log = "log" in family
    if family == "int_uniform":
        return {"type": "int", "min": int(low), "max": int(high)}, note
    if quantum is not None:
        return _build_quantized_declaration(quantum, round(low / quantum), round(high / quantum), is_log), note
    declaration: dict[str, Any] = {"min": float(low), "max": float(high)}
    if is_log:
        declaration["log"] = True
    return declaration, note


def _deduplicate_values(values: list[Any]) -> list[Any]:
    """Keep the first of equal `values`, comparing by `repr` so that 1, 1.0 and True stay distinct."""
    value_by_repr: dict[str, Any] = {}
    for value in values:
        value_by_repr.setdefault(repr(value), value)
    return list(value_by_repr.values())


def _compute_bounds(spec: dict[str, Any], name: str, family: str) -> tuple[float, float, str | None]:
    """Return the range of `spec`, and a note if it is approximate. `family` is `name` without its `q_` prefix."""
    note = None
    if family in ("normal", "log_normal"):
        mean = parse_number(spec.get("mu", 0))
        half_width = _NORMAL_RANGE_STD_COUNT * parse_number(spec.get("sigma", 1))
        low, high = mean - half_width, mean + half_width
        note = (
            f"{name} has no counterpart, so the range is {_NORMAL_RANGE_STD_COUNT} standard deviations "
            "to either side of its mean"
        )
    elif family == "beta":
        low, high = parse_number(spec.get("min", 0)), parse_number(spec.get("max", 1))
        note = "beta has no counterpart, so the range is uniform"
    elif family in _UNIFORM_DISTRIBUTIONS:
        low, high = parse_number(spec["min"]), parse_number(spec["max"])
    else:
        raise ValueError(f"{name} is not one of W&B's distributions")
    # These families give their bounds as natural logarithms.
    if family in ("log_uniform", "log_normal"):
        low, high = _round_float_error(math.exp(low)), _round_float_error(math.exp(high))
    elif family == "inv_log_uniform":
        low, high = _round_float_error(math.exp(-high)), _round_float_error(math.exp(-low))
    return low, high, note


def _build_quantized_declaration(quantum: float, min_multiple: int, max_multiple: int, is_log: bool) -> dict[str, Any]:
    """Declare the multiples of `quantum` from `min_multiple` to `max_multiple`, to which W&B rounds each sample."""
    is_integer = quantum == int(quantum)

    def to_value(multiple: int) -> float:
        return multiple * int(quantum) if is_integer else _round_float_error(multiple * quantum)

    if is_log and quantum == 1 and min_multiple > 0:
        return {"type": "int", "min": min_multiple, "max": max_multiple, "log": True}
    if is_log:
        # A manifest cannot combine `log` with `step`, so list a geometric sequence of multiples.
        start = max(1, min_multiple)
        ratio = (max(1, max_multiple) / start) ** (1 / _LOG_GRID_INTERVAL_COUNT)
        multiples = {round(start * ratio**index) for index in range(_LOG_GRID_INTERVAL_COUNT + 1)}
        return {"values": [to_value(multiple) for multiple in sorted(multiples | {min_multiple})]}
    declaration = {
        "type": "int" if is_integer else "float",
        "min": to_value(min_multiple),
        "max": to_value(max_multiple),
    }
    if quantum != 1:
        declaration["step"] = to_value(1)
    return declaration


def _round_float_error(value: float) -> float:
    return float(f"{value:.12g}")
