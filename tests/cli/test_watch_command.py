"""`hpo watch`, and the intermediate values that other commands show during a run."""

import json
import os
import pty
import signal

import pytest

from helpers.blocked_run import finish_blocked_run, kill_runner, start_blocked_run
from helpers.project import SEARCH_MANIFEST, wait_until


@pytest.mark.slow
def test_intermediate_value_appears_in_reports(project):
    start_blocked_run(project, "1")
    assert json.loads(project.run_cli("report", "run", "--json").stdout)["trials"][1]["value"] == 7.25
    assert "\n1,unfinished,7.25," in project.run_cli("report", "run", "--csv").stdout
    assert project.run_cli("best", "run", "--trial", 1, "--format", "value").stdout == "7.25\n"
    assert json.loads(project.run_cli("best", "run").stdout) == project.load_result().trials[0].params


@pytest.mark.slow
def test_last_report_of_burst_is_flushed(project):
    start_blocked_run(project, "0", trial=SEARCH_MANIFEST["trial"] | {"args": {"losses": [9, 8, 7]}})
    wait_until(lambda: project.load_result().trials[0].value == 7)


@pytest.mark.slow
def test_interrupting_watch_does_not_affect_run(project):
    runner = start_blocked_run(project, "1")
    interrupted_watcher = project.start_cli("watch", "run")
    remaining_watcher = project.start_cli("watch", "run")
    for process in (runner, interrupted_watcher, remaining_watcher):
        assert any("running trial 1: 7.25 at step 1" in line for line in process.stderr)
    interrupted_watcher.send_signal(signal.SIGINT)
    assert "still running" in interrupted_watcher.communicate(timeout=60)[0]
    assert runner.poll() is None

    finish_blocked_run(project, runner)
    summary, progress = remaining_watcher.communicate(timeout=60)
    assert "[6/6 trials" in progress
    assert "Winner: trial" in summary
    assert remaining_watcher.returncode == 0
    assert project.run_cli("watch", "run").stdout == summary


@pytest.mark.slow
def test_live_display_exits_when_runner_dies(project):
    runner = start_blocked_run(project, "1")
    master_fd, slave_fd = pty.openpty()
    watcher = project.start_cli("watch", "run", stderr=slave_fd, env=os.environ | {"TERM": "xterm"})
    os.close(slave_fd)
    screen = b""
    while b"7.25" not in screen:
        screen += os.read(master_fd, 4096)
    assert b"Best so far" in screen
    assert b"parameters" in screen

    kill_runner(runner)
    assert "Continue with: hpo run run" in watcher.communicate(timeout=60)[0]
    os.close(master_fd)
    assert "interrupted" in project.run_cli("watch", "run").stdout
