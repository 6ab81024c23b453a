"""The GP-based acquisition function of the GP-BO and TPE samplers.

It is a sum of terms in log space:

- the improvement: expected improvement (EI) by default, or expected hypervolume improvement (EHVI)
  with multiple objectives;
- the probabilities that the trial satisfies each outcome constraint, and that it does not fail
  (constrained EI; Gardner et al. 2014, Gelbart et al. 2014);
- the boundary penalty and the engine's log prior (prior weighting as in πBO; Hvarfner et al. 2022).
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_ndtr

from hpo_cli.core import pareto
from hpo_cli.core.parameter import Array
from hpo_cli.core.space import SearchSpace
from hpo_cli.engines.samplers.base import Observations
from hpo_cli.engines.samplers.boundary_penalty import build_boundary_penalty
from hpo_cli.models.acquisition import compute_log_ei
from hpo_cli.models.gp import GaussianProcess, GpPrior, standardize_values, warp_losses
from hpo_cli.models.hypervolume import BoxDecomposition
from hpo_cli.models.quadratic_mean import MAX_DIMENSIONS, QuadraticMeanEnsemble

type _Term = Callable[[Array], Array]
"""Maps (m, d) candidates to (m,) scores in nats."""

ALL_TRIALS = slice(None)

# The GPs use only the best, the most recent and the pending trials, which bounds a suggestion's cost.
_MAX_BEST_TRIALS = 100
_MAX_RECENT_TRIALS = 60
_MAX_PENDING_TRIALS = 256

_LOSS_PRIOR = GpPrior()
_FAILURE_PRIOR = GpPrior(log_noise=-2.5)
# A good trial may have a high value in one objective or constraint, so high values get no extra noise.
_HOMOSCEDASTIC_PRIOR = GpPrior(heteroscedastic_noise=0.0)

_TIE_TOLERANCE = 1e-9
_DEFAULT_LOWER_BOUND = -1e6


@dataclass(frozen=True)
class AcquisitionConfig:
    """The tuned constants of the acquisition function."""

    quadratic_mean_max_results: int = 32
    """The quadratic prior mean is used below this result count."""
    std_multiplier: float = 2.0
    """A GP is overconfident, especially once its points cluster, so its standard deviation is inflated."""
    high_failure_rate_std_multiplier: float = 0.8
    """Replaces the inflation where many trials fail, since exploration causes failures."""
    deflation_failure_rates: tuple[float, float] = (0.05, 0.15)
    """The failure rates between which it does so."""
    improvement_margin: float = 0.25
    """Where poor trials are cheap, the search aims this many standardized units below the incumbent."""
    reference_quantile: float = 0.75
    """The hypervolume's reference point is the maximum of the nadir point and this quantile of the results."""
    reference_margin: float = 0.1
    """Added to the reference point, in standardized units."""


CONFIG = AcquisitionConfig()


