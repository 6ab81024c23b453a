"""One axis of the search space, and its mapping to and from a coordinate in [0, 1].

A *level* is the index of one of a discrete parameter's values. The axis is partitioned into one
cell for each level, and `Parameter.encode_levels` gives each level's canonical coordinate.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

type Params = dict[str, Any]
type Array = NDArray[np.float64]
type ParameterKind = Literal["float", "int", "ordered", "category"]


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def to_hashable(value: Any) -> Any:
    """Return a hashable key for `value` under which 1 equals 1.0, but neither equals True or "1"."""
    return value if is_number(value) else json.dumps(value, sort_keys=True)


@dataclass(frozen=True)
class Parameter:
    """A searched parameter.

    `low`, `high`, `log` and `step` define floats and integers; `values` defines the other kinds.
    """

    name: str
    kind: ParameterKind
    low: float = 0.0
    high: float = 0.0
    log: bool = False
    step: float | None = None
    values: tuple[Any, ...] = ()
    when: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The activation condition: the values, one of which each parent parameter must have."""
    reverse: bool = False
    """Whether the scale is reverse-log: uniform in log(1 − value), for values close to 1."""

    @cached_property
    def level_count(self) -> int | None:
        """The number of levels, or None if the parameter is continuous."""
        if self.values:
            return len(self.values)
        if self.low == self.high:
            return 1
        if self.kind == "float" and self.step is None:
            return None
        return int((_to_decimal(self.high) - _to_decimal(self.low)) / _to_decimal(self.step or 1)) + 1

    def get_value(self, level: int) -> Any:
        """Return the value of a discrete parameter at `level`."""
        if self.values:
            return self.values[level]
        if self.kind == "int":
            return int(self.low) + level * int(self.step or 1)
        # Decimal arithmetic gives 0.3, not 0.30000000000000004.
        return float(_to_decimal(self.low) + level * _to_decimal(self.step or 0))

    def get_level(self, value: Any) -> int:
        """Return the index of `value` in `values`, or the nearest level of a numeric range."""
        if self.values:
            return self._level_by_value[to_hashable(value)]
        level: int = round((value - self.low) / (self.step or 1))
        return min(max(level, 0), (self.level_count or 1) - 1)

    def contains_value(self, value: Any) -> bool:
        if self.values:
            return to_hashable(value) in self._level_by_value
        if not (is_number(value) and self.low <= value <= self.high):
            return False
        if self.level_count is None:
            return True
        return math.isclose(self.get_value(self.get_level(value)), value, rel_tol=1e-12)

    def normalize_value(self, value: Any) -> Any:
        """Convert `value`, which must be in the domain, to the exact value and type that trials receive."""
        return float(value) if self.level_count is None else self.get_value(self.get_level(value))

    def decode(self, coordinate: float) -> Any:
        """Map `coordinate` in [0, 1] to a value."""
        if self.level_count is not None and not self.log:
            return self.get_value(min(int(coordinate * self.level_count), self.level_count - 1))
        start, span = self._transformed_range
        value = start + coordinate * span
        if self.log:
            value = math.exp(value)
        elif self.reverse:
            value = -math.expm1(value)
        if self.level_count is not None:
            return self.get_value(self.get_level(value))
        if coordinate <= 0:
            return float(self.low)
        if coordinate >= 1:
            return float(self.high)
        return float(min(max(value, self.low), self.high))

    def encode(self, value: Any) -> float:
        """Map `value` to its coordinate."""
        if self.level_count == 1:
            return 0.5
        if self.level_count is not None and not self.log:
            return (self.get_level(value) + 0.5) / self.level_count
        return self.to_unit_scale(value)

    def to_unit_scale(self, value: float) -> float:
        """Map `value` to a coordinate without rounding or clipping, so it may be outside [0, 1]."""
        if self.level_count == 1:
            return 0.5
        start, span = self._transformed_range
        if self.log:
            transformed = math.log(value)
        elif self.reverse:
            transformed = math.log1p(-value)
        else:
            transformed = float(value)
        return (transformed - start) / span

    def multiply_value(self, value: float, factor: float) -> float:
        """Multiply `value` by `factor`. On a reverse-log scale, divide its distance from 1 instead."""
        return 1 - (1 - value) / factor if self.reverse else value * factor

    def decode_levels(self, coordinates: Array) -> Array:
        """Return the level of a discrete parameter at each of `coordinates`."""
        assert self.level_count is not None
        if self.log:
            start, span = self._transformed_range
            levels = np.rint(np.exp(start + coordinates * span) - self.low)
        else:
            levels = np.floor(coordinates * self.level_count)
        return np.minimum(np.maximum(levels, 0.0), self.level_count - 1.0)

    def encode_levels(self, levels: Array) -> Array:
        """Return the coordinate of each of a discrete parameter's `levels`."""
        assert self.level_count is not None
        if self.log and self.level_count > 1:
            start, span = self._transformed_range
            return (np.log(self.low + levels) - start) / span
        return (levels + 0.5) / self.level_count

    @cached_property
    def _level_by_value(self) -> dict[Any, int]:
        return {to_hashable(value): level for level, value in enumerate(self.values)}

    @cached_property
    def _transformed_range(self) -> tuple[float, float]:
        """The start and the signed width of the range, after any log transform."""
        # A margin of 0.5 gives the lowest and highest integers a full cell, like their neighbors.
        margin = 0.5 if self.kind == "int" else 0.0
        low, high = self.low - margin, self.high + margin
        # Close bounds can have equal logarithms, so each log width has a nonzero fallback.
        if self.reverse:
            return math.log1p(-low), (math.log1p(-high) - math.log1p(-low)) or low - high
        if self.log:
            return math.log(low), (math.log(high) - math.log(low)) or (high - low) / low
        return low, high - low


def _to_decimal(number: float) -> Decimal:
    return Decimal(repr(number))
