"""Estimate parameter importance as the Sobol total effects of a Gaussian process fitted to the trials."""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from hpo_cli.core.loss_range import clamp_magnitude
from hpo_cli.core.parameter import Array
from hpo_cli.core.seeds import RandomStream, create_rng
from hpo_cli.core.space import SearchSpace
from hpo_cli.core.trial import TrialState
from hpo_cli.engines.observations import ObservationCache
from hpo_cli.report.summary_text import get_first_objective_name, get_objective_names
from hpo_cli.store.run_dir import Run

if TYPE_CHECKING:
    from hpo_cli.models.gp import GaussianProcess

_MIN_TRIALS = 15
_MAX_TRAINING_TRIALS = 400
_MIN_R_SQUARED = 0.25
_HELD_OUT_PREDICTION_COUNT = 100
_DIVERSE_TRIAL_COUNT = 12
_SOBOL_EVALUATION_BUDGET = 40_000  # Over all parameters.
_SLICE_GRID = np.linspace(0.0, 1.0, 21)


@dataclass(frozen=True)
class Importance:
    """Parameter importance for one metric, and the model that it was computed from."""

    shares: dict[str, float]
    """Each parameter's total effect, normalized to sum to 1, in descending order."""
    r_squared: float
    """The model's cross-validated coefficient of determination."""
    rmse: float
    """The model's cross-validated prediction error, in the metric's unit."""
    trial_count: int
    """The number of trials that the model was fitted to."""
    top_loss_range: float
    """The standardized loss range of the best quarter of those trials, or of the best 11 if that is more."""
    loss_slices: dict[str, Array]
    """For each parameter, the predicted standardized loss along its axis through the best trial."""
    model: GaussianProcess
    """The fitted model, which predicts standardized losses."""


class InsufficientDataError(Exception):
    """The trials do not determine importance. The message explains why to the user."""


