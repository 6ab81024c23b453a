"""Gaussian process regression over a search space.

The kernel is

    signal_variance × Matérn 5/2  +  t + interaction_weight × t²  +  _CONSTANT_VARIANCE

where t = trend_variance × φ·φ'. The Matérn term models local structure. The polynomial trend models
each parameter's main effect (t) and pairwise interactions (t²). It generalizes across the entire space,
which makes a few dozen observations sufficient. Both weight a parameter by its inverse length scale
(automatic relevance determination). The constant term marginalizes the unknown mean.

Symbols and shapes:
    n, m, d   numbers of observations, query points and parameters
    x         (n, c) the points as encoded by `FeatureEncoder`
    z         (n, c) x divided by the length scales
    phi       (n, b) φ: polynomials of degree 1 and 2 in each numeric column, and the one-hot columns
    y         (n,)   standardized targets; lower is better
    theta     (d + 3,) logarithms of the length scales and of the trend, signal and noise variances
    K         (n, n) the covariance of y, with lower Cholesky factor L
    alpha     (n,)   K⁻¹ y
"""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack
from threadpoolctl import ThreadpoolController

from hpo_cli.core.parameter import Array
from hpo_cli.core.space import SearchSpace
from hpo_cli.models.feature_encoder import FeatureEncoder
from hpo_cli.models.lbfgs import minimize_lbfgs

_CONSTANT_VARIANCE = 1.0
_RELATIVE_JITTER = 1e-6

_COLD_START_EVALUATIONS = 30
_WARM_START_EVALUATIONS = 8
_PREDICTION_BLOCK_ROWS = 32

_MAX_NORMALIZED_LOSS = 1e3
_OUTLIER_RATIO = 1e6

_BLAS_CONTROLLER = ThreadpoolController().select(user_api="blas")


@dataclass(frozen=True)
class GpConfig:
    """The tuned constants that all GPs share. `GpPrior` has those that depend on the target."""

    one_hot_scale: float = 0.35
    """Scales the one-hot columns in the Matérn kernel."""
    log_noise_std: float = 2.0
    """The standard deviation of the normal prior on the log noise variance. That of the rest of theta is 1."""
    interaction_weight: float = 0.15
    """The weight of pairwise interactions in the trend."""
    log_tail_scale: float = 0.3
    """The scale of the warp's logarithmic tail, in units of the distance from the minimum to the knee."""
    failure_margin: float = 1.0
    """Failures are imputed this far above the highest warped loss, in the same units."""


CONFIG = GpConfig()


@dataclass(frozen=True)
class GpPrior:
    """The mean of the normal prior on theta, and the hyperparameters that are not fitted."""

    length_scale: float = 0.4
    """Multiplied by √d: the dimension-scaled prior of Hvarfner et al. 2024."""
    log_trend: float = -0.3
    log_signal: float = -1.0
    log_noise: float = -4.0
    heteroscedastic_noise: float = 0.04
    """The coefficient of an additional noise variance (y − min y)². High losses are the noisiest,
    and interpolating them would distort the fit near the optimum."""


def limit_blas_threads() -> AbstractContextManager[object]:
    """Return a context manager that limits BLAS to one thread.

    Matrices this small do not benefit from threads, and rounding would depend on the thread count.
    """
    limiter: AbstractContextManager[object] = _BLAS_CONTROLLER.limit(limits=1)
    return limiter


