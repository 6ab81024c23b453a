"""Racing (Maron and Moore 1994): skips the remaining repeats of a significantly worse configuration.

All configurations use the same seeds, so the comparison with the incumbent is paired.
"""

import math
from collections.abc import Sequence

import numpy as np

from hpo_cli.core.objectives import Objectives
from hpo_cli.core.trial import Trial

NOISE_SAMPLE_SIZE = 8
"""The noise is estimated from this many of the best trials."""
_SIGNIFICANCE_LEVEL = 0.02
_RELATIVE_TOLERANCE = 1e-12


def is_significantly_worse(objectives: Objectives, trial: Trial, value: float, top_trials: Sequence[Trial]) -> bool:
    """Return whether the remaining repeats are unlikely to close the gap from `trial` to the incumbent.

    This is a one-sided t-test. The noise variance is the residual variance of a two-way analysis of
    variance (configuration and seed) of `top_trials`.

    Args:
        value: The mean objective value of `trial` over its repeats so far.
        top_trials: Trials that have completed all repeats, with the incumbent first.
    """
    if len(top_trials) < 2:
        return False
    from scipy.special import stdtrit

    # A repeat's `loss` is the mean over the seeds so far.
    running_means = np.array([[repeat.loss for repeat in top_trial.get_repeats()] for top_trial in top_trials])
    total_repeats = running_means.shape[1]
    seed_losses = np.diff(running_means * np.arange(1, total_repeats + 1), axis=1, prepend=0)
    residuals = seed_losses - seed_losses.mean(axis=0) - seed_losses.mean(axis=1, keepdims=True) + seed_losses.mean()
    degrees_of_freedom = (len(top_trials) - 1) * (total_repeats - 1)
    with np.errstate(over="ignore"):
        noise_std = math.sqrt((residuals**2).sum() / degrees_of_freedom)

    finished_repeats = trial.repeat + 1
    gap = objectives.to_loss(value) - running_means[0, finished_repeats - 1]
    # The variance of (gap over the finished repeats − gap over all repeats), in noise variances.
    variance_factor = 2 * (1 / finished_repeats - 1 / total_repeats)
    critical_gap = stdtrit(degrees_of_freedom, 1 - _SIGNIFICANCE_LEVEL) * noise_std * math.sqrt(variance_factor)
    return bool(gap > critical_gap + _RELATIVE_TOLERANCE * abs(running_means[0, -1]))
