"""Reducing a learning curve to a trial's value."""

import itertools
import random

from helpers.simulation import simulate_manifest
from hpo_cli.core.aggregation import Objective


def test_noisy_last_report_does_not_decide_incumbent():
    def sample_episode_returns(trial):
        rng = random.Random(trial.seed)
        final_mean = 40 + 160 * trial.params["x"]
        means = [20 + (final_mean - 20) * min(1, episode / 100) for episode in range(240)]
        return [rng.expovariate(1 / mean) for mean in means]

    sections = {"objective": {"goal": "maximize"}, "training": {"max_trials": 20}}
    runs = [simulate_manifest(sample_episode_returns, seed=seed, **sections) for seed in range(10)]
    assert min(run.history.incumbent.params["x"] for run in runs) > 0.6


def test_final_value_smooths_noisy_tail():
    returns = [10 + step % 3 for step in range(220)] + [15, 52, 19, 16, 13, 18, 18, 69, 91, 28, 61, 42, 54, 130]
    curve = list(zip(itertools.accumulate(returns), returns, strict=True))
    assert 20 < Objective(goal="maximize").compute_final_value(curve) < 70


def test_low_noise_curve_uses_last_value():
    rng = random.Random(0)
    for values in (
        [0.3 + 1 / step + rng.gauss(0, 0.01) for step in range(1, 50)],
        [0.99 + rng.gauss(0, 0.001) for _ in range(50)],
        [1.0] * 49 + [9.0],
        [abs(step - 25) / 25 + rng.gauss(0, 0.01) for step in range(50)],
    ):
        assert Objective().compute_final_value(list(enumerate(values))) == values[-1]
