"""Creating and locking a run directory, without touching the user's files."""

import json

import pytest

from helpers.commands import TRIAL_DIR_COMMAND_TRIAL
from helpers.project import QUADRATIC_SOURCE
from helpers.sources import GATED_SOURCE


@pytest.mark.extended
def test_lock_excludes_runners_but_not_readers(project):
    project.write_experiment(GATED_SOURCE)
    runner = project.start_cli()
    project.wait_for_results(3)
    assert json.loads(project.run_cli("report", "run", "--json").stdout)["status"] == "running"
    assert "provisional" in project.run_cli("report", "run").stdout
    assert "already running" in project.run_cli("run", "run", exit_code=2).stderr
    project.write_file("gate", "")
    assert runner.wait(30) == 0
    assert len(project.load_result().trials) == 6


@pytest.mark.parametrize("file_name", ["thesis.tex", "journal.jsonl"])
def test_unrelated_directory_is_never_modified(project, file_name):
    project.write_experiment(QUADRATIC_SOURCE)
    user_file = project.write_file(f"documents/{file_name}", "user data")
    assert "is not a run" in project.run_cli("run", "hpo.yaml", "--run-dir", "documents", exit_code=2).stderr
    for command in ("run", "report", "replay"):
        assert "is not a run" in project.run_cli(command, "documents", exit_code=2).stderr
    assert list(user_file.parent.iterdir()) == [user_file]
    assert user_file.read_text() == "user data"


@pytest.mark.extended
def test_default_directories_are_sanitized_and_numbered(project):
    project.write_experiment(QUADRATIC_SOURCE, name="../my run")
    for _ in range(2):
        project.run_cli("run", "hpo.yaml", "--quiet")
    assert sorted(path.name for path in project.path.glob("runs/*")) == ["my-run-1", "my-run-2"]


@pytest.mark.extended
def test_previous_attempts_are_archived_not_deleted(project):
    source = """
        import os, sys
        trial_directory = sys.argv[2]
        os.mkdir(trial_directory + "/checkpoint")
        open(trial_directory + "/checkpoint/model.pt", "w").write("weights")
        print("loss=1")
        sys.exit(trial_directory.endswith("/0"))
    """
    user_file = project.write_file("external/data", "user data")
    project.run_experiment(source, trial=TRIAL_DIR_COMMAND_TRIAL | {"retries": 1}, training={"max_trials": 2})
    (project.path / "run/trials/2").symlink_to(user_file.parent)
    project.run_cli("run", "run", "--set", "training.max_trials=3")
    assert len(list(project.path.glob("run/*/0*/checkpoint/model.pt"))) == 2
    assert user_file.read_text() == "user data"
