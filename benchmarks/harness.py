"""Utilities for benchmarks that time entire processes in a temporary directory."""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

BENCHMARKS_DIRECTORY = Path(__file__).resolve().parent
REPOSITORY_ROOT = BENCHMARKS_DIRECTORY.parent
HPO = str(Path(sys.executable).with_name("hpo"))
NETWORK_ISOLATION_PREFIX = ["sh", str(REPOSITORY_ROOT / "tests/isolated.sh")]
WORKLOADS_PATH = BENCHMARKS_DIRECTORY / "workloads.py"


@dataclass
class Timing:
    """The wall-clock time, memory use and standard output of one process."""

    seconds: float
    peak_megabytes: float
    """The peak resident memory of the process, excluding its children."""
    stdout: str


def measure_command(*command, exit_codes=(0,)):
    """Run `command` and return its `Timing`. Exit with its stderr if its exit code is not in `exit_codes`."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        peak_bytes = 0
        start_time = time.perf_counter()
        process = psutil.Popen(list(map(str, command)), stdout=stdout, stderr=stderr)
        while process.poll() is None:
            peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(min(0.02, 0.002 + (time.perf_counter() - start_time) / 200))
        seconds = time.perf_counter() - start_time
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode not in exit_codes:
            sys.exit(f"{command} exited with code {process.returncode}:\n{stderr.read()}")
        return Timing(seconds, peak_bytes / 1e6, stdout.read())


def read_cpu_seconds(process):
    """Return the CPU time of `process` and its descendants, including those that have exited."""
    seconds = 0.0
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            times = member.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    return seconds


def measure_interleaved(repeat_count, *measurements):
    """Return the median `Timing` of each of `measurements`, interleaved so that load affects all equally."""
    rounds = [[measure() for measure in measurements] for _ in range(repeat_count)]
    return [
        sorted(timings, key=lambda timing: timing.seconds)[repeat_count // 2] for timings in zip(*rounds, strict=True)
    ]


def write_manifest(workload_name, parameter_count=10, args=None, **sections):
    """Write a manifest for a function or trainer in workloads.py, overridden by `sections`, and return its path."""
    trial_kind = "trainer" if workload_name[0].isupper() else "function"
    defaults = {
        "trial": {trial_kind: f"{WORKLOADS_PATH}:{workload_name}", "args": args or {}},
        "objective": {"metric": "loss", "goal": "minimize"},
        "search_space": {f"x{i}": {"min": -5.0, "max": 5.0} for i in range(parameter_count)},
        "resources": {"workers": 1},
    }
    Path("hpo.yaml").write_text(json.dumps(defaults | sections))
    return "hpo.yaml"


def measure_new_run(manifest_path, *overrides):
    """Time `hpo run` into a new directory `run`, with each of `overrides` as a `--set` option."""
    shutil.rmtree("run", ignore_errors=True)
    set_options = [f"--set={override}" for override in overrides]
    return measure_command(HPO, "run", manifest_path, "--run-dir", "run", *set_options)


def get_report_megabytes():
    return Path("run/report.html").stat().st_size / 1e6


def format_mean(values):
    """Format the mean of `values` with its standard error, if there are several."""
    if len(values) == 1:
        return f"{values[0]:.4g}"
    return f"{statistics.mean(values):.4g} ± {statistics.stdev(values) / len(values) ** 0.5:.2g}"


def run_checks(description, checks):
    """Run the checks named on the command line, or all of them, each in a new temporary directory.

    `checks` maps each name to a function that takes the parsed options and prints its measurements.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=", ".join(checks))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--mnist", type=lambda path: Path(path).resolve(), help="a torchvision root with the MNIST files"
    )
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for name in options.checks or checks:
        with tempfile.TemporaryDirectory() as working_directory:
            os.chdir(working_directory)
            checks[name](options)
            os.chdir(BENCHMARKS_DIRECTORY)
