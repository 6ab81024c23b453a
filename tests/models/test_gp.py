"""The Gaussian process and its output warping."""

import math

import numpy as np
import pytest

from helpers.samplers import MIXED_SPACE
from hpo_cli.manifest.schema import Manifest
from hpo_cli.models.gp import GaussianProcess, GpPrior, warp_losses

pytestmark = pytest.mark.quick


def test_gradient_matches_finite_differences():
    space = Manifest(search_space=MIXED_SPACE).space
    rng = np.random.default_rng(0)
    points = space.snap_points(rng.random((30, len(space))))
    gp = GaussianProcess(space, points, rng.normal(size=30), GpPrior())
    theta = gp.theta + rng.normal(0, 0.3, len(gp.theta))
    evaluate_objective = gp._compute_negative_log_posterior
    central_differences = [
        (evaluate_objective(theta + step)[0] - evaluate_objective(theta - step)[0]) / 2e-5
        for step in 1e-5 * np.eye(len(theta))
    ]
    assert evaluate_objective(theta)[1] == pytest.approx(central_differences, abs=1e-3)


def test_warp_preserves_order_and_resolution():
    warped = warp_losses(np.array([0.1, 0.2, 0.3, 40.0, 1e30, 1e30, 1e30, 1e30, math.inf]))
    assert (np.diff(warped) >= 0).all()
    assert warped[1] - warped[0] > 0.1
    assert warped[-1] > warped[3]
