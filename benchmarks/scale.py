"""Time every command on typical and tenfold inputs, and measure worker utilization with many workers."""

import random
import shutil
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from harness import HPO, get_report_megabytes, measure_command, measure_new_run, run_checks, write_manifest
from workloads import compute_loss

import hpo_cli
from hpo_cli.manifest.loading import load_manifest_file
from hpo_cli.running.launch import launch_run
from hpo_cli.store.run_dir import RunDirectory
from hpo_cli.testing.simulation import SimulatedBackend


def write_search_manifest(trial_count=100, parameter_count=10):
    return write_manifest("compute_loss", parameter_count, training={"max_trials": trial_count})


def write_multi_objective_manifest(trial_count):
    return write_manifest(
        "compute_two_objectives",
        engine="tpe",
        objective=[{"metric": "loss", "goal": "minimize"}, {"metric": "size", "goal": "minimize"}],
        constraints=["size <= 300", "x0 + x1 <= 8"],
        training={"max_trials": trial_count},
    )


def write_warm_start_manifest(row_count):
    """Write a CSV file of `row_count` random trials, and a manifest that warm-starts from it."""
    rng = random.Random(0)
    parameter_names = [f"x{i}" for i in range(10)]
    rows = [[*parameter_names, "loss"]]
    for _ in range(row_count):
        params = {name: rng.uniform(-5, 5) for name in parameter_names}
        rows.append([*params.values(), compute_loss(params)])
    Path("source_task.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    return write_manifest("compute_loss", warm_start="source_task.csv", training={"max_trials": 40})


def write_pruning_manifest(trial_count):
    training = {"max_trials": trial_count}
    return write_manifest("yield_learning_curve", engine="tpe", early_stopping="auto", training=training)


def write_pbt_manifest(pop_size, generation_count, parameter_count=2, args=None):
    training = {"pop_size": pop_size, "max_steps": generation_count, "evo_steps": 1}
    return write_manifest("IdleTrainer", parameter_count, args=args, training=training)


def write_many_reports_manifest(report_count):
    return write_manifest("yield_many_reports", 1, args={"reports": report_count}, training={"max_trials": 1})


# Each dimension's typical and tenfold size, and the function that writes a manifest of a given size.
INPUT_DIMENSIONS = {
    "trials": ((1_000, 10_000), write_search_manifest),
    "trials, two objectives and an outcome constraint": ((1_000, 10_000), write_multi_objective_manifest),
    "rows of `warm_start`": ((10_000, 100_000), write_warm_start_manifest),
    "trials, with early stopping": ((300, 3_000), write_pruning_manifest),
    "parameters": ((20, 200), lambda size: write_search_manifest(parameter_count=size)),
    "generations": ((100, 1_000), lambda size: write_pbt_manifest(pop_size=8, generation_count=size)),
    "members": ((102, 1_024), lambda size: write_pbt_manifest(pop_size=size, generation_count=5)),
    "reports": ((10_000, 100_000), write_many_reports_manifest),
    "MB checkpoints": ((50, 500), lambda size: write_pbt_manifest(2, 3, parameter_count=1, args={"megabytes": size})),
}


def measure_all_commands(manifest_path):
    """Return the timing of each command on `manifest_path`, by column name."""
    shutil.rmtree("other", ignore_errors=True)
    return {
        "validate": measure_command(HPO, "validate", manifest_path),
        "dry run": measure_command(HPO, "validate", manifest_path, "--dry-run", exit_codes=(0, 1)),
        "run": measure_new_run(manifest_path),
        "continue": measure_command(HPO, "run", "run"),
        "report": measure_command(HPO, "report", "run"),
        "--json": measure_command(HPO, "report", "run", "--json"),
        "--csv": measure_command(HPO, "report", "run", "--csv"),
        "--curves": measure_command(HPO, "report", "run", "--csv", "--curves"),
        "best": measure_command(HPO, "best", "run"),
        "watch": measure_command(HPO, "watch", "run"),
        "replay": measure_command(HPO, "replay", "run"),
        "run()": measure_command(sys.executable, "-c", f"import hpo_cli; hpo_cli.run({manifest_path!r}, 'other')"),
        "load()": measure_command(sys.executable, "-c", "import hpo_cli; hpo_cli.load('run')"),
        "add": measure_command(HPO, "add", "run", "x0=0.5"),
    }


def print_table_row(cells):
    print("|", " | ".join(cells), "|")


def measure_input_sizes(options):
    """Print a Markdown table of each command's seconds for each of `INPUT_DIMENSIONS`."""
    is_first_row = True
    for label, (sizes, write_sized_manifest) in INPUT_DIMENSIONS.items():
        for size in sizes:
            timings = measure_all_commands(write_sized_manifest(size))
            if is_first_row:
                column_names = ["input", *timings, "peak MB", "page MB"]
                print_table_row(column_names)
                print("|---" * len(column_names) + "|")
                is_first_row = False
            cells = [f"{timing.seconds:.2f}" for timing in timings.values()]
            peak_megabytes = max(timing.peak_megabytes for timing in timings.values())
            print_table_row([f"{size:,} {label}", *cells, f"{peak_megabytes:.0f}", f"{get_report_megabytes():.1f}"])


class RealTimeSimulatedBackend(SimulatedBackend):
    """Simulates trials of 45 to 75 s. Its clock also advances in real time, so the runner's overhead counts."""

    def __init__(self, worker_count):
        rng = random.Random(0)
        super().__init__(
            None, lambda trial: compute_loss(trial.params), worker_count, lambda trial: rng.uniform(45, 75)
        )
        self._last_real_time = time.perf_counter()

    def get_time(self):
        real_time = time.perf_counter()
        self._time += real_time - self._last_real_time
        self._last_real_time = real_time
        return self._time

    def compute_utilization(self):
        """Return the fraction of worker time spent in trials, between the starts of the first and last trial."""
        trials = self.history.trials
        first_start = trials[0].start_time
        last_start = trials[-1].start_time
        busy_seconds = sum(min(trial.start_time + trial.seconds, last_start) - trial.start_time for trial in trials)
        return busy_seconds / (self._worker_count * (last_start - first_start))

    @contextmanager
    def attach_run(self, run, slots, warnings):
        """Act as the display of `launch_run`, which gives this backend access to the history."""
        self.history = run.history
        yield lambda trial, now: None


def measure_utilization(engine, worker_count, trial_count):
    """Drive simulated workers with the real runner and journal, and print utilization and throughput."""
    shutil.rmtree("run", ignore_errors=True)
    manifest_path = write_manifest("compute_loss", engine=engine, training={"max_trials": trial_count})
    loaded_manifest = load_manifest_file(Path(manifest_path))
    backend = RealTimeSimulatedBackend(worker_count)
    start_time = time.perf_counter()
    with mock.patch("hpo_cli.running.launch.open_backend", return_value=backend):
        run, _ = launch_run(loaded_manifest, RunDirectory("run"), backend.attach_run)
    seconds_per_trial = (time.perf_counter() - start_time) / trial_count
    print(
        f"{worker_count} workers, {trial_count} one-minute trials, {engine} ({run.engine}): "
        f"{backend.compute_utilization():.1%} utilization; {1000 * seconds_per_trial:.1f} ms per trial, "
        f"so at most {1 / seconds_per_trial:.0f} trials per second"
    )


def measure_many_workers(options):
    measure_utilization("tpe", 256, 2560)
    measure_utilization("auto", 256, 900)
    measure_utilization("auto", 256, 2560)
    measure_utilization("gp_bo", 256, 2560)
    measure_utilization("tpe", 4096, 20_480)


def measure_asynchronous_pbt(options):
    """Measure utilization over an entire run of 8 members on 8 workers, with intervals of 0.1 to 0.4 s."""
    durations = {"values": [0.1, 0.2, 0.3, 0.4]}
    speed_sources = {
        "the worker": ("WorkerSpeedTrainer", {}),
        "a parameter that each clone resamples": (
            "IdleTrainer",
            {"seconds": durations | {"mutation": {"resample_probability": 1}}},
        ),
        "an immutable parameter": ("IdleTrainer", {"seconds": durations | {"mutable": False}}),
    }
    variants = {
        "for 15 s": ("training.max_time=15", "training.max_steps=null"),
        "for 160 intervals": ("training.max_steps=160",),
        "for 40 intervals": (),
        "for 40 synchronous intervals": ("selection_strategy.asynchronous=false",),
    }
    for speed_source, (trainer_name, extra_parameters) in speed_sources.items():
        manifest_path = write_manifest(
            trainer_name,
            search_space={"x0": {"min": -5.0, "max": 5.0}} | extra_parameters,
            selection_strategy={"strategy": "truncation", "asynchronous": True},
            training={"pop_size": 8, "max_steps": 40, "evo_steps": 1},
            resources={"workers": 8},
        )
        for variant, overrides in variants.items():
            utilizations = []
            for seed in range(options.repeats):
                measure_new_run(manifest_path, f"seed={seed}", *overrides)
                result = hpo_cli.load("run")
                utilizations.append(f"{sum(trial.seconds for trial in result.trials) / (8 * result.seconds):.0%}")
            print(f"speed set by {speed_source}, {variant}: {', '.join(utilizations)} utilization")


CHECKS = {"sizes": measure_input_sizes, "many_workers": measure_many_workers, "asynchronous": measure_asynchronous_pbt}

if __name__ == "__main__":
    run_checks(__doc__, CHECKS)
