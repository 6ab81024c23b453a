"""Compare search quality on real training with Optuna, Ax and Syne Tune. docs/benchmarks.md explains the method.

python benchmarks/training.py [--suite PATH] [--cache DIRECTORY] [CHECK ...]
"""

import argparse
import json
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Must precede the import of numpy.

import curve_tasks
import numpy as np
import quality_tasks
import training_runs as runs
from live_tasks import TASKS
from peers import tuners
from quality import count_trials_to_reach, print_measurement

SLOW_TUNERS = ("ax", "syne-tune", "optuna-gp")
SELF_CONTAINED_CHECKS = {"headline", "live", "sampler", "live_curves", "crossing_curves", "fidelity", "tuning_fidelity"}
"""The checks that do not need `--suite`."""
# No default of hpo was tuned on these sets.
HELD_OUT_RECORDED_SETS = (
    "imagenet-resnet18",
    "lm-llama33m",
    "rl-atari_this_game_ppo",
    "rl-box2d_lunar_lander_ppo",
    "rl-cc_acrobot_dqn",
    "taskset-vrnn_tanh",
)


def run_with_cache(cache_directory, run_function, tuner, *args):
    """Return `run_function(tuner, *args)`. Only peers' results are cached, since hpo's change with its code."""
    if not cache_directory or tuner not in tuners.SEARCH_TUNERS + tuners.PRUNING_TUNERS:
        return run_function(tuner, *args)
    cache_key = "-".join(map(str, (run_function.cache_name, tuner, *args))).replace("/", "-")
    cache_path = cache_directory / f"{cache_key}.json"
    if not cache_path.exists():
        cache_path.write_text(json.dumps(run_function(tuner, *args)))
    return json.loads(cache_path.read_text())


class TrainingBenchmark:
    """Executes seeded runs in a process pool."""

    def __init__(self, options, pool):
        self._options = options
        self._pool = pool

    def compute_regrets(self, run_function, tuner, task_names, *args):
        """Return the regrets of `run_function`, clipped at 0 and indexed by task, seed and time."""
        options = self._options
        seed_count = options.slow_seeds if tuner in SLOW_TUNERS else options.seeds
        seeds = range(options.first_seed, options.first_seed + seed_count)
        futures_by_task = [
            [self._pool.submit(run_with_cache, options.cache, run_function, tuner, name, seed, *args) for seed in seeds]
            for name in task_names
        ]
        return np.maximum([[future.result() for future in futures] for futures in futures_by_task], 0)


def summarize_regrets(label, regrets, *times):
    """Print the mean of `regrets` and its standard error at each of the 1-based `times`. Return the mean curve."""
    task_count, seed_count, _ = regrets.shape
    means = regrets.mean(axis=(0, 1))
    standard_errors = np.sqrt(regrets.var(axis=1, ddof=1).sum(axis=0) / seed_count) / task_count
    cells = [f"at {time}: {means[time - 1]:.2f} ± {standard_errors[time - 1]:.2f} " for time in times]
    print(f"{label:<34}", *cells, flush=True)
    return means


def list_scenario_tasks(scenario_name):
    """Return the names of the tasks that the suite's scenarios.json defines `scenario_name` for."""
    return [name for name, scales in quality_tasks.load_recorded("scenarios").items() if scenario_name in scales]


def measure_headline(benchmark):
    """Compare `auto` with Optuna's default on the held-out live tasks."""
    task_names = [name for name, task in TASKS.items() if task.is_held_out]
    curve, peer_curve = (
        summarize_regrets(tuner, benchmark.compute_regrets(runs.run_live_task, tuner, task_names, 40), 10, 20, 40)
        for tuner in ("auto", "optuna-tpe")
    )
    print_measurement("trials for auto to match Optuna at 40", count_trials_to_reach(curve, peer_curve[-1]))


