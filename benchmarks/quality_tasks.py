"""The tasks of the search-quality benchmark: those of the external suite, other YAHPO instances, and BBOB."""

import importlib
import json
import sys
import zlib
from functools import cache

import numpy as np

from hpo_cli.manifest.schema import Manifest

# No default of hpo was tuned on these instances or functions.
HELD_OUT_TASK_NAMES = [
    *(f"lcbench/{instance}" for instance in (167083, 167104, 167168, 167184, 168330, 168908, 189862, 189906)),
    *(f"rbv2_xgboost/{instance}" for instance in (3, 31, 1049, 40981)),
    *(f"rbv2_rpart/{instance}" for instance in (14, 1475, 40499)),
]
BBOB_FUNCTION_IDS = (1, 6, 9, 10, 15, 22)
_RANDOM_POINT_COUNT = 4000


class BbobTask:
    """A BBOB function with the suite's task interface. `bbob-15-30` is function 15 in 30 dimensions."""

    def __init__(self, name):
        import ioh

        function_id, dimension_count = map(int, name.split("-")[1:])
        self._problem = ioh.get_problem(function_id, 1, dimension_count)
        self.space = {f"x{axis}": {"type": "float", "min": -5.0, "max": 5.0} for axis in range(dimension_count)}

    def true_loss(self, params):
        """Return the function's value at `params`, minus its minimum."""
        return self._problem([params[name] for name in self.space]) - self._problem.optimum.y

    def loss(self, params, seed=0):
        return self.true_loss(params)


def add_suite_to_path(suite_directory):
    """Make the modules in `suite_directory` importable in this process."""
    sys.path.insert(0, str(suite_directory))


def import_suite():
    return importlib.import_module("suite")


def set_cache_name(name):
    """Return a decorator that sets the prefix of a run function's keys in `--cache`, independent of its name."""

    def set_attribute(run_function):
        run_function.cache_name = name
        return run_function

    return set_attribute


def derive_task_seed(task_name, seed):
    """Mix `task_name` into `seed`, so that tasks with the same space do not start with the same trials."""
    return zlib.crc32(f"{task_name} {seed}".encode())


def build_space(declarations):
    """Build hpo's `Space` from the `search_space` section of a manifest."""
    return Manifest(search_space=declarations).space


@cache
def load_recorded(file_stem):
    """Load the suite's `<file_stem>.json`."""
    return json.loads((import_suite().HERE / f"{file_stem}.json").read_text())


@cache
def load_task(task_name):
    return BbobTask(task_name) if task_name.startswith("bbob") else import_suite().load(task_name)


@cache
def get_regret_scale(task_name):
    """Return the losses at regret 0 (`best`, the best known) and 1 (`random`, the median best of 100 random trials).

    They are estimated if the suite has not recorded them.
    """
    if task_name in load_recorded("tasks"):
        return load_recorded("tasks")[task_name]
    task = load_task(task_name)
    space = build_space(task.space)
    rng = np.random.default_rng(0)

    def evaluate_points(points):
        return np.array([task.true_loss(space.decode_point(point)) for point in points])

    points = rng.random((_RANDOM_POINT_COUNT, len(space)))
    losses = evaluate_points(points)
    random_search_loss = float(np.quantile(losses, 1 - 0.5 ** (1 / 100)))
    if isinstance(task, BbobTask):
        return {"best": 0.0, "random": random_search_loss}

    # Estimate the best loss with a (20 + 300) evolution strategy.
    for step_size in np.geomspace(0.5, 0.02, 16):
        elite_indices = np.argsort(losses)[:20]
        mutations = step_size * rng.normal(size=(300, len(space))) * (rng.random((300, len(space))) < 0.5)
        offspring = np.clip(points[rng.choice(elite_indices, 300)] + mutations, 0, 1)
        points = np.vstack([points[elite_indices], offspring])
        losses = np.concatenate([losses[elite_indices], evaluate_points(offspring)])
    return {"best": float(losses.min()), "random": random_search_loss}
