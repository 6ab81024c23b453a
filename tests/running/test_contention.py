"""Failures that concurrent trials cause are checked in isolation, and do not count against the parameters."""

import pytest

from helpers.commands import tune_command
from helpers.inspection import get_statuses
from helpers.tracking import count_events
from hpo_cli.core.events import TrialEnded
from hpo_cli.core.trial import Trial, TrialState
from hpo_cli.running.contention import ContentionMonitor

TWO_WORKERS = {"workers": 2}
# Trial 0 holds the lock until trial 1 has failed to take it.
LOCKING_SOURCE = """
import os, sys, time
def wait_for_path(path):
    while not os.path.exists(path):
        time.sleep(0.01)
if os.environ["HPO_TRIAL"] == "1":
    wait_for_path("run/started")
try:
    os.mkdir("run/lock")
except FileExistsError:
    os.makedirs("run/refused", exist_ok=True)
    sys.exit("another instance is running")
if os.environ["HPO_TRIAL"] == "0":
    os.mkdir("run/started")
    wait_for_path("run/refused")
os.rmdir("run/lock")
print("loss=1")
"""


def test_failure_beside_another_trial_is_rerun_alone_and_reduces_concurrency(project):
    result = tune_command(project, LOCKING_SOURCE, "python train.py {args}", resources=TWO_WORKERS)
    assert get_statuses(result) == ["completed"] * 3
    assert count_events(project, "retry") == 1
    assert "concurrency is reduced to 1" in project.last_process.stdout + project.last_process.stderr


def test_each_trial_can_bind_its_own_master_port(project, monkeypatch):
    monkeypatch.setenv("MASTER_PORT", "29500")
    source = """
    import os, socket, time
    port = int(os.environ["MASTER_PORT"])
    with socket.socket() as server:
        server.bind(("127.0.0.1", port))
        os.makedirs(f"run/bound/{os.environ['HPO_TRIAL']}")
        while len(os.listdir("run/bound")) < 2:
            time.sleep(0.01)
    print(f"loss={port}")
    """
    options = {"resources": TWO_WORKERS, "training": {"max_trials": 2}, "trial": {"timeout": 30}}
    result = tune_command(project, source, "python train.py {args}", **options)
    assert len({trial.value for trial in result.trials} - {29500, None}) == 2


def record_attempt(monitor, trial, concurrency, error=None):
    """Run `trial` among `concurrency` trials, and return whether `monitor` asks for a rerun."""
    monitor.record_start(trial, {trial.id, *range(100, 99 + concurrency)})
    state = TrialState.FAILED if error else TrialState.COMPLETED
    return monitor.record_result(trial, TrialEnded(trial.id, 0, state, [0], {}, 0, 0, error=error), bool(error))


@pytest.fixture
def trials():
    return [Trial(number, {}, 0, id=number) for number in range(3)]


def test_checked_trial_runs_in_isolation(trials):
    monitor = ContentionMonitor(is_single_host=True)
    record_attempt(monitor, trials[1], 4, "error")
    assert monitor.get_startable_trials(trials, {100}) is None
    assert monitor.get_startable_trials(trials, set()) == [trials[1]]
    assert monitor.get_startable_trials([trials[0]], {1}) is None


@pytest.mark.parametrize(("error", "is_checked_again"), [("ValueError: lr={}", False), ("MemoryError: {} GB", True)])
def test_kind_that_fails_alone_is_checked_again_only_if_it_names_a_resource(trials, error, is_checked_again):
    monitor = ContentionMonitor(is_single_host=True)
    assert record_attempt(monitor, trials[0], 4, error.format(1))
    assert not record_attempt(monitor, trials[0], 1, error.format(1))
    assert record_attempt(monitor, trials[1], 4, error.format(2)) == is_checked_again


def test_limit_is_lifted_when_the_failure_recurs_alone(trials):
    monitor = ContentionMonitor(is_single_host=True)
    record_attempt(monitor, trials[0], 2, "intermittent")
    record_attempt(monitor, trials[0], 1)
    assert monitor.get_startable_trials(trials, {100}) is None
    record_attempt(monitor, trials[1], 1, "intermittent")
    assert monitor.get_startable_trials(trials, {100}) == trials


def test_cluster_checks_only_resource_errors(trials):
    monitor = ContentionMonitor(is_single_host=False)
    assert not record_attempt(monitor, trials[0], 4, "ValueError")
    assert record_attempt(monitor, trials[1], 4, "OSError: Address already in use")


def test_trial_that_ray_ended_for_memory_is_checked(trials):
    error = "out of memory: Ray ended it, as its node's memory was nearly full"
    assert record_attempt(ContentionMonitor(is_single_host=False), trials[0], 4, error)
