"""Compare search quality with Optuna's, under an outcome constraint and with multiple objectives.

python benchmarks/goals.py --suite PATH [--cache DIRECTORY] [CHECK ...]

docs/benchmarks.md explains the method.
"""

import os
import time

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Must precede the import of numpy.

import goal_runs as runs
import training
from quality import count_trials_to_reach, print_measurement
from training import list_scenario_tasks, summarize_regrets

REPORTED_TRIAL_COUNTS = (20, 35, 50, 100)


def compare_on_scenario(benchmark, scenario_name, run_function, targets):
    """Print each tuner's regret. `targets` maps a peer to the trials within which to match its 100."""
    task_names = list_scenario_tasks(scenario_name)
    curves = {}
    for tuner in ("auto", "tpe", "optuna-tpe", "optuna-gp"):
        regrets = benchmark.compute_regrets(run_function, tuner, task_names)
        curves[tuner] = summarize_regrets(tuner, regrets, *REPORTED_TRIAL_COUNTS)
    for peer, target in targets.items():
        trial_count = count_trials_to_reach(curves["auto"], curves[peer][-1])
        print_measurement(f"trials for auto to match {peer} at 100", trial_count, target)


def measure_outcome_constraint(benchmark):
    compare_on_scenario(benchmark, "limit", runs.run_constrained, {"optuna-tpe": 20, "optuna-gp": 50})


def measure_two_objectives(benchmark):
    compare_on_scenario(benchmark, "pareto", runs.run_two_objectives, {"optuna-tpe": 20, "optuna-gp": 35})
    regrets = benchmark.compute_regrets(runs.run_two_objectives, "auto", list_scenario_tasks("pareto"), 100, "seconds")
    summarize_regrets("auto, in plain seconds", regrets, *REPORTED_TRIAL_COUNTS)


def measure_dtlz(benchmark):
    """Print the final non-dominated volume fraction on each DTLZ problem."""
    for objective_count in (3, 4):
        for trial_count in (100, 1000):
            for tuner in ("auto", "tpe", "optuna-tpe", "optuna-nsga"):
                curves = benchmark.compute_regrets(
                    runs.measure_nondominated_volume, tuner, runs.DTLZ_PROBLEMS, objective_count, trial_count
                )
                cells = [f"{fraction:.3f}" for fraction in curves[:, :, -1].mean(axis=1)]
                print(f"{objective_count} objectives, {trial_count} trials, {tuner:<12}", *cells)


def measure_cpu_seconds(function, *args):
    start_time = time.process_time()
    function(*args)
    return time.process_time() - start_time


def measure_overhead(benchmark):
    """Compare CPU time with Optuna's GP, and measure the time per trial of multi-objective TPE."""
    task_name = list_scenario_tasks("limit")[0]
    for label, run_function in (("limit", runs.run_constrained), ("pareto", runs.run_two_objectives)):
        # Warm-up runs keep import time out of the measurement.
        run_function("auto", task_name, 0, 10)
        run_function("optuna-gp", task_name, 0, 12)
        hpo_seconds = measure_cpu_seconds(run_function, "auto", task_name, 0)
        peer_seconds = measure_cpu_seconds(run_function, "optuna-gp", task_name, 0)
        description = f"{label}: fraction of the CPU time of Optuna's GP ({peer_seconds:.0f} s)"
        print_measurement(description, hpo_seconds / peer_seconds, 0.1)
    for objective_count in (2, 4):
        cells = []
        for trial_count in (1000, 10_000):
            seconds = measure_cpu_seconds(runs.run_dtlz, "tpe", "dtlz2", 0, objective_count, trial_count)
            cells.append(f"{1000 * seconds / trial_count:.2f}")
        print(f"{objective_count} objectives, ms per trial over 1,000 and over 10,000 trials:", *cells)


CHECKS = {
    "limit": measure_outcome_constraint,
    "pareto": measure_two_objectives,
    "standard": measure_dtlz,
    "speed": measure_overhead,
}

if __name__ == "__main__":
    training.run_checks(__doc__, CHECKS)
