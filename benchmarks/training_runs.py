"""Single seeded runs of one tuner on live training, recorded curves or a scenario. Each returns regret over time.

`live_tasks` is imported on first use, so that the other runs do not need scikit-learn.
"""

import importlib
import json
import math
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np
import quality_tasks
from peers import tuners
from quality_tasks import build_space, derive_task_seed, set_cache_name

from hpo_cli.engines.finalists import select_best_trial
from hpo_cli.manifest.schema import Manifest
from hpo_cli.testing.simulation import simulate

MAX_REGRET = 3.0
_LIVE_SCALES_PATH = Path(__file__).with_name("live_scales.json")


def run_hpo(tuner, declarations, objective_function, seed, imported=None, **sections):
    """Simulate a run and return it. `tuner` is `ENGINE` or `ENGINE+EARLY_STOPPING`; `sections` are manifest keys."""
    engine, _, early_stopping = tuner.partition("+")
    sections = {"objective": {"metric": "loss"}, "early_stopping": early_stopping or None} | sections
    manifest = Manifest(engine=engine, search_space=declarations, seed=seed, **sections)
    return simulate(manifest, objective_function, imported=imported)


def _run_search(tuner, declarations, compute_loss, seed, trial_count):
    """Return the parameters and loss of each trial."""
    if tuner in (*tuners.SEARCH_TUNERS, tuners.OWN_SAMPLER):
        return tuners.run_search(tuner, build_space(declarations), compute_loss, seed, trial_count)
    training = {"max_trials": trial_count}
    run = run_hpo(tuner, declarations, lambda trial: compute_loss(trial.params, trial.seed), seed, training=training)
    return [(trial.params, trial.value) for trial in run.history.trials]


def load_live_task(task_name):
    from live_tasks import TASKS

    return TASKS[task_name]


def train_live_task(task_name, params, seed):
    """Return the validation loss, or NaN if it is not finite."""
    task = load_live_task(task_name)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        loss = task.train(params, seed)
    return loss if math.isfinite(loss) else math.nan


def evaluate_on_fresh_seeds(task_name, params, seeds=(1, 2)):
    """Return the mean loss of `params` over `seeds`, which is free of the search's selection bias."""
    mean_loss = np.mean([train_live_task(task_name, params, seed) for seed in seeds])
    return float(np.nan_to_num(mean_loss, nan=math.inf))


def estimate_regret_scale(task_name):
    """Compute an entry of live_scales.json: the losses at regret 0 and 1.

    `best` is found by an evolution strategy. `random` is the bootstrapped median result of 20 random trials.
    """
    space = build_space(load_live_task(task_name).space)
    rng = np.random.default_rng(0)
    points = rng.random((600, len(space)))
    raw_losses = [train_live_task(task_name, space.decode_point(point), 9 + i) for i, point in enumerate(points)]
    losses = np.nan_to_num(raw_losses, nan=math.inf)

    @cache
    def evaluate_point(index):
        return evaluate_on_fresh_seeds(task_name, space.decode_point(points[index]))

    selected_indices = [sample[losses[sample].argmin()] for sample in rng.integers(600, size=(300, 20))]
    random_search_loss = float(np.median([evaluate_point(index) for index in selected_indices]))

    elite_indices = np.argsort(losses)[:8].tolist()
    for step_size in np.geomspace(0.25, 0.03, 8):
        mutations = step_size * rng.normal(size=(25, len(space))) * (rng.random((25, len(space))) < 0.6)
        points = np.vstack([points, np.clip(points[rng.choice(elite_indices, 25)] + mutations, 0, 1)])
        offspring_indices = range(len(points) - 25, len(points))
        elite_indices = sorted([*elite_indices, *offspring_indices], key=evaluate_point)[:8]
    return {"best": evaluate_point(elite_indices[0]), "random": random_search_loss}


def _add_defaults(declarations, compute_loss, seed):
    """Return `declarations` with the best of five random trials as the parameters' defaults."""
    results = _run_search("random", declarations, compute_loss, seed, 5)
    defaults, _ = min(results, key=lambda result: np.nan_to_num(result[1], nan=math.inf))
    return {
        name: declaration | {"default": defaults[name]} if name in defaults else declaration
        for name, declaration in declarations.items()
    }


