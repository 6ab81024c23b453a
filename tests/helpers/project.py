"""A temporary user project that runs the `hpo` CLI, and sample manifests and training code."""

import json
import os
import subprocess
import textwrap
import time
from pathlib import Path

import psutil

import hpo_cli
from helpers import forkserver
from hpo_cli.manifest.loading import load_manifest_data

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
UNIT_RANGE = {"min": 0.0, "max": 1.0}
SEARCH_MANIFEST = {
    "engine": "random",
    "trial": {"function": "train.py:objective"},
    "objective": {"metric": "loss", "goal": "minimize"},
    "search_space": {"x": UNIT_RANGE},
    "training": {"max_trials": 6},
    "resources": {"workers": 1},
}
PBT_MANIFEST = SEARCH_MANIFEST | {
    "engine": "pbt",
    "trial": {"trainer": "train.py:Trainer"},
    "search_space": {"lr": {"min": 0.001, "max": 0.9, "log": True}},
    "training": {"pop_size": 4, "max_steps": 20, "evo_steps": 4},
    "selection_strategy": "truncation",
}
QUADRATIC_SOURCE = """
def objective(params):
    return (params["x"] - 0.3) ** 2
"""
TRAINER_SOURCE = """
import json, os, random, time

class Trainer:
    def __init__(self, params):
        self.state = {"w": 1.0, "lrs": []}

    def train(self, params, steps):
        time.sleep(params.get("pause", 0))
        for _ in range(steps):
            self.state["w"] -= params["lr"] * (self.state["w"] + random.gauss(0, 0.05))
        self.state["lrs"].append(params["lr"])
        return {"loss": self.state["w"] ** 2, "intervals": len(self.state["lrs"])}

    def save(self, directory):
        (directory / "state.json").write_text(json.dumps(self.state))

    def load(self, directory):
        self.state = json.loads((directory / "state.json").read_text())

    def test(self):
        with open("tested", "a") as file:
            file.write("once")
        return {"held_out": self.state["w"] ** 2}
"""


def replace_text(text, old, new):
    """Replace `old` with `new` in `text`, and fail if `old` does not occur."""
    assert old in text, f"{old!r} is not in the text"
    return text.replace(old, new)


def resolve_manifest(data):
    """Validate and resolve the manifest `data`, with a placeholder trial that is never imported."""
    kind = "trainer" if "trainer" in data["trial"] else "function"
    return load_manifest_data(data | {"trial": {kind: "nowhere:trial"}}, REPOSITORY_ROOT).manifest


def get_decisions(result):
    """Return the fields of each trial in `result` that a seeded run must reproduce exactly."""
    return [
        (trial.params, trial.status, trial.value, trial.steps, trial.parent, trial.origin, trial.seed)
        for trial in result.trials
    ]


def wait_until(condition, timeout_seconds=30):
    """Poll `condition` and return its first truthy value, or fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_seconds} seconds"
        time.sleep(0.01)
    return value


def is_process_alive(pid):
    """Return whether the process `pid` exists and is not a zombie."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Project:
    """A user's project directory at `path`, in which tests write files and run `hpo`."""

    def __init__(self, path):
        self.path = path
        self.last_process = None
        self._background_processes = []

    def write_file(self, name, text):
        """Write `text` to the relative path `name`: dedented if it is a string, and as JSON otherwise."""
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = textwrap.dedent(text).lstrip("\n") if isinstance(text, str) else json.dumps(text, indent=1)
        path.write_text(content)
        return path

    def write_experiment(self, code, base=SEARCH_MANIFEST, **sections):
        """Write `code` to train.py, and the manifest `base` with `sections` replaced to hpo.yaml."""
        self.write_file("train.py", code)
        self.write_file("hpo.yaml", base | sections)

    def run_cli(self, *args, exit_code=0, use_subprocess=False, cwd=None, env=os.environ, timeout=180, **options):
        """Run `hpo` with `args`, and assert that it exits with `exit_code` and no internal traceback.

        It is forked from the fork server, unless `use_subprocess` is set or `options` for `subprocess.run` are given.
        """
        command = ["hpo", *map(str, args)]
        common_options = {"cwd": cwd or self.path, "env": env, "timeout": timeout}
        if use_subprocess or options:
            process = subprocess.run(command, capture_output=True, text=True, **common_options, **options)
        else:
            process = forkserver.run_forked(command, **common_options)
        assert process.returncode == exit_code, process.stdout + process.stderr
        assert "hpo_cli/" not in process.stderr, f"traceback from hpo_cli:\n{process.stderr}"
        return process

    def run_experiment(self, code, base=SEARCH_MANIFEST, *, exit_code=0, run_directory="run", **sections):
        """Write an experiment, run it in `run_directory` and return its result. `last_process` has the output."""
        self.write_experiment(code, base, **sections)
        self.last_process = self.run_cli("run", "hpo.yaml", "--run-dir", run_directory, exit_code=exit_code)
        return self.load_result(run_directory)

    def start_cli(self, *args, **options):
        """Start `hpo` in the background with `args` (by default, a run of hpo.yaml) and `Popen`'s `options`."""
        default_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        args = args or ("run", "hpo.yaml", "--run-dir", "run")
        process = subprocess.Popen(["hpo", *args], cwd=self.path, **default_options | options)
        self._background_processes.append(process)
        return process

    def load_result(self, name="run"):
        return hpo_cli.load(self.path / name)

    def wait_for_results(self, count, name="run"):
        """Wait until the journal of the run directory `name` records the end of `count` trials."""
        journal_path = self.path / name / "journal.jsonl"
        wait_until(lambda: journal_path.exists() and journal_path.read_bytes().count(b'"event":"end"') >= count)

    def wait_for_pids(self, count):
        """Wait until trials have written `count` process ids to the file `pids`, and return them."""
        path = self.path / "pids"
        wait_until(lambda: path.exists() and path.read_text().count("\n") >= count)
        return [int(line) for line in path.read_text().split()]

    def kill_processes(self):
        """Kill and reap every process that `start_cli` started."""
        for process in self._background_processes:
            with process:
                process.kill()