class AcquisitionFunction:
    """Fits GPs to `observations`, and scores candidates in nats when it is called.

    Pending trials are handled by the Kriging believer heuristic.

    Args:
        initial_thetas: The `thetas` of the previous suggestion, which warm-start the fits.
        trial_subset: The rows of `observations` to fit. At least one must have a finite loss.
        base_acquisition: The single-objective improvement term; see `ACQUISITIONS`.
    """

    def __init__(
        self,
        space: SearchSpace,
        observations: Observations,
        initial_thetas: list[float] | None,
        rng: np.random.Generator,
        trial_subset: slice = ALL_TRIALS,
        base_acquisition: Callable[[Array, Array], Array] = compute_log_ei,
    ) -> None:
        self._space = space
        self._initial_thetas = initial_thetas or []
        self._base_acquisition = base_acquisition
        self._rng = rng

        subset_rows = np.arange(len(observations.losses))[trial_subset]
        subset_losses = observations.losses[trial_subset]
        training_rows = subset_rows[_select_training_rows(subset_losses)]
        pending_rows = subset_rows[np.isnan(subset_losses)][-_MAX_PENDING_TRIALS:]
        self._pending_points = observations.points[pending_rows]
        self._result_count = int(np.count_nonzero(~np.isnan(observations.losses)))

        self.training_points = observations.points[training_rows]
        """The points that the GPs are fitted to, best first."""
        self.thetas: list[float] = []
        """The GPs' fitted hyperparameters, concatenated in the order of fitting."""

        self._terms = self._build_model_terms(observations, training_rows)
        if boundary_penalty := build_boundary_penalty(space, observations):
            self._terms.append(boundary_penalty)
        if observations.log_prior:
            self._terms.append(observations.log_prior)

    def __call__(self, candidates: Array) -> Array:
        return np.asarray(sum(term(candidates) for term in self._terms))

    def _build_model_terms(self, observations: Observations, rows: NDArray[np.intp]) -> list[_Term]:
        """Fit the improvement term and the feasibility terms to `rows` of `observations`."""
        losses = observations.losses[rows]
        is_failed = np.isinf(losses)
        is_feasible = ~is_failed
        feasibility_terms = []
        outcomes = observations.multi_objective[rows] if observations.multi_objective else None
        if outcomes:
            losses = outcomes.losses[:, 0]
            is_feasible &= ~(outcomes.violations > 0)
            for margins in outcomes.compute_constraint_margins().T:
                if not np.isnan(margins).all():
                    feasibility_terms.append(self._build_constraint_term(margins))
        if is_failed.any():
            feasibility_terms.append(self._build_success_term(is_failed))
        if feasibility_terms and not is_feasible.any():
            return feasibility_terms  # Until a trial is feasible, maximize feasibility alone.

        if outcomes and outcomes.losses.shape[1] > 1:
            improvement_term = self._build_ehvi_term(outcomes.losses, is_feasible if is_feasible.any() else ~is_failed)
        else:
            multipliers = (CONFIG.std_multiplier, CONFIG.high_failure_rate_std_multiplier)
            std_multiplier = float(np.interp(is_failed.mean(), CONFIG.deflation_failure_rates, multipliers))
            margin = CONFIG.improvement_margin if observations.are_poor_trials_cheap else 0.0
            improvement_term = self._build_loss_term(warp_losses(losses), is_feasible, margin, std_multiplier)
        return [improvement_term, *feasibility_terms]

    def _build_loss_term(self, y: Array, is_feasible: NDArray[np.bool_], margin: float, std_multiplier: float) -> _Term:
        """Return the single-objective improvement term for `y`, the warped losses, beyond `margin`.

        With few results, it is averaged over the members of a `QuadraticMeanEnsemble`.
        """
        points = self.training_points
        gp = self._fit_gp(points, y, _LOSS_PRIOR)
        model: GaussianProcess | QuadraticMeanEnsemble = gp
        if self._result_count < CONFIG.quadratic_mean_max_results and len(self._space) <= MAX_DIMENSIONS:
            model = QuadraticMeanEnsemble(self._space, gp, points, y, self._rng)
        if len(self._pending_points):
            gp.condition_on_pending(self._pending_points)
        # The lowest posterior mean, because noise biases the lowest observation.
        incumbent_means, _ = model.predict(np.vstack([points[is_feasible], self._pending_points]))
        thresholds = incumbent_means.min(axis=-1, keepdims=True, initial=y.max()) - margin
        # A term that referred to `self` would form a cycle, which keeps the matrices until the next garbage collection.
        base_acquisition = self._base_acquisition

        def score_candidates(candidates: Array) -> Array:
            means, stds = model.predict(candidates)
            member_scores = base_acquisition(thresholds - means, std_multiplier * stds)
            return np.asarray(np.logaddexp.reduce(np.atleast_2d(member_scores)))

        return score_candidates

    def _build_ehvi_term(self, losses: Array, is_feasible: NDArray[np.bool_]) -> _Term:
        """Return the log EHVI, with an independent GP for each column of (n, objectives) `losses`."""
        y, reference_point = _warp_objectives(losses, is_feasible)
        models = [self._fit_gp(self.training_points, column, _HOMOSCEDASTIC_PRIOR) for column in y.T]

        # A minimum that two trials attain is assumed to be the objective's lower bound, such as 0 errors.
        ideal_point = y.min(axis=0)
        is_tied = np.count_nonzero(y < ideal_point + _TIE_TOLERANCE, axis=0) > 1
        is_bounded = is_tied & (ideal_point < reference_point - _TIE_TOLERANCE)
        lower_bounds = np.where(is_bounded, ideal_point, _DEFAULT_LOWER_BOUND)

        attained = y[is_feasible]
        if len(self._pending_points):
            pending_means = [model.condition_on_pending(self._pending_points) for model in models]
            attained = np.vstack([attained, np.column_stack(pending_means)])
        boxes = BoxDecomposition(attained, reference_point + CONFIG.reference_margin, lower_bounds)

        def score_candidates(candidates: Array) -> Array:
            predictions = (model.predict(candidates) for model in models)
            return boxes.compute_log_ehvi([(mean, CONFIG.std_multiplier * std) for mean, std in predictions])

        return score_candidates

    def _build_constraint_term(self, margins: Array) -> _Term:
        """Return log P(margin < 0) for one comparison of an outcome constraint, given its `margins`."""
        is_known = ~np.isnan(margins)
        margins = margins[is_known]
        gp = self._fit_gp(self.training_points[is_known], standardize_values(margins), _HOMOSCEDASTIC_PRIOR)
        standardized_zero = -margins.mean() / (margins.std() or 1.0)
        return _build_log_cdf_term(gp, standardized_zero, CONFIG.std_multiplier, min_std=0.01)

    def _build_success_term(self, is_failed: NDArray[np.bool_]) -> _Term:
        """Return the log probability of not failing, by GP regression on `is_failed` as ±1 labels."""
        labels = np.where(is_failed, 1.0, -1.0)
        gp = GaussianProcess(self._space, self.training_points, labels - labels.mean(), _FAILURE_PRIOR)
        return _build_log_cdf_term(gp, -labels.mean(), std_multiplier=1.0, min_std=0.1)

    def _fit_gp(self, points: Array, y: Array, prior: GpPrior) -> GaussianProcess:
        """Fit a GP from the next block of the initial thetas, and append its theta to `thetas`."""
        offset = len(self.thetas)
        theta_size = len(self._space) + 3
        initial_theta = np.array(self._initial_thetas[offset : offset + theta_size])
        gp = GaussianProcess(self._space, points, y, prior, initial_theta if len(initial_theta) else None)
        self.thetas += [round(value, 2) for value in gp.theta.tolist()]
        return gp


