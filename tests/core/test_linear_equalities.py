"""Equality constraints on floats: linear ones are searched on their plane, and others are rejected."""

import numpy as np
import pytest

from helpers.project import SEARCH_MANIFEST, resolve_manifest
from helpers.simulation import XYZ_SPACE, simulate_function, simulate_population
from hpo_cli.engines.requests import suggest_enqueued_trial
from hpo_cli.manifest.diagnostics import ManifestError

SIMPLEX = ["x + y + z == 1"]


def compute_loss(x, y, z):
    return (x - 0.5) ** 2 + (y - 0.3) ** 2 + (z - 0.2) ** 2


def build_manifest(constraints, **parameters):
    return resolve_manifest(SEARCH_MANIFEST | {"search_space": XYZ_SPACE | parameters, "constraints": constraints})


@pytest.mark.parametrize("engine", ["random", "sobol", "tpe", "auto"])
def test_search_stays_on_plane(engine):
    trials = simulate_function(compute_loss, engine=engine, max_trials=12, constraints=SIMPLEX).history.trials
    assert [sum(trial.params.values()) for trial in trials] == pytest.approx([1] * 12, abs=1e-12)
    assert min(trial.value for trial in trials) < 0.06


def test_pbt_mutates_on_plane():
    trials = simulate_population(lambda trial: compute_loss(**trial.params), constraints=SIMPLEX).history.trials
    assert [sum(trial.params.values()) for trial in trials] == pytest.approx([1] * len(trials))
    initial_values = {trial.params["x"] for trial in trials if trial.parent_id is None}
    assert {trial.params["x"] for trial in trials} > initial_values


def test_grid_tolerates_rounding_error():
    weight = {"min": 0.0, "max": 1.0, "step": 0.1}
    assert build_manifest(SIMPLEX, x=weight, y=weight, z=weight).space.count_configs() == 66


@pytest.mark.parametrize(
    ("constraints", "parameters"),
    [
        (["x + y + z == 1", "x == 2 * y"], {}),
        (["x - y - z == 0 and y > 0.1"], {}),
        (["(x + y) / 2 == z == 0.25"], {}),
        (["total == 1"], {"total": {"expr": "x + y"}}),
        (["n * x + y == 1"], {"n": {"values": [1, 2, 3]}}),
        (["x + rate == 0.5"], {"rate": {"min": 1e-4, "max": 0.1, "log": True}}),
        (["sum([x, y, w]) == 1"], {"n": {"values": [2, 3]}, "w": {"min": 0.0, "max": 1.0, "when": {"n": [3]}}}),
    ],
)
def test_most_points_decode_to_feasible_configs(constraints, parameters):
    space = build_manifest(constraints, **parameters).space
    configs = map(space.decode_point, np.random.default_rng(0).random((40, len(space))))
    assert sum(map(space.is_feasible, configs)) >= 20


def test_partial_default_is_kept():
    space = XYZ_SPACE | {"x": XYZ_SPACE["x"] | {"default": 0.7}}
    params = simulate_function(compute_loss, space, max_trials=2, constraints=SIMPLEX).history.trials[0].params
    assert (params["x"], params["y"] + params["z"]) == (0.7, pytest.approx(0.3))


def test_added_value_rescales_other_weights_of_best_trial():
    run = simulate_function(compute_loss, max_trials=3, constraints=SIMPLEX)
    best_params = min(run.history.trials, key=lambda trial: trial.value).params
    params = suggest_enqueued_trial(run.manifest, run.history, {"x": 0.9}).params
    assert (params["x"], params["y"] + params["z"]) == (0.9, pytest.approx(0.1))
    assert params["y"] / params["z"] == pytest.approx(best_params["y"] / best_params["z"])


@pytest.mark.parametrize(
    "constraint", ["x * y == 0.25", "x ** 2 + y == 1", "max(x, y) == 1", "x == 0 or y == 0", "x in [0, 1]"]
)
def test_other_float_equality_is_rejected(constraint):
    with pytest.raises(ManifestError, match="an equality on floats must"):
        build_manifest([constraint])


def test_equality_on_rounded_float_is_not_projected():
    assert not build_manifest(["round(10 * x) == 3"]).space.equality_constraints
