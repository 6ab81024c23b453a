"""Compare PBT methods on real trainers.

    python benchmarks/pbt.py [CONTENDER...] [--trainers ...] [--seeds 20] [--cache DIRECTORY]

A contender is a method, then any of `,members=N`, `,length=FRACTION` of the trainer's steps, and `,strategy=NAME`.
The methods are the mutations `auto`, `perturb`, `noise` and `bandit`; `search`, which is the `auto` search with early
stopping on the same total steps; and `ray_pbt` and `ray_pb2`, which need tests/isolated.sh.

Each figure is the selected trial's mean loss with its standard error. The last column is the geometric mean over the
trainers, relative to the first contender's.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from pbt_trainers import TRAINERS, InMemoryWorker
from peers import ray_schedulers

from hpo_cli.core.formatting import format_table
from hpo_cli.engines.finalists import select_best_trial
from hpo_cli.manifest.resolve import resolve_defaults
from hpo_cli.manifest.schema import Manifest
from hpo_cli.testing.simulation import simulate

FIRST_SEED = 1000  # The defaults were tuned on other seeds.
DEFAULT_CONTENDERS = [
    "perturb",
    "noise",
    "bandit",
    "search",
    "auto",
    "auto,length=0.5",
    "ray_pbt",
]


def build_manifest(trainer_class, seed, **sections):
    manifest = Manifest(
        seed=seed,
        trial={"trainer": "in:memory"},
        objective={"metric": "loss"},
        search_space=trainer_class.space,
        **sections,
    )
    return resolve_defaults(manifest)


def run_pbt(mutation, trainer_class, seed, pop_size, max_steps, strategy):
    """Return the validation and test loss of the trial that PBT selects."""
    training = {"pop_size": pop_size, "max_steps": max_steps}
    manifest = build_manifest(trainer_class, seed, training=training, mutation=mutation, selection_strategy=strategy)
    worker = InMemoryWorker(trainer_class)

    def train_interval(trial):
        return worker.train(trial.id, trial.parent_id, trial.params, trial.seed, trial.max_steps)

    history = simulate(manifest, train_interval).history
    assert history.spent_steps <= pop_size * max_steps
    selected_trial = select_best_trial(manifest, history)
    return selected_trial.value, worker.test(selected_trial.id)


def run_search(trainer_class, seed, pop_size, max_steps, report_count=24):
    """Return the validation and test loss of a search with pruning, on the step budget of `pop_size` members.

    One simulated step is one report, which is `max_steps // report_count` training steps.
    """
    training = {"max_steps": report_count, "report_steps": 1, "max_total_steps": pop_size * report_count}
    manifest = build_manifest(trainer_class, seed, training=training, early_stopping="auto")
    trainers_by_number = {}

    def compute_learning_curve(trial):
        np.random.seed(trial.seed)
        trainer = trainer_class(trial.params)
        trainers_by_number[trial.number] = trainer
        return [trainer.train(trial.params, max_steps // report_count)["loss"] for _ in range(report_count)]

    selected_trial = select_best_trial(manifest, simulate(manifest, compute_learning_curve).history)
    return selected_trial.value, trainers_by_number[selected_trial.number].test()["loss"]


def run_contender(contender, trainer_name, seed):
    """Return the selected trial's validation and test loss."""
    method, *assignments = contender.split(",")
    options = dict(assignment.split("=") for assignment in assignments)
    trainer_class = TRAINERS[trainer_name]
    pop_size = int(options.get("members", 8))
    max_steps = round(trainer_class.max_steps * float(options.get("length", 1)))
    if method == "search":
        return run_search(trainer_class, seed, pop_size, max_steps)
    if method.startswith("ray_"):
        space = Manifest(search_space=trainer_class.space).space
        return ray_schedulers.run_scheduler(method, trainer_class, space, seed, pop_size, max_steps)
    return run_pbt(method, trainer_class, seed, pop_size, max_steps, options.get("strategy"))


def collect_losses(contender, trainer_name, seed_count, cache_directory):
    """Return the validation and test loss of each seed, running those that `cache_directory` lacks."""
    cache_path = cache_directory / f"{contender} {trainer_name}.json" if cache_directory else None
    losses = json.loads(cache_path.read_text()) if cache_path and cache_path.exists() else []
    for seed in range(FIRST_SEED + len(losses), FIRST_SEED + seed_count):
        losses.append(run_contender(contender, trainer_name, seed))
        if cache_path:
            cache_path.write_text(json.dumps(losses))
    return np.array(losses[:seed_count])


def print_loss_table(title, losses, options):
    """Print the means and standard errors of `losses`, which is indexed by contender, trainer and seed."""
    means = losses.mean(axis=2)
    standard_errors = losses.std(axis=2, ddof=1) / options.seeds**0.5
    rows = [[title, *options.trainers, "all"]]
    for contender, row_means, row_errors in zip(options.contenders, means, standard_errors, strict=True):
        cells = [f"{mean:.4f} ± {error:.4f}" for mean, error in zip(row_means, row_errors, strict=True)]
        ratio = np.exp(np.log(row_means / means[0]).mean())
        ratio_error = ratio * np.linalg.norm(row_errors / row_means) / len(row_means)
        rows.append([contender, *cells, f"{ratio:.3f} ± {ratio_error:.3f}"])
    print("\n".join(format_table(rows)), end="\n\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contenders", nargs="*", default=DEFAULT_CONTENDERS)
    parser.add_argument("--trainers", nargs="+", default=list(TRAINERS), choices=TRAINERS)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--cache", type=Path, help="a directory that caches results; code edits do not invalidate it")
    options = parser.parse_args()
    losses = np.array(
        [
            [collect_losses(contender, name, options.seeds, options.cache) for name in options.trainers]
            for contender in options.contenders
        ]
    )
    print_loss_table("validation", losses[..., 0], options)
    print_loss_table("test", losses[..., 1], options)


if __name__ == "__main__":
    main()
