"""Transfer learning from source tasks: other runs, or this run's trials on outdated code.

As in RGPE (Feurer et al. 2018), each source task has its own GP, which is weighted by how well it
ranks the current run's results.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpo_cli.core.history import History
from hpo_cli.core.parameter import Array, Parameter, Params, is_number
from hpo_cli.core.space import SearchSpace
from hpo_cli.engines.priors import LogPrior
from hpo_cli.manifest.schema import Manifest

MAX_TRANSFER_RESULTS = 40
"""A run with more results than this ignores its source tasks."""

# A source task's GP is fitted to its best results, and to an evenly spaced subsample of the others.
_MAX_BEST_RESULTS = 100
_MAX_SUBSAMPLED_RESULTS = 100

_MAX_EXTRAPOLATION = 0.5  # Source coordinates are clamped to this distance outside the unit cube.


@dataclass(frozen=True)
class TransferConfig:
    """The tuned constants of transfer from a source task."""

    min_point_distance: float = 0.15
    """Between the best points that are tried first, in the infinity norm."""
    good_region_quantile: float = 0.1
    """The good region is where the source task's predictions are below this quantile."""
    log_prior_scale: float = 10.0
    """Nats per standardized unit of the source task's loss, at a weight of 1."""
    prior_tau: float = 0.5
    """The rank correlation with the current run that is assumed before any result."""
    prior_tau_pseudo_count: int = 3
    """The weight of `prior_tau`, in results."""
    decay_trials: int = 12
    """The weight falls by a factor of e over this many results."""


CONFIG = TransferConfig()


class SourceTaskModel:
    """A GP on the (configuration, loss) pairs `results` of a source task, mapped into `space`.

    Only the order of its predictions is assumed to transfer, not their scale. A parameter that the
    source task lacks takes its value from `defaults`.
    """

    def __init__(self, space: SearchSpace, defaults: Params, results: Sequence[tuple[Params, float]]) -> None:
        from hpo_cli.models.gp import GaussianProcess, GpPrior, limit_blas_threads, warp_losses

        self._space = space
        points = np.array([_encode_source_config(space, params, defaults) for params, _ in results])
        points = points.reshape(len(results), len(space))
        losses = np.array([loss for _, loss in results])
        is_encodable = ~np.isinf(points).any(axis=1)
        sorted_rows = np.flatnonzero(is_encodable)[np.argsort(losses[is_encodable], kind="stable")]
        stride = 1 + len(sorted_rows) // _MAX_SUBSAMPLED_RESULTS
        rows = np.concatenate([sorted_rows[:_MAX_BEST_RESULTS], sorted_rows[_MAX_BEST_RESULTS::stride]])

        self._sorted_points = points[rows[np.isfinite(losses[rows])]]
        """The successful trials' points, best first."""
        self._gp: GaussianProcess | None = None
        if len(self._sorted_points):
            with limit_blas_threads():
                self._gp = GaussianProcess(space, points[rows], warp_losses(losses[rows]), GpPrior())
                predictions = self._gp.predict_mean(self._sorted_points)
            self._good_threshold = float(np.quantile(predictions, CONFIG.good_region_quantile))

    def select_best_points(self, count: int) -> list[Array]:
        """Return at most `count` of the best points, projected into the space, without near-duplicates."""
        selected_points: list[Array] = []
        for point in self._space.repair_points(np.nan_to_num(self._sorted_points, nan=0.5)):
            if len(selected_points) >= count:
                break
            distances = (np.nanmax(np.abs(point - other), initial=0) for other in selected_points)
            if all(distance > CONFIG.min_point_distance for distance in distances):
                selected_points.append(point)
        return selected_points

    def compute_ranking_weight(self, points: Array, losses: Array) -> float:
        """Return a weight in [0, 1], given the current run's `losses` at `points`.

        It is Kendall's τ between the GP's predictions and the known losses, shrunk toward
        `CONFIG.prior_tau`. It also decays exponentially with the number of known losses.
        """
        if self._gp is None:
            return 0.0
        is_known = ~np.isnan(losses)
        result_count = int(is_known.sum())
        sample_tau = 0.0
        if result_count:
            sample_tau = _compute_kendall_tau(self._gp.predict_mean(points[is_known]), losses[is_known])
        sample_weight = max(0, result_count - 1)
        weighted_sum = CONFIG.prior_tau_pseudo_count * CONFIG.prior_tau + sample_weight * sample_tau
        tau = weighted_sum / (CONFIG.prior_tau_pseudo_count + sample_weight)
        return float(max(0.0, tau) * math.exp(-result_count / CONFIG.decay_trials))

    def is_refuted(self, points: Array, losses: Array) -> bool:
        """Return whether the current run's `losses` at `points` show that the source task misleads.

        That takes a control trial, which only a `LowFidelityModel` has.
        """
        return False

    def build_prior(self, ranking_weight: float) -> LogPrior:
        """Return a log prior that is proportional to −`ranking_weight` × the GP's mean.

        It is constant in the source task's good region, so that only the current run's results
        determine the optimum within that region.
        """
        gp = self._gp
        assert gp
        scale = CONFIG.log_prior_scale * ranking_weight
        return lambda candidates: -scale * np.maximum(gp.predict_mean(candidates), self._good_threshold)


