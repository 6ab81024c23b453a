"""A trial's descendant processes end with it."""

import fcntl
import os
import subprocess
import sys

import psutil
import pytest

from helpers.commands import COMMAND_TRIAL
from helpers.project import REPOSITORY_ROOT, SEARCH_MANIFEST, is_process_alive, replace_text, wait_until
from helpers.sources import SPAWNING_SOURCE
from hpo_cli.worker.processes import terminate_workers


@pytest.mark.parametrize(
    ("trial_options", "exit_code"),
    [({"args": {"sleep_seconds": 0}}, 0), ({"timeout": 4}, 1)],
    ids=["return", "timeout"],
)
@pytest.mark.extended
def test_descendants_terminate_with_trial(project, monkeypatch, trial_options, exit_code):
    precondition = "    assert not any(is_process_alive(int(pid)) for pid in open('pids').read().split())\n"
    source = "from helpers.project import is_process_alive\n"
    source += replace_text(SPAWNING_SOURCE, "    child", precondition + "    child")
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_ROOT / "tests"), prepend=os.pathsep)
    # File tracking would hide an earlier trial's lines, except in a library's directory.
    (project.path / "pids").symlink_to(project.write_file("site-packages/pids", ""))
    trial = SEARCH_MANIFEST["trial"] | trial_options
    project.run_experiment(source, trial=trial, training={"max_trials": 2}, exit_code=exit_code)
    assert not any(map(is_process_alive, project.wait_for_pids(6)))


@pytest.mark.parametrize("backend", ["local", "inline"])
@pytest.mark.extended
def test_cancellation_does_not_wait_for_open_file(project, backend):
    source = """
        import os, signal, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        model_file = open(os.environ["HPO_TRIAL_DIR"] + "/model", "wb", 0)
        print(os.getpid(), file=open("pids", "a"), flush=True)
        while model_file.write(b"x"): time.sleep(0.05)
    """
    project.write_experiment(source, trial=COMMAND_TRIAL, resources={"backend": backend}, training={"max_trials": 1})
    runner = project.start_cli()
    (pid,) = project.wait_for_pids(1)
    project.run_cli("stop", "run", "--trial", 0)
    runner.wait(30)
    assert not is_process_alive(pid)
    assert project.load_result().trials[0].status == "stopped"


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's thread model")
def test_termination_waits_for_last_thread(tmp_path):
    source = """
import ctypes, fcntl, threading, time
file = open("lock", "w"); fcntl.flock(file, fcntl.LOCK_EX)
threading.Thread(target=time.sleep, args=[20]).start()
ctypes.CDLL(None).pthread_exit(None)
"""
    with subprocess.Popen([sys.executable, "-c", source], cwd=tmp_path, start_new_session=True) as process:
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_ZOMBIE)
        terminate_workers([], [process.pid])
        with open(tmp_path / "lock") as file:
            assert fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB) is None
