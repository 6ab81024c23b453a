"""An ensemble of unimodal, quadratic prior mean functions for a GP.

A training loss is usually unimodal in each parameter. A GP's kernel does not encode that, and a
dozen observations are too few to learn it. So the targets are modeled as

    amplitude × mean function + GP residual

Mean functions are drawn from a prior, and resampled in proportion to their likelihood (sampling
importance resampling). The minimizer may lie outside the bounds. If no mean function fits the
observations, the amplitude goes to 0 and the model reduces to the GP.

Symbols and shapes:
    b, n, m   numbers of mean functions, observations and query points
    u, c      numbers of numeric and one-hot columns
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hpo_cli.core.parameter import Array
from hpo_cli.core.space import SearchSpace
from hpo_cli.models.gp import GaussianProcess

MAX_DIMENSIONS = 16
"""In more dimensions, a few dozen observations cannot locate the minimizer."""

_PRIOR_SAMPLE_COUNT = 512
_ENSEMBLE_SIZE = 8
_AMPLITUDE_RIDGE = 1e-3  # Keeps the amplitude of a nearly constant mean function finite.


@dataclass(frozen=True)
class QuadraticMeanConfig:
    """The prior on mean functions. Each pair is for (other parameters, log-scale floats)."""

    minimizer_std: tuple[float, float] = (0.45, 0.25)
    """The minimizer's distance from the center, in unit-cube coordinates."""
    total_curvature: tuple[float, float] = (9.0, 33.0)
    """Divided by the parameter count, the median of a parameter's log-normal curvature."""
    category_offset_scale: float = 0.15
    """The size of a category's additive effect, relative to its parameter's curvature."""
    residual_variance: float = 0.45
    """As a fraction of the GP's variance."""
    residual_pseudo_count: float = 4.0
    """The weight of `residual_variance`, in observations."""


CONFIG = QuadraticMeanConfig()


@dataclass(frozen=True)
class _MeanFunctions:
    """The parameters of b mean functions."""

    minimizer: Array
    """(b, u)"""
    curvature: Array
    """(b, u) the quadratic coefficients."""
    category_offsets: Array
    """(b, c) the additive effect of each category."""

    def __getitem__(self, rows: NDArray[np.intp]) -> _MeanFunctions:
        return _MeanFunctions(self.minimizer[rows], self.curvature[rows], self.category_offsets[rows])

    def evaluate_at(self, numeric: Array, one_hot: Array) -> Array:
        """Return the (b, m) function values at the encoded points `numeric` and `one_hot`.

        Values saturate at 1, as the loss of a model that does not learn at all is bounded.
        """
        quadratic_terms = np.square(numeric - self.minimizer[:, None]) @ self.curvature[:, :, None]
        total = quadratic_terms[:, :, 0] + self.category_offsets @ one_hot.T
        return np.asarray(total / (1 + total))


class QuadraticMeanEnsemble:
    """Posterior samples of the mean function, given the targets `y` at `points`.

    `gp` must have been fitted to the same data. It may be conditioned on pending points afterward.
    """

    def __init__(
        self, space: SearchSpace, gp: GaussianProcess, points: Array, y: Array, rng: np.random.Generator
    ) -> None:
        self._gp = gp
        mean_functions = _sample_prior(space, gp, rng)
        values = mean_functions.evaluate_at(*gp.encoder.encode_points(points))
        centers = values.mean(axis=1, keepdims=True)

        # Generalized least squares, with a non-negative amplitude.
        regressors = gp.whiten_values(values - centers)
        whitened_y = gp.whiten_values(y)
        amplitudes = np.maximum(regressors @ whitened_y / ((regressors**2).sum(axis=1) + _AMPLITUDE_RIDGE), 0)
        residuals = whitened_y - amplitudes[:, None] * regressors

        # The likelihood, with the residual variance marginalized.
        degrees_of_freedom = len(y) + CONFIG.residual_pseudo_count
        sums_of_squares = (residuals**2).sum(axis=1) + CONFIG.residual_pseudo_count * CONFIG.residual_variance
        rows = _resample_systematically((sums_of_squares.min() / sums_of_squares) ** (degrees_of_freedom / 2), rng)

        self._mean_functions = mean_functions[rows]
        self._centers = centers[rows]
        self._amplitudes = amplitudes[rows, None]
        self._whitened_residuals = residuals[rows]
        self._residual_scales = np.sqrt(sums_of_squares[rows, None] / degrees_of_freedom)

    def predict(self, points: Array) -> tuple[Array, Array]:
        """Return each ensemble member's posterior mean and standard deviation at `points`: (b, m)."""
        weights, std = self._gp.compute_weights(points)
        values = self._mean_functions.evaluate_at(*self._gp.encoder.encode_points(points))
        # Columns from n on belong to pending points, whose whitened residuals are taken to be 0.
        n = self._whitened_residuals.shape[1]
        means = self._amplitudes * (values - self._centers) + self._whitened_residuals @ weights[:, :n].T
        return means, self._residual_scales * std


def _sample_prior(space: SearchSpace, gp: GaussianProcess, rng: np.random.Generator) -> _MeanFunctions:
    """Sample `_PRIOR_SAMPLE_COUNT` mean functions over the input columns of `gp`."""
    axes = gp.encoder.axes
    u = gp.encoder.numeric_count
    is_log_scale = space.log_scale_mask[axes].astype(np.intp)
    relevances = rng.lognormal(size=(_PRIOR_SAMPLE_COUNT, len(space)))[:, axes]
    curvatures = relevances * np.take(CONFIG.total_curvature, is_log_scale) / len(space)
    z = rng.standard_normal(curvatures.shape)
    return _MeanFunctions(
        minimizer=np.take(CONFIG.minimizer_std, is_log_scale[:u]) * z[:, :u],
        curvature=curvatures[:, :u],
        category_offsets=CONFIG.category_offset_scale * curvatures[:, u:] * z[:, u:] ** 2,
    )


def _resample_systematically(weights: Array, rng: np.random.Generator) -> NDArray[np.intp]:
    """Draw `_ENSEMBLE_SIZE` indices in proportion to `weights`, by systematic resampling."""
    cumulative_weights = np.cumsum(weights)
    quantiles = (np.arange(_ENSEMBLE_SIZE) + rng.random()) / _ENSEMBLE_SIZE
    return cumulative_weights[:-1].searchsorted(quantiles * cumulative_weights[-1])
