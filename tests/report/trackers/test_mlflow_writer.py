"""`hpo export --to mlflow`, read back through MLflow. `make test-frameworks` runs this with only loopback."""

import json
import math
import os
import sqlite3
from contextlib import closing

import psutil
import pytest

from helpers.exports import MARKUP, SECRET, run_edited_search
from helpers.project import Project
from helpers.saved_runs import copy_saved_runs

pytestmark = pytest.mark.frameworks

OUTPUT_NAME = "my store?/100%.db"


@pytest.fixture(scope="module")
def exported_project(tmp_path_factory):
    if any(status.isup for name, status in psutil.net_if_stats().items() if name != "lo"):
        pytest.fail("MLflow may only run in a network with nothing but loopback: use `make test-frameworks`")
    project = Project(tmp_path_factory.mktemp("exported"))
    run_edited_search(project)
    project.last_process = project.run_cli("export", "run", "--to", "mlflow", "--output", OUTPUT_NAME)
    return project


@pytest.fixture(scope="module")
def client(exported_project):
    """Provide a client of the store that the export's printed command opens."""
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    from mlflow import MlflowClient

    return MlflowClient(exported_project.last_process.stdout.split()[-1])


def list_runs(client, experiment_name="run"):
    """Return the MLflow runs of an experiment, in the order of their trials."""
    runs = client.search_runs([client.get_experiment_by_name(experiment_name).experiment_id])
    return sorted(runs, key=lambda run: int(run.data.tags["hpo.trial"]))


def test_each_trial_has_params_status_and_outdated_mark(exported_project, client):
    for trial, run in zip(exported_project.load_result().trials, list_runs(client), strict=True):
        assert float(run.data.params["x"]) == trial.params["x"]
        assert run.data.params["_/kind_0_"] == (trial.params["../kind[0]"] or "null")
        assert run.info.status == {"completed": "FINISHED", "failed": "FAILED"}[trial.status]
        assert run.data.tags["hpo.outdated"] == str(trial.outdated)
        assert run.info.run_name.endswith("-outdated") == trial.outdated
        assert run.data.metrics.get("hpo/final/loss") == trial.value


def test_curves_keep_steps_and_distinct_names(exported_project, client):
    best = exported_project.load_result().best
    run_id = list_runs(client)[best.trial].info.run_id
    curve = [(point.step, point.value) for point in client.get_metric_history(run_id, "loss")]
    assert curve == [(step, pytest.approx(best.value + offset)) for step, offset in ((1, 2), (2, 0), (3, 1))]
    assert client.get_run(run_id).data.metrics["loss"] == curve[-1][1]
    assert math.isnan(client.get_metric_history(run_id, "acc_1")[-1].value)
    assert [point.value for point in client.get_metric_history(run_id, "acc_1_2")] == [0.25] * 3


def test_secret_is_masked(exported_project, client):
    assert list_runs(client)[0].data.tags["hpo.error"].endswith(f"{MARKUP} ***")
    assert SECRET.encode() not in (exported_project.path / OUTPUT_NAME).read_bytes()


def test_second_export_adds_only_new_trials(exported_project, client):
    run_ids = [run.info.run_id for run in list_runs(client)]
    client.set_tag(run_ids[0], "note", "the user's")
    exported_project.run_cli("run", "run", "--set", "training.max_trials=15")
    exported_project.run_cli("export", "run", "--to", "mlflow", "--output", OUTPUT_NAME)
    runs = list_runs(client)
    assert len(runs) == 15
    assert runs[0].data.tags["note"] == "the user's"
    assert [run.data.tags["hpo.winner"] for run in runs].count("True") == 1
    assert sum(run.info.run_id in run_ids for run in runs) >= 12


def test_saved_runs_with_one_name_share_store(exported_project, client, project):
    for format_name in ("format-1", "format-2"):
        copy_saved_runs(project, format_name)
        output = project.run_cli("export", "pbt", "--to", "mlflow", "--output", exported_project.path / OUTPUT_NAME)
        experiment_name = output.stdout.partition("the experiment ")[2].split()[0]
        trials = json.loads((project.path / "pbt.expected.json").read_text())["trials"]
        values = [run.data.metrics["hpo/final/value"] for run in list_runs(client, experiment_name)]
        assert values == [trial["value"] for trial in trials]


def test_other_database_is_left_unchanged(exported_project, tmp_path):
    database_path = tmp_path / "old.db"
    with closing(sqlite3.connect(database_path)) as connection:
        connection.executescript("CREATE TABLE alembic_version (version_num); INSERT INTO alembic_version VALUES ('1')")
    content = database_path.read_bytes()
    process = exported_project.run_cli("export", "run", "--to", "mlflow", "--output", database_path, exit_code=2)
    assert "another version of MLflow" in process.stderr
    assert database_path.read_bytes() == content
    process = exported_project.run_cli("export", "run", "--to", "mlflow", "--output", "train.py", exit_code=2)
    assert "not an MLflow database" in process.stderr
