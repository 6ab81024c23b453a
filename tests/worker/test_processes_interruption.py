"""A trial that hpo stops ends as it would on Ctrl-C."""

import signal
from pathlib import Path

import pytest

from helpers.project import SEARCH_MANIFEST, wait_until

TRAINING_SOURCE = """
import atexit, os, pathlib, sys, time

def train(x, pause):
    directory = pathlib.Path(os.environ["HPO_TRIAL_DIR"])
    atexit.register((directory / "atexit").touch)
    try:
        for _ in range(9):
            yield x
            (directory / "started").touch()
            time.sleep(pause)
    finally:
        print("x" * 200_000)  # More than a pipe holds.
        (directory / "finally").touch()

def objective(params):
    return train(params["x"], params["pause"])

if __name__ == "__main__":
    steps = train(*map(float, sys.argv[1:]))
    try:
        for loss in steps:
            print("loss", loss)
    finally:
        steps.close()
"""
TRIALS = {
    "forked": {"command": "python train.py {x} {pause}"},
    "cold": {"command": "python train.py {x} {pause}", "fresh_process": True},
    "function": SEARCH_MANIFEST["trial"],
}


def list_cleanups(trial):
    return [name for name in ("finally", "atexit") if Path(trial.dir, name).exists()]


@pytest.mark.parametrize("trial", TRIALS.values(), ids=TRIALS)
def test_pruned_trial_cleans_up(project, trial):
    trial = trial | {"args": {"pause": 0.03}}
    result = project.run_experiment(
        TRAINING_SOURCE,
        trial=trial,
        early_stopping={"min_steps": 1},
        engine="grid",
        search_space={"x": {"values": [0, 1, 2, 3, 4]}},
    )
    pruned_trials = [trial for trial in result.trials if trial.status == "stopped"]
    assert {tuple(list_cleanups(trial)) for trial in pruned_trials} == {("finally", "atexit")}


@pytest.mark.parametrize("trial", TRIALS.values(), ids=TRIALS)
@pytest.mark.extended
def test_cancelled_trial_cleans_up_although_hpo_ignores_sigint(project, trial):
    project.write_experiment(TRAINING_SOURCE, trial=trial | {"args": {"pause": 600}}, training={"max_trials": 1})
    runner = project.start_cli(preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN))
    wait_until((project.path / "run/trials/0/started").exists)
    project.run_cli("stop", "run", "--trial", 0)
    runner.wait(30)
    assert list_cleanups(project.load_result().trials[0]) == ["finally", "atexit"]
