"""Outdated trials in exports and in warm starts."""

import csv
import io

import pytest

from helpers.project import SEARCH_MANIFEST, resolve_manifest
from hpo_cli.running.warm_start_import import import_source_tasks


@pytest.mark.extended
def test_outdated_trials_are_marked_and_do_not_lead_warm_start(project):
    project.run_experiment("def objective(params): return params['x']")
    assert ",outdated," not in project.run_cli("report", "run", "--csv").stdout
    result = project.run_experiment("def objective(params): return params['x'] + 5")
    outdated_numbers = {trial.trial for trial in result.trials if trial.outdated}
    table = project.run_cli("report", "run", "--csv").stdout
    curves = project.run_cli("report", "run", "--csv", "--curves").stdout
    for text in (table, curves):
        rows = csv.DictReader(io.StringIO(text))
        assert {int(row["trial"]) for row in rows if row["outdated"] == "True"} == outdated_numbers
    assert "is outdated" in project.run_cli("best", "run", "--trial", str(min(outdated_numbers))).stderr

    project.write_file("old.csv", table)
    manifest = resolve_manifest(SEARCH_MANIFEST).model_copy(update={"warm_start": ["run", "old.csv"]})
    from_directory, from_csv = import_source_tasks(manifest, project.path)
    assert from_directory.results[0] == (result.best.params, result.best.value)
    assert len(from_directory.results) == len(result.trials)
    assert from_csv.results == from_directory.results
