"""Infers the direction of an Optuna study, which its CSV export does not record.

An adaptive sampler draws trials near the better of the earlier ones, and its values improve. Under random sampling
the order of the trials is arbitrary, so a permutation test tells whether the order shows a direction.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from hpo_cli.core.parameter import Array
from hpo_cli.worker.metrics.numbers import parse_number

_STARTUP_TRIAL_COUNT = 10  # Optuna's TPE and GP samplers draw this many trials at random.
_MIN_TRIAL_COUNT = 15
_MAX_TRIAL_COUNT = 200
_PERMUTATION_COUNT = 300
_MIN_Z_SCORE = 3.5  # A wrong direction imports the worst trials, whereas a refusal costs one renamed column.
_TREND_WEIGHT = 0.5


def infer_direction(rows: Sequence[Mapping[str, str]], value_column: str) -> Literal["minimize", "maximize"] | None:
    """Return the direction in which the sampler optimized `value_column` of `rows`, or None if that is unclear."""
    rows = [row for row in rows if math.isfinite(_read_number(row, value_column) + _read_number(row, "number"))]
    rows = sorted(rows, key=lambda row: _read_number(row, "number"))[:_MAX_TRIAL_COUNT]
    if len(rows) < _MIN_TRIAL_COUNT:
        return None
    values = np.array([_read_number(row, value_column) for row in rows])
    distances = np.zeros((len(rows), len(rows)))
    for column in sorted({name for row in rows for name in row if name.startswith("params_")}):
        distances += _compute_squared_distances(rows, column)
    rng = np.random.default_rng(0)
    orders = [rng.permutation(len(rows)) for _ in range(_PERMUTATION_COUNT)]
    null_scores = [_compute_score(values[order], distances[np.ix_(order, order)]) for order in orders]
    difference = _compute_score(values, distances) - np.mean(null_scores)
    if abs(difference) <= _MIN_Z_SCORE * np.std(null_scores):
        return None
    return "maximize" if difference > 0 else "minimize"


def _read_number(row: Mapping[str, str], column: str) -> float:
    number = parse_number(row.get(column))
    return math.nan if number is None else number


def _compute_squared_distances(rows: Sequence[Mapping[str, str]], column: str) -> Array:
    """Return the squared distances between `rows` in `column`: in quantiles if it is numeric, and otherwise 0 or 1."""
    numbers = np.array([_read_number(row, column) for row in rows])
    if np.isnan(numbers).any():
        cells = np.array([row.get(column, "") for row in rows])
        return np.asarray(cells[:, None] != cells, dtype=float)
    quantiles = (numbers[:, None] > numbers).mean(axis=1)
    return np.asarray((quantiles[:, None] - quantiles) ** 2)


def _compute_score(values: Array, distances: Array) -> float:
    """Return how high the values of later trials, and of their nearest earlier neighbors, rank among earlier trials."""
    is_earlier = np.tri(len(values), k=-1, dtype=bool)[_STARTUP_TRIAL_COUNT:]
    neighbors = np.where(is_earlier, distances[_STARTUP_TRIAL_COUNT:], np.inf).argmin(axis=1)

    def compute_mean_rank(later_values: Array) -> float:
        return float(np.mean(np.sign(later_values[:, None] - values).mean(axis=1, where=is_earlier)))

    return compute_mean_rank(values[neighbors]) + _TREND_WEIGHT * compute_mean_rank(values[_STARTUP_TRIAL_COUNT:])
