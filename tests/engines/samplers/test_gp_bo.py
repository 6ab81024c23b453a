"""Pending trials and restarts in Bayesian optimization."""

import gc
import itertools

import numpy as np
import pytest

from helpers.samplers import add_pending_trial, build_unit_cube, compute_sphere_loss, run_sampler, serialize_configs
from hpo_cli.engines.samplers import gp_bo
from hpo_cli.models.gp import GaussianProcess

SPACE = build_unit_cube(3)


def sample_configs(max_trials, **options):
    return serialize_configs(run_sampler("gp_bo", SPACE, compute_sphere_loss, max_trials, workers=2, **options))


def test_models_are_freed_without_garbage_collection():
    def count_models():
        return sum(type(value) is GaussianProcess for value in gc.get_objects())

    gc.disable()
    try:
        initial_count = count_models()
        run_sampler("gp_bo", SPACE, compute_sphere_loss, 12)
        assert count_models() == initial_count
    finally:
        gc.enable()


def test_pending_trials_are_separated():
    history = run_sampler("gp_bo", SPACE, compute_sphere_loss, 8)
    for _ in range(4):
        add_pending_trial(history, SPACE)
    points = np.array([list(trial.params.values()) for trial in history.trials[8:]])
    assert min(np.linalg.norm(first - second) for first, second in itertools.combinations(points, 2)) > 0.05


@pytest.mark.slow
def test_restart_is_independent_and_deterministic(monkeypatch):
    monkeypatch.setattr(gp_bo, "CONFIG", gp_bo.GpBoConfig(min_restart_period=20, restart_period_per_dimension=1))
    configs = sample_configs(45)
    assert configs == sample_configs(45, rebuild=True)

    # From trial 20 on, the odd trials are the restart's initial design, which ignores earlier results.
    maximized_configs = sample_configs(30, goal="maximize")
    assert maximized_configs[21:30:2] == configs[21:30:2]
    assert maximized_configs[20] != configs[20]
