"""Compare hpo's overhead with that of other tuners, timing entire processes."""

import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from harness import (
    BENCHMARKS_DIRECTORY,
    HPO,
    NETWORK_ISOLATION_PREFIX,
    REPOSITORY_ROOT,
    get_report_megabytes,
    measure_command,
    measure_interleaved,
    measure_new_run,
    run_checks,
    write_manifest,
)

import hpo_cli


def compare_with_peer(engine, trial_count, peer, repeat_count):
    """Time `trial_count` trials of a zero-cost objective under hpo's `engine` and under `peer`."""
    manifest_path = write_manifest("compute_loss", engine=engine, training={"max_trials": trial_count})
    hpo_timing, peer_timing = measure_interleaved(
        repeat_count,
        lambda: measure_new_run(manifest_path),
        lambda: measure_command(sys.executable, BENCHMARKS_DIRECTORY / "peers/search.py", peer, trial_count),
    )
    print(
        f"{trial_count} {engine} trials: {hpo_timing.seconds:.2f} s, {hpo_timing.peak_megabytes:.0f} MB, "
        f"best {hpo_cli.load('run').best.value:.2f}; "
        f"{peer} {peer_timing.seconds:.2f} s, best {float(peer_timing.stdout):.2f}: "
        f"{peer_timing.seconds / hpo_timing.seconds:.1f}x"
    )


def measure_validate(options):
    manifest_path = REPOSITORY_ROOT / "manifests/multi_frequency.yaml"
    (timing,) = measure_interleaved(7, lambda: measure_command(HPO, "validate", manifest_path))
    print(f"validate: {timing.seconds:.2f} s")


def measure_idle_pbt(options):
    training = {"pop_size": 16, "max_steps": 20, "evo_steps": 1}
    manifest_path = write_manifest("IdleTrainer", 1, training=training, selection_strategy="truncation", resources={})
    (hpo_timing,) = measure_interleaved(options.repeats, lambda: measure_new_run(manifest_path))
    script_path = BENCHMARKS_DIRECTORY / "peers/ray_pbt.py"
    ray_timing = measure_command(*NETWORK_ISOLATION_PREFIX, sys.executable, script_path, "idle")
    print(
        f"16 members x 20 generations: {hpo_timing.seconds:.2f} s, {hpo_timing.peak_megabytes:.0f} MB; "
        f"Ray Tune {ray_timing.seconds:.1f} s: {ray_timing.seconds / hpo_timing.seconds:.0f}x"
    )


def measure_tpe(options):
    compare_with_peer("tpe", 1000, "optuna-tpe", options.repeats)


def measure_gp(options):
    compare_with_peer("gp_bo", 100, "optuna-gp", options.repeats)


def measure_long_tpe(options):
    """Time 10,000 TPE trials, then the overhead per trial, a resume and a report."""
    compare_with_peer("tpe", 10_000, "rustuna", repeat_count=1)
    events = map(json.loads, Path("run/journal.jsonl").read_text().splitlines())
    end_times = [event["time"] for event in events if event["event"] == "end"]
    # Seconds per 1,000 trials equal milliseconds per trial.
    print(
        f"  a trial costs {end_times[1500] - end_times[500]:.2f} ms around the 1,000th, "
        f"{end_times[-1] - end_times[-1001]:.2f} ms at the end"
    )
    resume_timing = measure_command(HPO, "run", "run", "--set=training.max_trials=10001")
    print(f"  resume and run one more: {resume_timing.seconds:.2f} s")
    report_timing = measure_command(HPO, "report", "run")
    print(f"  report: {report_timing.seconds:.2f} s, {get_report_megabytes():.1f} MB")


def measure_report(options):
    measure_new_run(write_manifest("compute_loss", training={"max_trials": 100}))
    (timing,) = measure_interleaved(options.repeats, lambda: measure_command(HPO, "report", "run"))
    print(f"report of 100 trials: {timing.seconds:.2f} s, {get_report_megabytes():.1f} MB")


def measure_command_overhead(options):
    """Measure what a command trial costs beyond running the same command as a plain subprocess."""
    command = [shutil.which("echo"), "loss={x0}"]
    trial_count = 500
    manifest_path = write_manifest(
        "compute_loss", 1, engine="random", training={"max_trials": trial_count}, trial={"command": command}
    )
    overheads = []
    for _ in range(options.repeats):
        start_time = time.perf_counter()
        for _ in range(trial_count):
            subprocess.run(command, capture_output=True)
        baseline_seconds = time.perf_counter() - start_time
        overheads.append((measure_new_run(manifest_path).seconds - baseline_seconds) / trial_count)
    print(f"a command trial costs {1000 * statistics.median(overheads):.1f} ms beyond its own process")


def measure_large_output(options):
    sections = {"engine": "random", "training": {"max_trials": 1}}
    baseline_timing = measure_new_run(write_manifest("compute_loss", **sections))
    timing = measure_new_run(write_manifest("print_one_gigabyte", **sections))
    print(
        f"printing 1 GB: the runner peaks at {timing.peak_megabytes:.0f} MB, "
        f"and at {baseline_timing.peak_megabytes:.0f} MB without"
    )


CHECKS = {
    "validate": measure_validate,
    "idle_pbt": measure_idle_pbt,
    "tpe": measure_tpe,
    "gp": measure_gp,
    "long_tpe": measure_long_tpe,
    "report": measure_report,
    "command": measure_command_overhead,
    "flood": measure_large_output,
}

if __name__ == "__main__":
    run_checks(__doc__, CHECKS)