def estimate_importance(run: Run, metric: str | None = None) -> Importance:
    """Estimate importance for `metric` (default: the first objective), or raise InsufficientDataError.

    The result is a deterministic function of the run's trials and seed.
    """
    space = run.manifest.space
    points, losses, is_feasible = _collect_observations(run, metric or get_first_objective_name(run))
    min_trials = max(_MIN_TRIALS, 2 * len(space))
    if len(losses) < min_trials:
        raise InsufficientDataError(
            f"Too little data: importance needs {min_trials} trials with a result, and there are {len(losses)}."
        )
    if np.ptp(losses) == 0:
        raise InsufficientDataError("Every trial scored the same, so there is nothing to explain.")
    # Imported lazily, so that PBT runs and short runs end without loading scipy.
    from hpo_cli.models.gp import GaussianProcess, GpPrior, limit_blas_threads, standardize_values

    fit_model = partial(GaussianProcess, space, prior=GpPrior())
    rng = create_rng(run.manifest.seed, RandomStream.ANALYSIS)
    best_index = int(np.lexsort((losses, ~is_feasible))[0])
    best_point = np.nan_to_num(points[best_index], nan=0.5)
    with limit_blas_threads():
        indices = rng.permutation(_select_diverse_trials(points, losses, max(_MAX_TRAINING_TRIALS, min_trials)))
        points = points[indices]
        losses = losses[indices]
        standardized_losses = standardize_values(_clip_outliers(points, losses))
        r_squared, theta = _estimate_r_squared(fit_model, points, standardized_losses)
        if r_squared < _MIN_R_SQUARED:
            raise InsufficientDataError(
                "Too little data, or too much noise: no model of these trials predicts ones that it has not seen."
            )
        model = fit_model(points, standardized_losses, initial_theta=theta)
        shares = _estimate_total_effects(model, space, rng, run.manifest.full_size_params)
        loss_slices = _predict_loss_slices(model, space, best_point)

    # Half of the range between these quantiles is a robust estimate of the standard deviation.
    loss_std = float(np.ptp(np.quantile(losses, [0.15, 0.85], method="lower"))) / 2
    sorted_losses = np.sort(standardized_losses)
    return Importance(
        shares=shares,
        r_squared=r_squared,
        rmse=loss_std * math.sqrt(1 - r_squared),
        trial_count=len(losses),
        top_loss_range=float(sorted_losses[max(10, len(losses) // 4)] - sorted_losses[0]),
        loss_slices=loss_slices,
        model=model,
    )


def _estimate_total_effects(
    model: GaussianProcess, space: SearchSpace, rng: np.random.Generator, excluded_names: Container[str]
) -> dict[str, float]:
    """Return the normalized Sobol total effects of the mean of `model` by Jansen's estimator, largest first.

    Resampling a parent parameter also activates or deactivates its conditional children, which
    counts as the parent's effect. The parameters `excluded_names` get no share.
    """
    sample_count = min(2000, max(200, _SOBOL_EVALUATION_BUDGET // len(space)))
    base_points, resampled_points = rng.random((2, sample_count, len(space)))
    base_predictions = model.predict_mean(space.snap_points(base_points))
    effects = {}
    for name, axis in space.axis_by_name.items():
        if name in excluded_names:
            continue
        mixed_points = base_points.copy()
        mixed_points[:, axis] = resampled_points[:, axis]
        effects[name] = float(np.mean((model.predict_mean(space.snap_points(mixed_points)) - base_predictions) ** 2))
    total_effect = sum(effects.values()) or 1.0
    return {name: effects[name] / total_effect for name in sorted(effects, key=lambda name: -effects[name])}


def _predict_loss_slices(model: GaussianProcess, space: SearchSpace, center_point: Array) -> dict[str, Array]:
    """Predict the loss along each axis of `space`, with the other coordinates fixed at `center_point`."""
    loss_slices = {}
    for name, axis in space.axis_by_name.items():
        points = np.tile(center_point, (len(_SLICE_GRID), 1))
        points[:, axis] = _SLICE_GRID
        loss_slices[name] = model.predict_mean(space.snap_points(points))
    return loss_slices


def _collect_observations(run: Run, metric: str) -> tuple[Array, Array, NDArray[np.bool_]]:
    """Return the encoded points, the losses in `metric`, and the feasibility of the usable trials."""
    trials = run.history.trials
    objective_names = get_objective_names(run)
    observations = ObservationCache(run.manifest, run.history).get_table_before(len(trials))
    if objective_names == [metric]:
        # A pruned trial contributes the final loss that the search itself predicted for it.
        losses = observations.estimate_final_losses()
    else:
        if metric in objective_names:
            values = [trial.losses[objective_names.index(metric)] for trial in trials]
        else:
            values = [clamp_magnitude(trial.metrics.get(metric, math.nan)) for trial in trials]
        losses = np.where([trial.state is TrialState.COMPLETED for trial in trials], values, np.nan)
    is_cancelled = np.array([trial.state is TrialState.CANCELLED for trial in trials], dtype=bool)
    is_feasible = np.array([trial.is_feasible for trial in trials], dtype=bool)
    is_feasible &= observations.sizes == 1  # The slices pass through the best trial that can win.
    is_usable = np.isfinite(losses) & ~observations.is_outdated & ~is_cancelled
    return observations.points[is_usable], losses[is_usable], is_feasible[is_usable]


def _select_diverse_trials(points: Array, losses: Array, count: int) -> list[int]:
    """Select `count` indices: a quarter by lowest loss, and the others by farthest-point sampling.

    The best trials show which parameters matter near the optimum. A long search concentrates nearly
    all of its trials there, so a uniform subsample would say little about the remaining space.
    """
    if len(losses) <= count:
        return list(range(len(losses)))
    indices: list[int] = np.argsort(losses, kind="stable")[: count // 4].tolist()
    x = np.nan_to_num(points, nan=-0.5).astype(np.float32)
    squared_norms = np.einsum("ij,ij->i", x, x)
    squared_distances = np.full(len(x), np.inf, dtype=np.float32)  # To the nearest selected point.
    for position in range(count):
        if position == len(indices):
            indices.append(int(np.argmax(squared_distances)))
        index = indices[position]
        np.minimum(squared_distances, squared_norms - 2 * (x @ x[index]) + squared_norms[index], out=squared_distances)
        squared_distances[index] = -1
    return indices


def _clip_outliers(points: Array, losses: Array) -> Array:
    """Clip very high `losses`, so that diverged trials do not dominate the variance, and rescale to [0, 1].

    If nearly all `points` are near the best one, the 90th percentile understates a typical loss, so
    the median over a diverse subset is used where it is higher.
    """
    diverse_losses = losses[_select_diverse_trials(points, losses, _DIVERSE_TRIAL_COUNT)]
    min_loss = losses.min()
    typical_loss = max(np.quantile(losses, 0.9, method="lower"), np.quantile(diverse_losses, 0.5, method="lower"))
    if typical_loss > min_loss:
        losses = np.minimum(losses, min_loss + 4 * (typical_loss - min_loss))
    return np.asarray((losses - min_loss) / np.ptp(losses))


def _estimate_r_squared(
    fit_model: Callable[[Array, Array], GaussianProcess], points: Array, losses: Array
) -> tuple[float, Array]:
    """Return the k-fold cross-validated R² on standardized `losses`, and the last model's hyperparameters.

    Only as many folds are evaluated as give `_HELD_OUT_PREDICTION_COUNT` predictions.
    """
    fold_count = 4 if len(losses) >= 4 * _HELD_OUT_PREDICTION_COUNT else 5
    folds = np.array_split(np.arange(len(losses)), fold_count)
    evaluated_fold_count = math.ceil(_HELD_OUT_PREDICTION_COUNT / len(folds[-1]))
    residuals = []
    for fold in folds[:evaluated_fold_count]:
        model = fit_model(np.delete(points, fold, 0), np.delete(losses, fold))
        residuals.append(model.predict_mean(points[fold]) - losses[fold])
    return 1.0 - float(np.mean(np.concatenate(residuals) ** 2)), model.theta
