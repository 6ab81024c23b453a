"""Searches under a cost budget."""

import numpy as np
import pytest

from helpers.project import UNIT_RANGE
from hpo_cli.engines.cost_model import build_cost_budget
from hpo_cli.engines.observations import ObservationCache
from hpo_cli.manifest.schema import Manifest
from hpo_cli.testing.simulation import simulate


def run_search(objective, max_cost, seed=0, rebuild=False, **sections):
    manifest = Manifest(
        search_space={"x": UNIT_RANGE, "size": UNIT_RANGE},
        objective={"metric": "loss"},
        training={"max_cost": max_cost, "cost_metric": "dollars"},
        seed=seed,
        **sections,
    )
    return simulate(manifest, objective, rebuild=rebuild)


def compute_loss_and_cost(trial):
    return {"loss": (trial.params["x"] - 0.3) ** 2, "dollars": 100 ** trial.params["size"]}


@pytest.mark.parametrize("engine", ["gp_bo", "tpe"])
@pytest.mark.slow
def test_search_prefers_cheap_trials_within_budget(engine):
    def collect_trials(engine):
        return [run_search(compute_loss_and_cost, 600, seed, engine=engine).history.trials for seed in range(4)]

    trials_by_seed = collect_trials(engine)
    assert sum(map(len, trials_by_seed)) > 1.5 * sum(map(len, collect_trials("random")))
    for trials in trials_by_seed:
        assert 550 < sum(trial.metrics["dollars"] for trial in trials) < 610


@pytest.mark.parametrize("startup_cost", [0, 30])
def test_model_extrapolates_cost_of_pruned_trials(startup_cost):
    def compute_curve(trial):
        return [{"loss": trial.params["x"] + 1 / step, "dollars": startup_cost + step} for step in range(1, 21)]

    full_cost = startup_cost + 20
    run = run_search(compute_curve, 12 * full_cost, engine="random", early_stopping="auto")
    cache = ObservationCache(run.manifest, run.history)
    observations = cache.get_table_before(len(run.history.trials))
    log_cost_model = build_cost_budget(run.manifest, run.history, observations, cache.rung_schedule).log_cost_model
    assert observations.is_pruned.mean() > 0.5
    assert np.exp(log_cost_model.predict(observations.points)[0]) == pytest.approx(full_cost, rel=0.2)


@pytest.mark.slow
def test_rebuilt_engine_is_deterministic():
    original = run_search(compute_loss_and_cost, 150).history
    rebuilt = run_search(compute_loss_and_cost, 150, rebuild=True).history
    assert [trial.params for trial in original.trials] == [trial.params for trial in rebuilt.trials]
