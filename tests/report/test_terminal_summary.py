"""The summary at the end of a run, and whether its statistical claims are true."""

import json
import math
import random

import pytest
import yaml

from helpers.project import PBT_MANIFEST, QUADRATIC_SOURCE, TRAINER_SOURCE, UNIT_RANGE, replace_text
from helpers.simulation import LOSS_AND_SIZE_OBJECTIVES, format_run_summary, sample_noise, simulate_manifest
from hpo_cli.report.analysis import analyze_run


def simulate_summary(*args, **sections):
    return format_run_summary(simulate_manifest(*args, **sections))


def test_summary_has_copyable_params_and_baseline(project):
    space = {"x": UNIT_RANGE | {"default": 0.8}, "tiny": {"values": [1e-7], "default": 1e-7}}
    result = project.run_experiment(QUADRATIC_SOURCE, search_space=space)
    lines = project.last_process.stdout.splitlines()
    assert yaml.safe_load("\n".join(line for line in lines if line.startswith("  "))) == result.best.params
    assert "the baseline scored 0.25 on its one seed" in project.last_process.stdout
    assert lines[-1].endswith("hpo report run")
    assert len(lines) < 24


@pytest.mark.parametrize("finalist_count", [1, 2, 3])
@pytest.mark.parametrize("failure_rate", [0, 0.15])
@pytest.mark.slow
def test_false_claims_within_five_percent(finalist_count, failure_rate):
    def sample_loss(trial):
        if trial.role == "confirm" and random.Random(f"{trial.name} {trial.seed}").random() < failure_rate:
            return math.nan
        return sample_noise(trial)

    sections = {"search_space": {"x": UNIT_RANGE | {"default": 0.5}}, "confirm": {"top": finalist_count, "repeats": 5}}
    summaries = [simulate_summary(sample_loss, seed=seed, **sections) for seed in range(300)]
    assert sum("ahead" in summary or "better than" in summary for summary in summaries) <= 15


def test_true_difference_is_claimed():
    space = {"x": {"values": [0, 1, 2], "default": 2}}
    summary = simulate_summary(
        lambda trial: sample_noise(trial) + trial.params["x"], search_space=space, confirm={"top": 2}
    )
    assert "clearly ahead" in summary
    assert "better than the baseline's" in summary


def test_single_seed_claims_no_gain():
    summary = simulate_summary(lambda trial: trial.params["x"], search_space={"x": UNIT_RANGE | {"default": 1.0}})
    assert "one seed. To confirm it: hpo run run --set confirm.top=3" in summary
    assert "better" not in summary


def test_single_repeat_claims_no_tie(project):
    space = {"x": UNIT_RANGE | {"default": 1.0}}
    project.run_experiment(QUADRATIC_SOURCE, search_space=space, confirm={"top": 2, "repeats": 1})
    assert " tie" not in project.last_process.stdout
    assert "raise confirm.repeats" in project.last_process.stdout


@pytest.mark.slow
def test_noisy_pbt_rarely_selects_earlier_checkpoint():
    training = {"pop_size": 8, "max_steps": 12, "evo_steps": 1}
    summaries = [simulate_summary(sample_noise, PBT_MANIFEST, seed=seed, training=training) for seed in range(100)]
    assert sum("checkpoint from step" in summary for summary in summaries) <= 5


@pytest.mark.slow
def test_unfinished_best_trial_gets_resume_command(project):
    source = """
        import os, time
        def objective(params):
            yield params["x"]
            if params["x"] == 0 and not os.path.exists(".unblocked"):
                time.sleep(600)
    """
    project.run_experiment(
        source, training={"max_time": 3}, search_space={"x": {"values": [0, 1]}}, resources={"workers": 2}
    )
    preamble = project.last_process.stdout.split("Winner")[0]
    assert "was ahead when it was interrupted, with loss 0" in preamble
    project.write_file(".unblocked", "")
    project.run_cli(*preamble.split("To finish it: hpo ")[1].split())
    assert project.load_result().best.value == 0


def test_summary_warns_when_pruning_is_impossible():
    assert "Early stopping cannot act" in simulate_summary(sample_noise, early_stopping="asha")
    assert "cannot act" not in simulate_summary(lambda trial: [2, 1], early_stopping="asha")


@pytest.mark.parametrize("missing_method", ["save", "load"])
def test_summary_explains_skipped_test_phase(project, missing_method):
    result = project.run_experiment(
        replace_text(TRAINER_SOURCE, f"def {missing_method}(", "def other("),
        trial=PBT_MANIFEST["trial"],
        search_space=PBT_MANIFEST["search_space"],
        training={"max_trials": 2, "max_steps": 2},
    )
    assert result.best.test is None
    assert "needs `save` and `load`" in project.last_process.stdout


@pytest.mark.parametrize("normal_loss", ["params['x']", "-sys.float_info.max * (1 - params['x'])"])
@pytest.mark.parametrize("penalty", ["sys.float_info.max", "1e200 * (1 + random.random() / 10)"])
@pytest.mark.slow
def test_extreme_values_do_not_overflow(project, normal_loss, penalty):
    result = project.run_experiment(
        f"import random, sys\ndef objective(params):\n    return {penalty} if params['x'] > 0.5 else {normal_loss}",
        engine="gp_bo",
        search_space={"x": UNIT_RANGE | {"default": 0.9}},
        training={"max_trials": 32},
        confirm={"top": 2, "repeats": 3},
    )
    worst_finalist = result.finalists[-1]
    assert worst_finalist.trial == 0
    assert worst_finalist.mean > 1e199
    assert not worst_finalist.ties
    assert "Warning:" not in project.last_process.stderr
    assert project.run_cli("report", "run").stderr == ""
    report = json.loads(project.run_cli("report", "run", "--json").stdout, parse_constant=pytest.fail)
    assert report["best"]["value"] < 0.5


def test_multi_objective_summary_lists_pareto_front():
    summary = simulate_summary(
        lambda trial: {"loss": 1 - trial.params["x"], "size": trial.params["x"]},
        seed=0,
        objective=LOSS_AND_SIZE_OBJECTIVES,
        search_space={"x": UNIT_RANGE | {"default": 0.0}},
        training={"max_trials": 5},
    )
    assert "has 5 trials" in summary
    assert "Most balanced: trial" in summary
    assert "the baseline is on the Pareto front" in summary
    assert "confirm" not in summary
    assert "Winner" not in summary


def test_infeasible_run_names_least_infeasible_trial():
    run = simulate_manifest(
        lambda trial: {"loss": -trial.params["x"], "size": 2 + trial.params["x"]},
        seed=0,
        constraints=["size < 1"],
        training={"max_trials": 20},
    )
    least_infeasible_trial = min(run.history.trials, key=lambda trial: trial.params["x"])
    summary = format_run_summary(run)
    assert f"The least infeasible is trial {least_infeasible_trial.number}," in summary
    assert "Winner" not in summary
    assert analyze_run(run).advice == []


def test_no_gain_is_claimed_over_infeasible_trials():
    def compute_metrics(trial):
        x = trial.params["x"]
        is_infeasible = x == 0 or (x == 1 and trial.role == "confirm")
        return {"loss": x + sample_noise(trial) / 10, "size": 9 if is_infeasible else 1}

    space = {"x": {"values": [0, 1, 2], "default": 0}}
    summary = simulate_summary(compute_metrics, search_space=space, constraints=["size < 5"], confirm={"top": 2})
    assert "the baseline is infeasible" in summary
    assert "Only the winner was feasible" in summary
    assert "ahead" not in summary
    assert "ties" not in summary
    assert "better" not in summary
