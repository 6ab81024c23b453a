"""Acquisition functions."""

import numpy as np
import pytest

from hpo_cli.models.acquisition import compute_log_ei

pytestmark = pytest.mark.quick


def test_log_ei_matches_numerical_integral():
    z = np.linspace(-12, 12, 100_001)
    improvements = np.array([-3.0, 0.0, 2.0, 50.0])
    integrals = [np.trapezoid(np.maximum(improvement + z, 0) * np.exp(-z * z / 2), z) for improvement in improvements]
    assert compute_log_ei(improvements, np.ones(4)) == pytest.approx(np.log(integrals), abs=1e-4)


def test_log_ei_does_not_underflow():
    log_ei = compute_log_ei(np.linspace(-500, 500, 1001), np.ones(1001))
    assert (np.diff(log_ei) > 0).all()
