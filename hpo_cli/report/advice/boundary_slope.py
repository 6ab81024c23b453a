"""Test by regression whether the loss of a search's good trials decreases toward a bound of one parameter.

A global model cannot resolve a small effect beside a dominant parameter, or beside diverged trials. Among the good
trials, the loss is close to quadratic in each parameter, so least squares can.
"""

import numpy as np

from hpo_cli.core.parameter import Array, Parameter
from hpo_cli.store.run_dir import Run

_GOOD_TRIAL_FRACTIONS = (0.5, 0.75, 1.0)
_MAX_TRIALS = 400
_MIN_DEGREES_OF_FREEDOM = 4
_SIGNIFICANCE_LEVEL = 0.005  # One-sided, for each of `_GOOD_TRIAL_FRACTIONS`.
_OPPOSITE_SLOPE_THRESHOLD = 1.0  # A t-statistic.


def has_slope_toward_bound(run: Run, parameter: Parameter, is_upper: bool) -> bool:
    """Return whether the loss decreases significantly toward the bound, with no sign of a minimum before it."""
    from scipy.special import stdtrit

    space = run.manifest.space
    trials = [trial for trial in run.history.get_top_trials(_MAX_TRIALS) if parameter.name in trial.params]
    if not trials:
        return False
    points = np.array([space.encode(trial.params) for trial in trials])
    bound = parameter.encode(parameter.normalize_value(parameter.high if is_upper else parameter.low))
    distances = np.abs(points[:, space.axis_by_name[parameter.name]] - bound)
    covariates = _build_covariates(run, points, parameter)
    losses = np.array([trial.loss for trial in trials])

    has_slope = False
    for fraction in _GOOD_TRIAL_FRACTIONS:
        count = round(fraction * len(trials))
        slope, degrees_of_freedom = _compute_t_statistic(distances[:count], covariates[:count], losses[:count])
        if degrees_of_freedom <= _MIN_DEGREES_OF_FREEDOM or slope < stdtrit(
            degrees_of_freedom, 1 - _SIGNIFICANCE_LEVEL
        ):
            continue
        # With a quadratic term in the distance, the linear coefficient is the slope at the bound itself.
        curved_covariates = np.column_stack([covariates[:count], distances[:count] ** 2])
        slope_at_bound, _ = _compute_t_statistic(distances[:count], curved_covariates, losses[:count])
        if slope_at_bound < -_OPPOSITE_SLOPE_THRESHOLD:
            return False
        has_slope = True
    return has_slope


def _build_covariates(run: Run, points: Array, excluded_parameter: Parameter) -> Array:
    """Return an intercept, and the other parameters' quadratic terms or category indicators, for each of `points`."""
    space = run.manifest.space
    columns = [np.ones(len(points))]
    for parameter in space.parameters:
        if parameter is excluded_parameter:
            continue
        coordinates = np.nan_to_num(points[:, space.axis_by_name[parameter.name]], nan=-1.0)
        if parameter.kind == "category":
            columns += [(coordinates == level).astype(float) for level in np.unique(coordinates)]
        else:
            columns += [coordinates, coordinates**2, (coordinates < 0).astype(float)]
    return np.column_stack(columns)


def _compute_t_statistic(regressor: Array, covariates: Array, losses: Array) -> tuple[float, int]:
    """Return the t-statistic of `regressor` in a regression of `losses`, and its degrees of freedom.

    It is 0 where `covariates` already determine `regressor` or `losses`.
    """
    if len(losses) < 2 or not np.ptp(losses):
        return 0.0, 0
    targets = np.column_stack([regressor, (losses - losses.min()) / np.ptp(losses)])
    coefficients, _, rank, _ = np.linalg.lstsq(covariates, targets, rcond=1e-9)
    x, y = (targets - covariates @ coefficients).T  # The Frisch-Waugh-Lovell theorem.
    degrees_of_freedom = len(losses) - int(rank) - 1
    if degrees_of_freedom < 1 or min(x @ x, y @ y) < 1e-12:
        return 0.0, degrees_of_freedom
    correlation = float(x @ y / np.sqrt((x @ x) * (y @ y)))
    return correlation * (degrees_of_freedom / max(1 - correlation**2, 1e-12)) ** 0.5, degrees_of_freedom