@set_cache_name("live")
def run_live_task(tuner, task_name, seed, trial_count, use_defaults=False):
    """Return the incumbent's regret on fresh seeds after each trial."""
    scale = json.loads(_LIVE_SCALES_PATH.read_text())[task_name]
    task_seed = derive_task_seed(task_name, seed)
    compute_loss = partial(train_live_task, task_name)
    declarations = load_live_task(task_name).space
    if use_defaults:
        declarations = _add_defaults(declarations, compute_loss, task_seed + 1)
    regrets = []
    incumbent_loss = math.inf
    regret = MAX_REGRET
    for params, loss in _run_search(tuner, declarations, compute_loss, task_seed, trial_count):
        if loss < incumbent_loss:
            incumbent_loss = loss
            regret = (evaluate_on_fresh_seeds(task_name, params) - scale["best"]) / (scale["random"] - scale["best"])
        regrets.append(min(regret, MAX_REGRET))
    return regrets


def list_curve_tasks():
    """Return the suite's recorded sets and the live tasks of curve_tasks.py that report often, by name."""
    from curve_tasks import TASKS

    curves = importlib.import_module("curves")
    live_tasks = {name: task for name, task in TASKS.items() if task.max_steps > 1}
    return curves.tasks() | curves.tasks(curves.HERE / "data/curves/extra") | live_tasks


@set_cache_name("recorded")
def run_recorded_curves(tuner, task_name, seed, budget_fraction=1.0):
    """Return the best completed trial's regret after each 1% of the step budget, scaled by `budget_fraction`."""
    from curve_tasks import TASKS

    task = TASKS.get(task_name) or list_curve_tasks()[task_name]
    task_seed = derive_task_seed(task_name, seed)
    step_budget = round(budget_fraction * task.budget)
    if tuner in tuners.PRUNING_TUNERS:
        results = tuners.run_search_with_pruning(tuner, build_space(task.space), task, task_seed, step_budget)
    else:
        training = {"max_total_steps": step_budget}
        run = run_hpo(
            tuner, task.space, lambda trial: task.curve(trial.params, trial.seed), task_seed, training=training
        )
        results = [
            (trial.params, trial.steps, trial.value if trial.status == "completed" else math.nan)
            for trial in run.history.trials
        ]
    configs, step_counts, raw_losses = zip(*results, strict=True)
    cumulative_steps = np.cumsum(step_counts)
    losses = np.nan_to_num(raw_losses, nan=math.inf)
    return _compute_regrets(task, configs, losses, cumulative_steps, step_budget * np.arange(1, 101) / 100)


def _compute_regrets(task, configs, losses, cumulative_costs, budgets):
    """Return, for each of `budgets`, the regret of the one of `configs` with the lowest of `losses` within it."""
    compute_regret = cache(lambda index: task.regret(None if index is None else configs[index]))
    regrets = []
    for budget in budgets:
        eligible_losses = np.where(cumulative_costs <= budget + 1e-9, losses, math.inf)
        regrets.append(compute_regret(int(eligible_losses.argmin()) if eligible_losses.min() < math.inf else None))
    return regrets


@set_cache_name("fidelity")
def run_with_fidelity(tuner, task_name, seed, budget, uses_fidelity=True):
    """Return the regret after each of `budget` full trainings. A trial costs its fidelity divided by the maximum."""
    from curve_tasks import TASKS

    task = TASKS[task_name]
    task_seed = derive_task_seed(task_name, seed)
    if tuner == "optuna-hyperband":
        (fidelity,) = build_space(task.fidelity).parameters
        results = tuners.run_hyperband_on_fidelity(build_space(task.space), fidelity, task, task_seed, budget)
    else:
        marked = {name: declaration | {"fidelity": True} for name, declaration in task.fidelity.items()}
        history = run_hpo(
            tuner,
            task.space | (marked if uses_fidelity else {}),
            lambda trial: task.curve(trial.params, trial.seed),
            task_seed,
            training={"max_trials": budget},
        ).history
        objectives = history.objectives
        results = [
            (trial.params, objectives.get_size(trial), trial.loss if objectives.is_eligible(trial) else math.inf)
            for trial in history.trials
        ]
    configs, costs, losses = zip(*results, strict=True)
    return _compute_regrets(task, configs, np.array(losses), np.cumsum(costs), range(1, budget + 1))


