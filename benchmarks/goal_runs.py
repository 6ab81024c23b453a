"""Single seeded runs of one tuner under an outcome constraint, or with multiple objectives."""

import math

import numpy as np
from peers import tuners
from quality_tasks import build_space, derive_task_seed, set_cache_name
from training_runs import load_scenario, run_hpo

_MONTE_CARLO_SAMPLE_COUNT = 30_000
# DTLZ's optima lie at the center, which would favor a search that starts there. This exponent shifts them.
_SHIFT_EXPONENT = 0.55


def _run_search(tuner, declarations, compute_metrics, objective_names, seed, trial_count, max_seconds=None):
    """Minimize `objective_names`, subject to `seconds <= max_seconds` if given. Return each trial's parameters."""
    if tuner in tuners.SEARCH_TUNERS:

        def compute_losses(params):
            metrics = compute_metrics(params)
            return [metrics[name] for name in objective_names]

        def compute_violation(params):
            return math.log(compute_metrics(params)["seconds"] / max_seconds)

        return tuners.run_multi_objective_search(
            tuner,
            build_space(declarations),
            compute_losses,
            len(objective_names),
            seed,
            trial_count,
            compute_violation if max_seconds else None,
        )
    sections = {"objective": [{"metric": name} for name in objective_names], "training": {"max_trials": trial_count}}
    if max_seconds:
        sections["constraints"] = [f"seconds <= {max_seconds!r}"]
    run = run_hpo(tuner, declarations, lambda trial: compute_metrics(trial.params), seed, **sections)
    return [trial.params for trial in run.history.trials]


@set_cache_name("limit")
def run_constrained(tuner, task_name, seed, trial_count=100):
    """Return the regret after each trial, under the suite's outcome constraint on training time."""
    scenarios, task, scale = load_scenario(task_name)

    def compute_metrics(params):
        return {"loss": task.true_loss(params), "seconds": task.seconds(params)}

    task_seed = derive_task_seed(task_name, seed)
    max_seconds = scale["limit"]["seconds"]
    configs = _run_search(tuner, task.space, compute_metrics, ["loss"], task_seed, trial_count, max_seconds)
    return scenarios.limit(task, scale, configs)


@set_cache_name("pareto")
def run_two_objectives(tuner, task_name, seed, trial_count=100, time_metric="log_seconds"):
    """Return the Pareto front's regret after each trial, minimizing the loss and `time_metric`."""
    scenarios, task, scale = load_scenario(task_name)

    def compute_metrics(params):
        return scenarios.two_goals(task, params) | {"seconds": task.seconds(params)}

    task_seed = derive_task_seed(task_name, seed)
    configs = _run_search(tuner, task.space, compute_metrics, ["loss", time_metric], task_seed, trial_count)
    return scenarios.pareto(task, scale, configs)


# The DTLZ problems of Deb, Thiele, Laumanns and Zitzler (2005). `position` locates a point on the Pareto
# front, and `distance` (the paper's x_M) determines `g`, which is smallest on the front.


def _compute_shape(factors, last_factors):
    """Return, for each objective i, the product of `factors[:i]` and `last_factors[i]` (1 for the last)."""
    return np.cumprod([1.0, *factors]) * [*last_factors, 1.0]


def _compute_spherical_objectives(position, g):
    angles = np.asarray(position) * math.pi / 2
    return (1 + g) * _compute_shape(np.cos(angles), np.sin(angles))


def _evaluate_dtlz1(position, distance):
    g = 100 * (len(distance) + ((distance - 0.5) ** 2 - np.cos(20 * math.pi * (distance - 0.5))).sum())
    return 0.5 * (1 + g) * _compute_shape(position, 1 - position)


def _evaluate_dtlz2(position, distance):
    return _compute_spherical_objectives(position, ((distance - 0.5) ** 2).sum())


def _evaluate_dtlz5(position, distance):
    g = ((distance - 0.5) ** 2).sum()
    return _compute_spherical_objectives([position[0], *((1 + 2 * g * position[1:]) / (2 * (1 + g)))], g)


def _evaluate_dtlz7(position, distance):
    one_plus_g = 2 + 9 * distance.mean()
    h = len(position) + 1 - (position / one_plus_g * (1 + np.sin(3 * math.pi * position))).sum()
    return np.append(position, one_plus_g * h)


# Each problem's function, and its hypervolume reference point for a given number of objectives.
DTLZ_PROBLEMS = {
    "dtlz1": (_evaluate_dtlz1, lambda count: [100.0] * count),
    "dtlz2": (_evaluate_dtlz2, lambda count: [1.1] * count),
    "dtlz5": (_evaluate_dtlz5, lambda count: [1.1] * count),
    "dtlz7": (_evaluate_dtlz7, lambda count: [1.1] * (count - 1) + [5.0 * count]),
}


def run_dtlz(tuner, problem_name, seed, objective_count, trial_count):
    """Return each trial's losses on a shifted DTLZ problem of 8 parameters."""
    evaluate_problem, _ = DTLZ_PROBLEMS[problem_name]
    declarations = {f"x{i}": {"min": 0.0, "max": 1.0} for i in range(8)}
    objective_names = [f"f{i}" for i in range(objective_count)]

    def compute_metrics(params):
        x = np.array([params[name] for name in declarations])
        losses = evaluate_problem(x[: objective_count - 1], x[objective_count - 1 :] ** _SHIFT_EXPONENT)
        return dict(zip(objective_names, losses.tolist(), strict=True))

    task_seed = derive_task_seed(problem_name, seed)
    configs = _run_search(tuner, declarations, compute_metrics, objective_names, task_seed, trial_count)
    return [list(compute_metrics(params).values()) for params in configs]


@set_cache_name("shifted_dtlz")
def measure_nondominated_volume(tuner, problem_name, seed, objective_count, trial_count):
    """Estimate, after each trial, the fraction of the box up to the reference point that no trial dominates."""
    _, get_reference_point = DTLZ_PROBLEMS[problem_name]
    unit_samples = np.random.default_rng(0).random((_MONTE_CARLO_SAMPLE_COUNT, objective_count))
    nondominated_samples = unit_samples * get_reference_point(objective_count)
    fractions = []
    for losses in run_dtlz(tuner, problem_name, seed, objective_count, trial_count):
        nondominated_samples = nondominated_samples[(nondominated_samples < losses).any(axis=1)]
        fractions.append(len(nondominated_samples) / _MONTE_CARLO_SAMPLE_COUNT)
    return fractions
