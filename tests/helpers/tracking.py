"""Helpers for the tests of file tracking."""

import os

import pytest

from helpers.commands import COMMAND_TRIAL
from helpers.project import SEARCH_MANIFEST

under_both_mechanisms = pytest.mark.parametrize("project", ["seccomp", "audit"], indirect=True)
under_all_variants = pytest.mark.parametrize("project", ["seccomp", "audit", "unprivileged"], indirect=True)

SCRIPT_HEADER = """
import os, shutil, sys, time
from pathlib import Path
x = float(sys.argv[1].removeprefix("--x="))
"""
SHELL_TRIAL = {"command": "sh train.py {x}"}


def write_script(project, body, trial_count=4, worker_count=1, header=SCRIPT_HEADER, **sections):
    """Write an experiment whose command runs `body` with the parameter `x`."""
    defaults = {"trial": COMMAND_TRIAL, "training": {"max_trials": trial_count}, "resources": {"workers": worker_count}}
    project.write_experiment(header + body, SEARCH_MANIFEST, **defaults | sections)


def run_script(project, body, **options):
    """Run the experiment of `write_script`, and return its result. `project.last_process` has the output."""
    write_script(project, body, **options)
    project.last_process = project.run_cli("run", "hpo.yaml", "--run-dir", "run")
    return project.load_result()


def count_events(project, kind, name="run"):
    return (project.path / name / "journal.jsonl").read_text().count(f'"event":"{kind}"')


def snapshot_directory(directory, ignored=("run",)):
    """Map each relative path under `directory` to its mode and its content or link target."""
    snapshot = {}
    for path in directory.rglob("*"):
        relative_path = path.relative_to(directory)
        if relative_path.parts[0] not in ignored:
            content = os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None
            snapshot[str(relative_path)] = (path.lstat().st_mode, content)
    return snapshot
