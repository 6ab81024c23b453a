"""Compare forked trials with cold ones: their start-up time, their results, and the cost of a trial that does nothing.

python benchmarks/forking.py [startup] [no-op]
python benchmarks/forking.py identity [MANIFEST...]     # by default, the scripts in tests/frameworks
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import REPOSITORY_ROOT

import hpo_cli

FRAMEWORKS_DIRECTORY = REPOSITORY_ROOT / "tests/frameworks"
SEED = {"seed": "{seed}"}
# Each value is (the metric, the searched option, the constants).
FRAMEWORK_SCRIPTS = {
    "with_lightning.py": ("val_loss", "lr", SEED | {"log_dir": "{trial_dir}", "epochs": 2}),
    "with_transformers.py": ("eval_loss", "learning_rate", SEED | {"output_dir": "{trial_dir}", "max_steps": 20}),
    "with_keras.py": ("val_loss", "learning-rate", SEED | {"epochs": 2}),
    "with_xgboost.py": ("valid-mlogloss", "eta", {"rounds": 5}),
    "with_lightgbm.py": ("valid_1's multi_logloss", "learning_rate", {"rounds": 5}),
    "with_stable_baselines.py": ("rollout/ep_rew_mean", "learning-rate", SEED | {"timesteps": 1024}),
}
STARTUP_IMPORTS = {
    "torch": "import torch\ntorch.optim.Adam(torch.nn.Linear(1, 1).parameters())",
    "Lightning": "import lightning\nlightning.seed_everything(os.getpid())\nlightning.Trainer(logger=False)",
    "Transformers": "import transformers\ntransformers.Trainer, transformers.BertForSequenceClassification",
}
STARTUP_TRIAL_COUNT = 4
NO_OP_TRIAL_COUNT = 1000


def run_manifest(manifest_path, run_directory, *assignments):
    """Run `manifest_path` with the `--set` options `assignments`, and return its result."""
    options = [word for assignment in assignments for word in ("--set", assignment)]
    command = [sys.executable, "-m", "hpo_cli", "run", manifest_path, "--run-dir", run_directory, "--quiet", *options]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return hpo_cli.load(run_directory)


def write_manifest(name, trial, metric="loss", parameter="x", trial_count=3, **sections):
    manifest = {
        "trial": trial,
        "engine": "random",
        "objective": {"metric": metric, "goal": "minimize"},
        "search_space": {parameter: {"min": 0.001, "max": 0.01}},
        "training": {"max_trials": trial_count},
        "resources": {"workers": 1},
    }
    path = Path(f"{name}.yaml")
    path.write_text(json.dumps(manifest | sections))
    return path


def measure_startup():
    """Print the time from the moment hpo writes a trial's parameters until the script's libraries are ready."""
    for name, source in STARTUP_IMPORTS.items():
        report = (
            "print('loss', time.time() - os.stat(os.environ['HPO_PARAMS_FILE']).st_mtime, 'cpu', time.process_time())"
        )
        Path(f"start_{name}.py").write_text(f"import os, time\n{source}\n{report}")
        path = write_manifest(name, {"command": f"python start_{name}.py"}, trial_count=STARTUP_TRIAL_COUNT)
        first, *later = run_manifest(path, f"startup-{name}").trials
        seconds = ", ".join(f"{trial.value:.3f}" for trial in later)
        cpu_seconds = max(trial.metrics["cpu"] for trial in later)
        print(f"{name}: first trial {first.value:.2f} s; later ones {seconds} s (at most {cpu_seconds:.3f} CPU s)")


def measure_no_op():
    """Print the wall-clock and CPU time that one more no-op function trial costs on one worker."""
    Path("no_op.py").write_text("def objective(params): return params['x']")
    path = write_manifest("no-op", {"function": "no_op.py:objective"})
    costs = []
    for index in range(3):
        readings = []
        for trial_count in (10, 10 + NO_OP_TRIAL_COUNT):
            start = time.perf_counter(), sum(os.times()[2:4])
            run_manifest(path, f"no-op-{index}-{trial_count}", f"training.max_trials={trial_count}")
            readings.append((time.perf_counter() - start[0], sum(os.times()[2:4]) - start[1]))
        costs.append([1000 * (long - short) / NO_OP_TRIAL_COUNT for short, long in zip(*readings, strict=True)])
    wall_milliseconds, cpu_milliseconds = map(statistics.median, zip(*costs, strict=True))
    print(f"no-op function trial: {wall_milliseconds:.2f} ms ({cpu_milliseconds:.2f} CPU ms)")


def write_framework_manifests():
    for script_name, (metric, parameter, constants) in FRAMEWORK_SCRIPTS.items():
        trial = {"command": f"python {FRAMEWORKS_DIRECTORY / script_name} {{args}}", "args": constants}
        if "log_dir" in constants:
            trial["metrics_from"] = "{trial_dir}/**/metrics.csv"
        yield write_manifest(Path(script_name).stem, trial, metric, parameter, trial_count=2)
    wandb_trial = {"command": f"python {FRAMEWORKS_DIRECTORY / 'with_wandb.py'}", "metrics_from": "wandb"}
    yield write_manifest("with_wandb", wandb_trial | {"args": {"epochs": 2}}, "val/loss", "lr", trial_count=2)


def check_identity(manifest_paths):
    """Run each manifest forked and cold, and return whether every trial has the same value after the same steps."""
    are_all_identical = True
    for index, path in enumerate(manifest_paths):
        forked, cold = (
            run_manifest(path, f"identity-{index}-{is_cold}", f"trial.fresh_process={is_cold}").trials
            for is_cold in ("false", "true")
        )
        outcomes = [[(trial.status, trial.value, trial.steps) for trial in trials] for trials in (forked, cold)]
        is_identical = outcomes[0] == outcomes[1] and all(trial.status == "completed" for trial in cold)
        are_all_identical &= is_identical
        verdict = "identical" if is_identical else f"DIFFERENT {outcomes}"
        print(
            f"{path}: {verdict}; last trial {forked[-1].seconds:.2f} s forked, {cold[-1].seconds:.2f} s cold",
            flush=True,
        )
    return are_all_identical


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", default=["startup", "no-op", "identity"])
    words = parser.parse_args().words
    manifest_paths = [Path(word).resolve() for word in words if word.endswith(".yaml")]
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        if "startup" in words:
            measure_startup()
        if "no-op" in words:
            measure_no_op()
        if "identity" in words and not check_identity(manifest_paths or write_framework_manifests()):
            sys.exit("FAILED: forked and cold trials differ")


if __name__ == "__main__":
    main()
