"""Measure the MNIST trainer under PBT: speed against the plain loop, accuracy, and the loss of each mutation."""

import json
import shutil
import statistics
import sys

from harness import (
    BENCHMARKS_DIRECTORY,
    NETWORK_ISOLATION_PREFIX,
    REPOSITORY_ROOT,
    format_mean,
    measure_command,
    measure_new_run,
    run_checks,
)

import hpo_cli

SEEDS = range(5)


def compare_with_plain_loop(options):
    """Time the tutorial recipe in plain_loop.py and in hpo, at both precisions."""
    shutil.copytree(options.mnist, "data", copy_function=shutil.copyfile)  # torchvision unpacks in place.
    measure_command(sys.executable, "-c", "import torchvision; torchvision.datasets.MNIST('data', download=True)")
    results = {"plain loop": [], "bf16": [], "fp32": []}
    for seed in range(options.repeats):
        script_path = BENCHMARKS_DIRECTORY / "plain_loop.py"
        timing = measure_command(sys.executable, script_path, "--data-dir", "data", "--seed", seed)
        results["plain loop"].append((timing.seconds, json.loads(timing.stdout)["test_accuracy"]))
        for precision in ("bf16", "fp32"):
            overrides = (f"seed={seed}", f"trial.args.data_dir={options.mnist}", f"trial.args.precision={precision}")
            timing = measure_new_run(REPOSITORY_ROOT / "manifests/tutorial.yaml", *overrides)
            results[precision].append((timing.seconds, hpo_cli.load("run").best.test["test_accuracy"]))

    baseline_durations = [seconds for seconds, _ in results["plain loop"]]
    for variant, variant_results in results.items():
        durations, accuracies = zip(*variant_results, strict=True)
        speedups = [baseline / seconds for baseline, seconds in zip(baseline_durations, durations, strict=True)]
        print(
            f"tutorial recipe, {variant}: {statistics.median(durations):.1f} s, {statistics.median(speedups):.1f}x; "
            f"test accuracy {format_mean(accuracies)}"
        )


def measure_shipped_manifest(name, *overrides):
    timing = measure_new_run(REPOSITORY_ROOT / f"manifests/{name}.yaml", *overrides)
    best = hpo_cli.load("run").best
    print(
        f"{name}.yaml: {timing.seconds:.0f} s, runner {timing.peak_megabytes:.0f} MB; "
        f"validation accuracy {best.metrics['val_accuracy']:.4f}, test accuracy {best.test['test_accuracy']:.4f}"
    )


def measure_demo(options):
    measure_shipped_manifest("multi_frequency")


def measure_full_dataset(options):
    measure_shipped_manifest("full", f"trial.args.data_dir={options.mnist}")


def compare_mutations(options):
    """Compare mutations and random search on four members or trials of 360 steps, with `lr` over six decades."""
    variants = {
        "bandit": (),
        "perturb": ("mutation=perturb",),
        "random search": (
            "engine=random",
            "selection_strategy=null",
            "mutation=null",
            "training={max_trials: 4, report_steps: 360}",
        ),
    }
    for variant, overrides in variants.items():
        losses = []
        for seed in SEEDS:
            measure_new_run(REPOSITORY_ROOT / "manifests/bandit.yaml", f"seed={seed}", *overrides)
            losses.append(hpo_cli.load("run").best.value)
        print_losses(variant, losses)


def measure_ray_tune(options):
    """Run the task of `compare_mutations` under Ray Tune's PBT, with its default mutation."""
    script_path = BENCHMARKS_DIRECTORY / "peers/ray_pbt.py"
    timing = measure_command(*NETWORK_ISOLATION_PREFIX, sys.executable, script_path, "mnist", *SEEDS)
    losses = [float(line.split()[1]) for line in timing.stdout.splitlines() if line.startswith("loss ")]
    print_losses("Ray Tune's PBT", losses)


def print_losses(label, losses):
    loss_list = " ".join(f"{loss:.3f}" for loss in losses)
    print(f"validation loss, {label}: mean {format_mean(losses)}, median {statistics.median(losses):.3f} ({loss_list})")


CHECKS = {
    "tutorial": compare_with_plain_loop,
    "demo": measure_demo,
    "full": measure_full_dataset,
    "mutations": compare_mutations,
    "ray_tune": measure_ray_tune,
}

if __name__ == "__main__":
    run_checks(__doc__, CHECKS)