def measure_live_training(benchmark):
    regrets_by_tuner = {
        tuner: benchmark.compute_regrets(runs.run_live_task, tuner, TASKS, 40)
        for tuner in ("auto", "tpe", "random", "optuna-tpe")
    }
    regrets_by_tuner["ax"] = benchmark.compute_regrets(runs.run_live_task, "ax", TASKS, 20)
    subsets = {"all": slice(None), "held out": [task.is_held_out for task in TASKS.values()]}
    for subset_name, task_index in subsets.items():
        curves = {}
        for tuner, regrets in regrets_by_tuner.items():
            times = [time for time in (5, 10, 20, 40) if time <= regrets.shape[2]]
            curves[tuner] = summarize_regrets(f"{subset_name}: {tuner}", regrets[task_index], *times)
        for label, engine, peer_regret, target in (
            ("trials for auto to match Optuna at 40", "auto", curves["optuna-tpe"][-1], 16),
            ("trials for tpe to match Optuna at 40", "tpe", curves["optuna-tpe"][-1], 28),
            ("trials for auto to match random at 20", "auto", curves["random"][19], 10),
        ):
            print_measurement(label, count_trials_to_reach(curves[engine], peer_regret), target)
        ax_better_count = np.sum(curves["ax"][4:] < curves["auto"][4:20])
        print_measurement("trials from 5 to 20 at which Ax has lower regret", ax_better_count, 0)
    regrets = benchmark.compute_regrets(runs.run_live_task, "auto", TASKS, 10, True)
    summarize_regrets("auto, given defaults", regrets, 5, 10)


def measure_optuna_sampler(benchmark):
    curves = [
        summarize_regrets(tuner, benchmark.compute_regrets(runs.run_live_task, tuner, TASKS, times[-1]), *times)
        for tuner, times in ((tuners.OWN_SAMPLER, (5, 10, 20, 22)), ("optuna-tpe", (5, 10, 20, 40)))
    ]
    trial_count = count_trials_to_reach(curves[0], curves[1][-1])
    print_measurement("trials for OptunaSampler to match Optuna at 40", trial_count, 22)


def list_live_curve_tasks(is_held_out):
    """Return the names of the live tasks with a fidelity that are held out, or of the others."""
    return [name for name, task in curve_tasks.TASKS.items() if task.fidelity and task.is_held_out == is_held_out]


def print_regrets_by_task(regrets):
    """Print each task's mean of `regrets`, which is indexed by task and seed, with its standard error."""
    standard_errors = regrets.std(axis=1, ddof=1) / np.sqrt(regrets.shape[1])
    print("  by task:", *map("{:.2f} ± {:.2f},".format, regrets.mean(axis=1), standard_errors, strict=True), flush=True)


def compare_early_stopping(benchmark, task_names, peers=tuners.PRUNING_TUNERS):
    """Compare early stopping with none, and with the pruners of `peers`, after each percentage of the steps."""
    print(*task_names)
    curves = {}
    for tuner in ("auto+auto", "auto", *peers):
        regrets = benchmark.compute_regrets(runs.run_recorded_curves, tuner, task_names, 1.0)
        curves[tuner] = summarize_regrets(tuner, regrets, 50, 100)
        print_regrets_by_task(regrets[:, :, -1])
    percentage = count_trials_to_reach(curves["auto+auto"], curves["auto"][-1])
    print_measurement("% of the steps to match no early stopping", percentage, 50)


def measure_recorded_curves(benchmark):
    compare_early_stopping(benchmark, HELD_OUT_RECORDED_SETS)


def measure_live_curves(benchmark):
    compare_early_stopping(benchmark, list_live_curve_tasks(is_held_out=True))


def measure_crossing_curves(benchmark):
    compare_early_stopping(benchmark, curve_tasks.CROSSING_TASK_NAMES, peers=())


def measure_tuning_curves(benchmark):
    excluded_names = {*HELD_OUT_RECORDED_SETS, *curve_tasks.CROSSING_TASK_NAMES, *list_live_curve_tasks(True)}
    compare_early_stopping(benchmark, [name for name in runs.list_curve_tasks() if name not in excluded_names], ())


