"""Simulated runs with known ground truth, and the report text that they produce."""

import random

from helpers.project import PBT_MANIFEST, SEARCH_MANIFEST, UNIT_RANGE, resolve_manifest
from hpo_cli.report.analysis import analyze_run
from hpo_cli.report.result import summarize_run
from hpo_cli.report.terminal_summary import format_summary
from hpo_cli.testing.simulation import simulate

XYZ_SPACE = {"x": UNIT_RANGE, "y": UNIT_RANGE, "z": UNIT_RANGE}
ERROR_AND_SIZE_OBJECTIVES = [{"metric": "error", "goal": "minimize"}, {"metric": "size", "goal": "minimize"}]
LOSS_AND_SIZE_OBJECTIVES = [{"metric": "loss", "goal": "minimize"}, {"metric": "size", "goal": "minimize"}]


def compute_quadratic(x, y, z):
    """Return a convex loss whose minimizer is inside `XYZ_SPACE`."""
    return (x - 0.3) ** 2 + (y - 0.6) ** 2 + (z - 0.5) ** 2


def sample_noise(trial):
    """Return a sample of N(1, 0.1^2) that is reproducible from the seed and parameters of `trial`."""
    return random.Random(f"{trial.seed} {trial.params}").gauss(1, 0.1)


def simulate_manifest(objective_function, base=SEARCH_MANIFEST, /, **sections):
    """Simulate the manifest `base` with `sections` replaced. `objective_function` receives each trial."""
    return simulate(resolve_manifest(base | sections), objective_function)


def simulate_search(objective_function, space=XYZ_SPACE, engine="random", max_trials=80, seed=0, **sections):
    """Simulate a search of `space`. `seed` also seeds `random`, for an `objective_function` that adds noise."""
    random.seed(seed)
    training = {"max_trials": max_trials}
    return simulate_manifest(
        objective_function, engine=engine, search_space=space, seed=seed, training=training, **sections
    )


def simulate_function(function, *args, **options):
    """Like `simulate_search`, but call `function` with each trial's parameters as keyword arguments."""
    return simulate_search(lambda trial: function(**trial.params), *args, **options)


def simulate_population(objective_function, seed=0, **sections):
    """Simulate PBT on `XYZ_SPACE`. `seed` also seeds `random`."""
    random.seed(seed)
    return simulate_manifest(objective_function, PBT_MANIFEST, search_space=XYZ_SPACE, seed=seed, **sections)


def format_advice(run):
    """Return one line for each item of advice about `run`: its text and its command."""
    return "\n".join(f"{item.text} {item.command}" for item in analyze_run(run).advice)


def format_run_summary(run):
    return format_summary(run, summarize_run(run))
