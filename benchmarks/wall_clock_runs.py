"""Runs each tuner of wall_clock.py in a temporary copy of a script's project, and times its trials."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import wall_clock_data
import yaml
from harness import BENCHMARKS_DIRECTORY, HPO
from wall_clock_statistics import TrialRecord, TuningRun

TASKS_DIRECTORY = BENCHMARKS_DIRECTORY / "wall_clock_tasks"
WORKER_COUNT = os.process_cpu_count()
_POLL_INTERVAL_SECONDS = 0.05
_MAX_HPO_TRIALS = 1000  # The most for which `auto` chooses the same engine as under the manifest's own budget.
_SINGLE_THREAD_VARIABLES = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

# The second training excludes the imports that the first one triggers.
_CALIBRATION_PROGRAM = """
import time
start_time = time.perf_counter()
import {script_name} as script
data_arguments = [script.load_data()] if hasattr(script, "load_data") else []
script.train(script.parse_args([]), *data_arguments)
first_end_time = time.perf_counter()
script.train(script.parse_args([]), *data_arguments)
training_seconds = time.perf_counter() - first_end_time
print(first_end_time - start_time - training_seconds, training_seconds)
"""


def read_objective(script_name):
    """Return the metric of `script_name`, and the factor that converts its value to a loss."""
    objective = yaml.safe_load((TASKS_DIRECTORY / f"{script_name}.yaml").read_text())["objective"]
    return objective["metric"], 1 if objective["goal"] == "minimize" else -1


def calibrate_script(script_name):
    """Return the start-up and training seconds of `script_name` with its defaults, on one core.

    This also fills the page cache and the bytecode cache, so that no tuner pays for that.
    """
    with _create_project(script_name) as directory:
        program = _CALIBRATION_PROGRAM.format(script_name=script_name)
        output = _run_command([sys.executable, "-c", program], directory)
    startup_seconds, training_seconds = map(float, output.splitlines()[-1].split())
    return {"startup_seconds": startup_seconds, "training_seconds": training_seconds}


def run_optuna(script_name, mode, seed, trial_count):
    """Run Optuna for `trial_count` trials. Its time ends with its last trial, and excludes its own exit."""
    _, sign = read_objective(script_name)
    with _create_project(script_name) as directory:
        command = [sys.executable, BENCHMARKS_DIRECTORY / "peers/optuna_script.py", mode, script_name, "trials.json"]
        command += [f"--trials={trial_count}", f"--workers={WORKER_COUNT}", f"--seed={seed}"]
        start_timestamp = time.time()
        _run_command(command, directory)
        records = json.loads((directory / "trials.json").read_text())
    if records[0]["status"] != "completed":
        sys.exit(f"{script_name} failed with its defaults under Optuna ({mode})")
    trials = []
    for record in records:
        loss = sign * record["value"] if record["status"] == "completed" else None
        trials.append(TrialRecord(record["timestamp"] - start_timestamp, record["status"], loss))
    return TuningRun(max(trial.seconds for trial in trials), trials)


def run_hpo(script_name, seed, target_loss, timeout_seconds):
    """Run hpo until a completed trial reaches `target_loss`, or for `timeout_seconds`.

    hpo is told neither of them. A trial's time is when this process sees its result in the journal.
    """
    metric, sign = read_objective(script_name)
    command = [HPO, "run", f"{script_name}.yaml", "--run-dir=runs/run"]
    command += [f"--set=seed={seed}", f"--set=training.max_trials={_MAX_HPO_TRIALS}"]
    trials = []
    with _create_project(script_name) as directory, tempfile.TemporaryFile("w+") as log:
        poll_events = _follow_journal(directory / "runs/run/journal.jsonl")
        start_time = time.perf_counter()
        process = subprocess.Popen(command, cwd=directory, env=_build_environment(), stdout=log, stderr=log)
        try:
            for events in poll_events:
                seconds = time.perf_counter() - start_time
                for event in events:
                    if event["event"] == "end":
                        loss = sign * float(event["metrics"][metric]) if event["status"] == "completed" else None
                        trials.append(TrialRecord(seconds, event["status"], loss))
                run = TuningRun(seconds, trials)
                if run.best_loss <= target_loss or seconds >= timeout_seconds:
                    return run
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"hpo exited with code {process.returncode} on {script_name}:\n{log.read()}")
                time.sleep(_POLL_INTERVAL_SECONDS)
        finally:
            process.terminate()
            process.wait()


def _follow_journal(path):
    """Yield, indefinitely, the list of events that were appended to the journal at `path` since the last yield."""
    while not path.exists():
        yield []
    with path.open("rb") as file:
        incomplete_line = b""
        while True:
            *lines, incomplete_line = (incomplete_line + file.read()).split(b"\n")
            yield [json.loads(line) for line in lines]


@contextlib.contextmanager
def _create_project(script_name):
    """Yield a temporary directory with the script, its manifest and its data."""
    with tempfile.TemporaryDirectory(prefix="wall-clock-") as directory_name:
        directory = Path(directory_name)
        for suffix in (".py", ".yaml"):
            shutil.copy(TASKS_DIRECTORY / f"{script_name}{suffix}", directory)
        wall_clock_data.prepare_data(script_name, directory)
        yield directory


def _build_environment():
    """Return an environment in which `python` is this interpreter, with bytecode caching and without downloads."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    return environment


def _run_command(command, directory):
    """Run `command` in `directory` with one thread for each process, and return its standard output."""
    environment = _build_environment() | _SINGLE_THREAD_VARIABLES
    process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{command} exited with code {process.returncode}:\n{process.stderr}")
    return process.stdout