class LowFidelityModel(SourceTaskModel):
    """A run's own low-fidelity trials as a source task. Their optimum may be a poor configuration at full size."""

    def is_refuted(self, points: Array, losses: Array) -> bool:
        """Return whether the best of `losses` is outside the good region, and beat one of `points` ranked above it."""
        if self._gp is None or not np.isfinite(losses).any():
            return False
        is_known = ~np.isnan(losses)
        predictions = self._gp.predict_mean(points[is_known])
        incumbent_prediction = predictions[losses[is_known] == np.nanmin(losses)].min()
        return bool(incumbent_prediction > max(self._good_threshold, predictions.min()))


def build_transfer_priors(source_tasks: Sequence[SourceTaskModel], points: Array, losses: Array) -> list[LogPrior]:
    """Return a prior for each of `source_tasks` that has a positive weight, given this run's `losses` at `points`."""
    log_priors = []
    for source_task in source_tasks:
        if ranking_weight := source_task.compute_ranking_weight(points, losses):
            log_priors.append(source_task.build_prior(ranking_weight))
    return log_priors


def fit_imported_task_models(manifest: Manifest, history: History) -> list[SourceTaskModel]:
    """Fit a model to each `warm_start` source task in `history`."""
    to_loss = history.objectives.to_loss
    models = []
    for results in history.source_task_results.values():
        loss_results = [(params, to_loss(float(value))) for params, value in results]
        models.append(SourceTaskModel(manifest.space, manifest.defaults, loss_results))
    return models


def _compute_kendall_tau(a: Array, b: Array) -> float:
    """Return Kendall's τ-a of `a` and `b`, which may be infinite: 1 if all pairs are concordant, −1 if none is."""
    a_signs, b_signs = (np.subtract(values[:, None] > values, values[:, None] < values, dtype=int) for values in (a, b))
    return float((a_signs * b_signs).sum() / max(1, len(a) * (len(a) - 1)))


def _encode_source_config(space: SearchSpace, params: Params, defaults: Params) -> list[float]:
    return [_encode_source_value(parameter, params, defaults) for parameter in space.parameters]


def _encode_source_value(parameter: Parameter, params: Params, defaults: Params) -> float:
    """Return the coordinate of `parameter` in the source configuration `params`.

    It may lie outside [0, 1]. It is NaN if the value is missing, and inf if it cannot be encoded.
    """
    if parameter.name not in params and (parameter.when or parameter.name not in defaults):
        return math.nan
    value: Any = params.get(parameter.name, defaults.get(parameter.name))
    if parameter.values and parameter.contains_value(value):
        return parameter.encode(value)
    if parameter.kind == "category" or not is_number(value):
        return math.inf
    if parameter.values:
        level_coordinates = parameter.encode_levels(np.arange(len(parameter.values), dtype=float))
        return float(np.interp(value, parameter.values, level_coordinates))
    if (parameter.log and value <= 0) or (parameter.reverse and value >= 1):
        return -_MAX_EXTRAPOLATION if parameter.log else 1 + _MAX_EXTRAPOLATION
    return min(max(parameter.to_unit_scale(value), -_MAX_EXTRAPOLATION), 1 + _MAX_EXTRAPOLATION)
