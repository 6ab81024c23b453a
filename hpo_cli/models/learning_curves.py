"""Estimates of the final loss of a trial that has not reached its end."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hpo_cli.core.parameter import Array


def extrapolate_loss(losses: Sequence[float], interval_count: float) -> float:
    """Return the loss `interval_count` intervals after `losses`, which are two or three equally spaced values.

    A decrease that slows down continues as a geometric series, as in Aitken's Δ² method. One that speeds
    up, as in a warm-up, keeps its acceleration. Any other continues linearly. Both are optimistic.
    """
    decrease = losses[-2] - losses[-1]
    if not decrease > 0:
        return losses[-1]
    earlier_decrease = losses[0] - losses[-2]
    if earlier_decrease <= decrease:
        acceleration = decrease - earlier_decrease if earlier_decrease > 0 else 0.0
        return losses[-1] - (decrease + acceleration * (interval_count + 1) / 2) * interval_count
    ratio = decrease / earlier_decrease
    return float(losses[-1] - decrease * ratio * (1 - ratio**interval_count) / (1 - ratio))


def impute_final_losses(losses: Array, rung_losses: Array, is_pruned: NDArray[np.bool_], best_loss: float) -> Array:
    """Return a copy of `losses` with an estimated final loss wherever `is_pruned` is true.

    The sampler, warm starts and the report all use these estimates. Rungs are processed from last to first, by
    quantile mapping: a pruned trial keeps its rank among the trials that were promoted from its rung, and any gap
    to the worst of them. That assumes no form of curve, so it suits losses, accuracies and rewards alike.

    Args:
        losses: (trials,) the last loss of each trial.
        rung_losses: (trials, rungs); NaN at rungs that a trial did not reach, and if it failed.
        best_loss: The incumbent's loss. An estimate is at least halfway from it to the promoted trials' median.
    """
    losses = losses.copy()
    last_rungs = np.count_nonzero(~np.isnan(rung_losses), axis=1) - 1
    for rung, column in reversed(list(enumerate(rung_losses.T))):
        is_pruned_here = is_pruned & (last_rungs == rung)
        is_promoted = (last_rungs >= rung) & ~is_pruned_here & np.isfinite(losses) & np.isfinite(column)
        if not (is_pruned_here.any() and is_promoted.any()):
            continue
        rung_quantiles = np.sort(column[is_promoted])
        final_quantiles = np.sort(losses[is_promoted])
        gaps = np.maximum(0, column[is_pruned_here] - rung_quantiles[-1])
        estimates = np.interp(column[is_pruned_here], rung_quantiles, final_quantiles) + gaps
        losses[is_pruned_here] = np.maximum(estimates, (best_loss + np.median(final_quantiles)) / 2)
    return losses
