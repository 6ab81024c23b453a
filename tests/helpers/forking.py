"""Runs one script both forked and cold, with small installed libraries that a test writes."""

import os
import subprocess
import textwrap
from pathlib import Path

import pytest

from helpers.project import SEARCH_MANIFEST

# Its `IMPORTING_PID` differs from the trial's pid if it was preloaded.
MARKER_LIBRARY_SOURCE = "import os\nIMPORTING_PID = os.getpid()\n"


def install_libraries(tmp_path_factory, monkeypatch, **sources):
    """Put a module for each of `sources`, and `marker`, in a new site-packages directory on PYTHONPATH."""
    directory = tmp_path_factory.mktemp("environment") / "site-packages"
    for name, source in {"marker": MARKER_LIBRARY_SOURCE, **sources}.items():
        path = directory / f"{name.replace('___', '/', 1)}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
    return directory


def require_interpreter(executable):
    """Skip the test unless `executable` runs. A version manager's shim may be on PATH without doing so."""
    if subprocess.run(["sh", "-c", '"$0" -V', executable], capture_output=True).returncode:
        pytest.skip(f"needs {executable} on PATH")


def run_script(project, source, command="python train.py {x}", values=(0, 1, 2), name="run", exit_code=0, **trial):
    """Run `command` on one worker for each `x` in `values`, in order, and return the result."""
    manifest = SEARCH_MANIFEST | {
        "engine": "grid",
        "trial": {"command": command, **trial},
        "search_space": {"x": {"values": list(values)}},
        "training": {},
    }
    return project.run_experiment(source, manifest, run_directory=name, exit_code=exit_code)


def read_logs(result):
    return [Path(trial.dir, "output.log").read_text() for trial in result.trials]


def assert_forked_equals_cold(project, source, **options):
    """Assert that each trial's output and error are the same whether it is forked or not. Return the forked outputs."""
    forked = run_script(project, source, name="forked", **options)
    cold = run_script(project, source, name="cold", fresh_process=True, **options)
    assert read_logs(forked) == read_logs(cold)
    assert [trial.error for trial in forked.trials] == [trial.error for trial in cold.trials]
    return read_logs(forked)
