"""Tune a script of wall_clock_tasks/ with Optuna's default sampler and pruner, and write the trials as JSON.

Both modes read the search space from the script's manifest, and the metric from what the script prints.
"""

import argparse
import contextlib
import importlib
import io
import json
import math
import multiprocessing
import os
import re
import subprocess
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import optuna
import yaml
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

_STUDY_NAME = "wall-clock"
_MAX_SEEDS_PER_STUDY = 10_000


class MetricMonitor(io.TextIOBase):
    """A text stream that reports each printed value of `metric` to `trial`, and raises TrialPruned to prune it."""

    def __init__(self, trial, metric):
        self._trial = trial
        # Stable-Baselines3 prints `rollout/ep_rew_mean` as a row `ep_rew_mean` under a heading.
        self._pattern = re.compile(rf"\b{re.escape(metric.rpartition('/')[2])}[ '=:|]+([^\s',|]+)")
        self._step = 0
        self.last_value = math.nan

    def write(self, text):
        for match in self._pattern.finditer(text):
            self._step += 1
            self.last_value = float(match[1])
            self._trial.report(self.last_value, self._step)
            if self._trial.should_prune():
                raise optuna.TrialPruned
        return len(text)


def suggest_value(trial, name, declaration):
    """Sample the parameter `name` from its `declaration` in the manifest. A list of values is declared as ordered."""
    if "values" in declaration:
        return declaration["values"][trial.suggest_int(name, 0, len(declaration["values"]) - 1)]
    if declaration.get("log") == "reverse":
        return 1 - trial.suggest_float(name, 1 - declaration["max"], 1 - declaration["min"], log=True)
    suggest = trial.suggest_int if declaration.get("type") == "int" else trial.suggest_float
    return suggest(name, declaration["min"], declaration["max"], log=declaration.get("log", False))


def encode_default(declaration):
    """Return the Optuna parameter value that `suggest_value` maps to the default in `declaration`."""
    if "values" in declaration:
        return declaration["values"].index(declaration["default"])
    return 1 - declaration["default"] if declaration.get("log") == "reverse" else declaration["default"]


def run_trials(study, manifest, options, run_training):
    """Run trials until `study` has `options.trials`. `run_training` takes the script's arguments and a monitor."""
    while (trial := study.ask()).number < options.trials:
        arguments = [f"--seed={options.seed * _MAX_SEEDS_PER_STUDY + trial.number}"]
        for name, declaration in manifest["search_space"].items():
            arguments.append(f"--{name}={suggest_value(trial, name, declaration)}")
        monitor = MetricMonitor(trial, manifest["objective"]["metric"])
        try:
            run_training(arguments, monitor)
        except optuna.TrialPruned:
            study.tell(trial, state=TrialState.PRUNED)
        except Exception:
            traceback.print_exc()
            study.tell(trial, state=TrialState.FAIL)
        else:
            study.tell(trial, monitor.last_value)


def launch_script(script_name, arguments, monitor):
    """Run the script in a subprocess, which is killed as soon as `monitor` prunes its trial."""
    command = [sys.executable, "-u", f"{script_name}.py", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            monitor.writelines(process.stdout)
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)


def run_in_process_worker(manifest, options, worker_index):
    """Import the script and load its data once, and then call its `train` function for each trial."""
    sys.path.insert(0, os.getcwd())
    script = importlib.import_module(options.script)
    data_arguments = [script.load_data()] if hasattr(script, "load_data") else []

    def run_training(arguments, monitor):
        with contextlib.redirect_stdout(monitor):
            script.train(script.parse_args(arguments), *data_arguments)

    sampler = optuna.samplers.TPESampler(seed=options.seed * _MAX_SEEDS_PER_STUDY + worker_index)
    study = optuna.load_study(study_name=_STUDY_NAME, storage=open_journal_storage(), sampler=sampler)
    run_trials(study, manifest, options, run_training)


def open_journal_storage():
    return JournalStorage(JournalFileBackend("optuna.log"))


def run_study(manifest, options):
    """Return the finished study. Subprocesses are launched from threads, and in-process workers are processes."""
    is_in_process = options.mode == "in-process"
    study = optuna.create_study(
        study_name=_STUDY_NAME,
        storage=open_journal_storage() if is_in_process else None,
        sampler=optuna.samplers.TPESampler(seed=options.seed * _MAX_SEEDS_PER_STUDY),
        direction=manifest["objective"]["goal"],
    )
    study.enqueue_trial({name: encode_default(declaration) for name, declaration in manifest["search_space"].items()})
    if is_in_process:
        with ProcessPoolExecutor(options.workers, multiprocessing.get_context("fork")) as executor:
            list(executor.map(partial(run_in_process_worker, manifest, options), range(options.workers)))
    else:
        run_training = partial(launch_script, options.script)
        with ThreadPoolExecutor(options.workers) as executor:
            list(executor.map(lambda _: run_trials(study, manifest, options, run_training), range(options.workers)))
    return study


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["subprocess", "in-process"])
    parser.add_argument("script", help="the name of a script and its manifest in the working directory")
    parser.add_argument("output", type=Path)
    parser.add_argument("--trials", type=int, required=True)
    parser.add_argument("--workers", type=int, required=True)
    parser.add_argument("--seed", type=int, required=True)
    options = parser.parse_args()
    study = run_study(yaml.safe_load(Path(f"{options.script}.yaml").read_text()), options)
    status_by_state = {TrialState.COMPLETE: "completed", TrialState.PRUNED: "stopped", TrialState.FAIL: "failed"}
    records = [
        {"timestamp": trial.datetime_complete.timestamp(), "status": status_by_state[trial.state], "value": trial.value}
        for trial in study.trials[: options.trials]
    ]
    options.output.write_text(json.dumps(records))


if __name__ == "__main__":
    main()
