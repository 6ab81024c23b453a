"""Bayesian linear regression with additive parameter effects.

A numeric parameter has a linear and a quadratic term, and a categorical one has a term for each
level. The priors suit targets with a range of a few units, such as the logarithm of a cost.
"""

import numpy as np

from hpo_cli.core.parameter import Array
from hpo_cli.core.space import SearchSpace

MAX_TRAINING_ROWS = 300
"""The model is fitted to this many of the most recent rows, which bounds its cost."""

# Prior standard deviations of the coefficients, in unit-cube coordinates.
_INTERCEPT_STD = 10.0
_LINEAR_STD = 1.5
_QUADRATIC_STD = 1.5
_CATEGORY_STD = 0.6

_PRIOR_NOISE_STD = 0.3
_PRIOR_NOISE_PSEUDO_COUNT = 2.0
_MAX_CATEGORY_LEVELS = 30


class AdditiveModel:
    """The regression of `targets` on `points`.

    The noise variance is estimated by two iterations of the evidence approximation (MacKay 1992).
    """

    def __init__(self, space: SearchSpace, points: Array, targets: Array) -> None:
        self._space = space
        points = points[-MAX_TRAINING_ROWS:]
        targets = targets[-MAX_TRAINING_ROWS:]
        self._target_mean = float(targets.mean())
        x = self._compute_features(points)
        y = targets - self._target_mean
        self._noise_variance = _PRIOR_NOISE_STD**2
        prior_sum_of_squares = _PRIOR_NOISE_PSEUDO_COUNT * _PRIOR_NOISE_STD**2
        for _ in range(2):
            self._covariance = np.linalg.inv(x.T @ x / self._noise_variance + np.eye(x.shape[1]))
            self._weights = self._covariance @ x.T @ y / self._noise_variance
            effective_parameter_count = np.einsum("ij,ij->", x @ self._covariance, x) / self._noise_variance
            degrees_of_freedom = len(y) - effective_parameter_count + _PRIOR_NOISE_PSEUDO_COUNT
            residual_sum_of_squares = float(((x @ self._weights - y) ** 2).sum())
            self._noise_variance = (residual_sum_of_squares + prior_sum_of_squares) / degrees_of_freedom

    def predict(self, points: Array) -> tuple[Array, Array]:
        """Return the predictive mean and standard deviation at `points`, including the noise."""
        x = self._compute_features(points)
        variance = np.einsum("ij,ij->i", x @ self._covariance, x) + self._noise_variance
        return self._target_mean + x @ self._weights, np.sqrt(variance)

    def compute_log_cdf(self, points: Array, threshold: float) -> Array:
        """Return log P(target <= `threshold`) at `points`, with a logistic approximation of Φ."""
        mean, std = self.predict(points)
        return np.asarray(-np.logaddexp(0, 1.7 * (mean - threshold) / std))

    def _compute_features(self, points: Array) -> Array:
        """Return the design matrix, scaled so that every coefficient has a standard normal prior."""
        u = np.nan_to_num(points[:, ~self._space.categorical_mask] - 0.5)
        columns = [
            np.full((len(points), 1), _INTERCEPT_STD),
            _LINEAR_STD * u,
            _QUADRATIC_STD * (u * u - 1 / 12),
        ]
        for axis in np.flatnonzero(self._space.categorical_mask).tolist():
            parameter = self._space.parameters[axis]
            level_count = min(parameter.level_count or 1, _MAX_CATEGORY_LEVELS)
            level_coordinates = parameter.encode_levels(np.arange(level_count, dtype=float))
            columns.append(_CATEGORY_STD * (points[:, axis, None] == level_coordinates))
        return np.concatenate(columns, axis=1)
