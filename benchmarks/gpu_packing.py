"""Measure the trials per hour on one GPU with the default packing, against one trial at a time.

The packed run is timed whole, with its start-up, its ramp and its last stragglers. The serial run of a small model has
fewer trials, so it is timed from the end of its first trial, which favors it.
"""

import json
import os
import shutil
import sys
from functools import partial
from pathlib import Path

from harness import BENCHMARKS_DIRECTORY, REPOSITORY_ROOT, measure_command, measure_new_run, run_checks

import hpo_cli
from hpo_cli.store.run_dir import RunDirectory

PACKED_TRIAL_COUNT = 48
SERIAL_TRIAL_COUNT = 3
SATURATING_TRIAL_COUNT = 5


def run_search(workload, epoch_steps, trial_count, *overrides):
    """Run a random search over `workload`, and return its wall-clock seconds and its history."""
    script_path = BENCHMARKS_DIRECTORY / "gpu_workloads.py"
    manifest = {
        "engine": "random",
        "seed": 0,
        "trial": {"command": f"{sys.executable} {script_path} {workload} --epoch-steps {epoch_steps} {{args}}"},
        "objective": {"metric": "loss", "goal": "minimize"},
        "search_space": {"lr": {"min": 1e-4, "max": 1e-2, "log": True}},
        "training": {"max_trials": trial_count},
    }
    Path("hpo.yaml").write_text(json.dumps(manifest))
    seconds = measure_new_run("hpo.yaml", *overrides).seconds
    return seconds, RunDirectory(Path("run")).read_run().history


def print_comparison(workload, serial_rate, packed_rate, serial_history, packed_history):
    """Print both rates, which are in trials per second, and how far the trials that both runs share differ."""
    trial_pairs = zip(serial_history.trials, packed_history.trials, strict=False)
    difference = max(abs(serial.value - packed.value) for serial, packed in trial_pairs)
    failure_count = sum(trial.error is not None for trial in packed_history.trials)
    print(
        f"{workload}: {3600 * serial_rate:.0f} trials per hour alone, {3600 * packed_rate:.0f} packed, "
        f"{packed_rate / serial_rate:.2f}x; {failure_count} failed; losses differ by at most {difference:.2g}"
    )
    for history in (serial_history, packed_history):
        print(f"  {history.gpu_usage[0].format_statistics()}")


def measure_small_model(workload, epoch_steps, options):
    _, serial_history = run_search(workload, epoch_steps, SERIAL_TRIAL_COUNT, "resources.gpus_per_trial=1")
    first_trial, *_, last_trial = serial_history.trials
    serial_rate = (SERIAL_TRIAL_COUNT - 1) / (last_trial.end_time - first_trial.end_time)
    seconds, packed_history = run_search(workload, epoch_steps, PACKED_TRIAL_COUNT)
    print_comparison(workload, serial_rate, PACKED_TRIAL_COUNT / seconds, serial_history, packed_history)


def measure_saturating_model(options):
    serial_seconds, serial_history = run_search("large", 8, SATURATING_TRIAL_COUNT, "resources.gpus_per_trial=1")
    packed_seconds, packed_history = run_search("large", 8, SATURATING_TRIAL_COUNT)
    rates = (SATURATING_TRIAL_COUNT / serial_seconds, SATURATING_TRIAL_COUNT / packed_seconds)
    print_comparison("large", *rates, serial_history, packed_history)


def measure_mnist(options):
    """Time manifests/full.yaml, packed and not, against the same recipe in plain_loop.py."""
    shutil.copytree(options.mnist, "data", copy_function=shutil.copyfile)  # torchvision unpacks in place.
    measure_command(sys.executable, "-c", "import torchvision; torchvision.datasets.MNIST('data', download=True)")
    seconds_by_variant = {}
    for gpus_per_trial in ("1", "auto"):
        overrides = (f"trial.args.data_dir={options.mnist}", f"resources.gpus_per_trial={gpus_per_trial}")
        seconds = measure_new_run(REPOSITORY_ROOT / "manifests/full.yaml", *overrides).seconds
        seconds_by_variant[gpus_per_trial] = seconds
        accuracy = hpo_cli.load("run").best.test["test_accuracy"]
        print(f"mnist, gpus_per_trial {gpus_per_trial}: {seconds:.1f} s, test accuracy {accuracy:.4f}")
        print(f"  {RunDirectory(Path('run')).read_run().history.gpu_usage[0].format_statistics()}")
    plain = measure_command(sys.executable, BENCHMARKS_DIRECTORY / "plain_loop.py", "--data-dir=data", "--recipe=full")
    print(
        f"mnist, plain loop: {plain.seconds:.1f} s, test accuracy {json.loads(plain.stdout)['test_accuracy']:.4f}; "
        f"hpo is {plain.seconds / seconds_by_variant['auto']:.1f}x as fast"
    )


CHECKS = {
    "cnn": partial(measure_small_model, "cnn", 150),
    "policy": partial(measure_small_model, "policy", 25),
    "finetune": partial(measure_small_model, "finetune", 25),
    "large": measure_saturating_model,
    "mnist": measure_mnist,
}

if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    run_checks(__doc__, CHECKS)
