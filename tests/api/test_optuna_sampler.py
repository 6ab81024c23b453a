"""`hpo_cli.OptunaSampler`, through real Optuna studies."""

import math
import pickle
import statistics

import optuna
import pytest
from optuna.trial import TrialState

import hpo_cli
from hpo_cli.manifest.schema import Manifest
from hpo_cli.testing.simulation import simulate

optuna.logging.set_verbosity(optuna.logging.ERROR)


def create_study(seed=0, engine="auto", **options):
    return optuna.create_study(sampler=hpo_cli.OptunaSampler(seed=seed, engine=engine), **options)


def optimize(objective, trial_count, **options):
    study = create_study(**options)
    study.optimize(objective, n_trials=trial_count, catch=ArithmeticError)
    return study


def compute_quadratic(trial):
    return (trial.suggest_float("x", -10, 10) - 2) ** 2 + (trial.suggest_float("y", -10, 10) + 3) ** 2


def get_params(study):
    return [trial.params for trial in study.trials]


@pytest.mark.parametrize("engine", ["auto", "tpe"])
@pytest.mark.parametrize("direction", ["minimize", "maximize"])
def test_decisions_match_a_run(engine, direction):
    def compute_value(params):
        return (params["x"] - 2) ** 2 + math.log(params["rate"]) ** 2 + params["depth"]

    def objective(trial):
        trial.suggest_float("x", -10, 10)
        trial.suggest_float("rate", 1e-3, 10, log=True)
        trial.suggest_int("depth", 1, 9)
        return compute_value(trial.params)

    space = {
        "x": {"min": -10.0, "max": 10.0},
        "rate": {"min": 1e-3, "max": 10.0, "log": True},
        "depth": {"type": "int", "min": 1, "max": 9},
    }
    manifest = Manifest(engine=engine, objective={"goal": direction}, search_space=space, training={"max_trials": 9})
    expected = [trial.params for trial in simulate(manifest, lambda trial: compute_value(trial.params)).history.trials]
    assert get_params(optimize(objective, 9, engine=engine, direction=direction)) == expected


def test_every_distribution_gets_valid_values_of_its_type():
    choices = {
        "mixed": [None, True, "a", 2.5, math.nan],
        "numbers": [64, 0.5, 16],
        "flags": [True, False],
        "one": ["a"],
    }

    def objective(trial):
        for name, values in choices.items():
            assert any(trial.suggest_categorical(name, values) is value for value in values)
        assert trial.suggest_int("even", 0, 10, step=2) in range(0, 11, 2)
        assert 1 <= trial.suggest_int("units", 1, 10**9, log=True) <= 10**9
        assert trial.suggest_float("tenths", 0, 1, step=0.1) in [index / 10 for index in range(11)]
        return trial.params["tenths"] + trial.suggest_float("constant", 3, 3)

    assert len(optimize(objective, 12).get_trials(states=[TrialState.COMPLETE])) == 12


def test_finite_space_is_exhausted_before_a_repeat():
    def objective(trial):
        if trial.suggest_categorical("model", ["a", "b"]) == "a":
            return trial.suggest_int("depth", 1, 3)
        return trial.suggest_int("width", 1, 4)

    study = optimize(objective, 10)
    assert len({tuple(params.items()) for params in get_params(study)[:7]}) == 7


def test_conditional_space_is_optimized():
    def objective(trial):
        if trial.suggest_categorical("model", ["linear", "network"]) == "linear":
            return 1 + trial.suggest_float("alpha", 0, 1)
        layer_count = trial.suggest_int("layer_count", 1, 3)
        widths = [trial.suggest_float(f"width_{index}", 0, 1) for index in range(layer_count)]
        return abs(layer_count - 2) + statistics.mean((width - 0.8) ** 2 for width in widths)

    assert optimize(objective, 30).best_value < 0.01


def test_range_that_depends_on_another_parameter():
    def objective(trial):
        low = trial.suggest_float("low", 0, 10)
        high = trial.suggest_float("high", low, low + 1)
        assert low <= high <= low + 1
        return (low - 7) ** 2 / 10 + (high - low - 0.2) ** 2

    assert optimize(objective, 25).best_value < 0.01


