"""Population Based Bandits (PB2), which is `mutation: bandit`."""

import math

import numpy as np
import pytest

from helpers.pbt import ASYNCHRONOUS, LR_SPACE, MULTI_FREQUENCY, build_pbt_manifest, compute_decreasing_loss
from hpo_cli.core.history import History
from hpo_cli.core.trial import Trial, TrialState
from hpo_cli.engines.pbt import pb2
from hpo_cli.engines.pbt.pb2 import Pb2Mutation
from hpo_cli.manifest.schema import Manifest
from hpo_cli.models.gp import GaussianProcess
from hpo_cli.testing.simulation import simulate

pytestmark = pytest.mark.filterwarnings("error")

MIXED_SPACE = LR_SPACE | {
    "width": {"values": [8, 16], "mutable": False},
    "batch": {"type": "int", "min": 1, "max": 64, "log": True},
    "optimizer": {"values": ["sgd", "adam", "lion"]},
    "momentum": {"min": 0.5, "max": 0.99, "when": {"optimizer": "sgd"}},
}
SELECTION_AND_SIZE_BY_STRATEGY = {
    "tournament": ({"strategy": "tournament"}, 4),
    "truncation": ({"strategy": "truncation"}, 4),
    "asynchronous": (ASYNCHRONOUS, 4),
    "multi_frequency": ({"strategy": "multi_frequency", "evolution_frequency_ratios": [1, 5], "n_losers": 2}, 8),
}


def compute_progress(params, optimal_log_lr):
    return math.exp(-((math.log10(params["lr"]) - optimal_log_lr) ** 2))


def run_population(strategy, method="bandit", seed=0, space=LR_SPACE, generation_count=16, rebuild=False):
    """Simulate a task whose optimal rate decays from 10^-1.5 to 10^-4.5, and diverges at 300 times the optimum."""
    selection, member_count = SELECTION_AND_SIZE_BY_STRATEGY[strategy]
    training = {"pop_size": member_count, "max_steps": generation_count, "evo_steps": 1}
    manifest = Manifest(seed=seed, search_space=space, training=training, selection_strategy=selection, mutation=method)
    loss_by_trial = {None: 1.0}

    def compute_loss(trial):
        optimal_log_lr = -1.5 - 3 * trial.generation / generation_count
        has_diverged = trial.params["lr"] > 300 * 10**optimal_log_lr
        loss = loss_by_trial[trial.parent_id] * (1 - 0.25 * compute_progress(trial.params, optimal_log_lr))
        return loss_by_trial.setdefault(trial.id, math.nan if has_diverged else loss)

    return simulate(manifest, compute_loss, workers=member_count, rebuild=rebuild).history


def build_history(declarations, loss_function, generation_count=6, member_count=8):
    """Return a space and a history of random members, each of which starts from the last generation's best.

    `loss_function` receives a trial and its parent's loss.
    """
    manifest = Manifest(search_space=declarations)
    space = manifest.space
    history = History(manifest.objectives)
    rng = np.random.default_rng(0)
    parent_id = None
    for generation in range(generation_count):
        parent_loss = 1.0 if parent_id is None else history.trials_by_id[parent_id].value
        for point in space.sample_latin_hypercube(member_count, rng):
            trial = Trial(len(history.trials), space.decode_point(point), 0, parent_id=parent_id, generation=generation)
            trial.id = trial.number
            trial.state = TrialState.COMPLETED
            trial.value = loss_function(trial, parent_loss)
            trial.loss = history.objectives.to_loss(trial.value)
            history.trials.append(trial)
            history.trials_by_id.append(trial)
        parent_id = min(history.trials[-member_count:], key=lambda trial: trial.loss).id
    return space, history


def choose_params(space, history, params, names=("lr",), assigned_configs=()):
    mutation = Pb2Mutation(space, history, history.trials, assigned_configs)
    return mutation.choose_params(params, names, np.random.default_rng(0))


@pytest.mark.parametrize("strategy", SELECTION_AND_SIZE_BY_STRATEGY)
@pytest.mark.slow
def test_pb2_halves_regret_of_perturb(strategy):
    def compute_median_regret(method):
        histories = [run_population(strategy, method, seed) for seed in range(7)]
        return np.median([min(trial.loss for trial in history.trials) for history in histories]) - 0.75**16

    assert compute_median_regret("bandit") < compute_median_regret("perturb") / 2


