"""Advice on whether a run is still improving."""

import random

import pytest

from helpers.simulation import (
    ERROR_AND_SIZE_OBJECTIVES,
    compute_quadratic,
    format_advice,
    simulate_function,
    simulate_population,
    simulate_search,
)

POPULATION_TRAINING = {"pop_size": 4, "max_steps": 20, "evo_steps": 1}


def test_improving_search_suggests_larger_budget():
    advice = format_advice(simulate_search(lambda trial: 100.0 - trial.number))
    assert "still improving" in advice
    assert "--set training.max_trials=160" in advice
    assert "plateaued" not in advice


@pytest.mark.slow
def test_converged_search_reports_plateau():
    advice = format_advice(simulate_function(compute_quadratic, engine="gp_bo", max_trials=140))
    assert "plateaued" in advice
    assert "still improving" not in advice


def test_short_search_gets_no_advice():
    assert format_advice(simulate_function(compute_quadratic, max_trials=10)) == ""


def test_overtrained_population_reports_peak():
    run = simulate_population(lambda trial: (trial.end_step - 6) ** 2, training=POPULATION_TRAINING)
    assert "peaked at step 6" in format_advice(run)


def test_noisy_population_reports_no_peak():
    def compute_loss(trial):
        return 1 / trial.end_step + random.gauss(0, 0.1)

    for seed in range(20):
        assert "peaked" not in format_advice(simulate_population(compute_loss, seed, training=POPULATION_TRAINING))


def test_pareto_front_trend_considers_all_objectives():
    def compute_metrics(x, y):
        size_factor = 1 - 0.8 if y == 39 else 1  # The grid reaches y = 39 at trial 117.
        return {"error": x, "size": (1 - x) * size_factor}

    def get_advice(max_trials):
        space = {"y": {"type": "int", "min": 0, "max": 49}, "x": {"values": [0, 0.1, 1]}}
        run = simulate_function(compute_metrics, space, "grid", max_trials, objective=ERROR_AND_SIZE_OBJECTIVES)
        return format_advice(run)

    assert "still moving" in get_advice(120)
    assert "has settled" in get_advice(90)
