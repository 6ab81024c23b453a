"""Write trial records to an MLflow SQLite store: one experiment for the run, and one MLflow run for each trial."""

import logging
import os
import sqlite3
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

from hpo_cli.core.errors import HpoError, UsageError
from hpo_cli.report.trackers.mlflow_rows import ExperimentWriter
from hpo_cli.report.trackers.records import TrialRecord

# MLflow reads these when it is imported. By default, it sends usage statistics.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_CONFIGURE_LOGGING"] = "false"

from mlflow import MlflowClient, MlflowException
from mlflow.entities import ViewType
from mlflow.store.db.utils import _get_latest_schema_revision

_RUN_ID_TAG = "hpo.run_id"
_LOCK_TIMEOUT_SECONDS = 60


def get_tracking_uri(database_path: Path) -> str:
    return f"sqlite:///{quote(os.path.abspath(database_path), errors='surrogateescape')}"


def write_experiment(records: Iterable[TrialRecord], database_path: Path, name: str, run_id: str) -> str:
    """Bring the experiment of `run_id` in `database_path` up to date with `records`, and return its name.

    A new experiment is called `name`, with `run_id` appended if that is taken. An MLflow run whose trial has not
    changed is kept, with any notes on it.
    """
    _check_schema_version(database_path)
    database_path.parent.mkdir(parents=True, exist_ok=True)
    logging.getLogger("mlflow").setLevel(logging.ERROR)
    uri = get_tracking_uri(database_path)
    try:
        client = MlflowClient(tracking_uri=uri, registry_uri=uri)
        artifact_directory = database_path.absolute().parent / "mlartifacts" / run_id
        experiment_id = _find_or_create_experiment(client, name, run_id, artifact_directory)
        experiment = client.get_experiment(experiment_id)
        with closing(sqlite3.connect(database_path, timeout=_LOCK_TIMEOUT_SECONDS)) as connection, connection:
            connection.execute("BEGIN IMMEDIATE")  # Concurrent exports must not both add the same trials.
            ExperimentWriter(connection, int(experiment_id), experiment.artifact_location).synchronize_runs(records)
    except (MlflowException, sqlite3.Error) as error:
        raise HpoError(f"cannot export to {database_path}: {error}") from None
    return str(experiment.name)


def _check_schema_version(database_path: Path) -> None:
    """Raise UsageError unless `database_path` is new or has this MLflow's schema.

    MLflow would migrate an older database in place, after which the version that made it could not open it.
    """
    if not database_path.exists() or not database_path.stat().st_size:
        return
    try:
        with closing(sqlite3.connect(database_path)) as connection:
            revisions = connection.execute("SELECT version_num FROM alembic_version").fetchall()
    except sqlite3.Error as error:
        raise UsageError(f"{database_path} is not an MLflow database ({error}); give --output another path") from None
    if revisions != [(_get_latest_schema_revision(),)]:
        raise UsageError(
            f"{database_path} is from another version of MLflow; give --output a new path, "
            f"or back it up and run `mlflow db upgrade {get_tracking_uri(database_path)}`"
        )


def _find_or_create_experiment(client: MlflowClient, name: str, run_id: str, artifact_directory: Path) -> str:
    """Return the id of the experiment that is tagged with `run_id`, which is restored if it was deleted."""
    for experiment in client.search_experiments(ViewType.ALL, filter_string=f"tags.`{_RUN_ID_TAG}` = '{run_id}'"):
        if experiment.lifecycle_stage == "deleted":
            client.restore_experiment(experiment.experiment_id)
        return str(experiment.experiment_id)
    unique_name = f"{name}-{run_id}" if client.get_experiment_by_name(name) else name
    tags = {_RUN_ID_TAG: run_id, "mlflow.experimentKind": "custom_model_development"}
    return str(client.create_experiment(unique_name, artifact_directory.as_uri(), tags))