def _select_training_rows(losses: Array) -> NDArray[np.intp]:
    """Return the rows with the lowest `losses`, in ascending order, then the most recent others."""
    finished_rows = np.flatnonzero(~np.isnan(losses))
    sorted_rows = finished_rows[np.argsort(losses[finished_rows], kind="stable")]
    recent_rows = np.sort(sorted_rows[_MAX_BEST_TRIALS:])[-_MAX_RECENT_TRIALS:]
    return np.concatenate([sorted_rows[:_MAX_BEST_TRIALS], recent_rows])


def _build_log_cdf_term(gp: GaussianProcess, threshold: float, std_multiplier: float, min_std: float) -> _Term:
    """Return log P(f < `threshold`) under `gp`, with a std of `std_multiplier` × its own + `min_std`."""

    def compute_log_cdf(candidates: Array) -> Array:
        mean, std = gp.predict(candidates)
        return np.asarray(log_ndtr((threshold - mean) / (std_multiplier * std + min_std)))

    return compute_log_cdf


def _warp_objectives(losses: Array, is_feasible: NDArray[np.bool_]) -> tuple[Array, Array]:
    """Return the GPs' targets for (n, objectives) `losses`, and the reference point on their scale.

    Losses above the reference point are compressed logarithmically.
    """
    is_finite = np.isfinite(losses[:, 0])
    scaled = np.full(losses.shape, np.inf)
    scaled[is_finite] = pareto.rescale_losses(losses[is_finite])
    feasible_losses = scaled[is_feasible]
    nadir_point = feasible_losses[pareto.find_pareto_front(feasible_losses)].max(axis=0)
    quantiles: Array = np.quantile(scaled[is_finite], CONFIG.reference_quantile, axis=0, method="higher")
    reference_point = np.maximum(nadir_point, quantiles)
    # The origin moves well below the minimum, so that a loss near 0 does not make all others outliers.
    shifted = np.vstack([scaled, reference_point]) - 2 * scaled.min(axis=0) + reference_point
    y = np.column_stack([warp_losses(column, knee=column[-1]) for column in shifted.T])
    return y[:-1], y[-1]
