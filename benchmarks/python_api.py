"""Compare the CPU time of the Python interface with that of Optuna's equivalent, both with their default options.

    python benchmarks/python_api.py [run] [data] [study] [sampler]

Each figure is a whole program, with its imports and all its processes. The objective has 10 parameters and costs
nothing, apart from `data`, where it sums a 100 MB array.
"""

import os
import shutil
import statistics
import subprocess
import sys

from harness import run_checks

TRIAL_COUNTS = (20, 500)
PRELUDE = """
import math, sys
def compute_loss(params):
    return sum((x - 1) ** 2 - math.cos(3 * x) for x in params.values())
trial_count = int(sys.argv[1])
names = [f"x{index}" for index in range(10)]
"""
HPO_PRELUDE = """
import hpo_cli
space = {name: {"min": -5.0, "max": 5.0} for name in names}
manifest = {"objective": {"goal": "minimize"}, "search_space": space, "training": {"max_trials": trial_count}}
"""
OPTUNA_PRELUDE = """
import optuna
optuna.logging.set_verbosity(optuna.logging.ERROR)
def suggest_params(trial):
    return {name: trial.suggest_float(name, -5, 5) for name in names}
def open_study():
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("optuna.log"))
    return optuna.create_study(storage=storage, study_name="study", load_if_exists=True)
"""
DATA_SOURCE = """
import numpy
data = numpy.random.default_rng(0).random(12_500_000)
"""
HPO_RUN = 'hpo_cli.run(manifest | {"trial": {"function": lambda params: %s}, "resources": {"workers": 2}})'
OPTUNA_RUN = "open_study().optimize(lambda trial: %s, trial_count, n_jobs=2)"
HPO_STUDY = """
study = hpo_cli.Study(manifest | {"training": {"max_trials": 1000}}, "run")
for _ in range(trial_count):
    trial = study.ask()
    study.tell(trial.trial, compute_loss(trial.params))
"""
OPTUNA_STUDY = """
study = open_study()
for _ in range(trial_count):
    trial = study.ask()
    study.tell(trial, compute_loss(suggest_params(trial)))
"""
SAMPLER_STUDY = (
    "optuna.create_study(sampler=%s).optimize(lambda trial: compute_loss(suggest_params(trial)), trial_count)"
)


def measure_cpu_seconds(source, trial_count):
    """Return the user and system time of the program `source` and its descendants."""
    process = subprocess.Popen([sys.executable, "-c", PRELUDE + source, str(trial_count)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"this program failed:\n{source}")
    return usage.ru_utime + usage.ru_stime


def compare_programs(options, label, hpo_source, optuna_source, trial_count, keeps_state=False):
    """Print the median CPU time of both programs. Unless `keeps_state`, each repeat starts without a study."""
    rounds = []
    for _ in range(options.repeats):
        if not keeps_state:
            for name in os.listdir():
                shutil.rmtree(name) if os.path.isdir(name) else os.remove(name)
        rounds.append([measure_cpu_seconds(source, trial_count) for source in (hpo_source, optuna_source)])
    hpo_seconds, optuna_seconds = map(statistics.median, zip(*rounds, strict=True))
    print(f"{label:<44} hpo {hpo_seconds:6.2f} s   Optuna {optuna_seconds:6.2f} s")


def measure_run(options):
    hpo_source = HPO_PRELUDE + HPO_RUN % "compute_loss(params)"
    optuna_source = OPTUNA_PRELUDE + OPTUNA_RUN % "compute_loss(suggest_params(trial))"
    for trial_count in TRIAL_COUNTS:
        compare_programs(options, f"run, {trial_count} trials", hpo_source, optuna_source, trial_count)


def measure_data(options):
    hpo_source = HPO_PRELUDE + DATA_SOURCE + HPO_RUN % "compute_loss(params) + data.sum()"
    optuna_source = OPTUNA_PRELUDE + DATA_SOURCE + OPTUNA_RUN % "compute_loss(suggest_params(trial)) + data.sum()"
    compare_programs(options, "run, 20 trials over 100 MB", hpo_source, optuna_source, 20)


def measure_study(options):
    sources = (HPO_PRELUDE + HPO_STUDY, OPTUNA_PRELUDE + OPTUNA_STUDY)
    for trial_count in TRIAL_COUNTS:
        compare_programs(options, f"Study, {trial_count} trials", *sources, trial_count)
    compare_programs(options, "Study, reopened for one more trial", *sources, 1, keeps_state=True)


def measure_sampler(options):
    hpo_source = f"import hpo_cli{OPTUNA_PRELUDE}{SAMPLER_STUDY % 'hpo_cli.OptunaSampler()'}"
    optuna_source = OPTUNA_PRELUDE + SAMPLER_STUDY % None
    for trial_count in TRIAL_COUNTS:
        compare_programs(options, f"OptunaSampler, {trial_count} trials", hpo_source, optuna_source, trial_count)


CHECKS = {"run": measure_run, "data": measure_data, "study": measure_study, "sampler": measure_sampler}

if __name__ == "__main__":
    run_checks(__doc__, CHECKS)
