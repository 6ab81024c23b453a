"""The local backend: cancellation, timeouts, output limits and worker environments."""

import contextlib
import signal
import time
from pathlib import Path

import psutil
import pytest

import hpo_cli
from helpers.commands import COMMAND_TRIAL
from helpers.hardware import hide_gpus
from helpers.inspection import get_statuses, get_values
from helpers.project import QUADRATIC_SOURCE, SEARCH_MANIFEST, is_process_alive, wait_until
from helpers.sources import TRIAL_KINDS
from hpo_cli.backends import local, slots
from hpo_cli.backends.base import BackendConfig
from hpo_cli.backends.slots import SlotAllocation
from hpo_cli.manifest.loading import load_manifest_file
from hpo_cli.running.jobs import build_spec
from hpo_cli.worker.job import Job, JobOutcome


def test_cancel_ends_only_named_job(project):
    source = """
        import os, time
        def objective(params):
            print(os.getpid(), file=open("pids", "a"), flush=True)
            while not os.path.exists("gate"): time.sleep(0.01)
            return 7
    """
    project.write_experiment(source)
    loaded = load_manifest_file(project.path / "hpo.yaml")
    run_directory = project.path / "run"
    run_directory.mkdir()
    spec = build_spec(loaded.manifest, loaded.base_directory, str(run_directory), str(run_directory))
    config = BackendConfig(loaded.manifest.resources, SlotAllocation(2, 1))
    with contextlib.closing(local.LocalBackend(config)) as backend:
        for trial_id in (0, 1):
            backend.submit(Job(trial_id, spec, {}, 0, f"{run_directory}/{trial_id}"))
            pids = project.wait_for_pids(trial_id + 1)
        backend.cancel(0)
        assert [is_process_alive(pid) for pid in pids] == [False, True]
        assert backend.has_free_slot()

        project.write_file("gate", "")
        (outcome,) = wait_until(lambda: [message for message in backend.poll(0.1) if isinstance(message, JobOutcome)])
        assert outcome.trial_id == 1
        assert outcome.status == "completed"


@pytest.mark.extended
def test_timeout_kills_unresponsive_trial(project):
    source = """
        import re, signal
        def objective(params):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            re.match("(a*)*b", "a" * 99)  # Backtracks while it holds the GIL.
    """
    trial = SEARCH_MANIFEST["trial"] | {"timeout": "1s"}
    result = project.run_experiment(source, trial=trial, training={"max_trials": 1}, exit_code=1)
    assert result.trials[0].error == "timeout: still running after 1 s"


@pytest.mark.slow
def test_timeout_excludes_import_time(project):
    source = "import time\ntime.sleep(5)" + QUADRATIC_SOURCE
    result = project.run_experiment(source, trial=SEARCH_MANIFEST["trial"] | {"timeout": 4})
    assert set(get_statuses(result)) == {"completed"}


@pytest.mark.slow
def test_timeout_excludes_wait_for_suspended_runner(project):
    source = """
        import os, time
        def objective(params):
            open(".started", "w")
            while not os.path.exists(".gate"): time.sleep(0.01)
            yield from (3, 2, 1)
    """
    trial = SEARCH_MANIFEST["trial"] | {"timeout": 3}
    project.write_experiment(source, trial=trial, early_stopping={"min_steps": 1}, training={"max_trials": 1})
    runner = project.start_cli()
    wait_until((project.path / ".started").exists)
    runner.send_signal(signal.SIGSTOP)
    project.write_file(".gate", "")
    time.sleep(4)
    runner.send_signal(signal.SIGCONT)
    assert runner.wait(30) == 0
    assert project.load_result().trials[0].seconds < 3


@pytest.mark.parametrize("trial_section", TRIAL_KINDS)
@pytest.mark.slow
def test_large_output_uses_bounded_memory(project, trial_section):
    source = """
        import os, sys
        def objective(params):
            for _ in range(300):
                sys.stdout.write("x" * 1_000_000)
            print("\\nloss=1")
            return 1
        if __name__ == "__main__":
            objective({})
    """
    project.write_experiment(source, trial=trial_section, training={"max_trials": 1})
    runner = project.start_cli()
    peak_rss_bytes = 0
    while runner.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            runner_process = psutil.Process(runner.pid)
            for process in (runner_process, *runner_process.children()):
                peak_rss_bytes = max(peak_rss_bytes, process.memory_info().rss)
    log_path = project.path / "run/trials/0/output.log"
    assert project.load_result().best.value == 1
    assert log_path.stat().st_size > 300e6
    assert 0 < peak_rss_bytes < 150e6
    log_path.unlink()


def test_log_size_limit_fails_trial(project, monkeypatch):
    monkeypatch.setattr(local, "MAX_LOG_BYTES", 5 << 20)
    source = "def objective(params):\n    while params['x']: print('x' * 999)\n    return 0"
    project.write_experiment(source, search_space={"x": {"values": [0, 1]}}, engine="grid")
    trial = hpo_cli.run(project.path / "hpo.yaml", project.path / "run").trials[1]
    assert trial.error.startswith("printed over")
    assert Path(trial.dir, "output.log").stat().st_size <= 1 << 20


@pytest.mark.parametrize("defined_in", ["shell", "manifest", "script"])
def test_omp_num_threads_limits_blas(project, monkeypatch, defined_in):
    hide_gpus(monkeypatch, project.path)
    if slots.count_usable_cores() < 2:
        pytest.skip("needs two cores")
    source = "import numpy, threadpoolctl\nprint('loss =', threadpoolctl.threadpool_info()[0]['num_threads'])"
    environment = {}
    if defined_in == "shell":
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
    elif defined_in == "manifest":
        environment["OMP_NUM_THREADS"] = 1
    else:
        source = "import os\nos.environ['OMP_NUM_THREADS'] = '1'\n" + source
    result = project.run_experiment(source, trial=COMMAND_TRIAL | {"env": environment}, training={"max_trials": 1})
    assert result.best.value == 1


@pytest.mark.extended
def test_worker_environment_is_set_before_import(project, monkeypatch):
    hide_gpus(monkeypatch, project.path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    source = """
        import os
        METRICS = {"loss": int(os.environ["CUDA_VISIBLE_DEVICES"]), "threads": int(os.environ["OMP_NUM_THREADS"])}
        def objective(params): return METRICS
    """
    result = project.run_experiment(source, resources={"gpus_per_trial": 0.5, "cpus_per_trial": 1, "workers": 4})
    assert sorted(get_values(result)[:4]) == [3, 3, 5, 5]
    assert {trial.metrics["threads"] for trial in result.trials} == {1}
