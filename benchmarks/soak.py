"""Kill the runner at random times, and check that each resumed run ends exactly as an uninterrupted one does.

python benchmarks/soak.py --kills 200
"""

import argparse
import itertools
import json
import math
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import hpo_cli

RUN_COMMAND = [sys.executable, "-m", "hpo_cli", "run", "--quiet", "hpo.yaml", "--run-dir"]
TRIAL_SOURCE = """
import json, random, time

def objective(params):
    assert params["x"] < 0.9
    for step in range(1, 10):
        time.sleep(0.004)
        yield (params["x"] - 0.3) ** 2 + (params["kind"] == "b") + random.random() / step

class Trainer:
    def __init__(self, params): self.w = 1.0
    def train(self, params, steps):
        time.sleep(0.02)
        self.w -= params["x"] * (self.w + random.gauss(0, 0.1))
        return self.w ** 2
    def save(self, directory): (directory / "w").write_text(json.dumps(self.w))
    def load(self, directory): self.w = json.loads((directory / "w").read_text())
    def test(self): return self.w
"""
BASE_MANIFEST = {
    "objective": {"goal": "minimize"},
    "search_space": {"x": {"min": 0.0, "max": 1.0}, "kind": {"values": ["a", "b"]}},
    "resources": {"workers": 2},
}
SEARCH_MANIFEST = BASE_MANIFEST | {
    "trial": {"function": "trials.py:objective"},
    "training": {"max_trials": 40},
    "early_stopping": "asha",
    "confirm": {"top": 2, "repeats": 2},
}
PBT_MANIFEST = BASE_MANIFEST | {
    "trial": {"trainer": "trials.py:Trainer"},
    "training": {"pop_size": 8, "max_steps": 8, "evo_steps": 1},
    "selection_strategy": {"strategy": "multi_frequency", "evolution_frequency_ratios": [1, 3]},
}
MANIFESTS = {
    "pbt": PBT_MANIFEST,
    "tpe": SEARCH_MANIFEST | {"engine": "tpe", "reproducible": True},
    "gp_bo": SEARCH_MANIFEST | {"engine": "gp_bo", "resources": {"workers": 1}},
}


def load_finished_trials(run_directory):
    """Return the comparable fields of each finished trial, keyed by trial number."""
    if not (run_directory / "hpo-run.json").exists():
        return {}
    return {
        trial.trial: (trial.params, trial.status, trial.value, trial.steps, trial.parent)
        for trial in hpo_cli.load(run_directory).trials
        if trial.status != "unfinished"
    }


def load_outcome(run_directory):
    """Return everything that must be equal in a killed run and an uninterrupted one."""
    result = hpo_cli.load(run_directory)
    best = result.best
    finished_trials = load_finished_trials(run_directory)
    return result.status, len(result.trials), finished_trials, best.trial, best.schedule, best.test, best.confirm


def find_live_processes(working_directory):
    return [
        process
        for process in psutil.process_iter(["cwd", "status"])
        if process.info["cwd"] == str(working_directory) and process.info["status"] != psutil.STATUS_ZOMBIE
    ]


def check_condition(condition, message):
    if not condition:
        sys.exit(f"FAILED: {message}")


def check_trials_preserved(run_directory, expected_trials, message):
    """Exit with `message` unless the run still has all of `expected_trials`. Return its finished trials."""
    trials = load_finished_trials(run_directory)
    check_condition(all(trials.get(number) == trial for number, trial in expected_trials.items()), message)
    return trials


def run_with_kills(working_directory, engine, seed, rng, max_kills):
    """Run one manifest uninterrupted and again with up to `max_kills` kills. Return the number of kills."""
    (working_directory / "hpo.yaml").write_text(json.dumps(MANIFESTS[engine] | {"seed": seed}))
    reference_directory = working_directory / f"{seed}-reference"
    killed_directory = working_directory / f"{seed}-killed"
    start_time = time.monotonic()
    subprocess.run([*RUN_COMMAND, reference_directory], cwd=working_directory, check=True, stdout=subprocess.DEVNULL)
    reference_seconds = time.monotonic() - start_time

    kill_count = 0
    finished_trials = {}
    while True:
        runner = subprocess.Popen([*RUN_COMMAND, killed_directory], cwd=working_directory, stdout=subprocess.DEVNULL)
        # With this range, most kills occur while trials run, and some during start-up.
        timeout = rng.uniform(0.15, 0.6) * reference_seconds if kill_count < max_kills else None
        try:
            exit_code = runner.wait(timeout)
        except subprocess.TimeoutExpired:
            runner.kill()
            runner.wait()
            kill_count += 1
        else:
            check_condition(exit_code == 0, f"{engine} with seed {seed} exited with code {exit_code}")
            break
        finished_trials = check_trials_preserved(killed_directory, finished_trials, f"{engine} lost a finished trial")

    check_condition(
        load_outcome(killed_directory) == load_outcome(reference_directory),
        f"{engine} with seed {seed} ended differently after {kill_count} kills",
    )
    check_trials_preserved(killed_directory, finished_trials, "a finished trial's result changed")
    check_condition(not find_live_processes(working_directory), "a process outlived its run")
    return kill_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    kill_count = 0
    with tempfile.TemporaryDirectory() as working_directory:
        Path(working_directory, "trials.py").write_text(TRIAL_SOURCE)
        for run_count, engine in enumerate(itertools.cycle(MANIFESTS), start=1):
            max_kills = min(options.kills - kill_count, math.ceil(options.kills / len(MANIFESTS)))
            kill_count += run_with_kills(Path(working_directory).resolve(), engine, run_count, rng, max_kills)
            if kill_count >= options.kills:
                print(f"{kill_count} kills across {run_count} runs: no trial lost, no process left, results identical")
                return


if __name__ == "__main__":
    main()