def warp_losses(losses: Array, knee: float | None = None) -> Array:
    """Warp `losses` to standardized targets: linearly up to `knee`, and logarithmically above it.

    `knee` defaults to the median loss. Failures (infinite losses) and outliers such as 1e30, which
    are over `_OUTLIER_RATIO` times every lower loss, are imputed slightly above the highest target.
    """
    inliers = np.sort(losses[np.isfinite(losses)])
    max_magnitudes = np.maximum.accumulate(np.abs(inliers))[1:-1]
    jump_indices = np.flatnonzero((inliers[2:] / _OUTLIER_RATIO > max_magnitudes) & (max_magnitudes > 0))
    if len(jump_indices):
        inliers = inliers[: jump_indices[0] + 2]
    min_loss, max_loss = inliers[0], inliers[-1]

    offsets = inliers - min_loss
    scale = offsets[len(offsets) // 2] if knee is None else min(knee - min_loss, offsets[-1])
    scale = scale or offsets[np.argmax(offsets > 0)] or 1.0
    with np.errstate(over="ignore"):
        u = np.minimum((np.minimum(losses, max_loss) - min_loss) / scale, _MAX_NORMALIZED_LOSS)
    y = np.minimum(u, 1) + CONFIG.log_tail_scale * np.log1p(np.maximum(u - 1, 0) / CONFIG.log_tail_scale)
    return standardize_values(np.where(losses > max_loss, y.max() + CONFIG.failure_margin, y))


def standardize_values(values: Array) -> Array:
    """Shift and scale `values` to mean 0 and variance 1. Constant values become 0."""
    return np.asarray((values - values.mean()) / (values.std() or 1.0))


class GaussianProcess:
    """A GP fitted to the targets `y` at valid `points`.

    `theta` is an approximate MAP estimate from a few L-BFGS iterations. They begin at
    `initial_theta`, or by default at the mean of `prior`.
    """

    def __init__(
        self,
        space: SearchSpace,
        points: Array,
        y: Array,
        prior: GpPrior,
        initial_theta: Array | None = None,
    ) -> None:
        d = len(space)
        self.encoder = FeatureEncoder(space, points)
        self._x_axes = self.encoder.axes
        numeric_axes = self._x_axes[: self.encoder.numeric_count]
        self._phi_axes = np.concatenate([numeric_axes, self._x_axes])
        self._dimension_count = d
        extra_noise = prior.heteroscedastic_noise * (y - y.min()) ** 2
        self._training_data = (points, y, extra_noise)
        self._set_observations(points, y, extra_noise)

        log_length_scales = [math.log(prior.length_scale * math.sqrt(d))] * d
        self._prior_mean = np.array([*log_length_scales, prior.log_trend, prior.log_signal, prior.log_noise])
        self._prior_precision = np.append(np.ones(d + 2), CONFIG.log_noise_std**-2)
        if initial_theta is None:
            initial_theta, max_evaluations = self._prior_mean, _COLD_START_EVALUATIONS
        else:
            max_evaluations = _WARM_START_EVALUATIONS
        self.theta = minimize_lbfgs(self._compute_negative_log_posterior, initial_theta, max_evaluations)
        self._factorize_covariance(self.theta)

    def predict(self, points: Array) -> tuple[Array, Array]:
        """Return the posterior mean and standard deviation of the latent function at `points`."""
        weights, std = self.compute_weights(points)
        return weights @ self._whitened_y, std

    def compute_weights(self, points: Array) -> tuple[Array, Array]:
        """Return the (m, n) kriging weights at `points`, and the posterior standard deviations.

        The posterior mean is the product of the weights and `whiten_values(y)`.
        """
        x, phi = self._compute_features(points)
        weights = self.whiten_values(self._compute_cross_covariance(x, phi))
        prior_variance = self._evaluate_kernel(np.ones(len(x)), phi**2 @ self._phi_weights)
        variance = prior_variance - _compute_squared_norms(weights)
        return weights, np.sqrt(np.maximum(variance, 1e-12))

    def whiten_values(self, values: Array) -> Array:
        """Apply L⁻¹ to each row of `values`, which has one column per observation."""
        return np.asarray(values @ self._inverse_cholesky.T)

    def predict_mean(self, points: Array) -> Array:
        """Return only the posterior mean at `points`, computed in blocks that fit the CPU cache."""
        x, phi = self._compute_features(points)
        means = [np.empty(0)]
        for first_row in range(0, len(x), _PREDICTION_BLOCK_ROWS):
            rows = slice(first_row, first_row + _PREDICTION_BLOCK_ROWS)
            means.append(self._compute_cross_covariance(x[rows], phi[rows]) @ self._alpha)
        return np.concatenate(means)

    def condition_on_pending(self, points: Array) -> Array:
        """Add `points` as observations of their posterior means, and return those means.

        This is the Kriging believer heuristic (Ginsbourger et al. 2010): it reduces the variance
        near pending trials. The points of a previous call are discarded.
        """
        mean, _ = self.predict(points)
        training_points, y, extra_noise = self._training_data
        self._set_observations(
            np.vstack([training_points, points]),
            np.concatenate([y, mean]),
            np.pad(extra_noise, (0, len(points))),
        )
        self._factorize_covariance(self.theta)
        return mean

    def _set_observations(self, points: Array, y: Array, extra_noise: Array) -> None:
        self._y = y
        self._extra_noise = extra_noise
        self._x, self._phi = self._compute_features(points)

    def _compute_features(self, points: Array) -> tuple[Array, Array]:
        """Return the Matérn inputs x and the trend features phi of `points`."""
        u, one_hot = self.encoder.encode_points(points)
        # Legendre polynomials on [−½, ½]. The linear one has variance 1, and the quadratic one less.
        phi = np.concatenate([3.46 * u, 5.4 * (u * u - 1 / 12), one_hot], axis=1)
        x = np.concatenate([u, CONFIG.one_hot_scale * one_hot], axis=1)
        return x, phi / math.sqrt(self._dimension_count)

    def _compute_cross_covariance(self, x: Array, phi: Array) -> Array:
        """Return the (m, n) covariance between the query features `x`, `phi` and the observations."""
        matern = _compute_matern(x * self._inverse_length_scales, self._z)[0]
        return self._evaluate_kernel(matern, phi * self._phi_weights @ self._phi.T)

    def _evaluate_kernel(self, matern: Array, phi_products: Array) -> Array:
        """Combine the Matérn correlations `matern` and the weighted dot products `phi_products`."""
        interaction_variance = CONFIG.interaction_weight * self._trend_variance**2
        trend = phi_products * (self._trend_variance + interaction_variance * phi_products)
        return self._signal_variance * matern + trend + _CONSTANT_VARIANCE

    def _factorize_covariance(self, theta: Array) -> tuple[Array, Array]:
        """Compute L⁻¹ and alpha for `theta`, and return `_compute_matern` of the observations."""
        self._trend_variance, self._signal_variance, self._noise_variance = map(math.exp, theta[-3:].tolist())
        self._inverse_length_scales = np.exp(-theta[self._x_axes])
        self._z = self._x * self._inverse_length_scales
        self._phi_weights = np.exp((self._prior_mean - theta)[self._phi_axes])
        self._phi_products = self._phi * self._phi_weights @ self._phi.T
        matern, matern_derivative = _compute_matern(self._z, self._z)
        k = self._evaluate_kernel(matern, self._phi_products)
        k.flat[:: len(k) + 1] = k.diagonal() * (1 + _RELATIVE_JITTER) + self._noise_variance + self._extra_noise
        cholesky, _ = lapack.dpotrf(k.T, lower=1, overwrite_a=1)
        self._inverse_cholesky: Array = lapack.dtrtri(cholesky, lower=1, overwrite_c=1)[0]
        self._whitened_y = self.whiten_values(self._y)
        self._alpha = self._whitened_y @ self._inverse_cholesky
        return matern, matern_derivative

    def _compute_negative_log_posterior(self, theta: Array) -> tuple[float, Array]:
        """Return the negative log posterior of `theta`, up to a constant, and its gradient.

        The likelihood's gradient is ½ tr(w ∂K) with w = K⁻¹ − alpha alphaᵀ (Rasmussen and Williams
        2006, eq. 5.9).
        """
        matern, matern_derivative = self._factorize_covariance(theta)
        theta_offset = theta - self._prior_mean
        gradient = self._prior_precision * theta_offset
        quadratic_terms = self._y @ self._alpha + gradient @ theta_offset
        value = 0.5 * quadratic_terms - np.log(self._inverse_cholesky.diagonal()).sum()

        w = self._inverse_cholesky.T @ self._inverse_cholesky - self._alpha[:, None] * self._alpha
        g = w * matern_derivative
        z = self._z
        t = self._trend_variance * self._phi_products
        x_gradient = self._signal_variance * np.einsum("ij,ij->j", z, g.sum(axis=1)[:, None] * z - g @ z)
        gradient += np.bincount(self._x_axes, x_gradient, len(theta))
        t_gradient = w * (1 + 2 * CONFIG.interaction_weight * t)
        phi_gradient = self._phi_weights * np.einsum("ij,ij->j", self._phi, t_gradient @ self._phi)
        gradient -= 0.5 * self._trend_variance * np.bincount(self._phi_axes, phi_gradient, len(theta))
        gradient[-3] += 0.5 * np.vdot(t_gradient, t)
        gradient[-2] += 0.5 * self._signal_variance * np.vdot(w, matern)
        gradient[-1] += 0.5 * self._noise_variance * w.trace()
        return float(value), gradient


def _compute_squared_norms(rows: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", rows, rows))


def _compute_matern(a: Array, b: Array) -> tuple[Array, Array]:
    """Return the Matérn 5/2 correlation between the rows of `a` and those of `b`.

    The second result is −2 times its derivative with respect to the squared distance.
    """
    r_squared = a @ (-10 * b.T)  # r is √5 times the distance.
    r_squared += 5 * _compute_squared_norms(a)[:, None]
    r_squared += 5 * _compute_squared_norms(b)
    r = np.sqrt(np.abs(r_squared, out=r_squared))
    decay = np.exp(-r)
    first_order_terms = (1 + r) * decay
    return first_order_terms + r_squared * decay / 3, 5 / 3 * first_order_terms
