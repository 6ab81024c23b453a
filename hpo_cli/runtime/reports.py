"""Converts what a function or trainer reports to built-in types, which any Python version can read."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any


def to_scalar(value: Any) -> float | None:
    """Convert a Python, numpy or torch scalar to a float. Return None for any other `value`, including a bool."""
    if type(value) is float:
        return value
    try:
        if hasattr(value, "item"):
            value = value.item()
        return None if isinstance(value, (str, bytes, bool)) else float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None


def encode_report(report: Any, metric: str | None) -> float | str | dict[str, float | str]:
    """Return the numbers in `report`. If the report or its `metric` is no number, its abbreviated repr stands in."""
    if not isinstance(report, Mapping):
        number = to_scalar(report)
        return reprlib.repr(report) if number is None else number
    items: dict[str, float | str] = {}
    for name, value in report.items():
        number = to_scalar(value)
        if number is not None or name == metric:
            items[str(name)] = reprlib.repr(value) if number is None else number
    return items
