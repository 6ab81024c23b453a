"""Running a directory that another user created needs confirmation."""

import os
import pty
import shutil

import pytest

import hpo_cli
from helpers.project import QUADRATIC_SOURCE, REPOSITORY_ROOT
from hpo_cli import UsageError


@pytest.fixture
def untrusted_run(project, monkeypatch):
    """A run in `run` that was signed with another key than the current one."""
    project.run_experiment(QUADRATIC_SOURCE)
    monkeypatch.setenv("XDG_STATE_HOME", str(project.path / ".another-user"))


@pytest.mark.parametrize("command", ["run", "replay"])
def test_untrusted_run_is_refused_without_terminal(project, untrusted_run, command):
    error = project.run_cli(command, "run", exit_code=2).stderr
    assert "train.py:objective" in error
    assert "--yes" in error


def test_api_refuses_untrusted_run(project, untrusted_run):
    with pytest.raises(UsageError, match="trust=True"):
        hpo_cli.run(project.path / "run")


@pytest.mark.parametrize(("answer", "exit_code", "replay_count"), [(b"n\n", 2, 0), (b"y\n", 0, 1)])
@pytest.mark.extended
def test_untrusted_run_prompts_on_terminal(project, untrusted_run, answer, exit_code, replay_count):
    master_fd, slave_fd = pty.openpty()
    os.write(master_fd, answer)
    project.run_cli("replay", "run", exit_code=exit_code, stdin=slave_fd)
    os.close(master_fd)
    os.close(slave_fd)
    assert len(list(project.path.glob("run/replays/*"))) == replay_count


@pytest.mark.extended
def test_accepted_run_stays_trusted(project, untrusted_run):
    project.run_cli("run", "run", "--yes")
    project.run_cli("run", "run")


@pytest.mark.parametrize("format_name", ["format-1", "format-2"])
def test_run_from_another_host_is_refused(project, format_name):
    shutil.copytree(REPOSITORY_ROOT / "tests/saved_runs" / format_name, project.path, dirs_exist_ok=True)
    journal_path = project.path / "search/journal.jsonl"
    journal_before = journal_path.read_bytes()
    error = project.run_cli("run", "search", exit_code=2).stderr
    assert "train.py:objective" in error
    assert "--yes" in error
    assert journal_path.read_bytes() == journal_before


@pytest.fixture
def temporary_key_directory(project, monkeypatch):
    """Make the state directory unusable, and return the path of the directory that holds the key instead."""
    project.write_file(".not-a-directory", "")
    monkeypatch.setenv("XDG_STATE_HOME", str(project.path / ".not-a-directory"))
    (project.path / ".tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(project.path / ".tmp"))
    return project.path / f".tmp/hpo-key-{os.getuid()}"


@pytest.mark.extended
def test_own_run_is_trusted_without_state_directory(project, temporary_key_directory):
    project.run_experiment(QUADRATIC_SOURCE)
    project.run_cli("run", "run")
    assert (temporary_key_directory / "key").exists()


@pytest.mark.extended
def test_unsigned_run_is_refused_if_no_key_can_be_stored(project, temporary_key_directory):
    temporary_key_directory.mkdir()
    temporary_key_directory.chmod(0o777)
    project.run_experiment(QUADRATIC_SOURCE)
    assert "--yes" in project.run_cli("run", "run", exit_code=2).stderr
    project.run_cli("run", "run", "--yes")
