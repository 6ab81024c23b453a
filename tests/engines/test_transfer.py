"""Warm starts: transferring the results of a source task to a new search."""

import numpy as np
import pytest

from helpers.project import QUADRATIC_SOURCE, UNIT_RANGE
from hpo_cli.engines.transfer import LowFidelityModel
from hpo_cli.manifest.schema import Manifest
from hpo_cli.testing.simulation import simulate

MINIMIZER = {"a": 0.2, "b": 0.8, "c": 0.3, "d": 0.75}
SPACE = dict.fromkeys(MINIMIZER, UNIT_RANGE)


def compute_loss(params):
    return sum((params[name] - optimum) ** 2 for name, optimum in MINIMIZER.items())


def build_source_task(sign):
    """Return 60 results whose losses are an affine function of `compute_loss`, with a slope of this `sign`."""
    configs = [dict(zip(SPACE, point, strict=True)) for point in np.random.default_rng(0).random((60, 4)).tolist()]
    return {"old": [(params, sign * (9 + 3 * compute_loss(params))) for params in configs]}


def compute_median_best_loss(engine, max_trials, source_tasks=None):
    losses = []
    for seed in range(5):
        manifest = Manifest(engine=engine, search_space=SPACE, seed=seed, training={"max_trials": max_trials})
        run = simulate(manifest, lambda trial: compute_loss(trial.params), imported=source_tasks)
        losses.append(run.history.lowest_loss_trial.loss)
    return np.median(losses)


@pytest.mark.parametrize("engine", ["gp_bo", "tpe"])
def test_correlated_source_task_accelerates_search(engine):
    assert compute_median_best_loss(engine, 4, build_source_task(1)) < compute_median_best_loss(engine, 4) / 3


@pytest.mark.parametrize("engine", ["gp_bo", "tpe"])
@pytest.mark.slow
def test_anticorrelated_source_task_is_discounted(engine):
    assert compute_median_best_loss(engine, 50, build_source_task(-1)) < compute_median_best_loss(engine, 20)


def fit_low_fidelity_model():
    """Return a model of `build_source_task`, and three points at increasing distances from its minimizer."""
    model = LowFidelityModel(Manifest(search_space=SPACE).space, {}, build_source_task(1)["old"])
    minimizer = np.array(list(MINIMIZER.values()))
    return model, minimizer + np.outer([0, 0.5, 0.6], 1 - 2 * minimizer)


@pytest.mark.parametrize(
    ("losses", "expected"),
    [([1, 2, 3], False), ([2, 1, 3], True), ([1, 1, 3], False), ([np.nan, 1, 2], False), ([np.inf] * 3, False)],
)
def test_low_fidelity_is_refuted_if_its_favorite_loses(losses, expected):
    model, points = fit_low_fidelity_model()
    assert model.is_refuted(points, np.array(losses, dtype=float)) is expected


def test_prior_falls_with_distance_from_the_source_optimum():
    model, points = fit_low_fidelity_model()
    assert (np.diff(model.build_prior(1.0)(points)) < 0).all()


def test_warm_start_replaces_rejected_resume(project):
    source_result = project.run_experiment(QUADRATIC_SOURCE, training={"max_trials": 12})
    assert "warm_start" in project.run_cli("run", "run", "--set", "search_space.x.max=0.9", exit_code=2).stderr
    result = project.run_experiment(
        QUADRATIC_SOURCE,
        run_directory="next",
        engine="auto",
        warm_start=["run"],
        search_space={"x": {"min": 0.0, "max": 0.9}, "new": UNIT_RANGE},
        training={"max_trials": 3},
    )
    assert len(result.trials) == 3
    assert result.trials[0].params["x"] == pytest.approx(source_result.best.params["x"])


def test_warm_start_respects_new_outcome_constraint(project):
    rows = "".join(f"{x / 10},{1 - x / 10},{100 ** (x / 10)}\n" for x in range(11))
    project.write_file("old.csv", "params_x,value_loss,user_attrs_ms\n" + rows)
    source = "def objective(params):\n    return {'loss': 1 - params['x'], 'ms': 100 ** params['x']}"
    result = project.run_experiment(
        source, engine="tpe", constraints=["ms <= 5"], warm_start="old.csv", training={"max_trials": 1}
    )
    assert result.best.params["x"] == pytest.approx(0.3)
