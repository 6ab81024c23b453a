"""The best PBT schedule, and its comparison with fixed configurations."""

import json
from itertools import pairwise

import numpy as np
import pytest

from helpers.pbt import IMMUTABLE_LR_SPACE, build_pbt_manifest, compute_decreasing_loss, simulate_noisy_quadratic
from helpers.project import PBT_MANIFEST, TRAINER_SOURCE
from hpo_cli.engines.finalists import select_best_trial
from hpo_cli.report.pbt_schedule import compare_with_fixed_configs, list_schedule_changes
from hpo_cli.testing.simulation import simulate


def test_schedule_is_compared_with_best_fixed_config():
    run = simulate_noisy_quadratic(build_pbt_manifest(selection_strategy="truncation"))
    best_trial = select_best_trial(run.manifest, run.history)
    completed_trials = [trial for trial in run.history.trials if trial.status == "completed"]
    fixed_trials = [trial for trial in completed_trials if len(list_schedule_changes(run, trial)) == 1]
    best_fixed_trial = min(fixed_trials, key=lambda trial: trial.loss)
    values = f"{best_trial.value:.5g} against {best_fixed_trial.value:.5g}"
    assert f"better than the best fixed configuration that the run saw: {values}" in compare_with_fixed_configs(run)


def test_schedule_changes_reconstruct_lineage():
    run = simulate_noisy_quadratic(build_pbt_manifest(selection_strategy="truncation"))
    best_trial = select_best_trial(run.manifest, run.history)
    changes = json.loads(json.dumps(list_schedule_changes(run, best_trial)))
    assert changes[0]["step"] == 0
    assert all(previous["params"] != change["params"] for previous, change in pairwise(changes))
    for trial in run.history.get_lineage(best_trial):
        assert [change["params"] for change in changes if change["step"] <= trial.start_step][-1] == trial.params


def test_constant_schedule_claims_no_gain():
    run = simulate(build_pbt_manifest(IMMUTABLE_LR_SPACE), compute_decreasing_loss)
    assert "never changed" in compare_with_fixed_configs(run)


def test_pure_noise_claims_no_gain():
    def sample_loss(trial):
        return np.random.default_rng([trial.seed, trial.number]).normal()

    for seed in range(10):
        run = simulate(build_pbt_manifest(seed=seed), sample_loss)
        assert compare_with_fixed_configs(run).startswith("The schedule did not")


def test_summary_lists_the_parameters_that_change_first(project):
    search_space = {"width": {"values": [8, 16], "mutable": False}} | PBT_MANIFEST["search_space"]
    selection = {"strategy": "tournament", "elitism": False}
    project.run_experiment(TRAINER_SOURCE, PBT_MANIFEST, search_space=search_space, selection_strategy=selection)
    header = project.last_process.stdout.partition("from step")[2].splitlines()[0]
    assert header.split() == ["lr", "width"]


@pytest.mark.slow
def test_suggested_replay_trains_fixed_config_fully(project):
    training = {"pop_size": 4, "max_steps": 40}
    result = project.run_experiment(TRAINER_SOURCE, PBT_MANIFEST, training=training, selection_strategy="tournament")
    arguments = project.last_process.stdout.partition("For a fair test: ")[2].splitlines()[0].split()
    project.run_cli(*arguments[1:])
    fixed_trial = result.trials[int(arguments[4])]
    (state_path,) = (project.path / "run/replays").rglob("state.json")
    assert set(json.loads(state_path.read_text())["lrs"]) == {fixed_trial.params["lr"]}
    assert arguments[-1] == "training.max_steps=40"
