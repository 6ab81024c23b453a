"""Manifests, trainers and simulated losses for the tests of Population Based Training."""

import math

import numpy as np

from helpers.project import PBT_MANIFEST, resolve_manifest
from hpo_cli.testing.simulation import simulate

ASYNCHRONOUS = {"strategy": "truncation", "asynchronous": True}
MULTI_FREQUENCY = {"strategy": "multi_frequency", "evolution_frequency_ratios": [1, 3]}
SELECTION_STRATEGIES = ["tournament", "truncation", MULTI_FREQUENCY, ASYNCHRONOUS]
LR_SPACE = {"lr": {"min": 1e-6, "max": 1.0, "log": True}}
IMMUTABLE_LR_SPACE = {"lr": LR_SPACE["lr"] | {"mutable": False}}


def build_pbt_manifest(space=LR_SPACE, budget=None, **sections):
    """Resolve a manifest of 8 members that leaves the mutation method and the intervals to their defaults."""
    training = {"pop_size": 8} | (budget or {"max_steps": 1000})
    defaults = {"search_space": space, "training": training, "selection_strategy": "tournament"}
    return resolve_manifest(PBT_MANIFEST | defaults | sections)


def compute_decreasing_loss(trial):
    """Return a loss that decreases with every step, and is lowest at a learning rate of 1e-3."""
    return abs(math.log10(trial.params["lr"]) + 3) - trial.end_step


def simulate_noisy_quadratic(manifest):
    """Simulate the expected loss of SGD on a noisy quadratic, where a higher rate has a higher noise floor."""
    curvature = np.geomspace(0.3, 30, 8)
    variance_by_trial = {None: 1 / curvature}

    def compute_loss(trial):
        lr = trial.params["lr"]
        if lr * curvature[-1] >= 2:
            return math.nan
        contraction = (1 - lr * curvature) ** 2
        noise_floor = lr**2 * curvature / (1 - contraction)
        variance = noise_floor + (variance_by_trial[trial.parent_id] - noise_floor) * contraction**trial.max_steps
        variance_by_trial[trial.id] = variance
        return float(curvature @ variance)

    return simulate(manifest, compute_loss)
