"""Runs of scripts that stop themselves without saying so."""

import random

import pytest

from helpers.project import SEARCH_MANIFEST
from hpo_cli.core.trial import Trial
from hpo_cli.running.self_stopping import infer_monitor

# The best loss is lowest at x = 2, whose loss then rises fastest. The accuracy peaks one epoch after the loss.
SOURCE = """
import os

def objective(params):
    x = params["x"]
    best_epoch = 2 + 3 * x
    offset = int(os.environ["HPO_SEED"]) % 7 / 1000 if params.get("is_seeded") else 0
    for epoch in range(1, params.get("epochs", best_epoch + 3) + 1):
        excess = abs(epoch - best_epoch) * (0.1 if x == 2 else 0.01)
        accuracy = 0.9 - abs(x - 2) / 100 - abs(epoch - best_epoch - x % 2) / 1000
        yield {"val_loss": 0.5 + abs(x - 2) / 100 + excess + offset, "val_acc": accuracy}
"""
MANIFEST = SEARCH_MANIFEST | {
    "engine": "grid",
    "objective": {"metric": "val_loss", "goal": "minimize"},
    "search_space": {"x": {"values": [0, 1, 2, 3]}},
    "training": {},
}


def test_trials_that_save_no_model_are_valued_at_best_report(project):
    result = project.run_experiment(SOURCE, MANIFEST)
    assert {trial.params["x"]: trial.value for trial in result.trials} == {0: 0.52, 1: 0.51, 2: 0.5, 3: 0.51}
    assert "its report at step 8 of 11, with the best val_loss" in project.last_process.stdout
    assert "the same as the recorded" in project.run_cli("replay", "run").stdout


SAVING_SCRIPT = """
x=$1 epoch=0
for loss in 9 8 $(seq 7 -1 $((7 - x))) 8 8 9; do
    epoch=$((epoch + 1))
    echo "epoch $epoch val_loss=$loss"
    if %s; then echo $loss > "$HPO_TRIAL_DIR/model"; fi
done
"""


@pytest.mark.parametrize(
    ("condition", "expected_values"),
    [("[ $epoch -le $((3 + x)) ]", [7, 6, 5]), ("true", [9, 9, 9]), ("[ $epoch = $((6 + x)) ]", [9, 9, 9])],
    ids=["on improvement", "every epoch", "at the end"],
)
def test_value_is_that_of_saved_model(project, condition, expected_values):
    sections = {"trial": {"command": "sh train.py {x}"}, "search_space": {"x": {"values": [0, 1, 2]}}}
    result = project.run_experiment(SAVING_SCRIPT % condition, MANIFEST, **sections)
    trials = sorted(result.trials, key=lambda trial: trial.params["x"])
    saved_values = [int((project.path / f"run/trials/{trial.trial}/model").read_text()) for trial in trials]
    assert [trial.value for trial in trials] == saved_values == expected_values
    assert ("aggregate: best" in project.last_process.stdout) == (expected_values[0] == 9)


def test_function_that_saves_after_training_is_valued_at_last_report(project):
    source = SOURCE + "    open(os.environ['HPO_TRIAL_DIR'] + '/model.pkl', 'wb').close()"
    result = project.run_experiment(source, MANIFEST)
    assert next(trial.value for trial in result.trials if trial.params["x"] == 2) == pytest.approx(0.8)


def test_objective_follows_monitored_metric(project):
    result = project.run_experiment(SOURCE, MANIFEST, objective={"metric": "val_acc", "goal": "maximize"})
    values = {trial.params["x"]: trial.value for trial in result.trials}
    assert values == pytest.approx({0: 0.88, 1: 0.889, 2: 0.9, 3: 0.889})


def test_repeats_are_revalued(project):
    trial_config = MANIFEST["trial"] | {"repeats": 2, "args": {"is_seeded": True}}
    result = project.run_experiment(SOURCE, MANIFEST, trial=trial_config)
    offsets = [trial.value - 0.5 - abs(trial.params["x"] - 2) / 100 for trial in result.trials[:2]]
    assert 0 <= offsets[0] < 0.007
    assert offsets[1] == pytest.approx(offsets[0])


@pytest.mark.parametrize(
    "sections",
    [
        {"objective": MANIFEST["objective"] | {"aggregate": "last"}},
        {"trial": MANIFEST["trial"] | {"args": {"epochs": 11}}},
    ],
    ids=["explicit last", "fixed length"],
)
def test_last_report_stands(project, sections):
    result = project.run_experiment(SOURCE, MANIFEST, **sections)
    assert next(trial.value for trial in result.trials if trial.params["x"] == 2) == pytest.approx(0.8)
    assert "Value:" not in project.last_process.stdout


def test_pruning_compares_best_values(project):
    source = """
        def objective(params):
            curves = {0: [0.6, 0.7, 0.8, 0.9], 1: [0.7, 0.59, 0.6, 0.55, 0.6, 0.6, 0.6]}
            for loss in curves.get(params["x"], [0.52, 0.9, 0.9, 0.5, 0.9, 0.9, 0.4, 0.9, 0.9, 0.9]):
                yield {"val_loss": loss}
    """
    sections = {"early_stopping": {"method": "asha", "min_steps": 2}, "first_trials": [{"x": 0}, {"x": 1}, {"x": 2}]}
    result = project.run_experiment(source, MANIFEST, **sections)
    assert [trial.value for trial in result.trials[:3]] == [0.6, 0.55, 0.4]


def build_trial(steps, trailing_count, **params):
    candidates = [{"monitor": "loss", "trailing": [trailing_count] * 2}]
    return Trial(0, params, 0, steps=steps, candidates=candidates)


@pytest.mark.parametrize(
    ("trials", "expected"),
    [
        ([build_trial(9, 5), build_trial(14, 5)], "loss"),
        ([build_trial(9, 5), build_trial(30, 0), build_trial(30, 2)], "loss"),
        ([build_trial(9, 5), build_trial(14, 5), build_trial(20, 5), build_trial(12, 2)], "loss"),
        ([build_trial(steps, limit, limit=limit) for steps, limit in [(9, 2), (30, 5), (14, 8)]], "loss"),
        ([build_trial(9, 1), build_trial(14, 1)], None),
        ([build_trial(9, 5), build_trial(14, 5), build_trial(20, 8)], None),
        ([build_trial(10, 4, epochs=10), build_trial(20, 4, epochs=20)], None),
    ],
    ids=["two stops", "maximum length", "minimum improvement", "searched limit", "chance", "refuted", "epochs"],
)
def test_monitor_is_inferred_from_lengths(trials, expected):
    assert infer_monitor(trials) == expected


def test_random_lengths_rarely_imply_monitor():
    rng = random.Random(0)

    def sample_trial():
        steps = rng.randint(5, 30)
        return build_trial(steps, min(steps - 1, int(rng.expovariate(0.3))))

    assert sum(infer_monitor([sample_trial() for _ in range(6)]) is not None for _ in range(300)) <= 9
