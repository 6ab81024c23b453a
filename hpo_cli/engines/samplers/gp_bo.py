"""Bayesian optimization with a Gaussian process surrogate (GP-BO)."""

from dataclasses import dataclass

import numpy as np

from hpo_cli.core.parameter import Array
from hpo_cli.core.space import SearchSpace
from hpo_cli.engines.samplers.base import Observations, Proposal
from hpo_cli.engines.samplers.gp_acquisition import ALL_TRIALS, AcquisitionFunction
from hpo_cli.engines.samplers.initial_design import InitialDesign
from hpo_cli.models.acquisition import ACQUISITIONS, maximize_acquisition
from hpo_cli.models.gp import limit_blas_threads


@dataclass(frozen=True)
class GpBoConfig:
    """The tuned constants of `gp_bo`."""

    start_point_count: int = 5
    """The acquisition optimizer starts from this many of the best trials."""
    min_restart_period: int = 200
    """In trials."""
    restart_period_per_dimension: int = 20
    """The period's trials for each parameter, if that is longer."""
    restart_random_trials: int = 5
    """A restart begins with this many random trials."""


CONFIG = GpBoConfig()


class GpBoSampler:
    """Proposes the maximizers of `AcquisitionFunction`, after an initial design of `n_initial` trials.

    A long search converges to one basin. So after the first restart period, odd-numbered trials
    belong to a restart: an independent search that uses only its own trials of the current period.

    The sampler state is the GPs' hyperparameters, which warm-start the next fit.
    """

    is_adaptive = True

    def __init__(self, space: SearchSpace, seed: int, n_initial: int, acquisition: str) -> None:
        self._space = space
        self._initial_design = InitialDesign(space, seed, n_initial)
        self._base_acquisition = ACQUISITIONS[acquisition]
        self._restart_period = max(CONFIG.min_restart_period, CONFIG.restart_period_per_dimension * len(space))

    def propose_points(self, observations: Observations, rng: np.random.Generator) -> Proposal:
        design_point = self._initial_design.sample_point(observations, rng)
        if design_point is not None:
            return Proposal([design_point])

        restart_trials = self._select_restart_trials(observations.losses)
        if restart_trials is None:
            points, thetas = self._optimize_acquisition(observations, ALL_TRIALS, observations.sampler_state, rng)
            return Proposal(points, thetas)

        # A restart passes on the main search's sampler state unchanged.
        if np.count_nonzero(np.isfinite(observations.losses[restart_trials])) < CONFIG.restart_random_trials:
            return Proposal([rng.random(len(self._space))], observations.sampler_state)
        points, _ = self._optimize_acquisition(observations, restart_trials, None, rng)
        return Proposal(points, observations.sampler_state)

    def _select_restart_trials(self, losses: Array) -> slice | None:
        """Return the current restart's rows of `losses`, or None if the main search is next."""
        trial_count = len(losses)
        if trial_count < self._restart_period or trial_count % 2 == 0:
            return None
        if np.count_nonzero(np.isnan(losses)) > self._restart_period / 4:
            return None  # With this many pending trials, the period would end before their results.
        period_start = trial_count - trial_count % self._restart_period
        return slice(period_start + 1, None, 2)

    def _optimize_acquisition(
        self,
        observations: Observations,
        trial_subset: slice,
        initial_thetas: list[float] | None,
        rng: np.random.Generator,
    ) -> tuple[Array, list[float]]:
        """Fit the GPs to `trial_subset`, and return new points, best first, and the fitted thetas."""
        with limit_blas_threads():
            acquisition = AcquisitionFunction(
                self._space, observations, initial_thetas, rng, trial_subset, self._base_acquisition
            )
            start_points = acquisition.training_points[: CONFIG.start_point_count]
            points = maximize_acquisition(
                acquisition, self._space, start_points, rng, excluded_points=observations.points
            )
        return points, acquisition.thetas
