"""The tree-structured Parzen estimator (TPE; Bergstra et al. 2011), with multivariate kernels.

Candidates are ranked by l(x) / g(x), where l and g are kernel density estimates of the good trials
and of the others.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hpo_cli.core.parameter import Array
from hpo_cli.core.space import SearchSpace
from hpo_cli.engines.samplers.base import Observations, Proposal
from hpo_cli.engines.samplers.gp_acquisition import AcquisitionFunction
from hpo_cli.engines.samplers.initial_design import InitialDesign
from hpo_cli.models.acquisition import recombine_parents
from hpo_cli.models.gp import limit_blas_threads

# Bounding both sets keeps the cost of a suggestion constant.
_MAX_GOOD_TRIALS = 25
_MAX_BAD_TRIALS = 128


@dataclass(frozen=True)
class TpeConfig:
    """The tuned constants of `tpe`."""

    initial_bandwidth: float = 0.28
    """Of the numeric kernels, in unit-cube coordinates."""
    initial_resample_probability: float = 0.5
    """Of the categorical kernels."""
    decay_trials: float = 30.0
    """Both decay as a power of 1 + the result count / `decay_trials`."""
    decay_exponent_range: tuple[float, float] = (0.1, 1.2)
    """The power is drawn for each suggestion, so that a long run mixes small and large steps."""
    uniform_prior_weight: float = 0.1
    """The weight of the uniform density in each mixture."""
    failure_weight: float = 15.0
    """A failed trial's weight: high enough to avoid a failure region that is adjacent to the optimum."""
    expected_perturbed_axes: float = 6.0
    """In many dimensions, perturbing every axis at once almost always increases the loss."""
    gp_guided_trials: int = 100
    """Kernel density estimates cannot extrapolate, so below this trial count a GP ranks the candidates."""
    gp_guided_density_weight: float = 0.2
    """The weight of the log density ratio beside that GP's acquisition function."""


CONFIG = TpeConfig()


