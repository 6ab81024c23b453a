"""The search engine's initial configurations, patience and repeats."""

import numpy as np
import pytest

from helpers.project import PBT_MANIFEST, SEARCH_MANIFEST, UNIT_RANGE
from helpers.simulation import simulate_manifest
from hpo_cli.manifest.schema import Manifest
from hpo_cli.testing.simulation import simulate


def run_search(objective, **sections):
    space = {"x": UNIT_RANGE, "size": UNIT_RANGE}
    return simulate(Manifest(search_space=space, objective={"metric": "loss"}, seed=0, **sections), objective).history


@pytest.mark.parametrize("base", [SEARCH_MANIFEST, PBT_MANIFEST], ids=["search", "pbt"])
def test_first_trials_follow_defaults(base):
    space = {
        "x": UNIT_RANGE | {"default": 0.5},
        "kind": {"values": ["a", "b"], "default": "a"},
        "y": UNIT_RANGE | {"when": {"kind": "b"}},
    }
    first_trials = [{"x": "0.25", "kind": "a"}, {"y": 1}]
    trials = simulate_manifest(lambda trial: 1.0, base, search_space=space, first_trials=first_trials).history.trials
    assert trials[0].params == {"x": 0.5, "kind": "a"}
    assert trials[1].params == {"x": 0.25, "kind": "a"}
    assert trials[2].params["kind"] == "b"
    assert trials[2].params["y"] == 1.0
    assert 0 <= trials[2].params["x"] <= 1


def test_patience_ignores_negligible_improvements():
    def compute_loss(trial):
        return max(10.0 - trial.number, 4.0) - 1e-6 * trial.number

    assert len(run_search(compute_loss, training={"max_trials": 99, "patience": 10}).trials) == 7 + 10


def test_repeats_share_seeds_and_skip_poor_configs():
    seeds_by_trial = {}

    def compute_loss(trial):
        seeds_by_trial.setdefault(trial.number, []).append(trial.seed)
        return trial.params["x"] + 0.01 * np.random.default_rng([trial.seed, trial.number]).normal()

    trial_section = {"function": "train.py:objective", "repeats": 5}
    history = run_search(compute_loss, engine="random", trial=trial_section, training={"max_trials": 30})
    best_trial = min(history.trials, key=lambda trial: trial.params["x"])
    assert len(set(seeds_by_trial[0])) == 5
    assert all(seeds == seeds_by_trial[0][: len(seeds)] for seeds in seeds_by_trial.values())
    assert len(seeds_by_trial[best_trial.number]) == 5
    assert sum(map(len, seeds_by_trial.values())) < 0.5 * 5 * 30


def test_value_is_mean_over_repeats(project):
    source = """
        import os
        def objective(params):
            seed = int(os.environ["HPO_SEED"])
            print(seed)
            return seed
    """
    trial = SEARCH_MANIFEST["trial"] | {"repeats": 3}
    result = project.run_experiment(source, trial=trial, training={"max_trials": 2})
    seeds = {int(path.read_text()) for path in (project.path / "run").rglob("output.log")}
    assert len(seeds) == 3
    assert len(result.trials) == 2
    assert result.best.value == pytest.approx(sum(seeds) / 3)
