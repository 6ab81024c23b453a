"""Advice to widen a range whose best values lie on a bound."""

import math
import random
import shlex
from dataclasses import replace

import pytest

from helpers.project import QUADRATIC_SOURCE, SEARCH_MANIFEST, UNIT_RANGE, resolve_manifest
from helpers.simulation import (
    ERROR_AND_SIZE_OBJECTIVES,
    XYZ_SPACE,
    compute_quadratic,
    format_advice,
    simulate_function,
    simulate_population,
)

BOUND_ADVICE_TEXT = "lie at its bound"


@pytest.mark.parametrize("engine", ["tpe", "gp_bo"])
@pytest.mark.slow
def test_active_bound_gets_advice(engine):
    run = simulate_function(lambda x, y, z: (x - 1.4) ** 2 + (y - 0.5) ** 2, engine=engine, max_trials=50)
    advice = format_advice(run)
    assert "x lie at its bound of 1" in advice
    assert "hpo run run --set search_space.x.max=2.0" in advice
    assert advice.count(BOUND_ADVICE_TEXT) == 1, "z may end on a bound, but has no effect"
    assert BOUND_ADVICE_TEXT not in format_advice(simulate_function(compute_quadratic, engine=engine, max_trials=50))


def test_small_effect_beside_dominant_parameter_gets_advice():
    def compute_loss(x, y, z):
        return 10 * (y - 0.5) ** 2 + random.gauss(0, 0.005) - 0.15 * x

    space = XYZ_SPACE | {"x": {"values": [0.0, 0.25, 0.5, 0.75, 1.0]}}
    advice = format_advice(simulate_function(compute_loss, space, "sobol"))
    assert "x lie at its bound of 1" in advice
    assert advice.count(BOUND_ADVICE_TEXT) == 1


def test_failures_at_opposite_bound_leave_advice():
    advice = format_advice(simulate_function(lambda x, y, z: math.nan if x > 0.7 else 5 * x + y / 10, engine="sobol"))
    assert "Failures cluster where x >=" in advice
    assert "x lie at its bound of 0" in advice


def test_fidelity_gets_no_advice():
    space = {"x": UNIT_RANGE, "epochs": {"type": "int", "min": 1, "max": 9, "fidelity": True}}
    run = simulate_function(lambda x, epochs: (x - 0.5) ** 2 + 1 / epochs, space, "tpe", max_trials=20)
    assert BOUND_ADVICE_TEXT not in format_advice(run)


def test_active_integer_bound_gets_advice():
    space = XYZ_SPACE | {"n": {"type": "int", "min": 1, "max": 6}}
    boundary_run = simulate_function(lambda n, **params: compute_quadratic(**params) - n / 10, space, "tpe")
    interior_run = simulate_function(lambda n, **params: compute_quadratic(**params) + abs(n - 4) / 10, space, "tpe")
    assert "search_space.n.max=11" in format_advice(boundary_run)
    assert BOUND_ADVICE_TEXT not in format_advice(interior_run)


def test_active_bound_in_pbt_gets_advice():
    sections = {"training": {"pop_size": 8, "max_steps": 40, "evo_steps": 1}, "selection_strategy": "tournament"}
    advice = format_advice(simulate_population(lambda trial: -trial.params["x"], **sections))
    assert "x lie at its bound of 1" in advice
    assert advice.count(BOUND_ADVICE_TEXT) == 1
    interior_run = simulate_population(lambda trial: compute_quadratic(**trial.params), **sections)
    assert BOUND_ADVICE_TEXT not in format_advice(interior_run)


def test_advice_clears_reached_target():
    run = simulate_function(lambda x, y, z: (x - 1.4) ** 2, engine="sobol", max_trials=50)
    advice = format_advice(run)
    assert BOUND_ADVICE_TEXT in advice
    assert "target" not in advice
    objective = SEARCH_MANIFEST["objective"] | {"target": 0.3}
    run_at_target = replace(run, manifest=resolve_manifest(run.manifest.to_dict() | {"objective": objective}))
    assert "--set objective.target=null" in format_advice(run_at_target)


def test_positive_range_stays_positive():
    def get_advice(declaration):
        space = {"x": declaration, "y": UNIT_RANGE}
        return format_advice(simulate_function(lambda x, y: x + (y - 0.5) ** 2, space, max_trials=60))

    assert "x.min=0.025" in get_advice({"min": 0.05, "max": 0.95})
    assert "x.min" not in get_advice({"min": 0.05, "max": 0.95, "step": 0.1})
    assert "If it can be negative" in get_advice(UNIT_RANGE)


def test_bound_advice_requires_no_trade_off():
    space = {"x": UNIT_RANGE, "y": {"values": [1, 2, 3]}}
    run = simulate_function(lambda x, y: {"error": 1 - x + y, "size": x}, space, objective=ERROR_AND_SIZE_OBJECTIVES)
    advice = format_advice(run)
    assert "values of y lie at its bound" in advice
    assert "values of x lie at its bound" not in advice


def test_bound_advice_ignores_infeasible_trials():
    run = simulate_function(lambda x, y, z: {"loss": -x, "size": x}, constraints=["size <= 0.5"])
    assert BOUND_ADVICE_TEXT not in format_advice(run)


@pytest.mark.parametrize(
    "declaration",
    [
        {"min": 0.5, "max": 1.0},
        {"min": 1e-4, "max": 0.1, "log": True},
        {"type": "int", "min": 5, "max": 45, "step": 4},
        {"values": [8, 16, 32, 64]},
        {"type": "int", "min": 8, "max": 64, "log": True},
    ],
)
@pytest.mark.slow
def test_advised_command_improves_result(project, declaration):
    space = {"x": declaration, "y": UNIT_RANGE}
    original = project.run_experiment(QUADRATIC_SOURCE, engine="sobol", search_space=space, training={"max_trials": 32})
    command = next(line for line in project.run_cli("report", "run").stdout.splitlines() if "search_space.x" in line)
    project.run_cli(*shlex.split(command)[1:])
    assert project.load_result().best.value < original.best.value
