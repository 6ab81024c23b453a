"""Parameter importance, on functions whose true effects are known."""

import math
import random

import pytest

from helpers.project import UNIT_RANGE
from helpers.simulation import (
    ERROR_AND_SIZE_OBJECTIVES,
    XYZ_SPACE,
    compute_quadratic,
    simulate_function,
    simulate_search,
)
from hpo_cli.report.analysis import analyze_run
from hpo_cli.report.importance import InsufficientDataError, estimate_importance


@pytest.mark.parametrize("engine", ["random", "tpe", "gp_bo"])
@pytest.mark.slow
def test_importance_ranks_by_true_weight(engine):
    def compute_loss(x, y, z, w):
        return (x - 0.4) ** 2 + 9 * (z - 0.4) ** 2 + 3 * (w - 0.4) ** 2

    run = simulate_function(compute_loss, XYZ_SPACE | {"w": UNIT_RANGE}, engine)
    shares = estimate_importance(run).shares
    assert list(shares) == ["z", "w", "x", "y"]
    assert estimate_importance(run).shares == shares, "the estimate must be deterministic"


def test_importance_matches_ishigami_total_effects():
    def compute_ishigami(x, y, z):
        return math.sin(x) * (1 + 0.1 * z**4) + 7 * math.sin(y) ** 2

    space = {name: {"min": -math.pi, "max": math.pi} for name in "xyz"}
    run = simulate_function(compute_ishigami, space, max_trials=250)
    assert estimate_importance(run).shares == pytest.approx({"x": 0.448, "y": 0.356, "z": 0.196}, abs=0.06)


@pytest.mark.slow
def test_importance_is_robust_to_clustered_samples():
    def compute_multimodal_loss(**params):
        return sum((10 * x - 6) ** 2 - math.cos(30 * x - 15) for x in params.values())

    space = {f"x{axis}": UNIT_RANGE for axis in range(10)}
    run = simulate_function(compute_multimodal_loss, space, "tpe", max_trials=3000, seed=2)
    total_variation = sum(max(0, share - 0.1) for share in estimate_importance(run).shares.values())
    assert total_variation < 0.1


def test_importance_covers_categorical_and_conditional_parameters():
    space = {
        "kind": {"values": ["a", "b"]},
        "big": UNIT_RANGE | {"when": {"kind": "a"}},
        "unused": UNIT_RANGE | {"when": {"kind": "b"}},
        "x": UNIT_RANGE,
    }
    run = simulate_function(lambda kind, x, big=0, unused=0: 5 * (kind == "a") + 4 * big + x, space)
    assert list(estimate_importance(run).shares) == ["kind", "big", "x", "unused"]


def test_importance_accounts_for_pruned_trials():
    def compute_curve(trial):
        return [3 * trial.params["x"] + trial.params["z"] + 9 / step for step in range(1, 28)]

    run = simulate_search(compute_curve, engine="tpe", early_stopping="asha")
    assert estimate_importance(run).shares == pytest.approx({"x": 0.9, "z": 0.1, "y": 0}, abs=0.03)


def test_importance_explains_missing_estimate():
    with pytest.raises(InsufficientDataError, match="Too little data"):
        estimate_importance(simulate_function(compute_quadratic, max_trials=8))
    with pytest.raises(InsufficientDataError, match="too much noise"):
        estimate_importance(simulate_search(lambda trial: random.random()))
    with pytest.raises(InsufficientDataError, match="scored the same"):
        estimate_importance(simulate_search(lambda trial: 1.0))


def test_importance_is_estimated_per_objective():
    run = simulate_function(
        lambda x, y, z: {"error": (x - 0.4) ** 2, "size": (y - 0.6) ** 2}, objective=ERROR_AND_SIZE_OBJECTIVES
    )
    assert [next(iter(estimate.shares)) for estimate in analyze_run(run).estimates.values()] == ["x", "y"]
