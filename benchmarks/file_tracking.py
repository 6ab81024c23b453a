"""Measures the time that file tracking adds to a trial: its duration in a run, less that of the same script alone."""

import json
import shutil
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

from harness import measure_command, measure_new_run, run_checks

import hpo_cli
from hpo_cli.tracking.fingerprints import compute_fingerprint

TRIAL_COUNT = 8
REFERENCE_TRIAL_SECONDS = 10.0
READ_SOURCE = """
for directory in os.scandir("data"):
    for entry in os.scandir(directory):
        with open(entry.path, "rb") as file: file.read()
"""
WRITE_SOURCE = """
directory = f"outputs/{os.getpid()}"
os.makedirs(directory)
for index in range(1000):
    with open(f"{directory}/{index}.txt", "w") as file: file.write("x")
"""
TYPICAL_SOURCE = """
import numpy, scipy.stats, sklearn.ensemble
for epoch in range(10):
    with open("train.log", "a") as file: print(epoch, file=file)
    numpy.save("model.npy", numpy.full(1000, os.getpid()))
numpy.load("model.npy")
"""
# Imports are most of the typical trial's operations. A forked trial performs only these.
OUTPUT_SOURCE = """
for epoch in range(100):
    with open("train.log", "a") as file: print(epoch, file=file)
    if os.path.exists("model.bin"): os.remove("model.bin")
    with open("model.bin", "w") as file: print(os.getpid(), file=file)
"""


def write_data_set(file_count):
    for index in range(file_count):
        directory = Path("data", str(index // 500))
        if index % 500 == 0:
            directory.mkdir(parents=True)
        (directory / f"{index}.bin").write_bytes(b"x")


def measure_trials(source, repeat_count):
    """Return the median seconds of `source` alone, of the first trial in a run, and of a later one."""
    Path("train.py").write_text(f"import os\n{source}\nprint('loss: 1')")
    manifest = {
        "trial": {"command": f"{sys.executable} train.py {{args}}", "fresh_process": True},
        "engine": "random",
        "objective": {"metric": "loss", "goal": "minimize"},
        "search_space": {"x": {"min": 0.0, "max": 1.0}},
        "training": {"max_trials": TRIAL_COUNT},
        "resources": {"workers": 1},
    }
    Path("hpo.yaml").write_text(json.dumps(manifest))
    alone, first, later = [], [], []
    for _ in range(repeat_count):
        alone += [measure_command(sys.executable, "train.py").seconds for _ in range(TRIAL_COUNT // 2)]
        measure_new_run("hpo.yaml")
        # From one start to the next, so that settling the files and fingerprinting the inputs are included.
        events = map(json.loads, Path("run/journal.jsonl").read_text().splitlines())
        start_times = [event["time"] for event in events if event["event"] == "start"]
        assert len(start_times) == len(hpo_cli.load("run").trials), "a trial was restarted"
        intervals = [end - start for start, end in pairwise(start_times)]
        first.append(intervals[0])
        later += intervals[1:]
        shutil.rmtree("outputs", ignore_errors=True)
    return [statistics.median(seconds) for seconds in (alone, first, later)]


def print_overhead(label, source, options):
    """The cost of running an empty script through `hpo`, which is not tracking's, is subtracted."""
    empty_timings = measure_trials("", options.repeats)
    timings = measure_trials(source, options.repeats)
    alone, first, later = (seconds - empty for seconds, empty in zip(timings, empty_timings, strict=True))
    print(f"{label}: {alone:.3f} s alone")
    for name, seconds in (("a worker's first trial", first - alone), ("a later trial", later - alone)):
        print(f"  {name}: {seconds:+.3f} s, or {seconds / REFERENCE_TRIAL_SECONDS:.1%} of a 10 s trial")


def check_typical(options):
    print_overhead("imports scikit-learn, appends to a log and saves a model ten times", TYPICAL_SOURCE, options)


def check_outputs(options):
    print_overhead("appends to a log and replaces a model 100 times", OUTPUT_SOURCE, options)


def check_reads(options):
    write_data_set(100_000)
    print_overhead("reads 100,000 files", READ_SOURCE, options)


def check_writes(options):
    print_overhead("writes 1,000 files", WRITE_SOURCE, options)


def check_million(options):
    write_data_set(1_000_000)
    start_time = time.perf_counter()
    compute_fingerprint(f"{Path.cwd()}/data/**/*.bin")
    print(f"checking 1,000,000 input files for a change: {time.perf_counter() - start_time:.1f} s")


CHECKS = {
    "typical": check_typical,
    "outputs": check_outputs,
    "reads": check_reads,
    "writes": check_writes,
    "million": check_million,
}

if __name__ == "__main__":
    run_checks(__doc__, CHECKS)
