"""Measure the latency of `hpo best`, and of `hpo add` and `hpo stop` on a live run."""

import subprocess
import time
from pathlib import Path

from harness import HPO, measure_command, measure_interleaved, measure_new_run, run_checks, write_manifest

import hpo_cli

SLOW_TRIAL_SOURCE = """
import time

def objective(params):
    for step in range(1, 1000):
        yield {"loss": params["x0"] ** 2 + 1 / step}
        time.sleep(0.5)
"""


def measure_best(options):
    """Time `hpo best` from its cache, and with `--trial`, which reads the journal."""
    for trial_count in (100, 10_000):
        measure_new_run(write_manifest("compute_loss", engine="random", training={"max_trials": trial_count}))
        cached_timing, journal_timing = measure_interleaved(
            options.repeats,
            lambda: measure_command(HPO, "best", "run"),
            lambda: measure_command(HPO, "best", "run", "--trial", 7),
        )
        print(
            f"{trial_count:,} trials: hpo best {cached_timing.seconds:.2f} s; "
            f"from the journal (--trial) {journal_timing.seconds:.2f} s"
        )


def measure_control_requests(options):
    """Time each command. It exits only after the runner has handled the request, so this bounds the latency."""
    Path("slow.py").write_text(SLOW_TRIAL_SOURCE)
    manifest_path = write_manifest("compute_loss", trial={"function": "slow.py:objective"}, training={"max_trials": 10})
    with subprocess.Popen([HPO, "run", manifest_path, "--run-dir", "run", "--quiet"], stdout=subprocess.DEVNULL):
        while not (Path("run/trials/0").exists() and hpo_cli.load("run").trials[0].value):
            time.sleep(0.1)
        for arguments in (["add", "run", "x0=1"], ["stop", "run", "--trial", "0"], ["stop", "run"]):
            print(f"hpo {' '.join(arguments)}: {measure_command(HPO, *arguments).seconds:.2f} s")


if __name__ == "__main__":
    run_checks(__doc__, {"best": measure_best, "requests": measure_control_requests})
