"""Stopping a run with a signal."""

import signal

import psutil
import pytest

from helpers.inspection import get_statuses
from helpers.project import is_process_alive
from helpers.sources import SPAWNING_SOURCE


@pytest.mark.parametrize(
    ("signal_number", "backend"), [(signal.SIGINT, "local"), (signal.SIGTERM, "local"), (signal.SIGINT, "inline")]
)
@pytest.mark.extended
def test_signal_interrupts_run_cleanly(project, signal_number, backend):
    source = """
        import os, time
        def objective(params):
            print(os.getpid(), file=open("pids", "a"))
            time.sleep(600)
    """
    project.write_experiment(source, resources={"backend": backend})
    runner = project.start_cli()
    pids = project.wait_for_pids(1)
    runner.send_signal(signal_number)
    _, error = runner.communicate(timeout=30)
    assert runner.returncode == 128 + signal_number
    assert "Continue with: hpo run run" in error
    assert "Traceback" not in error
    assert not any(map(is_process_alive, pids))
    result = project.load_result()
    assert result.status == "interrupted"
    assert set(get_statuses(result)) == {"unfinished"}


@pytest.mark.extended
def test_signaling_worker_and_runner_fails_no_trial(project):
    """A batch scheduler sends SIGTERM to every process of a job."""
    project.write_experiment(SPAWNING_SOURCE)
    runner = project.start_cli()
    worker = psutil.Process(project.wait_for_pids(3)[0])
    worker.terminate()
    runner.terminate()
    assert runner.wait(30) == 128 + signal.SIGTERM
    assert get_statuses(project.load_result()) == ["unfinished"]