@pytest.mark.parametrize("strategy", SELECTION_AND_SIZE_BY_STRATEGY)
def test_pb2_configs_are_valid_and_deterministic(strategy):
    history = run_population(strategy, space=MIXED_SPACE, generation_count=6)
    trials = history.trials
    rebuilt_trials = run_population(strategy, space=MIXED_SPACE, generation_count=6, rebuild=True).trials
    assert [trial.params for trial in trials] == [trial.params for trial in rebuilt_trials]
    space = Manifest(search_space=MIXED_SPACE).space
    for trial in trials:
        assert all(space[name].contains_value(value) for name, value in trial.params.items())
        assert ("momentum" in trial.params) == (trial.params["optimizer"] == "sgd")
        if parent := history.get_parent(trial):
            assert trial.params["width"] == parent.params["width"]


def test_pb2_tracks_small_recent_improvements():
    def compute_loss(trial, parent_loss):
        optimal_log_lr = -2 if trial.generation < 3 else -4
        return parent_loss - 0.1 ** (trial.generation + 1) * compute_progress(trial.params, optimal_log_lr)

    space, history = build_history(LR_SPACE, compute_loss, 8)
    assert math.log10(choose_params(space, history, {"lr": 1e-3})["lr"]) == pytest.approx(-4, abs=0.6)


@pytest.mark.parametrize("diverged_loss", [math.nan, 1e30, 1e308])
def test_pb2_avoids_divergent_region(diverged_loss):
    def compute_loss(trial, parent_loss):
        if trial.params["lr"] > 1e-2:
            return diverged_loss
        return parent_loss - 0.1 * compute_progress(trial.params, -3)

    space, history = build_history(LR_SPACE, compute_loss)
    assert 1e-4 < choose_params(space, history, {"lr": 1e-2})["lr"] < 1e-2


def test_pb2_changes_only_requested_category():
    def compute_loss(trial, parent_loss):
        return parent_loss - 0.1 if trial.params["optimizer"] == "lion" else parent_loss

    space, history = build_history(MIXED_SPACE, compute_loss)
    other_params = {"lr": 0.0123, "width": 8, "batch": 7}
    params = choose_params(space, history, other_params | {"optimizer": "sgd", "momentum": 0.9}, ["optimizer"])
    assert params == other_params | {"optimizer": "lion"}


def test_pb2_avoids_assigned_configs():
    space, history = build_history(LR_SPACE, lambda trial, parent_loss: parent_loss, generation_count=1, member_count=2)
    first = choose_params(space, history, {"lr": 1e-3})
    second = choose_params(space, history, {"lr": 1e-3}, assigned_configs=[first])
    assert abs(math.log10(second["lr"] / first["lr"])) > 0.3


@pytest.mark.parametrize(("generation_count", "member_count"), [(1000, 4), (2, 1024), (3, 1)])
def test_pb2_bounds_training_set_size(generation_count, member_count, monkeypatch):
    def compute_loss(trial, parent_loss):
        return parent_loss * (1 - 0.01 * compute_progress(trial.params, -3))

    row_counts = []
    original_method = GaussianProcess._set_observations

    def record_rows(self, points, *args):
        row_counts.append(len(points))
        return original_method(self, points, *args)

    space, history = build_history(LR_SPACE, compute_loss, generation_count, member_count)
    monkeypatch.setattr(GaussianProcess, "_set_observations", record_rows)
    mutation = Pb2Mutation(space, history, history.trials, [trial.params for trial in history.trials[-member_count:]])
    for seed in range(50):
        mutation.choose_params({"lr": 1e-3}, ["lr"], np.random.default_rng(seed))
    assert max(row_counts) <= 128


def test_subpopulations_share_one_model(monkeypatch):
    instances = []

    def record_instance(*args):
        instances.append(Pb2Mutation(*args))
        return instances[-1]

    monkeypatch.setattr(pb2, "Pb2Mutation", record_instance)
    budget = {"max_steps": 4, "evo_steps": 1}
    manifest = build_pbt_manifest(budget=budget, mutation="bandit", selection_strategy=MULTI_FREQUENCY)
    simulate(manifest, compute_decreasing_loss)
    assert len(instances) == 3, "expected one model for each selection step"
