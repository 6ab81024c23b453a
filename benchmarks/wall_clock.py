"""The wall-clock time that hpo needs to match Optuna's result on five training scripts. See docs/benchmarks.md.

Each run is cached, so an interrupted benchmark resumes, and --summary works on a partial set.
"""

import argparse
import compileall
import hashlib
import json
import statistics
import sys
from dataclasses import asdict
from pathlib import Path

import wall_clock_runs
from harness import REPOSITORY_ROOT
from wall_clock_runs import TASKS_DIRECTORY, WORKER_COUNT
from wall_clock_statistics import (
    TrialRecord,
    TuningRun,
    compute_censored_median,
    compute_geometric_mean,
    compute_target_loss,
)

SCRIPT_NAMES = ("pytorch_cnn", "lightning_mlp", "transformers_finetune", "lightgbm_trees", "sb3_ppo")
PEERS = ("subprocess", "in-process")
_FIRST_SEED_BY_PEER = {"subprocess": 0, "in-process": 1000}  # Distinct, so that their results are independent.
_ASSUMED_TRAINED_FRACTION = 0.6  # Of a full training, on average under pruning. Only the time estimate uses it.


class ScriptBenchmark:
    """The cached runs on one script. Editing the script or its manifest selects a new cache directory."""

    def __init__(self, script_name, options):
        self.name = script_name
        self._options = options
        sources = b"".join((TASKS_DIRECTORY / f"{script_name}{suffix}").read_bytes() for suffix in (".py", ".yaml"))
        digest = hashlib.sha256(sources).hexdigest()[:8]
        self._directory = options.cache / f"{script_name}-{options.trials}-trials-{WORKER_COUNT}-cores-{digest}"

    def get_calibration(self):
        """Return the script's start-up and training seconds, which are measured on first use."""
        path = self._directory / "calibration.json"
        if not path.exists():
            self._write_json(path, wall_clock_runs.calibrate_script(self.name))
        return json.loads(path.read_text())

    def read_runs(self, tuner):
        """Return the cached runs of `tuner`, which is "hpo" or one of `PEERS`, by seed."""
        runs = {}
        for path in self._directory.glob(f"{tuner}-*.json"):
            record = json.loads(path.read_text())
            trials = [TrialRecord(*trial) for trial in record["trials"]]
            runs[int(path.stem.rpartition("-")[2])] = TuningRun(record["seconds"], trials)
        return dict(sorted(runs.items()))

    def get_target_loss(self):
        return compute_target_loss([run for peer in PEERS for run in self.read_runs(peer).values()])

    def get_peer_seconds(self, peer):
        """Return the median duration of the runs of `peer`, or an estimate if there are none."""
        if runs := self.read_runs(peer):
            return statistics.median(run.seconds for run in runs.values())
        calibration = self.get_calibration()
        trials_per_worker = self._options.trials / WORKER_COUNT
        startup_count = trials_per_worker if peer == "subprocess" else 1
        training_count = trials_per_worker * _ASSUMED_TRAINED_FRACTION
        return startup_count * calibration["startup_seconds"] + training_count * calibration["training_seconds"]

    def get_hpo_timeout(self):
        return self._options.cap * self.get_peer_seconds("in-process")

    def list_missing_peer_runs(self):
        """Return the peer and the seed of each Optuna run that is not cached."""
        seed_counts = {"subprocess": self._options.subprocess_seeds, "in-process": self._options.in_process_seeds}
        runs = [(peer, _FIRST_SEED_BY_PEER[peer] + index) for peer in PEERS for index in range(seed_counts[peer])]
        return [(peer, seed) for peer, seed in runs if seed not in self.read_runs(peer)]

    def is_hpo_run_missing(self, seed):
        """Return whether `seed` has no run, or one that ended at an earlier, easier target or a lower cap."""
        run = self.read_runs("hpo").get(seed)
        return run is None or (run.best_loss > self.get_target_loss() and run.seconds < self.get_hpo_timeout())

    def run_missing(self, hpo_seed):
        """Run the missing Optuna runs, which determine the target, and then hpo with `hpo_seed` if it is missing."""
        for peer, seed in self.list_missing_peer_runs():
            self._save_run(peer, seed, wall_clock_runs.run_optuna(self.name, peer, seed, self._options.trials))
        if self.is_hpo_run_missing(hpo_seed):
            run = wall_clock_runs.run_hpo(self.name, hpo_seed, self.get_target_loss(), self.get_hpo_timeout())
            self._save_run("hpo", hpo_seed, run)

    def _save_run(self, tuner, seed, run):
        self._write_json(self._directory / f"{tuner}-{seed}.json", asdict(run))
        statuses = [trial.status for trial in run.trials]
        counts = ", ".join(f"{statuses.count(status)} {status}" for status in sorted(set(statuses)))
        print(f"{self.name}, {tuner}, seed {seed}: {run.seconds:.1f} s, best loss {run.best_loss:.5g} ({counts})")

    def _write_json(self, path, record):
        self._directory.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(".tmp")
        temporary_path.write_text(json.dumps(record))
        temporary_path.replace(path)


