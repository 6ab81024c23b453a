"""Advice to fix a parameter that has no effect."""

import math

from helpers.project import UNIT_RANGE
from helpers.simulation import ERROR_AND_SIZE_OBJECTIVES, compute_quadratic, format_advice, simulate_function


def assert_only_z_is_irrelevant(run):
    assert any(line.startswith("z does not matter") for line in format_advice(run).splitlines())


def test_irrelevant_parameter_needs_enough_trials():
    def compute_loss(x, y, z):
        return compute_quadratic(x, y, 0.5) + 1e-4 * z

    assert "z does not matter" in format_advice(simulate_function(compute_loss))
    assert "not matter" not in format_advice(simulate_function(compute_loss, max_trials=16))


def test_relevant_parameters_get_no_advice():
    assert "not matter" not in format_advice(simulate_function(compute_quadratic))


def test_failure_cause_is_relevant():
    space = {"x": UNIT_RANGE, "kind": {"values": list("abc")}}
    advice = format_advice(simulate_function(lambda x, kind: math.nan if kind == "c" else (x - 0.3) ** 2, space))
    assert "where kind is c" in advice
    assert "not matter" not in advice


def test_effect_on_any_objective_is_relevant():
    run = simulate_function(
        lambda x, y, z: {"error": (x - 0.4) ** 2 + 1e-4 * z, "size": (y - 0.6) ** 2},
        objective=ERROR_AND_SIZE_OBJECTIVES,
    )
    assert_only_z_is_irrelevant(run)


def test_effect_on_outcome_constraint_is_relevant():
    run = simulate_function(
        lambda x, y, z: {"loss": (x - 0.4) ** 2 + 1e-4 * z, "memory": y}, constraints=["memory <= 0.5"]
    )
    assert_only_z_is_irrelevant(run)