def test_narrowed_range_and_enqueued_trials():
    study = optimize(compute_quadratic, 8)
    study.enqueue_trial({"y": 0.5})
    study.optimize(lambda trial: trial.suggest_float("x", 1, 3) + trial.suggest_float("y", -10, 10), n_trials=5)
    assert study.trials[8].params["y"] == 0.5
    assert all(1 <= params["x"] <= 3 for params in get_params(study)[8:])


def test_failing_region_is_avoided():
    def objective(trial):
        if trial.suggest_float("x", 0, 1) > 0.4:
            raise OverflowError
        return (trial.params["x"] - 0.2) ** 2 + (trial.suggest_float("y", 0, 1) - 0.7) ** 2

    study = optimize(objective, 25)
    assert sum(trial.state == TrialState.FAIL for trial in study.trials[10:]) <= 5
    assert study.best_value < 0.01


def test_trials_without_parameters_or_finite_values():
    def objective(trial):
        if trial.number % 5 == 0:
            raise OverflowError
        value = compute_quadratic(trial)
        if trial.number % 5 == 1:
            raise optuna.TrialPruned
        return math.inf if trial.number % 5 == 2 else value

    assert math.isfinite(optimize(objective, 15).best_value)


@pytest.mark.parametrize("pruner", [optuna.pruners.MedianPruner(), optuna.pruners.HyperbandPruner(1, 9)], ids=type)
def test_pruned_trials_guide_the_search(pruner):
    def objective(trial):
        value = compute_quadratic(trial)
        for step in range(9):
            trial.report(value + 9 - step, step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return value

    study = optimize(objective, 30, pruner=pruner, study_name="fixed brackets")
    assert study.get_trials(states=[TrialState.PRUNED])
    assert study.best_value < 1


def test_multiple_objectives_and_constraints():
    def objective(trial):
        x, y = trial.suggest_float("x", 0, 1), trial.suggest_float("y", 0, 1)
        trial.set_constraint("x is large", 0.6 - x)
        return x + y, x - y

    study = optimize(objective, 20, directions=["minimize", "maximize"])
    assert sum(params["x"] >= 0.59 and params["y"] < 0.1 for params in get_params(study)[10:]) >= 7


def test_constraints_function():
    sampler = hpo_cli.OptunaSampler(0, constraints_func=lambda trial: [0.7 - trial.params["x"]])
    study = optuna.create_study(sampler=sampler)
    study.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=15)
    assert 0.7 <= study.best_value < 0.75


def test_parallel_jobs_get_distinct_configurations():
    study = create_study()
    study.optimize(compute_quadratic, n_trials=16, n_jobs=4)
    assert len({tuple(params.values()) for params in get_params(study)}) == 16


def test_samplers_with_one_seed_share_a_storage():
    storage = optuna.storages.InMemoryStorage()
    studies = [create_study(storage=storage, study_name="shared", load_if_exists=True) for _ in range(3)]
    for _ in range(7):
        trials = [study.ask() for study in studies]
        for study, trial, value in zip(studies, trials, list(map(compute_quadratic, trials)), strict=True):
            study.tell(trial, value)
    assert len({tuple(params.values()) for params in get_params(studies[0])}) == 21
    assert studies[0].best_value < 1


def test_sampler_joins_an_existing_study_after_pickling():
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    study.optimize(compute_quadratic, n_trials=20)
    study.sampler = optimize(lambda trial: trial.suggest_int("other", 0, 9), 2).sampler
    study.optimize(compute_quadratic, n_trials=2)
    study = pickle.loads(pickle.dumps(study))
    study.optimize(compute_quadratic, n_trials=4)
    assert study.best_trial.number >= 20


def test_invalid_arguments():
    with pytest.raises(hpo_cli.UsageError, match="engine must be one of"):
        hpo_cli.OptunaSampler(engine="pbt")
    with pytest.raises(hpo_cli.UsageError, match="seed must be an integer"):
        hpo_cli.OptunaSampler(-1)
    with pytest.raises(hpo_cli.UsageError, match="up to 4 objectives"):
        create_study(directions=["minimize"] * 5).ask()