def print_time_estimate(benchmarks, hpo_seeds):
    """Print each script's calibration, and the time that the missing runs will take."""
    peer_seconds = max_hpo_seconds = 0
    for benchmark in benchmarks:
        calibration = benchmark.get_calibration()
        print(
            f"{benchmark.name}: {calibration['startup_seconds']:.1f} s of start-up "
            f"and {calibration['training_seconds']:.1f} s of training"
        )
        peer_seconds += sum(benchmark.get_peer_seconds(peer) for peer, _ in benchmark.list_missing_peer_runs())
        max_hpo_seconds += sum(map(benchmark.is_hpo_run_missing, hpo_seeds)) * benchmark.get_hpo_timeout()
    print(f"Remaining: about {peer_seconds / 60:.0f} min for Optuna, and up to {max_hpo_seconds / 60:.0f} min for hpo.")


def print_summary(benchmarks):
    """Print a Markdown table with a row for each of `benchmarks` that has a run of every tuner."""
    rows = [
        [
            "script",
            "target",
            "Optuna, subprocess",
            "Optuna, in-process",
            "`hpo`, by seed",
            "ratio to subprocess",
            "ratio to in-process",
            "control",
        ]
    ]
    ratio_rows = []
    for benchmark in benchmarks:
        if not all(map(benchmark.read_runs, ("hpo", *PEERS))):
            print(f"{benchmark.name} is omitted: it has no run yet of one of the tuners.")
            continue
        target_loss = benchmark.get_target_loss()
        peer_seconds = [benchmark.get_peer_seconds(peer) for peer in PEERS]
        hpo_times = [run.find_time_to_target(target_loss) for run in benchmark.read_runs("hpo").values()]
        ratios = [compute_censored_median(hpo_times) / seconds for seconds in peer_seconds]
        peer_runs = [run for peer in PEERS for run in benchmark.read_runs(peer).values()]
        ratios.append(
            compute_censored_median([run.find_time_to_target(target_loss) / run.seconds for run in peer_runs])
        )
        ratio_rows.append(ratios)
        metric, sign = wall_clock_runs.read_objective(benchmark.name)
        rows.append(
            [
                benchmark.name,
                f"{metric} {sign * target_loss:.4g}",
                *(f"{seconds:.0f} s" for seconds in peer_seconds),
                ", ".join(f"{seconds:.0f}" for seconds in hpo_times) + " s",
                *(f"{ratio:.2f}" for ratio in ratios),
            ]
        )
    if not ratio_rows:
        return
    means = [f"{compute_geometric_mean(column):.2f}" for column in zip(*ratio_rows, strict=True)]
    rows.append([f"geometric mean of {len(ratio_rows)}", "", "", "", "", *means])
    header, *lines = (f"| {' | '.join(row)} |" for row in rows)
    print("", header, "|---" * len(rows[0]) + "|", *lines, sep="\n")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("scripts", nargs="*", choices=SCRIPT_NAMES, help="the scripts to tune, or all if none is named")
    parser.add_argument("--trials", type=int, default=40, help="the number of trials in each Optuna run")
    parser.add_argument("--seeds", type=int, default=3, help="the number of hpo runs for each script")
    parser.add_argument("--subprocess-seeds", type=int, default=1, help="the same for Optuna with subprocesses")
    parser.add_argument("--in-process-seeds", type=int, default=2, help="the same for Optuna in-process")
    parser.add_argument("--cap", type=float, default=1.5, help="hpo's timeout, as a multiple of the in-process time")
    parser.add_argument("--cache", type=Path, default=REPOSITORY_ROOT / "build/wall-clock", help="the result directory")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--estimate", action="store_true", help="only calibrate the scripts and estimate the time")
    action.add_argument("--summary", action="store_true", help="only summarize the cached runs")
    options = parser.parse_args()
    if min(options.trials, options.seeds, options.subprocess_seeds, options.in_process_seeds, options.cap) <= 0:
        parser.error("--trials, --cap and each number of seeds must be positive")
    return options


def main():
    options = parse_options()
    sys.stdout.reconfigure(line_buffering=True)
    benchmarks = [ScriptBenchmark(script_name, options) for script_name in options.scripts or SCRIPT_NAMES]
    if not options.summary:
        print_time_estimate(benchmarks, range(options.seeds))
        if options.estimate:
            return
        compileall.compile_dir(REPOSITORY_ROOT / "hpo_cli", quiet=1)  # pip does this for an installed package.
        for hpo_seed in range(options.seeds):
            for benchmark in benchmarks:
                benchmark.run_missing(hpo_seed)
    print_summary(benchmarks)


if __name__ == "__main__":
    main()
