"""The ensemble of unimodal prior means that guides a search's first trials."""

import numpy as np
import pytest

from hpo_cli.manifest.schema import Manifest
from hpo_cli.models.gp import GaussianProcess, GpPrior, standardize_values
from hpo_cli.models.quadratic_mean import QuadraticMeanEnsemble
from hpo_cli.testing.simulation import simulate

LOG_RANGE = {"min": 1e-6, "max": 1.0, "log": True}
SPACE = Manifest(search_space={"lr": LOG_RANGE, "decay": LOG_RANGE}).space
GRID = np.stack(np.meshgrid(np.linspace(0, 1, 21), np.linspace(0, 1, 21)), axis=-1).reshape(-1, 2)


def fit_models(loss_function, seed=0):
    """Return an ensemble and its GP, fitted to `loss_function` at 14 points of a Latin hypercube."""
    rng = np.random.default_rng(seed)
    points = SPACE.sample_latin_hypercube(14, rng)
    y = standardize_values(loss_function(points))
    gp = GaussianProcess(SPACE, points, y, GpPrior())
    return QuadraticMeanEnsemble(SPACE, gp, points, y, rng), gp


def build_unimodal_loss(minimizer):
    return lambda points: np.tanh(3 * ((points - minimizer) ** 2).sum(axis=1))


def predict_mean(ensemble, points):
    means, _ = ensemble.predict(points)
    return means.mean(axis=0)


@pytest.mark.parametrize("minimizer", [(0.3, 0.7), (0.6, 1.2)])
def test_ensemble_locates_interior_or_boundary_minimum(minimizer):
    ensembles = [fit_models(build_unimodal_loss(minimizer), seed)[0] for seed in range(5)]
    estimates = [GRID[predict_mean(ensemble, GRID).argmin()] for ensemble in ensembles]
    assert np.median(estimates, axis=0) == pytest.approx(np.minimum(minimizer, 1), abs=0.11)


def test_ensemble_fits_concave_loss():
    unimodal_loss = build_unimodal_loss((0.5, 0.5))
    ensemble, _ = fit_models(lambda points: -unimodal_loss(points))
    assert np.corrcoef(predict_mean(ensemble, GRID), unimodal_loss(GRID))[0, 1] < -0.9


def test_pending_point_reduces_only_variance():
    ensemble, gp = fit_models(build_unimodal_loss((0.3, 0.7)))
    means, stds = ensemble.predict(GRID)
    gp.condition_on_pending(GRID[:1])
    conditioned_means, conditioned_stds = ensemble.predict(GRID)
    assert conditioned_means == pytest.approx(means, abs=1e-6)
    assert (conditioned_stds[:, 0] < 0.7 * stds[:, 0]).all()


def test_ensemble_extrapolates_increase_beyond_plateau():
    space = Manifest(search_space={"lr": LOG_RANGE}).space
    points = np.array([[0.2], [0.35], [0.5], [0.65]])
    y = standardize_values(np.array([3.0, 2.0, 1.0, 0.5]))
    gp = GaussianProcess(space, points, y, GpPrior())
    ensembles = [QuadraticMeanEnsemble(space, gp, points, y, np.random.default_rng(seed)) for seed in range(20)]
    query_points = np.array([[0.75], [1.0]])
    assert np.mean([np.diff(predict_mean(ensemble, query_points)) for ensemble in ensembles]) > 0.2
    assert np.diff(gp.predict_mean(query_points)).item() < 0


@pytest.mark.parametrize(("dimension_count", "expected_counts"), [(2, list(range(4, 32))), (17, [])])
def test_ensemble_guides_early_low_dimensional_trials(monkeypatch, dimension_count, expected_counts):
    observation_counts = set()
    original_predict = QuadraticMeanEnsemble.predict

    def record_predict(self, points):
        observation_counts.add(self._whitened_residuals.shape[1])
        return original_predict(self, points)

    monkeypatch.setattr(QuadraticMeanEnsemble, "predict", record_predict)
    space = {f"x{axis}": LOG_RANGE for axis in range(dimension_count)}
    manifest = Manifest(search_space=space, objective={"metric": "loss"}, training={"max_trials": 35})
    simulate(manifest, lambda trial: np.log(trial.params["x0"] / 1e-2) ** 2)
    assert sorted(observation_counts) == expected_counts
