"""Searches with multiple objectives or outcome constraints."""

import math
import random

import numpy as np
import pytest

from helpers.multi_objective import LATENCY_CONSTRAINED_MANIFEST, TWO_OBJECTIVE_MANIFEST, compute_loss_and_latency
from helpers.project import SEARCH_MANIFEST, UNIT_RANGE, resolve_manifest
from helpers.simulation import simulate_manifest
from hpo_cli.engines.finalists import select_best_trial
from hpo_cli.testing.simulation import simulate


def get_outcomes(history):
    return [(trial.params, trial.status) for trial in history.trials]


@pytest.mark.parametrize(("engine", "max_loss"), [("gp_bo", 0.86), ("tpe", 0.9)])
@pytest.mark.slow
def test_search_finds_constrained_optimum(engine, max_loss):
    for seed in range(3):
        run = simulate_manifest(compute_loss_and_latency, LATENCY_CONSTRAINED_MANIFEST, engine=engine, seed=seed)
        assert 0.849 < select_best_trial(run.manifest, run.history).value < max_loss


@pytest.mark.parametrize("engine", ["gp_bo", "tpe"])
def test_search_covers_front_and_selects_compromise(engine):
    run = simulate_manifest(compute_loss_and_latency, TWO_OBJECTIVE_MANIFEST, engine=engine)
    x_near_front = sorted(trial.params["x"] for trial in run.history.trials if abs(trial.params["y"] - 0.3) < 0.15)
    assert x_near_front[0] < 0.3
    assert x_near_front[-1] > 0.7
    assert max(np.diff(x_near_front)) < 0.3
    assert 0.35 < select_best_trial(run.manifest, run.history).params["x"] < 0.65


@pytest.mark.parametrize("engine", ["gp_bo", "tpe", "sobol"])
def test_rebuilt_engine_is_deterministic(engine):
    """Combine objectives, outcome constraints, conditional parameters, repeats, failures and parallel workers."""

    def compute_metrics(trial):
        x = trial.params["x"]
        noise = random.Random(trial.seed).random() / 100
        return {"loss": math.nan if x > 0.8 else 1 - x + noise, "ms": 100**x, "size": trial.params.get("y", 0.5)}

    sections = {
        "engine": engine,
        "search_space": {"x": UNIT_RANGE, "kind": {"values": ["a", "b"]}, "y": UNIT_RANGE | {"when": {"kind": "a"}}},
        "constraints": ["0.1 < size < 0.7", "ms < 3 or size < 0.6"],
        "trial": SEARCH_MANIFEST["trial"] | {"repeats": 2},
        "training": {"max_trials": 18},
    }
    manifest = resolve_manifest(TWO_OBJECTIVE_MANIFEST | sections)
    original = simulate(manifest, compute_metrics, workers=3).history
    rebuilt = simulate(manifest, compute_metrics, workers=3, rebuild=True).history
    assert get_outcomes(original) == get_outcomes(rebuilt)
    assert original.get_pareto_front()
    for trial in original.get_pareto_front():
        repeat_losses = [compute_metrics(repeat)["loss"] for repeat in trial.get_repeats()]
        assert trial.value == pytest.approx(np.mean(repeat_losses))


@pytest.mark.parametrize("rule", ["auto", "asha"])
def test_infeasible_trials_do_not_prune_feasible(rule):
    def compute_curve(trial):
        metrics = compute_loss_and_latency(trial)
        return [metrics | {"loss": metrics["loss"] + 1 / step} for step in range(1, 28)]

    sections = {"engine": "random", "early_stopping": rule, "training": {"max_trials": 60}}
    history = simulate_manifest(compute_curve, LATENCY_CONSTRAINED_MANIFEST, **sections).history
    all_metrics = map(compute_loss_and_latency, history.trials)
    best_feasible_loss = min(metrics["loss"] for metrics in all_metrics if metrics["ms"] <= 2)
    assert history.incumbent.value == pytest.approx(best_feasible_loss + 1 / 27)
