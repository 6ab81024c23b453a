"""Search spaces, losses and simulated searches for the tests of samplers."""

import json

from hpo_cli.core.events import TrialSuggested
from hpo_cli.engines.factory import create_engines
from hpo_cli.manifest.schema import Manifest
from hpo_cli.testing.simulation import simulate

FINITE_SPACE = {
    "lr": {"values": [0.001, 0.01, 0.1]},
    "units": {"type": "int", "min": 1, "max": 40, "log": True},
    "layers": {"type": "int", "min": 2, "max": 8, "step": 2},
    "dropout": {"min": 0.0, "max": 0.5, "step": 0.1},
    "fixed": {"min": 0.5, "max": 0.5},
    "only": {"values": ["one"]},
    "optimizer": {"values": ["sgd", "adam", None, [1, 2]]},
    "nesterov": {"values": [True, False], "when": {"optimizer": ["sgd"]}},
    "dampening": {"values": [0.0, 0.1], "when": {"nesterov": [False]}},
}
MIXED_SPACE = FINITE_SPACE | {
    "lr": {"min": 1e-5, "max": 1.0, "log": True},
    "momentum": {"min": 0.5, "max": 0.99, "when": {"optimizer": ["sgd"]}},
}


def build_unit_cube(dimension_count):
    return {f"x{axis}": {"type": "float", "min": 0.0, "max": 1.0} for axis in range(dimension_count)}


def compute_sphere_loss(trial):
    return sum((x - 0.3) ** 2 for x in trial.params.values())


def run_sampler(
    sampler_name,
    space,
    objective,
    max_trials,
    seed=0,
    options=None,
    reproducible=False,
    goal="minimize",
    **simulation_options,
):
    """Simulate a search with the sampler's `options` and return its history."""
    manifest = Manifest(
        engine={"name": sampler_name} | (options or {}),
        search_space=space,
        seed=seed,
        training={"max_trials": max_trials},
        objective={"goal": goal},
        reproducible=reproducible,
    )
    return simulate(manifest, objective, **simulation_options).history


def add_pending_trial(history, space):
    """Record the search engine's next suggestion in `history` without running it, and return it."""
    search_engine = create_engines(Manifest(search_space=space), history)[1]
    (suggestion,) = search_engine.suggest()
    history.apply(TrialSuggested(**suggestion.get_suggestion_fields(), trial_id=len(history.trials_by_id)))
    return suggestion


def serialize_configs(history):
    """Return each trial's parameters as JSON, which is hashable and distinguishes 1 from True."""
    return [json.dumps(trial.params) for trial in history.trials]
