"""Accessors for a run's results and files."""

from helpers.project import get_decisions
from hpo_cli.store.run_dir import RunDirectory


def get_statuses(result):
    return [trial.status for trial in result.trials]


def get_values(result):
    return [trial.value for trial in result.trials]


def get_finished_decisions(result):
    """Return `get_decisions(result)` without the unfinished trials."""
    pairs = zip(result.trials, get_decisions(result), strict=True)
    return [decision for trial, decision in pairs if trial.status != "unfinished"]


def read_journal(project):
    """Return the bytes of the journal in the project's `run` directory."""
    return (project.path / "run/journal.jsonl").read_bytes()


def read_run(project):
    """Return the `Run`, with its manifest and history, in the project's `run` directory."""
    return RunDirectory(project.path / "run").read_run()
