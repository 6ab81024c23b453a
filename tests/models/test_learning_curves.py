"""Estimates of the final losses of unfinished and of pruned trials."""

from math import inf, isnan, nan

import numpy as np
import pytest

from hpo_cli.models.learning_curves import extrapolate_loss, impute_final_losses

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("error")]


@pytest.mark.parametrize(
    "compute_loss",
    [lambda step: 3 + 0.5**step, lambda step: 3 - step / 7, lambda step: 3 - step**2 / 100, lambda step: 3],
    ids=["exponential", "linear", "warm-up", "flat"],
)
def test_extrapolation_is_exact_for_basic_shapes(compute_loss):
    assert extrapolate_loss([compute_loss(step) for step in (1, 2, 3)], 4.5) == pytest.approx(compute_loss(7.5))


@pytest.mark.parametrize(
    ("losses", "expected"),
    [([5, 4], 2), ([4, 5], 5), ([1, 5, 4], 2), ([inf, 5, 4], 4), ([inf, inf, inf], inf)],
)
def test_extrapolation_of_short_or_irregular_curves(losses, expected):
    assert extrapolate_loss(losses, 2) == expected


def test_imputation_compares_trials_at_same_rung():
    rung_losses = np.array([[1.0, 0.5], [1.2, 0.7], [1.5, nan], [3.0, nan], [nan, nan], [nan, nan]])
    losses = np.array([0.1, 0.7, 1.5, 3.0, inf, nan])
    imputed = impute_final_losses(losses, rung_losses, np.array([0, 1, 1, 1, 0, 0], dtype=bool), best_loss=0.1)
    assert imputed[0] == 0.1
    assert (np.diff(imputed[:5]) > 0).all()
    assert (imputed[1:4] < losses[1:4]).all()
    assert isnan(imputed[5])


def test_poor_completed_trial_stays_worse_than_pruned():
    """The first trial completed only because there was nothing to compare it with."""
    rung_losses = np.array([[9.0], [1.0], [2.0], [4.0]])
    imputed = impute_final_losses(np.array([8.0, 0.5, 2, 4]), rung_losses, np.arange(4) > 1, best_loss=0.5)
    assert imputed[1] < imputed[2] < imputed[3] < imputed[0]