def load_scenario(task_name):
    """Return the suite's `scenarios` module, the task, and the task's entry in scenarios.json."""
    scenarios = importlib.import_module("scenarios")
    return scenarios, quality_tasks.load_task(task_name), quality_tasks.load_recorded("scenarios")[task_name]


@set_cache_name("clock")
def run_time_budget(tuner, task_name, seed, budget_fraction=1.0):
    """Return the regret after each 1% of the full time budget, of which the tuner is given `budget_fraction`."""
    scenarios, task, scale = load_scenario(task_name)
    task_seed = derive_task_seed(task_name, seed)
    cost_budget = budget_fraction * scale["clock"]["budget"]
    if tuner in tuners.SEARCH_TUNERS:
        results = tuners.run_search(
            tuner,
            build_space(task.space),
            lambda params, seed: task.true_loss(params),
            task_seed,
            scenarios.CLOCK_TRIALS,
            compute_cost=task.seconds,
            cost_budget=cost_budget,
        )
        return scenarios.clock(task, scale, [params for params, _ in results])
    run = run_hpo(
        tuner,
        task.space,
        lambda trial: {"loss": task.true_loss(trial.params), "seconds": task.seconds(trial.params)},
        task_seed,
        training={"max_trials": scenarios.CLOCK_TRIALS, "max_cost": cost_budget, "cost_metric": "seconds"},
    )
    return scenarios.clock(task, scale, [trial.params for trial in run.history.trials])


@cache
def record_source_task(task_name, source_task):
    """Return the parameters and loss of 60 trials of a source task for the held-out YAHPO task `task_name`.

    `warm` is the same task with a quarter of the epochs or rows. `distant` is another data set of its family.
    """
    family_name, _ = task_name.split("/")
    overrides = {}
    if source_task == "warm":
        overrides = {"epoch": quality_tasks.import_suite().EPOCHS // 4, "trainsize": 0.25}
    else:
        family = [name for name in quality_tasks.HELD_OUT_TASK_NAMES if name.startswith(family_name)]
        task_name = family[family.index(task_name) - 1]
    task = quality_tasks.load_task(task_name)
    task_seed = derive_task_seed(task_name, source_task)
    return _run_search("tpe", task.space, lambda params, seed: task.true_loss(params | overrides), task_seed, 60)


@set_cache_name("warm")
def run_warm_start(tuner, task_name, seed, source_task, trial_count=50):
    """Return the regret after each of `trial_count` trials.

    `source_task` is `warm`, `distant`, `reversed` (`warm` with negated losses) or `cold` (no warm start).
    """
    task = quality_tasks.load_task(task_name)
    imported = None
    if source_task != "cold":
        recording_name = "distant" if source_task == "distant" else "warm"
        if task_name in quality_tasks.HELD_OUT_TASK_NAMES:
            results = record_source_task(task_name, recording_name)
        else:
            source_trials = quality_tasks.load_recorded("earlier")[task_name][recording_name]
            results = [(trial["params"], trial["loss"]) for trial in source_trials]
        sign = -1 if source_task == "reversed" else 1
        imported = {source_task: [(params, sign * loss) for params, loss in results]}
    run = run_hpo(
        tuner,
        task.space,
        lambda trial: task.true_loss(trial.params),
        derive_task_seed(task_name, seed),
        imported,
        training={"max_trials": trial_count},
    )
    scenario_scales = quality_tasks.load_recorded("scenarios")
    scale = scenario_scales.get(task_name) or {"warm": quality_tasks.get_regret_scale(task_name)}
    return importlib.import_module("scenarios").warm(task, scale, [trial.params for trial in run.history.trials])


@set_cache_name("noisy")
def run_noisy_objective(tuner, task_name, seed):
    """Return, as a curve of length 1, the regret of the trial selected from 100 noisy ones."""
    scenarios, task, scale = load_scenario(task_name)
    run = run_hpo(
        tuner,
        task.space,
        lambda trial: scenarios.noisy_loss(task, scale, trial.params, trial.seed),
        derive_task_seed(task_name, seed),
        training={"max_trials": 100},
    )
    return [scenarios.noisy(task, scale, select_best_trial(run.manifest, run.history).params)]
