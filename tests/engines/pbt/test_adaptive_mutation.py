"""The default mutation method, `mutation: auto`."""

import math
import statistics

import pytest

from helpers.pbt import (
    IMMUTABLE_LR_SPACE,
    LR_SPACE,
    SELECTION_STRATEGIES,
    build_pbt_manifest,
    compute_decreasing_loss,
    simulate_noisy_quadratic,
)
from helpers.project import PBT_MANIFEST
from helpers.simulation import simulate_manifest
from hpo_cli.testing.simulation import simulate

MIXED_SPACE = LR_SPACE | {
    "width": {"values": [8, 16], "mutable": False},
    "batch": {"values": [16, 32, 64]},
    "optimizer": {"values": ["sgd", "adam"]},
    "momentum": {"min": 0.5, "max": 0.999, "log": "reverse", "when": {"optimizer": "sgd"}},
}


def simulate_clones(manifest):
    """Return each (parent, clone) pair of a run whose losses are independent of the parameters."""
    history = simulate(manifest, lambda trial: hash((trial.number, trial.seed)) % 97).history
    return [(history.get_parent(trial), trial) for trial in history.trials if trial.origin == "clone"]


@pytest.mark.parametrize("strategy", SELECTION_STRATEGIES)
def test_auto_outperforms_perturb_on_noisy_quadratic(strategy):
    def compute_mean_loss(mutation):
        manifests = [build_pbt_manifest(seed=seed, mutation=mutation, selection_strategy=strategy) for seed in range(9)]
        return statistics.mean(simulate_noisy_quadratic(manifest).history.incumbent.value for manifest in manifests)

    assert compute_mean_loss("auto") < 0.9 * compute_mean_loss("perturb")


@pytest.mark.parametrize("strategy", SELECTION_STRATEGIES)
@pytest.mark.parametrize("budget", [{"max_steps": 97}, {"max_total_steps": 800}, {"max_time": 900}])
def test_auto_configs_are_valid_and_deterministic(strategy, budget):
    manifest = build_pbt_manifest(MIXED_SPACE, budget, selection_strategy=strategy, constraints=["batch * lr < 8"])

    def compute_loss(trial):
        return math.nan if trial.number % 11 == 3 else compute_decreasing_loss(trial)

    history = simulate(manifest, compute_loss, duration=lambda trial: trial.max_steps).history
    rebuilt = simulate(manifest, compute_loss, duration=lambda trial: trial.max_steps, rebuild=True).history
    suggestions = [trial.get_suggestion_fields() for trial in history.trials]
    assert suggestions == [trial.get_suggestion_fields() for trial in rebuilt.trials]
    assert history.end_event.status == "finished"
    assert history.spent_steps <= budget.get("max_total_steps", 1000)
    assert history.incumbent.end_step > 80
    if "max_steps" in budget:
        assert history.incumbent.end_step == budget["max_steps"]
    assert any(trial.origin == "clone" for trial in history.trials)
    for trial in history.trials[8:]:
        assert all(manifest.space[name].contains_value(value) for name, value in trial.params.items())
        assert manifest.space.is_feasible(trial.params)
        assert trial.params["width"] == history.get_parent(trial).params["width"]


@pytest.mark.parametrize("name", ["gamma", "size"])
def test_step_size_scales_with_range_and_decays(name):
    space = {"gamma": {"min": 0.99, "max": 0.999}, "size": {"min": -500.0, "max": 500.0}}
    early_distances = []
    late_distances = []
    for seed in range(5):
        manifest = build_pbt_manifest(space, seed=seed)
        for parent, clone in simulate_clones(manifest):
            coordinate = manifest.space[name].encode(clone.params[name])
            assert 0 < coordinate < 1
            distance = abs(coordinate - manifest.space[name].encode(parent.params[name]))
            if clone.start_step < 150:
                early_distances.append(distance)
            elif clone.start_step > 850:
                late_distances.append(distance)
    assert 0.02 < statistics.mean(late_distances) < 0.7 * statistics.mean(early_distances) < 0.3


def test_clones_stay_diverse_in_narrow_range():
    run = simulate_manifest(
        lambda trial: abs(trial.params["gamma"] - 0.97),
        PBT_MANIFEST,
        search_space={"gamma": {"min": 0.9, "max": 0.9999}},
        training={"pop_size": 8, "max_steps": 12},
    )
    gammas = [trial.params["gamma"] for trial in run.history.trials if trial.origin == "clone"]
    assert all(0.9 < gamma < 0.9999 for gamma in gammas)
    assert len(set(gammas)) > 4


def test_generation_shares_one_seed():
    trials = simulate(build_pbt_manifest(), compute_decreasing_loss).history.trials
    generation_count = len(trials) / 8
    assert len({trial.seed for trial in trials}) == generation_count
    assert len({(trial.seed, trial.generation) for trial in trials}) == generation_count


def test_unmutated_clones_get_distinct_seeds():
    successors = simulate(build_pbt_manifest(IMMUTABLE_LR_SPACE), compute_decreasing_loss).history.trials[8:]
    assert len({(trial.parent_id, trial.seed) for trial in successors}) == len(successors)


@pytest.mark.parametrize(
    ("name", "is_learning_rate"),
    [("lr", True), ("optimizer.learning_rate", True), ("actor-LR", True), ("color", False)],
)
def test_only_learning_rates_drift_up_then_down(name, is_learning_rate):
    early_log_ratios = []
    late_log_ratios = []
    for seed in range(12):
        for parent, clone in simulate_clones(build_pbt_manifest({name: LR_SPACE["lr"]}, seed=seed)):
            log_ratio = math.log10(clone.params[name] / parent.params[name])
            if 200 < clone.start_step < 650:
                early_log_ratios.append(log_ratio)
            elif 700 < clone.start_step < 800:
                late_log_ratios.append(log_ratio)
    has_drift = statistics.mean(early_log_ratios) - statistics.mean(late_log_ratios) > 0.1
    assert has_drift == is_learning_rate
