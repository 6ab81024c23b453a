"""Advice to exclude the region of the search space in which trials fail."""

import math
import random
import re
import shlex

import pytest

from helpers.project import QUADRATIC_SOURCE, UNIT_RANGE, replace_text
from helpers.simulation import XYZ_SPACE, format_advice, simulate_function


def run_advised_command(project, output, key):
    """Run the first line of `output` that contains `key`, and return that line."""
    command = next(line for line in output.splitlines() if key in line)
    project.run_cli(*shlex.split(command)[1:])
    return command


def run_sobol_search(project, source, declaration):
    space = {"x": declaration, "y": UNIT_RANGE}
    return project.run_experiment(source, engine="sobol", search_space=space, training={"max_trials": 32})


def test_numeric_failure_region_is_reported():
    run = simulate_function(lambda x, y, z: math.nan if y > 0.7 else x)
    assert "Failures cluster where y >= 0.7" in format_advice(run)


def test_failing_category_is_reported():
    space = XYZ_SPACE | {"kind": {"values": list("abcd")}}
    run = simulate_function(lambda kind, x, **_: math.nan if kind == "c" else x, space)
    assert "where kind is c" in format_advice(run)


def compute_loss_unless_sgd_diverges(optimizer, x, y):
    return math.nan if optimizer == "sgd" and x > 0.5 else (x - 0.3) ** 2 + y


OPTIMIZER_SPACE = {"optimizer": {"values": ["adam", "sgd", "rmsprop"]}, "x": UNIT_RANGE, "y": UNIT_RANGE}


@pytest.mark.parametrize("seed", range(3))
def test_joint_cause_is_named(seed):
    advice = format_advice(simulate_function(compute_loss_unless_sgd_diverges, OPTIMIZER_SPACE, seed=seed))
    assert re.search(r"where optimizer is sgd and x >= 0\.[56]\d*: (\d+) of \1 trials failed there, and 0 of", advice)
    assert "optimizer does not matter" not in advice


def test_single_cause_gets_no_second_condition():
    for seed in range(5):
        run = simulate_function(lambda x, y, z: math.nan if y > 0.6 and random.random() < 0.8 else x, seed=seed)
        assert re.search(r"where y >= [\d.]+:", format_advice(run))


def test_independent_causes_are_each_named():
    advice = format_advice(simulate_function(lambda x, y, z: math.nan if y > 0.7 or z < 0.15 else x))
    assert "where y >= 0.7" in advice
    assert "where z <= 0.1" in advice


@pytest.mark.slow
def test_advised_constraint_prevents_joint_failures(project):
    source = """
        def objective(params):
            assert params["optimizer"] != "sgd" or params["x"] < 3
            return params["y"]
    """
    space = OPTIMIZER_SPACE | {"x": {"type": "int", "min": 1, "max": 4}}
    project.run_experiment(source, search_space=space, training={"max_trials": 50})
    run_advised_command(project, project.last_process.stdout, "constraints=")
    trials = project.load_result("runs/hpo-1").trials
    assert {trial.status for trial in trials} == {"completed"}
    assert {trial.params["x"] for trial in trials if trial.params["optimizer"] == "sgd"} == {1, 2}


def test_random_failures_get_no_advice():
    for seed in range(10):
        run = simulate_function(lambda x, y, z: math.nan if random.random() < 0.3 else x, seed=seed)
        assert "cluster" not in format_advice(run)


@pytest.mark.slow
def test_advised_command_drops_failing_value(project):
    run_sobol_search(project, QUADRATIC_SOURCE, {"values": [0.1, 0.2, "text", 0.4]})
    command = run_advised_command(project, project.run_cli("report", "run").stdout, "search_space.x")
    assert command.endswith("=[0.1, 0.2, 0.4]'")


@pytest.mark.slow
def test_advised_bound_separates_failures(project):
    source = replace_text(QUADRATIC_SOURCE, "    return", "    assert params['x'] < 0.5\n    return")
    trials = run_sobol_search(project, source, UNIT_RANGE).trials
    command = run_advised_command(project, project.run_cli("report", "run").stdout, "search_space.x")
    assert "hpo.yaml" in command
    advised_max = float(command.rpartition("=")[2])
    assert max(trial.params["x"] for trial in trials if not trial.error) <= advised_max
    assert min(trial.params["x"] for trial in trials if trial.error) > advised_max


@pytest.mark.slow
def test_advised_command_keeps_overrides(project):
    other_source = replace_text(QUADRATIC_SOURCE, "objective", "other")
    other_source = replace_text(other_source, "    return", "    assert params['x'] < 0.5\n    return 7 +")
    project.write_experiment(QUADRATIC_SOURCE + other_source, engine="sobol")
    overrides = ("--set", "trial.function=train.py:other", "--set", "training.max_trials=32")
    run_advised_command(project, project.run_cli("run", "hpo.yaml", *overrides).stdout, "search_space.x.max")
    result = project.load_result("runs/hpo-2")
    assert [int(trial.value or 7) for trial in result.trials] == [7] * 32
    assert result.best.value >= 7


@pytest.mark.slow
def test_advised_constraint_prevents_failures(project):
    source = """
        def objective(params):
            assert params["width"] % params["heads"] == 0
            return 1 / params["width"]
    """
    space = {"width": {"type": "int", "min": 128, "max": 512, "step": 32}, "heads": {"values": [2, 4, 6, 8, 12]}}
    project.run_experiment(source, search_space=space, training={"max_trials": 40})
    run_advised_command(project, project.last_process.stdout, "constraints=")
    assert {trial.status for trial in project.load_result("runs/hpo-1").trials} == {"completed"}


def test_constraint_advice_without_manifest_file_announces_no_command():
    space = {"width": {"type": "int", "min": 128, "max": 512, "step": 32}, "heads": {"values": [2, 4, 6, 8, 12]}}
    run = simulate_function(lambda width, heads: math.nan if width % heads else 1 / width, space, max_trials=40)
    advice = format_advice(run)
    assert "violate `width % heads == 0`" in advice
    assert "A new run can" not in advice