def compare_fidelity(benchmark, task_names):
    """Compare a search with a fidelity with a plain one, and with Hyperband on the same parameter."""
    print(*task_names)
    for label, tuner, args, times in (
        ("with the fidelity", "auto", (8,), [8]),
        ("without it", "auto", (24, False), [6, 8, 24]),
        ("optuna-hyperband", "optuna-hyperband", (16,), [8, 16]),
    ):
        regrets = benchmark.compute_regrets(runs.run_with_fidelity, tuner, task_names, *args)
        summarize_regrets(label, regrets, *times)
        for time in times:
            print_regrets_by_task(regrets[:, :, time - 1])


def measure_fidelity(benchmark):
    compare_fidelity(benchmark, list_live_curve_tasks(is_held_out=True))


def measure_tuning_fidelity(benchmark):
    compare_fidelity(benchmark, list_live_curve_tasks(is_held_out=False))


def measure_time_budget(benchmark):
    task_names = list_scenario_tasks("clock")
    peer_regrets = [
        summarize_regrets(tuner, benchmark.compute_regrets(runs.run_time_budget, tuner, task_names), 100)[-1]
        for tuner in ("optuna-tpe", "optuna-gp")
    ]
    for label, budget_fraction in (("half", 1 / 2), ("a third of", 1 / 3)):
        regrets = benchmark.compute_regrets(runs.run_time_budget, "auto", task_names, budget_fraction)
        curve = summarize_regrets(f"auto, {label} the budget", regrets, 100)
        print_measurement(f"regret with {label} the budget", curve[-1], min(peer_regrets))


def measure_warm_start(benchmark):
    subsets = {"tuning": list(quality_tasks.load_recorded("earlier")), "held out": quality_tasks.HELD_OUT_TASK_NAMES}
    for subset_name, task_names in subsets.items():
        curves = {}
        for source_task in ("cold", "warm", "distant", "reversed"):
            regrets = benchmark.compute_regrets(runs.run_warm_start, "auto", task_names, source_task)
            curves[source_task] = summarize_regrets(f"{subset_name}: {source_task}", regrets, 8, 20, 50)
        trial_count = count_trials_to_reach(curves["warm"], curves["cold"][19])
        print_measurement("warm trials to match 20 cold ones", trial_count, 8)


def measure_noisy_objective(benchmark):
    regrets = benchmark.compute_regrets(runs.run_noisy_objective, "auto", list_scenario_tasks("noisy"))
    summarize_regrets("noisy", regrets, 1)


def run_checks(description, checks):
    """Run the checks named on the command line, or all. `checks` maps names to functions of a benchmark."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", default=list(checks), help=", ".join(checks))
    parser.add_argument("--suite", type=Path, help="the directory of the benchmark suite")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--slow-seeds", type=int, default=2, help="seed count for " + ", ".join(SLOW_TUNERS))
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--cache", type=Path, help="a directory that caches the peers' runs")
    options = parser.parse_args()
    if unknown_checks := set(options.checks) - set(checks):
        parser.error(f"unknown checks: {', '.join(sorted(unknown_checks))}")
    if options.suite:
        quality_tasks.add_suite_to_path(options.suite)
    elif suite_checks := set(options.checks) - SELF_CONTAINED_CHECKS:
        parser.error(f"--suite is required for: {', '.join(sorted(suite_checks))}")
    with ProcessPoolExecutor() as pool:
        for name in options.checks:
            print(f"\n{name}")
            checks[name](TrainingBenchmark(options, pool))


CHECKS = {
    "headline": measure_headline,
    "live": measure_live_training,
    "sampler": measure_optuna_sampler,
    "curves": measure_recorded_curves,
    "live_curves": measure_live_curves,
    "crossing_curves": measure_crossing_curves,
    "tuning_curves": measure_tuning_curves,
    "fidelity": measure_fidelity,
    "tuning_fidelity": measure_tuning_fidelity,
    "clock": measure_time_budget,
    "warm": measure_warm_start,
    "noisy": measure_noisy_objective,
}

if __name__ == "__main__":
    run_checks(__doc__, CHECKS)
