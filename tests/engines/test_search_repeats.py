"""Repeats as folds, and the statistics of a grid's repeats."""

import csv
import io

import pytest

from helpers.commands import tune_command
from helpers.project import REPOSITORY_ROOT, SEARCH_MANIFEST
from hpo_cli.manifest.loading import load_manifest_data
from hpo_cli.report.export import format_csv
from hpo_cli.report.result import summarize_run
from hpo_cli.testing.simulation import simulate


def test_grid_runs_every_repeat_and_exports_their_statistics():
    sections = {
        "engine": "grid",
        "search_space": {"x": {"values": [0, 1, 2, 3]}},
        "trial": {"function": "nowhere:trial", "repeats": 3},
    }
    manifest = load_manifest_data(SEARCH_MANIFEST | sections, REPOSITORY_ROOT).manifest
    run = simulate(manifest, lambda trial: 100.0 * trial.params["x"] + trial.repeat)
    rows = list(csv.DictReader(io.StringIO(format_csv([summarize_run(run)]))))
    assert [row["count"] for row in rows] == ["3"] * 4
    assert [float(row["mean"]) for row in rows] == pytest.approx([1, 101, 201, 301])
    assert [float(row["std"]) for row in rows] == pytest.approx([1] * 4)


def test_trial_number_and_repeat_index_reach_the_command(project):
    source = """
    import os, sys
    assert sys.argv[2:] == [os.environ["HPO_TRIAL"], os.environ["HPO_REPEAT"]]
    print("loss:", 10 * int(sys.argv[2]) + [1, 2][int(sys.argv[3])])
    """
    options = {"trial": {"repeats": 2}, "training": {"max_trials": 2}, "confirm": {"top": 1, "repeats": 3}}
    result = tune_command(project, source, "python train.py {args} {trial} {repeat}", **options)
    assert [trial.repeat_values for trial in result.trials] == [[1, 2], [11, 12]]
    assert result.best.confirm.values == [1, 2, 1]
