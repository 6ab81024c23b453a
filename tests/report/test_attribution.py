"""Attributing the gain over the baseline to individual parameter changes."""

import pytest

from helpers.project import UNIT_RANGE
from helpers.simulation import sample_noise, simulate_search
from hpo_cli.report.analysis import analyze_run

SPACE = dict.fromkeys("abcdef", UNIT_RANGE | {"default": 0.95})


@pytest.mark.parametrize(("engine", "tolerance"), [("random", 0.05), ("tpe", 0.12)])
def test_key_changes_match_true_contributions(engine, tolerance):
    """TPE's samples are correlated across parameters, so their effects are harder to separate."""

    def compute_loss(trial):
        return 6 * trial.params["b"] + 3 * trial.params["e"] + 0.1 * trial.params["a"] + sample_noise(trial)

    run = simulate_search(compute_loss, SPACE, engine, max_trials=50)
    best_params = run.history.lowest_loss_trial.params
    gains = {"b": 6 * (0.95 - best_params["b"]), "e": 3 * (0.95 - best_params["e"])}
    expected = {name: gain / sum(gains.values()) for name, gain in gains.items()}
    key_changes = analyze_run(run).key_changes["loss"]
    assert {change.name: change.share for change in key_changes.changes} == pytest.approx(expected, abs=tolerance)
    assert key_changes.other_change_count == 4


def test_parent_change_includes_conditional_children():
    space = {
        "kind": {"values": ["a", "b"], "default": "a"},
        "depth": UNIT_RANGE | {"when": {"kind": "b"}},
        "f": SPACE["f"],
    }
    run = simulate_search(lambda trial: trial.params.get("depth", 3), space, max_trials=30)
    assert analyze_run(run).key_changes["loss"].format_summary().startswith("kind a to b (100%), 1 other change")


@pytest.mark.parametrize("penalty_scale", [0, 0.3])
@pytest.mark.slow
def test_gain_from_noise_is_rarely_attributed(penalty_scale):
    def compute_loss(trial):  # No configuration is better than the baseline, though many may be worse.
        return sample_noise(trial) + 10 * penalty_scale * max(0, 0.5 - trial.params["a"])

    runs = [simulate_search(compute_loss, SPACE, max_trials=30, seed=seed) for seed in range(40)]
    assert sum(bool(analyze_run(run).key_changes) for run in runs) <= 2
