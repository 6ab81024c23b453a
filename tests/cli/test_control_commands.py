"""`hpo stop` and `hpo add`, against live, killed and finished runs."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest

from helpers.blocked_run import finish_blocked_run, kill_runner, start_blocked_run
from helpers.inspection import get_statuses, get_values, read_journal, read_run
from helpers.project import (
    PBT_MANIFEST,
    QUADRATIC_SOURCE,
    SEARCH_MANIFEST,
    TRAINER_SOURCE,
    UNIT_RANGE,
    get_decisions,
    is_process_alive,
    replace_text,
    wait_until,
)
from hpo_cli import UsageError
from hpo_cli.cli.control_commands import execute_add
from hpo_cli.core.events import ControlRequest
from hpo_cli.engines.observations import ObservationCache
from hpo_cli.store.request_queue import RequestQueue, generate_request_name
from hpo_cli.store.run_dir import RunDirectory


def read_recorded_requests(project):
    return list(read_run(project).history.requests.values())


def list_request_files(project):
    return sorted(project.path.glob("run/requests/*"))


@pytest.mark.extended
def test_stopped_run_continues_identically(project):
    runner = start_blocked_run(project, "2")
    hpo_on_other_node = "import socket; socket.gethostname = lambda: 'another-node'; import hpo_cli.__main__"
    output = subprocess.check_output(
        [sys.executable, "-c", hpo_on_other_node, "stop", "run"], cwd=project.path, text=True
    )
    assert "Continue with: hpo run run" in output
    runner_output, _ = runner.communicate(timeout=60)
    assert "stopped by hpo stop" in runner_output
    assert runner.returncode == 0
    assert project.load_result().status == "interrupted"
    assert not is_process_alive(project.wait_for_pids(1)[0])
    assert [request.action for request in read_recorded_requests(project)] == ["stop"]

    continued = finish_blocked_run(project)
    project.run_cli("run", "work/hpo.yaml", "--run-dir", "uninterrupted")
    assert get_decisions(continued) == get_decisions(project.load_result("uninterrupted"))
    assert "has finished" in project.run_cli("stop", "run").stdout


@pytest.mark.slow
def test_stop_request_does_not_affect_later_runner(project):
    runner = start_blocked_run(project, "1")
    runner.send_signal(signal.SIGSTOP)
    stop_process = project.start_cli("stop", "run")
    wait_until(lambda: list(project.path.glob("run/requests/*.json")))
    kill_runner(runner)
    assert stop_process.wait(60) == 0
    assert "has stopped" in project.run_cli("stop", "run").stdout
    assert finish_blocked_run(project).status == "finished"
    assert not list_request_files(project)


@pytest.mark.slow
def test_cancelled_trial_is_final_and_unobserved(project):
    runner = start_blocked_run(project, "1 3", engine="tpe", trial=SEARCH_MANIFEST["trial"] | {"retries": 2})
    assert "Trial 1 is stopped" in project.run_cli("stop", "run", "--trial", 1).stdout
    cancelled_pid, _ = project.wait_for_pids(2)
    assert not is_process_alive(cancelled_pid)
    assert "already stopped" in project.run_cli("stop", "run", "--trial", 1, exit_code=2).stderr
    assert "no trial 9" in project.run_cli("stop", "run", "--trial", 9, exit_code=2).stderr

    kill_runner(runner)
    assert "when the run is continued" in project.run_cli("stop", "run", "--trial", 3).stdout
    project.run_cli("run", "run", "--rerun-failed")
    result = project.load_result()
    assert get_statuses(result) == ["completed", "stopped", "completed", "stopped", "completed", "completed"]
    assert result.trials[1].value == 7.25
    assert len(project.wait_for_pids(2)) == 2

    run = read_run(project)
    losses = ObservationCache(run.manifest, run.history).get_table_before(6).losses
    assert np.flatnonzero(~np.isfinite(losses)).tolist() == [1, 3]
    assert np.isnan(losses[[1, 3]]).all()
    assert "already completed" in project.run_cli("stop", "run", "--trial", 0, exit_code=2).stderr
    project.run_cli("report", "run")


@pytest.mark.slow
def test_inline_trial_cannot_suppress_cancellation(project):
    source = """
        import time

        def objective(params):
            try:
                print(0, file=open("pids", "a"), flush=True)
                time.sleep(600)
            except KeyboardInterrupt:
                return 0
    """
    project.write_experiment(source, resources={"backend": "inline"})
    runner = project.start_cli()
    project.wait_for_pids(1)
    project.run_cli("stop", "run", "--trial", 0)
    project.wait_for_pids(2)
    project.run_cli("stop", "run")
    assert runner.wait(60) == 0
    assert get_statuses(project.load_result()) == ["stopped", "unfinished"]


@pytest.mark.slow
def test_cancellation_skips_remaining_repeats(project):
    trial = SEARCH_MANIFEST["trial"] | {"repeats": 3}
    runner = start_blocked_run(project, "0-1", trial=trial, training={"max_trials": 2})
    project.run_cli("stop", "run", "--trial", 0)
    result = finish_blocked_run(project, runner)
    assert get_statuses(result) == ["stopped", "completed"]
    assert result.best.trial == 1
    assert not (project.path / "run/trials/0-2").exists()


@pytest.mark.slow
def test_concurrently_added_configs_run_next(project):
    first_trials = [{"x": 0.1}, {"x": 0.2}, {"x": 0.9}]
    runner = start_blocked_run(project, "1", first_trials=first_trials, search_space={"x": UNIT_RANGE, "y": UNIT_RANGE})
    add_processes = [project.start_cli("add", "run", "x=0.31", "y=1"), project.start_cli("add", "run", "y=0.25")]
    outputs = sorted(process.communicate(timeout=60)[0] for process in add_processes)
    assert outputs[0].startswith("Trial 2 is next")
    assert outputs[1].startswith("Trial 3 is next")
    assert "choose from 0.0 to 1.0" in project.run_cli("add", "run", "y=2", exit_code=2).stderr
    assert "is in progress" in project.run_cli("add", "run", "y=1.0", "x=0.31", exit_code=2).stderr

    kill_runner(runner)
    result = finish_blocked_run(project)
    added_configs = [trial.params for trial in result.trials if trial.origin == "added"]
    assert sorted(added_configs, key=lambda params: params["x"]) == [{"x": 0.1, "y": 0.25}, {"x": 0.31, "y": 1.0}]
    assert get_statuses(result) == ["completed"] * 6
    assert result.trials[4].params["x"] == 0.9


@pytest.mark.slow
def test_killed_run_supports_best_and_replay(project):
    kill_runner(start_blocked_run(project, "1"))
    process = project.run_cli("best", "run")
    assert json.loads(process.stdout) == project.load_result().trials[0].params
    assert "has not finished" in process.stderr
    assert "the same as the recorded" in project.run_cli("replay", "run").stdout


@pytest.mark.slow
def test_config_added_to_killed_run_runs_once(project):
    kill_runner(start_blocked_run(project, "1"))
    for _ in range(2):
        assert "when the run is continued" in project.run_cli("add", "run", "x=0.3").stdout
    request_path, _ = list_request_files(project)
    request_text = request_path.read_text()
    assert finish_blocked_run(project).best.trial == 2
    assert [bool(request.rejection_reason) for request in read_recorded_requests(project)] == [False, True]

    request_path.write_text(request_text)  # Simulates a kill between recording a request and deleting its file.
    assert [trial.origin for trial in finish_blocked_run(project).trials].count("added") == 1
    assert len(read_recorded_requests(project)) == 2


@pytest.mark.parametrize(
    "sections",
    [
        {"reproducible": True},
        {"training": {"max_trials": 3}, "objective": SEARCH_MANIFEST["objective"] | {"target": 1}},
        {"training": {"max_time": 1}, "trial": SEARCH_MANIFEST["trial"] | {"args": {"sleep_seconds": 0.2}}},
    ],
    ids=["trials", "target", "time"],
)
@pytest.mark.extended
def test_added_config_runs_beyond_budget(project, sections):
    delay = "    time.sleep(params.get('sleep_seconds', 0))\n"
    source = "import time\n" + replace_text(QUADRATIC_SOURCE, "    return", delay + "    return")
    trial_count = len(project.run_experiment(source, **sections).trials)
    project.run_cli("add", "run", "x=0.3")
    project.run_cli("run", "run")
    result = project.load_result()
    assert len(result.trials) == trial_count + 1
    assert result.best.trial == trial_count
    assert result.best.value == 0


def test_invalid_config_is_rejected_with_reason(project):
    project.run_experiment(
        QUADRATIC_SOURCE,
        search_space={"x": UNIT_RANGE, "kind": {"values": ["on", "b"]}, "z": UNIT_RANGE | {"when": {"kind": "b"}}},
        constraints=["x < 0.8"],
        first_trials=[{"x": 0.5, "kind": "on"}],
        training={"max_trials": 1},
    )
    message_by_assignments = {
        "x=2": "choose from 0.0 to 1.0",
        "x=0.9": "it violates `x < 0.8`",
        "kinf=b": "did you mean `kind`",
        "kind=on z=0.5": "made inactive by kind",
        "kind=on x=0.5": "trial 0 had this configuration, and scored 0.04",
        "x": "name=value",
    }
    for assignments, message in message_by_assignments.items():
        with pytest.raises(UsageError, match=message):
            execute_add(project.path / "run", assignments.split())
    assert not list_request_files(project)


@pytest.mark.slow
def test_adding_failed_config_replaces_its_trial(project):
    source = """
        import os
        def objective(params):
            assert params["x"] > 1 or os.path.exists("fixed")
            return params["x"]
    """
    project.run_experiment(source, engine="grid", search_space={"x": {"values": [1, 2]}})
    project.write_file("fixed", "")
    project.run_cli("add", "run", "x=1")
    project.run_cli("run", "run")
    assert get_values(project.load_result()) == [1, 2]


@pytest.mark.slow
def test_only_trusted_runner_validates_and_applies_requests(project, monkeypatch):
    project.run_experiment(QUADRATIC_SOURCE)
    invalid_request = ControlRequest(generate_request_name(), "add", params={"x": "text"})
    RequestQueue(RunDirectory(project.path / "run")).send_request(invalid_request)
    project.write_file(f"run/requests/{generate_request_name()}.json", "{")
    unrelated_file = project.write_file("run/requests/notes.json", "{}")
    monkeypatch.setenv("XDG_STATE_HOME", str(project.path / ".another-user"))
    journal_before = read_journal(project)
    for arguments in (["add", "run", "x=0.3"], ["stop", "run"], ["watch", "run"], ["best", "run"]):
        project.run_cli(*arguments)
    assert "--yes" in project.run_cli("run", "run", exit_code=2).stderr
    assert read_journal(project) == journal_before

    output = project.run_cli("run", "run", "--yes").stdout
    assert "is not a value of x" in output
    assert "cannot be read" in output
    assert unrelated_file.exists()
    assert [trial.params for trial in project.load_result().trials[6:]] == [{"x": 0.3}]


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.slow
def test_pbt_applies_add_and_cancel_through_clones(project, asynchronous):
    blocking_statement = "        while os.environ['HPO_TRIAL_DIR'].endswith('trials/1'): time.sleep(0.02)\n"
    training_loop = "        for _ in range(steps):"
    project.write_experiment(
        replace_text(TRAINER_SOURCE, training_loop, blocking_statement + training_loop),
        PBT_MANIFEST,
        search_space=PBT_MANIFEST["search_space"] | {"width": {"values": [1, 2], "mutable": False}},
        selection_strategy={"strategy": "truncation", "asynchronous": asynchronous},
    )
    runner = project.start_cli()
    wait_until((project.path / "run/trials/1").exists)
    assert "mutable: false" in project.run_cli("add", "run", "width=2", exit_code=2).stderr
    assert "clone takes lr=0.125" in project.run_cli("add", "run", "lr=0.125").stdout
    project.run_cli("stop", "run", "--trial", 1)
    assert runner.wait(60) == 0

    trials = project.load_result().trials
    first_clone = next(trial for trial in trials if trial.origin == "clone")
    assert first_clone.params["lr"] == 0.125
    assert trials[1].status == "stopped"
    cancelled_member_trials = [trial for trial in trials if trial.member == 1]
    assert cancelled_member_trials[1].origin == "clone"
