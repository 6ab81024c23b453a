"""Locating a run's project after either has been moved or copied."""

import shutil

import pytest

from helpers.inspection import get_statuses
from helpers.project import QUADRATIC_SOURCE, SEARCH_MANIFEST


@pytest.fixture
def project_directory(project):
    """A project in the subdirectory `original`."""
    project.write_file("original/train.py", QUADRATIC_SOURCE)
    project.write_file("original/hpo.yaml", SEARCH_MANIFEST)
    return project.path / "original"


@pytest.mark.extended
def test_moved_run_continues(project, project_directory):
    project.run_cli("run", "hpo.yaml", cwd=project_directory)
    project_directory.rename(project.path / "moved")
    project.run_cli("run", "moved/runs/hpo-1", "--set", "training.max_trials=7")
    (project.path / "moved/runs/hpo-1").rename(project.path / "déjà vu")
    project.run_cli("run", "déjà vu", "--set", "training.max_trials=8")
    result = project.load_result("déjà vu")
    assert get_statuses(result) == ["completed"] * 8
    assert result.trials[0].dir == f"{project.path}/déjà vu/trials/0"


@pytest.mark.extended
def test_copied_project_runs_copied_code(project, project_directory):
    project.run_cli("run", "hpo.yaml", cwd=project_directory)
    shutil.copytree(project_directory, project.path / "copy")
    project.write_file("copy/train.py", "def objective(params): return 100")
    process = project.run_cli("run", "copy/runs/hpo-1", "--set", "training.max_trials=7")
    assert "train.py has changed" in process.stderr
    assert project.load_result("copy/runs/hpo-1").trials[-1].value == 100


@pytest.mark.extended
def test_missing_project_error_suggests_new_path(project, project_directory):
    project.run_cli("run", "original/hpo.yaml", "--run-dir", "run")
    project_directory.rename(project.path / "moved")
    for command in ("run", "replay"):
        assert "hpo run NEW_DIRECTORY/hpo.yaml --run-dir run" in project.run_cli(command, "run", exit_code=2).stderr
    project.run_cli("run", "moved/hpo.yaml", "--run-dir", "run")
    assert "the same as the recorded" in project.run_cli("replay", "run").stdout
