"""Compare search quality with Optuna's, and plot the regret curves. docs/benchmarks.md explains the method.

python benchmarks/quality.py --suite PATH [--recorded-peers] [CHECK ...]
"""

import argparse
import json
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Must precede the import of numpy.

import numpy as np
import quality_runs as runs
import quality_tasks as tasks

TRIAL_BUDGET = 100
EPOCH_BUDGET = 1040
PLOT_PATH = Path(__file__).parents[1] / "build" / "regret.png"
LINE_STYLES = {
    "random": ("random", "#999999", ":"),
    "optuna-tpe": ("Optuna TPE", "#d55e00", "--"),
    "optuna-gp": ("Optuna GP", "#0072b2", "--"),
    "tpe": ("hpo tpe", "#d55e00", "-"),
    "auto": ("hpo auto", "#0072b2", "-"),
}


class QualityBenchmark:
    """Executes seeded runs in a process pool, and caches their curves."""

    def __init__(self, options, pool):
        self.options = options
        self.suite_task_names = list(tasks.load_recorded("tasks"))
        self._pool = pool
        self._curves = {}
        if options.cache and options.cache.exists():
            self._curves = json.loads(options.cache.read_text())

    def compute_mean_curve(self, run_function, tuner, task_names, *args, max_seeds=None):
        """Average the curves of `run_function` over `task_names` and at most `max_seeds` seeds."""
        options = self.options
        seed_count = min(max_seeds or options.seeds, options.seeds)
        seeds = range(options.first_seed, options.first_seed + seed_count)
        calls = [(tuner, task_name, seed, *args) for task_name in task_names for seed in seeds]
        calls_by_key = {f"{run_function.cache_name}{call}": call for call in calls}
        futures = {
            key: self._pool.submit(run_function, *call) for key, call in calls_by_key.items() if key not in self._curves
        }
        self._curves |= {key: future.result() for key, future in futures.items()}
        if options.cache and tuner.startswith("optuna"):
            optuna_curves = {key: curve for key, curve in self._curves.items() if "('optuna" in key}
            options.cache.write_text(json.dumps(optuna_curves))
        # Clip at 0: a surrogate can return an outlier below its best known loss, which would dominate the mean.
        return np.maximum([self._curves[key] for key in calls_by_key], 0).mean(axis=0)

    def compute_regret_curve(self, tuner, task_names):
        """Return the mean regret after each trial, from the suite's recording if `--recorded-peers` applies."""
        if task_names == self.suite_task_names and self.options.recorded_peers:
            recorded_runs = tasks.load_recorded("peers")
            if tuner in recorded_runs:
                return np.mean([recorded_runs[tuner][name]["regret"] for name in task_names], axis=0)
        max_seeds = self.options.slow_seeds if tuner == "optuna-gp" else None
        return self.compute_mean_curve(runs.run_trial_budget, tuner, task_names, TRIAL_BUDGET, max_seeds=max_seeds)


def count_trials_to_reach(curve, threshold):
    """Return the first 1-based trial or epoch at which `curve` is at most `threshold`, or infinity."""
    return int(np.argmax(curve <= threshold)) + 1 if curve.min() <= threshold else np.inf


def print_measurement(label, value, target=None, note=""):
    """Print one table row, and whether `value` is at most `target`."""
    target_text = ""
    if target is not None:
        target_text = f"at most {target:.3g}: {'met' if value <= target else 'MISSED'}"
    print(f"{label:<62} {value:>8.3g}  {target_text:<24} {note}".rstrip(), flush=True)


def compare_tuners(benchmark, task_names):
    """Print each tuner's regret and the trials that hpo needs to match Optuna. Return the curves by tuner."""
    curves = {tuner: benchmark.compute_regret_curve(tuner, task_names) for tuner in LINE_STYLES}
    for tuner, curve in curves.items():
        note = f"at 25: {curve[24]:.2f}, at 50: {curve[49]:.2f}"
        print_measurement(f"{tuner}: regret at 100 trials", curve[-1], note=note)
    for engine, peer, target in (("auto", "optuna-tpe", 25), ("auto", "optuna-gp", 45), ("tpe", "optuna-tpe", 40)):
        trial_count = count_trials_to_reach(curves[engine], curves[peer][-1])
        print_measurement(f"{engine}: trials to match {peer} at 100", trial_count, target)
    return curves


def measure_suite(benchmark):
    plot_regret(compare_tuners(benchmark, benchmark.suite_task_names), benchmark.options.picture)


def measure_held_out(benchmark):
    compare_tuners(benchmark, tasks.HELD_OUT_TASK_NAMES)


def measure_parallel_efficiency(benchmark):
    """Compare the trials that four workers and one worker need to match Optuna."""
    task_names = benchmark.suite_task_names
    serial_curve = benchmark.compute_regret_curve("auto", task_names)
    parallel_curve = benchmark.compute_mean_curve(runs.run_trial_budget, "auto", task_names, TRIAL_BUDGET, 4)
    for peer in ("optuna-tpe", "optuna-gp"):
        peer_regret = benchmark.compute_regret_curve(peer, task_names)[-1]
        parallel_count = count_trials_to_reach(parallel_curve, peer_regret)
        serial_count = count_trials_to_reach(serial_curve, peer_regret)
        note = f"{parallel_count} trials against {serial_count}"
        print_measurement(f"auto: 4 at a time over 1, to match {peer}", parallel_count / serial_count, 1.3, note)


