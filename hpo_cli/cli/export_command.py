"""`hpo export`: write a run's trials in the format of MLflow or TensorBoard."""

import shlex
from importlib.util import find_spec
from pathlib import Path

from hpo_cli.cli.terminal import print_output
from hpo_cli.core.errors import UsageError
from hpo_cli.core.formatting import format_count, format_install_hint, sanitize_text
from hpo_cli.report.trackers.records import compute_run_id, iter_trial_records
from hpo_cli.store.run_dir import Run, RunDirectory

_DATABASE_SUFFIXES = (".db", ".sqlite", ".sqlite3")


def execute_export(run_path: Path, tracker: str, output: str | None) -> None:
    """Export the run in `run_path` for `tracker` to the path `output`, by default in the run's `exports/`."""
    if output and "://" in output:
        raise UsageError(f"--output takes a path, not the URL {output}")
    run = RunDirectory(run_path).read_run()
    if find_spec(tracker) is None:
        raise UsageError(f"--to {tracker} needs the {tracker} package; {format_install_hint(tracker)}")
    output_path = Path(output) if output else run_path / "exports" / tracker
    export_run = _export_to_mlflow if tracker == "mlflow" else _export_to_tensorboard
    destination, view_command = export_run(run, output_path)
    print_output(f"Exported {format_count(len(run.history.trials), 'trial')} to {destination}")
    print_output(f"View them with: {shlex.join(view_command)}")


def _export_to_tensorboard(run: Run, log_directory: Path) -> tuple[str, list[str]]:
    """Write `run` to a subdirectory of `log_directory`. Return that, and the command that shows it."""
    from hpo_cli.report.trackers.tensorboard_writer import write_event_files

    if log_directory.is_file():
        raise UsageError(f"{log_directory} is a file; give --output a directory")
    directory = log_directory / _get_export_name(run)
    write_event_files(iter_trial_records(run), directory, compute_run_id(run))
    return str(directory), ["tensorboard", "--logdir", str(log_directory)]


def _export_to_mlflow(run: Run, output_path: Path) -> tuple[str, list[str]]:
    """Write `run` to the database at or in `output_path`. Return its description, and the command that shows it."""
    from hpo_cli.report.trackers.mlflow_writer import get_tracking_uri, write_experiment

    is_database = output_path.is_file() or (output_path.suffix in _DATABASE_SUFFIXES and not output_path.is_dir())
    database_path = output_path if is_database else output_path / "mlflow.db"
    name = write_experiment(iter_trial_records(run), database_path, _get_export_name(run), compute_run_id(run))
    view_command = ["mlflow", "ui", "--backend-store-uri", get_tracking_uri(database_path)]
    return f"the experiment {name} in {database_path}", view_command


def _get_export_name(run: Run) -> str:
    return sanitize_text(run.directory.path.name)
