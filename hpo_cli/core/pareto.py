"""Pareto dominance on loss matrices, which have a row for each trial and a column for each objective.

A row *dominates* another if it is no higher in any column and lower in at least one. The *Pareto
front* is the set of non-dominated rows.
"""

import numpy as np
from numpy.typing import NDArray

from hpo_cli.core.parameter import Array

# A log scale needs max / min between these ratios. Above the larger, the minimum is effectively 0.
_MIN_LOG_SCALE_RATIO = 3.0
_MAX_LOG_SCALE_RATIO = 1e7
_MAX_LOG_SKEW = 2.5  # The limit on (median − min) / (max − median) of the logarithms.
_MAX_SUBSAMPLE_SIZE = 500


def find_pareto_front(losses: Array) -> NDArray[np.intp]:
    """Return the indices of the non-dominated rows of `losses`, in lexicographic order of the rows."""
    remaining_indices = np.lexsort(losses.T[::-1])
    remaining_losses = np.ascontiguousarray(losses[remaining_indices].T)
    front_indices = []
    while len(remaining_indices):
        # No later row in lexicographic order can dominate the first.
        front_indices.append(remaining_indices[0])
        first_losses = remaining_losses[:, :1]
        later_losses = remaining_losses[:, 1:]
        is_non_dominated = (later_losses < first_losses).any(axis=0) | (later_losses == first_losses).all(axis=0)
        remaining_indices = remaining_indices[1:][is_non_dominated]
        remaining_losses = later_losses[:, is_non_dominated]
    return np.array(front_indices, dtype=np.intp)


def count_dominators(losses: Array, reference_losses: Array) -> Array:
    """Count the rows of `reference_losses`, subsampled if many, that dominate each row of `losses`."""
    counts = np.zeros(len(losses))
    for reference in _subsample_rows(reference_losses):
        counts += (reference <= losses).all(axis=1) & (reference < losses).any(axis=1)
    return counts


def is_log_scaled(values: Array) -> bool:
    """Return whether the finite `values` are best compared by ratio, as durations and sizes are.

    They must have one sign and a wide range, and their logarithms must not be strongly left-skewed,
    as those of values spread uniformly down to 0 are.
    """
    if not ((values > 0).all() or (values < 0).all()):
        return False
    magnitudes = np.abs(values)
    median = np.median(_subsample_rows(magnitudes))
    log_min, log_median, log_max = np.log([magnitudes.min(), median, magnitudes.max()])
    has_wide_range = np.log(_MIN_LOG_SCALE_RATIO) < log_max - log_min < np.log(_MAX_LOG_SCALE_RATIO)
    return bool(has_wide_range and log_median - log_min < _MAX_LOG_SKEW * (log_max - log_median))


def rescale_losses(losses: Array) -> Array:
    """Replace each log-scaled column of the finite `losses` by its signed logarithm."""
    columns = [np.sign(column) * np.log(np.abs(column)) if is_log_scaled(column) else column for column in losses.T]
    # Column-major order makes numpy's reductions over a tall, narrow array several times faster.
    return np.array(columns).T


def find_compromise_point(losses: Array) -> int:
    """Return the index of the row of the Pareto front `losses` that is nearest to the ideal point.

    The distance is Chebyshev, after min-max normalization of each column. L1 distance breaks ties.
    """
    rescaled_losses = rescale_losses(losses)
    ranges = np.ptp(rescaled_losses, axis=0)
    normalized_losses = (rescaled_losses - rescaled_losses.min(axis=0)) / np.where(ranges > 0, ranges, 1.0)
    return int(np.lexsort([normalized_losses.sum(axis=1), normalized_losses.max(axis=1)])[0])


def _subsample_rows(array: Array) -> Array:
    return array[:: 1 + len(array) // _MAX_SUBSAMPLE_SIZE]
