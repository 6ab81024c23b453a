"""Single seeded runs of hpo or Optuna on one task of the search-quality benchmark."""

import math
import warnings

import numpy as np
import quality_tasks as tasks
from quality_tasks import build_space, derive_task_seed, set_cache_name

from hpo_cli.core.seeds import derive_trial_seed
from hpo_cli.manifest.schema import Manifest
from hpo_cli.testing.simulation import simulate

FIRST_RUNG = 2
REDUCTION_FACTOR = 3


@set_cache_name("regret_by_trial")
def run_trial_budget(tuner, task_name, seed, trial_count, worker_count=1):
    """Return the suite's regret after each trial. `worker_count` applies only to hpo."""
    task = tasks.load_task(task_name)
    results = _run_search(tuner, task.space, task.loss, derive_task_seed(task_name, seed), trial_count, worker_count)
    return tasks.import_suite().regret(task, tasks.get_regret_scale(task_name), results)


@set_cache_name("regret_by_epoch")
def run_epoch_budget(tuner, task_name, seed, epoch_count):
    """Return the regret after each epoch under pruning. hpo's counts only completed trials; Optuna's, any epoch."""
    run_with_pruning = _run_optuna_with_pruning if tuner.startswith("optuna") else _run_hpo_with_pruning
    losses = run_with_pruning(tuner, tasks.load_task(task_name), derive_task_seed(task_name, seed), epoch_count)
    scale = tasks.get_regret_scale(task_name)
    regrets = (np.minimum.accumulate(losses[:epoch_count]) - scale["best"]) / (scale["random"] - scale["best"])
    return np.minimum(regrets, tasks.import_suite().REGRET_CAP).tolist()


@set_cache_name("crashes")
def run_with_failures(tuner, problem, seed, trial_count):
    """Return whether each trial failed, on a quadratic that fails in half of its domain.

    `problem` puts the minimizer `inside` the other half, or on its `edge`.
    """
    minimizer = {"inside": 0.3, "edge": 0.5}[problem]

    def compute_loss(params, seed):
        return math.nan if params["x0"] > 0.5 else sum((x - minimizer) ** 2 for x in params.values())

    declarations = {f"x{axis}": {"type": "float", "min": 0.0, "max": 1.0} for axis in range(4)}
    return [math.isnan(loss) for _, loss in _run_search(tuner, declarations, compute_loss, seed, trial_count)]


@set_cache_name("distinct_points")
def count_distinct_configs(tuner, problem, seed, trial_count):
    """Return, as a curve of length 1, the number of distinct configurations tried in a 3 × 4 × 5 space."""
    declarations = {f"x{size}": {"type": "int", "min": 1, "max": size} for size in (3, 4, 5)}
    results = _run_search(tuner, declarations, lambda params, seed: float(sum(params.values())), seed, trial_count)
    return [len({tuple(params.values()) for params, _ in results})]


def _run_search(tuner, declarations, compute_loss, seed, trial_count, worker_count=1):
    """Return the parameters and loss of each trial. With several workers, a trial takes 0.5 to 1.5 time units."""
    if tuner.startswith("optuna"):
        return _run_optuna(tuner, declarations, compute_loss, seed, trial_count)

    def sample_duration(trial):
        return np.random.default_rng(trial.seed).uniform(0.5, 1.5) if worker_count > 1 else 1.0

    manifest = Manifest(engine=tuner, search_space=declarations, seed=seed, training={"max_trials": trial_count})
    run = simulate(manifest, lambda trial: compute_loss(trial.params, trial.seed), worker_count, sample_duration)
    return [(trial.params, trial.value) for trial in run.history.trials]


def _run_hpo_with_pruning(engine, task, seed, epoch_count):
    """Return one loss per epoch trained: the trial's value at a completed trial's last epoch, else infinity."""
    manifest = Manifest(
        engine=engine,
        search_space=task.space,
        seed=seed,
        training={"max_total_steps": epoch_count, "max_steps": tasks.import_suite().EPOCHS},
        early_stopping={"min_steps": FIRST_RUNG, "reduction_factor": REDUCTION_FACTOR},
    )
    losses = []
    for trial in simulate(manifest, lambda trial: task.curve(trial.params)).history.trials:
        losses += [math.inf] * (trial.steps - 1)
        losses.append(trial.value if trial.status == "completed" else math.inf)
    return losses


def _create_study(tuner, seed):
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore")
    sampler_class = optuna.samplers.GPSampler if tuner == "optuna-gp" else optuna.samplers.TPESampler
    pruner = optuna.pruners.HyperbandPruner(FIRST_RUNG, tasks.import_suite().EPOCHS, REDUCTION_FACTOR)
    return optuna.create_study(study_name=str(seed), sampler=sampler_class(seed=seed), pruner=pruner)


def _ask_study(study, space):
    """Return a new Optuna trial and its parameters. A list of numbers is declared as an integer index."""
    trial = study.ask()
    params = {}
    for parameter in space.topological_order:
        if not space.is_active(parameter, params):
            continue
        name = parameter.name
        if parameter.kind == "category":
            params[name] = trial.suggest_categorical(name, parameter.values)
        elif parameter.kind == "ordered":
            params[name] = parameter.values[trial.suggest_int(name, 0, parameter.level_count - 1)]
        else:
            suggest = trial.suggest_int if parameter.kind == "int" else trial.suggest_float
            params[name] = suggest(name, parameter.low, parameter.high, log=parameter.log)
    return trial, params


def _run_optuna(tuner, declarations, compute_loss, seed, trial_count):
    study = _create_study(tuner, seed)
    space = build_space(declarations)
    results = []
    for trial_number in range(trial_count):
        trial, params = _ask_study(study, space)
        loss = compute_loss(params, derive_trial_seed(seed, trial_number))
        study.tell(trial, loss)
        results.append((params, loss))
    return results


def _run_optuna_with_pruning(tuner, task, seed, epoch_count):
    """Return the loss of every epoch that Optuna trains under Hyperband."""
    from optuna.trial import TrialState

    study = _create_study(tuner, seed)
    space = build_space(task.space)
    losses = []
    while len(losses) < epoch_count:
        trial, params = _ask_study(study, space)
        for epoch, loss in enumerate(task.curve(params), 1):
            losses.append(loss)
            trial.report(loss, epoch)
            if trial.should_prune():
                study.tell(trial, state=TrialState.PRUNED)
                break
        else:
            study.tell(trial, loss)
    return losses
