"""Manifest sections and helpers for trials that run a command."""

import pytest

from helpers.project import SEARCH_MANIFEST

COMMAND_TRIAL = {"command": "python train.py {args}"}
TRIAL_DIR_COMMAND_TRIAL = {"command": "python train.py {args} {trial_dir}"}
# The first lines of a script that TRIAL_DIR_COMMAND_TRIAL runs.
PARSE_ARGUMENTS_SOURCE = """
import json, os, sys, time
x = float(sys.argv[1].removeprefix("--x="))
trial_directory = sys.argv[2]
"""


def tune_command(project, source, command, metric="loss", base=SEARCH_MANIFEST, trial=None, **sections):
    """Run an experiment that minimizes `metric` of `command`. A search has three trials by default."""
    objective = {"metric": metric, "goal": "minimize", **sections.pop("objective", {})}
    if base is SEARCH_MANIFEST:
        sections.setdefault("training", {"max_trials": 3})
    trial = {"command": command, **(trial or {})}
    return project.run_experiment(source, base, trial=trial, objective=objective, **sections)


def assert_values_equal_param(result, name, tolerance=0):
    """Assert that each trial's value equals its parameter `name`, within the absolute `tolerance`."""
    values = [trial.value for trial in result.trials]
    expected = [trial.params[name] for trial in result.trials]
    assert values == pytest.approx(expected, abs=tolerance), f"{values} != {expected}"