class TpeSampler:
    """Ranks `n_candidates` samples near the best fraction `gamma` of the results.

    The first `n_initial` trials come from the initial design. The sampler state is the guiding
    GPs' hyperparameters, which warm-start the next fit.
    """

    is_adaptive = True

    def __init__(self, space: SearchSpace, seed: int, n_initial: int, gamma: float, n_candidates: int) -> None:
        self._space = space
        self._gamma = gamma
        self._candidate_count = n_candidates
        self._initial_design = InitialDesign(space, seed, n_initial)
        self._is_numeric = ~space.categorical_mask
        self._categorical_axes = np.flatnonzero(space.categorical_mask).tolist()
        self._perturb_probability = min(1.0, CONFIG.expected_perturbed_axes / max(len(space), 1))

    def propose_points(self, observations: Observations, rng: np.random.Generator) -> Proposal:
        design_point = self._initial_design.sample_point(observations, rng)
        if design_point is not None:
            return Proposal([design_point])

        candidates, scores = self._sample_scored_candidates(observations, rng)
        thetas = None
        if len(observations.losses) < CONFIG.gp_guided_trials:
            with limit_blas_threads():
                acquisition = AcquisitionFunction(self._space, observations, observations.sampler_state, rng)
                scores = CONFIG.gp_guided_density_weight * scores + acquisition(candidates)
            thetas = acquisition.thetas
        elif observations.log_prior:
            scores += observations.log_prior(candidates)
        return Proposal(candidates[np.argsort(-scores, kind="stable")], thetas)

    def _sample_scored_candidates(self, observations: Observations, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return candidates near the good trials of `observations`, and their log l(x) − log g(x)."""
        losses = observations.losses
        result_count = int(np.count_nonzero(np.isfinite(losses)))
        good_count = min(math.ceil(self._gamma * result_count), _MAX_GOOD_TRIALS)
        good_rows, bad_rows = _split_trials(losses, good_count, rng)

        good_weights = np.log((len(good_rows) + 1) / np.arange(1, len(good_rows) + 1)) ** 2
        good_weights /= good_weights.sum()
        bad_weights = np.where(np.isinf(losses[bad_rows]), CONFIG.failure_weight, 1.0)
        bad_weights /= bad_weights.sum()

        decay = (1 + result_count / CONFIG.decay_trials) ** -rng.uniform(*CONFIG.decay_exponent_range)
        bandwidths = np.maximum(CONFIG.initial_bandwidth * decay, self._space.cell_widths / 2)
        resample_probability = CONFIG.initial_resample_probability * decay * self._perturb_probability

        good_points = observations.points[good_rows]
        good_points = np.where(np.isnan(good_points), rng.random(good_points.shape), good_points)
        candidates = self._sample_candidates(good_points, good_weights, bandwidths, resample_probability, rng)
        log_good_density = self._compute_log_density(
            candidates, good_points, good_weights, bandwidths, resample_probability
        )
        log_bad_density = self._compute_log_density(
            candidates, observations.points[bad_rows], bad_weights, bandwidths, resample_probability
        )
        return candidates, log_good_density - log_bad_density

    def _sample_candidates(
        self,
        centers: Array,
        weights: Array,
        bandwidths: Array,
        resample_probability: float,
        rng: np.random.Generator,
    ) -> Array:
        """Sample valid points by uniform crossover of two `centers`, followed by kernel noise.

        Centers are chosen in proportion to `weights`. A few points come from the uniform prior.
        """
        count = self._candidate_count
        shape = (count, len(self._space))
        parent_indices = np.searchsorted(np.cumsum(weights[:-1]), rng.random((2, count)))
        points = recombine_parents(centers, parent_indices, rng)
        mutation_draws, uniform_points = rng.random((2, *shape))

        is_perturbed = mutation_draws < self._perturb_probability * self._is_numeric
        points += is_perturbed * bandwidths * rng.standard_normal(shape)
        is_resampled = mutation_draws < resample_probability * self._space.categorical_mask
        is_from_prior = rng.random((count, 1)) < CONFIG.uniform_prior_weight
        return self._space.repair_points(np.where(is_resampled | is_from_prior, uniform_points, points))

    def _compute_log_density(
        self, points: Array, centers: Array, weights: Array, bandwidths: Array, resample_probability: float
    ) -> Array:
        """Return the log density at `points` of a mixture of kernels and the uniform prior.

        There is a kernel on each of `centers`, with `weights`. A numeric axis contributes only if
        it is active in both the point and the center.
        """
        is_point_active = self._is_numeric & ~np.isnan(points)
        is_center_active = self._is_numeric & ~np.isnan(centers)
        x = np.where(is_point_active, points / bandwidths, 0.0)
        c = np.where(is_center_active, centers / bandwidths, 0.0)
        log_normalizers = is_point_active * np.log(math.sqrt(2 * math.pi) * bandwidths)
        # The sum of −(x − c)² / 2 over the shared axes, expanded into one matrix product.
        point_factors = np.concatenate([x, -0.5 * x * x - log_normalizers, is_point_active], axis=1)
        center_factors = np.concatenate([c, is_center_active, -0.5 * c * c], axis=1)
        log_kernels = point_factors @ center_factors.T
        for axis in self._categorical_axes:
            match_density = resample_probability + (1 - resample_probability) / self._space.cell_widths[axis]
            is_match = points[:, axis, None] == centers[:, axis]
            log_kernels += np.where(is_match, math.log(match_density), math.log(resample_probability))

        # Log-sum-exp. The lower clamp avoids the slow path of `exp` for results that underflow.
        shift = log_kernels.max(axis=1, initial=0.0)
        kernels = np.exp(np.maximum(log_kernels - shift[:, None], -50.0))
        log_density: Array = shift + np.log(kernels @ weights + CONFIG.uniform_prior_weight * np.exp(-shift))
        return log_density


def _split_trials(
    losses: Array, good_count: int, rng: np.random.Generator
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the rows of the `good_count` lowest `losses`, best first, and the bad rows.

    Failed and pending trials are bad, so that both are avoided (for pending trials, the constant
    liar heuristic). Beyond `_MAX_BAD_TRIALS`, half are the most recent and half are a random sample.
    """
    good_rows = np.flatnonzero(losses <= np.partition(losses, good_count - 1)[good_count - 1])
    good_rows = good_rows[np.argsort(losses[good_rows], kind="stable")[:good_count]]
    is_bad = np.ones(len(losses), dtype=bool)
    is_bad[good_rows] = False
    bad_rows = np.flatnonzero(is_bad)
    if len(bad_rows) > _MAX_BAD_TRIALS:
        recent_count = _MAX_BAD_TRIALS // 2
        sampled_indices = rng.integers(len(bad_rows) - recent_count, size=_MAX_BAD_TRIALS - recent_count)
        bad_rows = np.concatenate([bad_rows[sampled_indices], bad_rows[-recent_count:]])
    return good_rows, bad_rows
