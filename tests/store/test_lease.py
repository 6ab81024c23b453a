"""The lease that admits one runner on a shared file system whose locks do not reach other nodes."""

import contextlib
import fcntl
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import hpo_cli
from helpers.inspection import get_statuses, read_journal
from hpo_cli import UsageError
from hpo_cli.store import lease
from hpo_cli.store.run_dir import RunDirectory

BLOCKING_SOURCE = """
import os, time
def objective(params):
    print(os.getpid(), file=open("pids", "a"), flush=True)
    while not os.path.exists("gate"): time.sleep(0.01)
    return params["x"]
"""


@pytest.fixture
def other_node(monkeypatch):
    """Give the test process another host name, and locks that always succeed."""
    monkeypatch.setattr(fcntl, "flock", lambda descriptor, operation: None)
    monkeypatch.setattr("socket.gethostname", lambda: "another-node")


@pytest.fixture
def runner(project):
    """A live runner whose first trial blocks until the file `gate` exists."""
    project.write_experiment(BLOCKING_SOURCE)
    process = project.start_cli()
    project.wait_for_pids(1)
    return process


@pytest.mark.extended
def test_lease_refuses_second_runner(project, runner, other_node):
    with pytest.raises(UsageError, match="already running"):
        hpo_cli.run(project.path / "hpo.yaml", project.path / "run")
    project.write_file("gate", "")
    assert runner.wait(30) == 0
    assert len(project.load_result().trials) == 6
    assert not (project.path / "run/hpo-run.lease").exists()


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "paused"])
@pytest.mark.slow
def test_takeover_fences_previous_runner(project, runner, other_node, monkeypatch, signal_number):
    monkeypatch.setattr(lease, "_LEASE_TIMEOUT_SECONDS", 2.5)
    runner.send_signal(signal_number)
    with contextlib.closing(RunDirectory(project.path / "run").acquire_journal()):
        journal_before = read_journal(project)
        project.write_file("gate", "")
        runner.send_signal(signal.SIGCONT)
        _, error = runner.communicate(timeout=30)
        if signal_number == signal.SIGSTOP:
            assert "another hpo took it while this one was paused" in error
        assert read_journal(project) == journal_before
    project.run_cli("run", "run")
    assert get_statuses(project.load_result()) == ["completed"] * 6


@pytest.mark.parametrize("previous_holder", [None, {"host": "gone", "pid": 1}], ids=["new", "expired"])
@pytest.mark.extended
def test_concurrent_acquisition_admits_one_runner(project, other_node, monkeypatch, previous_holder):
    monkeypatch.setattr(lease, "_LEASE_TIMEOUT_SECONDS", 1.5)
    if previous_holder:
        project.write_file("run/hpo-run.lease", json.dumps({"runner": previous_holder}) + "\n")

    def try_acquire_journal(_):
        try:
            return RunDirectory(project.path / "run").acquire_journal()
        except UsageError:
            return None

    with ThreadPoolExecutor(4) as executor:
        journals = [journal for journal in executor.map(try_acquire_journal, range(4)) if journal]
    assert len(journals) == 1
    journals[0].close()
