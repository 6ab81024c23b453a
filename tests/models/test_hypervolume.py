"""Expected hypervolume improvement (EHVI)."""

import itertools

import numpy as np
import pytest

from hpo_cli.models.hypervolume import BoxDecomposition

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("objective_count", [2, 3, 4])
def test_noiseless_ehvi_counts_newly_dominated_cells(objective_count):
    rng = np.random.default_rng(objective_count)
    observed_losses = rng.integers(1, 6, (9, objective_count)).astype(float)
    predicted_losses = rng.integers(0, 5, (20, objective_count)).astype(float)
    cells = np.array(list(itertools.product(range(6), repeat=objective_count)))
    nondominated_cells = cells[~(cells[:, None] >= observed_losses).all(axis=2).any(axis=1)]
    expected = [(nondominated_cells >= losses).all(axis=1).sum() for losses in predicted_losses]

    boxes = BoxDecomposition(observed_losses, np.full(objective_count, 6.0), np.full(objective_count, -9.0))
    log_ehvi = boxes.compute_log_ehvi([(means, np.full(20, 1e-6)) for means in predicted_losses.T])
    assert np.exp(log_ehvi) == pytest.approx(expected, abs=1e-3)
