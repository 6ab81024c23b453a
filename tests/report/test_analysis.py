"""The analysis as a whole: its false-positive rate, and where it is printed."""

import random

import pytest

from helpers.project import QUADRATIC_SOURCE
from helpers.simulation import LOSS_AND_SIZE_OBJECTIVES, sample_noise, simulate_manifest
from hpo_cli.report.analysis import analyze_run


@pytest.mark.slow
def test_run_and_report_print_same_analysis(project):
    space = {"x": {"min": 0.5, "max": 1.0}}
    project.run_experiment(QUADRATIC_SOURCE, engine="sobol", search_space=space, training={"max_trials": 32})
    *summary_lines, last_line = project.last_process.stdout.splitlines()
    assert summary_lines == project.run_cli("report", "run").stdout.splitlines()[:-1]
    assert "Importance: x 100%" in summary_lines
    assert any("--set search_space.x.min=" in line for line in summary_lines)
    assert last_line == "For charts: hpo report run"


@pytest.mark.slow
def test_pure_noise_rarely_gets_advice():
    runs = [simulate_manifest(sample_noise, seed=seed, training={"max_trials": 40}) for seed in range(40)]
    false_positive_count = sum(any("plateaued" not in item.text for item in analyze_run(run).advice) for run in runs)
    assert false_positive_count <= 2


def test_multi_objective_noise_gets_no_commands():
    def sample_metrics(trial):
        return {"loss": sample_noise(trial), "size": random.Random(trial.seed).random()}

    sections = {"objective": LOSS_AND_SIZE_OBJECTIVES, "training": {"max_trials": 32}}
    runs = [simulate_manifest(sample_metrics, seed=seed, **sections) for seed in range(15)]
    assert [item for run in runs for item in analyze_run(run).advice if item.command] == []
