"""Log priors, which add information besides the run's results to the log acquisition value.

This is prior-weighted acquisition, as in πBO (Hvarfner et al. 2022).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hpo_cli.core.parameter import Array, Params
from hpo_cli.core.space import SearchSpace
from hpo_cli.models.additive import AdditiveModel

type LogPrior = Callable[[Array], Array]
"""Maps (m, d) points to (m,) unnormalized log weights, in nats."""


@dataclass(frozen=True)
class DefaultsPriorConfig:
    """The tuned constants of the prior around the defaults."""

    weight: float = 2.0
    """πBO's β. Twice this value slows a search whose defaults are mediocre."""
    bandwidth: float = 0.3
    """In unit-cube coordinates."""
    uniform_density: float = 0.15
    """Added to the kernel on each axis."""


CONFIG = DefaultsPriorConfig()


def build_defaults_prior(space: SearchSpace, defaults: Params, trial_count: int) -> LogPrior:
    """Return a prior centered on `defaults`, whose weight decays as 1 / (1 + `trial_count`).

    On each axis, it is a Gaussian kernel, or an indicator for a category, plus a uniform density.
    """
    center = space.encode(defaults)
    weight = CONFIG.weight / (1 + trial_count)

    def compute_log_prior(points: Array) -> Array:
        offsets = np.nan_to_num(points - center)
        gaussian = np.exp(-0.5 * (offsets / CONFIG.bandwidth) ** 2)
        kernel = np.where(space.categorical_mask, offsets == 0, gaussian)
        return np.asarray(weight * np.log(CONFIG.uniform_density + kernel).sum(axis=1))

    return compute_log_prior


def build_cost_prior(log_cost_model: AdditiveModel, remaining_budget: float, remaining_fraction: float) -> LogPrior:
    """Return the cost-cooling term (CArBO; Lee et al. 2020).

    It is log P(cost <= `remaining_budget`) − `remaining_fraction` × E[log cost]. So cheap trials are
    preferred early, and near the end cost matters only if a trial might not finish.
    """

    def compute_log_prior(points: Array) -> Array:
        mean_log_cost, _ = log_cost_model.predict(points)
        log_finish_probability = log_cost_model.compute_log_cdf(points, np.log(remaining_budget))
        return log_finish_probability - remaining_fraction * mean_log_cost

    return compute_log_prior


def combine_priors(log_priors: Sequence[LogPrior]) -> LogPrior | None:
    """Return the sum of `log_priors`, or None if there are none."""
    if not log_priors:
        return None
    return lambda points: np.asarray(sum(log_prior(points) for log_prior in log_priors))