def measure_asha(benchmark):
    """Count the epochs that ASHA needs to match Optuna's Hyperband on the LCBench tasks."""
    for label, all_task_names in (("suite", benchmark.suite_task_names), ("held out", tasks.HELD_OUT_TASK_NAMES)):
        task_names = [name for name in all_task_names if name.startswith("lcbench")]
        if label == "suite" and benchmark.options.recorded_peers:
            recorded_runs = tasks.load_recorded("peers_early_stopping")
            peer_regret = min(regrets[str(EPOCH_BUDGET)] for regrets in recorded_runs.values())
        else:
            peer_regret = benchmark.compute_mean_curve(
                runs.run_epoch_budget, "optuna-tpe", task_names, EPOCH_BUDGET, max_seeds=10
            )[-1]
        for tuner, target in (("auto", 347), ("tpe", None)):
            curve = benchmark.compute_mean_curve(runs.run_epoch_budget, tuner, task_names, EPOCH_BUDGET)
            print_measurement(
                f"{tuner}, {label}: epochs to match Hyperband at {EPOCH_BUDGET}",
                count_trials_to_reach(curve, peer_regret),
                target,
                note=f"regret at {EPOCH_BUDGET}: {curve[-1]:.2f} against {peer_regret:.2f}",
            )


def compare_final_regret(benchmark, label, task_names, trial_count):
    """Print the regret of `tpe` and `gp_bo` after `trial_count` trials, with Optuna's TPE as the target."""

    def compute_final_regrets(tuner):
        max_seeds = benchmark.options.slow_seeds
        return [
            benchmark.compute_mean_curve(runs.run_trial_budget, tuner, [name], trial_count, max_seeds=max_seeds)[-1]
            for name in task_names
        ]

    peer_regrets = compute_final_regrets("optuna-tpe")
    for tuner in ("tpe", "gp_bo"):
        regrets = compute_final_regrets(tuner)
        print_measurement(
            f"{tuner}: regret, {label}, {trial_count} trials",
            np.mean(regrets),
            np.mean(peer_regrets),
            note=f"no worse on {np.less_equal(regrets, peer_regrets).sum()} of {len(task_names)} tasks",
        )


def measure_long_runs(benchmark):
    bbob_task_names = [f"bbob-{function_id}-10" for function_id in tasks.BBOB_FUNCTION_IDS]
    compare_final_regret(benchmark, "10-dimensional BBOB", bbob_task_names, 1000)
    compare_final_regret(benchmark, "every third task of the suite", benchmark.suite_task_names[::3], 1000)


def measure_high_dimensions(benchmark):
    bbob_task_names = [f"bbob-{function_id}-30" for function_id in tasks.BBOB_FUNCTION_IDS]
    compare_final_regret(benchmark, "30-dimensional BBOB", bbob_task_names, 200)


def measure_robustness(benchmark):
    """Measure how well each tuner avoids a failing region, and avoids duplicates in a finite space."""
    for tuner in ("optuna-tpe", "tpe", "gp_bo"):
        for problem in ("inside", "edge"):
            failure_rate = benchmark.compute_mean_curve(runs.run_with_failures, tuner, [problem], TRIAL_BUDGET).mean()
            target = None if tuner == "optuna-tpe" else 0.2
            print_measurement(f"{tuner}: fraction of trials that fail, optimum {problem}", failure_rate, target)
        (distinct_count,) = benchmark.compute_mean_curve(runs.count_distinct_configs, tuner, [""], 60)
        print_measurement(f"{tuner}: points of 60 visited in 60 trials", distinct_count)


def plot_regret(curves, output_path):
    """Plot the mean regret `curves`, marking where `auto` reaches the final regret of each Optuna sampler."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for tuner, (label, color, line_style) in LINE_STYLES.items():
        axes.plot(np.arange(1, TRIAL_BUDGET + 1), curves[tuner], line_style, color=color, label=label)
    for peer in ("optuna-tpe", "optuna-gp"):
        regret = curves[peer][-1]
        trial_count = count_trials_to_reach(curves["auto"], regret)
        if trial_count <= TRIAL_BUDGET:
            axes.plot([trial_count, TRIAL_BUDGET], [regret, regret], "o-", color="black", linewidth=0.6, markersize=3)
            label = f"{trial_count} trials"
            axes.annotate(label, (trial_count, regret), (-4, -11), textcoords="offset points", ha="right")
    axes.set(xlabel="trials", ylabel="mean regret over 15 tasks (lower is better)", xlim=(0, 101), ylim=(0, 2))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=2)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_path, dpi=100)


CHECKS = {
    "suite": measure_suite,
    "parallel": measure_parallel_efficiency,
    "asha": measure_asha,
    "held_out": measure_held_out,
    "long": measure_long_runs,
    "wide": measure_high_dimensions,
    "robust": measure_robustness,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"any of {', '.join(CHECKS)} (default: all)")
    parser.add_argument("--suite", type=Path, required=True, help="the directory that contains suite.py")
    parser.add_argument("--recorded-peers", action="store_true", help="use the suite's recorded Optuna curves")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--slow-seeds", type=int, default=3, help="seed count for Optuna's GP, `long` and `wide`")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--cache", type=Path, help="a JSON file that caches Optuna's runs")
    parser.add_argument("--picture", type=Path, default=PLOT_PATH)
    options = parser.parse_args()
    if unknown_checks := set(options.checks) - set(CHECKS):
        parser.error(f"unknown checks: {', '.join(sorted(unknown_checks))}")
    if not (options.suite / "suite.py").is_file():
        parser.error(f"{options.suite} does not contain suite.py")
    tasks.add_suite_to_path(options.suite)
    with ProcessPoolExecutor(options.jobs, initializer=tasks.add_suite_to_path, initargs=(options.suite,)) as pool:
        benchmark = QualityBenchmark(options, pool)
        for name in options.checks or CHECKS:
            print(f"\n{name}", flush=True)
            CHECKS[name](benchmark)


if __name__ == "__main__":
    main()
