"""A log-barrier prior that keeps the first trials of a search away from the bounds.

Users choose ranges that contain the optimum, and training often diverges in the corners of the
space, which Bayesian optimization tends to oversample (the boundary issue; Swersky 2017).
"""

from dataclasses import dataclass

import numpy as np

from hpo_cli.core.parameter import Array
from hpo_cli.core.space import SearchSpace
from hpo_cli.engines.priors import LogPrior
from hpo_cli.engines.samplers.base import Observations


@dataclass(frozen=True)
class BoundaryPenaltyConfig:
    """The tuned constants of the penalty. Real training favors higher weights than surrogate benchmarks do."""

    weight: float = 40.0
    """It is divided by the parameter count, so that the sum over the axes does not outweigh results."""
    decay_exponent: float = 1.5
    """The weight falls as this power of the trial count."""
    reduction_factor: float = 1 / 3
    """Applies to trade-offs, outcome constraints and source tasks, which often have their optima on a bound."""


CONFIG = BoundaryPenaltyConfig()


def build_boundary_penalty(space: SearchSpace, observations: Observations) -> LogPrior | None:
    """Return the penalty as a log prior whose weight decays with `observations`, or None if it does not apply."""
    if observations.are_poor_trials_cheap:
        return None
    weight = CONFIG.weight * (1 + len(observations.losses)) ** -CONFIG.decay_exponent / len(space)
    if observations.multi_objective or observations.has_source_tasks:
        weight *= CONFIG.reduction_factor

    def compute_penalty(candidates: Array) -> Array:
        u = np.nan_to_num(candidates[:, ~space.categorical_mask], nan=0.5)
        log_barrier = np.log(0.05 + 3.8 * u * (1 - u))  # 0 at the center, and −3 at a bound.
        return np.asarray(weight * log_barrier.sum(axis=1))

    return compute_penalty
