"""The L-BFGS optimizer."""

import numpy as np
import pytest

from hpo_cli.models.lbfgs import minimize_lbfgs

pytestmark = pytest.mark.quick


def test_lbfgs_minimizes_ill_conditioned_quadratic():
    curvature = np.array([1.0, 10.0, 100.0])
    x = minimize_lbfgs(lambda x: (float(curvature @ x**2), 2 * curvature * x), np.array([3.0, -2.0, 1.0]), 30)
    assert curvature @ x**2 < 0.1
