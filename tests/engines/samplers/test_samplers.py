"""The contract that every sampler meets, and the quality of the model-based ones."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest

from helpers.samplers import (
    FINITE_SPACE,
    MIXED_SPACE,
    add_pending_trial,
    build_unit_cube,
    compute_sphere_loss,
    run_sampler,
    serialize_configs,
)
from hpo_cli.core.events import MetricsReported, TrialStarted
from hpo_cli.engines.samplers import SAMPLER_DEFAULTS, choose_sampler, create_sampler
from hpo_cli.engines.samplers.base import Observations
from hpo_cli.engines.samplers.tpe import TpeSampler
from hpo_cli.manifest.schema import Manifest
from hpo_cli.models.gp import GaussianProcess

MODEL_BASED_SAMPLERS = ["tpe", "gp_bo"]
SAMPLERS = [*MODEL_BASED_SAMPLERS, "random", "sobol", "grid"]


def get_supported_space(sampler_name):
    """Return a space with every kind of parameter that the sampler supports."""
    return FINITE_SPACE if sampler_name == "grid" else MIXED_SPACE


def compute_mixed_loss(trial):
    params = trial.params
    lr_loss = (math.log10(params["lr"]) + 2) ** 2
    return lr_loss + abs(params["units"] - 9) / 10 + params["dropout"] + (1 - params.get("momentum", 0.0))


def compute_median_best_loss(sampler_name, space, objective, max_trials, **options):
    histories = [run_sampler(sampler_name, space, objective, max_trials, seed, **options) for seed in range(5)]
    return np.median([min(trial.loss for trial in history.trials) for history in histories])


def propose_from_random_observations(sampler_name, trial_count, dimension_count, pending_count=0):
    """Return a new sampler's proposal after `trial_count` trials, of which the last `pending_count` are running."""
    points = np.random.default_rng(0).random((trial_count, dimension_count))
    losses = ((points - 0.3) ** 2).sum(axis=1)
    losses[trial_count - pending_count :] = np.nan
    manifest = Manifest(search_space=build_unit_cube(dimension_count))
    sampler = create_sampler(sampler_name, manifest, SAMPLER_DEFAULTS[sampler_name])
    return sampler.propose_points(Observations(points, losses, trial_count), np.random.default_rng(0))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sampler_name", SAMPLERS)
class TestSamplerContract:
    def test_params_are_valid_and_active(self, sampler_name):
        declarations = get_supported_space(sampler_name)
        space = Manifest(search_space=declarations).space
        trials = run_sampler(sampler_name, declarations, compute_mixed_loss, 40, workers=3).trials
        assert len(trials) == 40
        for trial in trials:
            active_names = [
                parameter.name for parameter in space.parameters if space.is_active(parameter, trial.params)
            ]
            assert list(trial.params) == active_names
            assert all(space[name].contains_value(value) for name, value in trial.params.items())
            assert type(trial.params["units"]) is int
            assert type(trial.params["lr"]) is float
            assert json.loads(json.dumps(trial.sampler_state, allow_nan=False)) == trial.sampler_state

    @pytest.mark.parametrize("workers", [1, 4])
    def test_rebuilt_engine_is_deterministic(self, sampler_name, workers):
        def compute_loss(trial):
            return math.nan if trial.number % 7 == 3 else compute_mixed_loss(trial)

        space = get_supported_space(sampler_name)
        original = run_sampler(sampler_name, space, compute_loss, 25, workers=workers)
        rebuilt = run_sampler(sampler_name, space, compute_loss, 25, workers=workers, rebuild=True)
        assert serialize_configs(original) == serialize_configs(rebuilt)

    def test_reproducible_mode_ignores_completion_order(self, sampler_name):
        def sample_configs(duration):
            space = get_supported_space(sampler_name)
            options = {"reproducible": True, "workers": 4, "duration": duration}
            return serialize_configs(run_sampler(sampler_name, space, compute_mixed_loss, 25, **options))

        assert sample_configs(lambda trial: 1 + trial.number % 3) == sample_configs(lambda trial: 9 - trial.number % 5)

    @pytest.mark.parametrize("workers", [1, 8])
    def test_finite_space_is_exhausted_without_duplicates(self, sampler_name, workers):
        space = {"a": {"type": "int", "min": 1, "max": 5}, "b": {"values": list("wxyz")}, "c": {"values": [1, 2, 4]}}
        history = run_sampler(
            sampler_name, space, lambda trial: trial.params["a"] / trial.params["c"], 100, workers=workers
        )
        assert len(history.trials) == 60
        assert len(set(serialize_configs(history))) == 60
        assert "all 60 points" in history.end_event.reason

    def test_inactive_parameters_add_no_configs(self, sampler_name):
        space = {"a": {"values": ["on", "off"]}, "b": {"type": "int", "min": 1, "max": 9, "when": {"a": "on"}}}
        assert len(run_sampler(sampler_name, space, lambda trial: trial.params.get("b", 0), 50).trials) == 10

    def test_single_config_gets_one_trial(self, sampler_name):
        assert len(run_sampler(sampler_name, {"a": {"min": 0.5, "max": 0.5}}, lambda trial: 1.0, 9).trials) == 1

    @pytest.mark.parametrize(
        "losses",
        [[1.0], [math.nan] * 7 + [1.0], [0.0, 0.0, 1.0], [1e308, -1e308, 0.1], [5e-324, 0.0, 1e-300, 1e30]],
        ids=str,
    )
    def test_degenerate_losses_are_tolerated(self, sampler_name, losses):
        space = get_supported_space(sampler_name)
        history = run_sampler(sampler_name, space, lambda trial: losses[trial.number % len(losses)], 20)
        assert len(set(serialize_configs(history))) == 20

    def test_search_resumes_in_widened_space(self, sampler_name):
        def build_space(max_value, letters):
            return {"n": {"type": "int", "min": 1, "max": max_value}, "letter": {"values": list(letters)}}

        history = run_sampler(sampler_name, build_space(4, "ab"), lambda trial: -trial.params["n"], 8)
        run_sampler(sampler_name, build_space(6, "cab"), lambda trial: -trial.params["n"], 99, history=history)
        assert len(history.trials) == 18
        assert len(set(serialize_configs(history))) == 18


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sampler_name", MODEL_BASED_SAMPLERS)
class TestModelBasedSamplers:
    @pytest.mark.parametrize("workers", [1, 4])
    @pytest.mark.slow
    def test_outperforms_random_on_sphere(self, sampler_name, workers):
        task = (build_unit_cube(5), compute_sphere_loss, 50)
        random_loss = compute_median_best_loss("random", *task)
        assert compute_median_best_loss(sampler_name, *task, workers=workers) < random_loss / 2

    @pytest.mark.slow
    def test_outperforms_random_on_mixed_space(self, sampler_name):
        task = (MIXED_SPACE, compute_mixed_loss, 50)
        assert compute_median_best_loss(sampler_name, *task) < compute_median_best_loss("random", *task)

    @pytest.mark.slow
    def test_outperforms_random_on_categorical_space(self, sampler_name):
        def count_mismatches(trial):
            return sum(letter != "c" for letter in trial.params.values())

        space = {f"op{index}": {"values": list("abcde")} for index in range(6)}
        assert compute_median_best_loss(sampler_name, space, count_mismatches, 50) <= 1
        assert compute_median_best_loss("random", space, count_mismatches, 50) > 1

    def test_maximization_mirrors_minimization(self, sampler_name):
        space = build_unit_cube(2)
        maximized = run_sampler(sampler_name, space, lambda trial: -compute_sphere_loss(trial), 15, goal="maximize")
        minimized = run_sampler(sampler_name, space, compute_sphere_loss, 15)
        assert serialize_configs(maximized) == serialize_configs(minimized)

    @pytest.mark.parametrize("minimizer", [0.3, 0.5])
    @pytest.mark.slow
    def test_avoids_failing_region(self, sampler_name, minimizer):
        def compute_loss(trial):
            if trial.params["x0"] > 0.5:
                return math.nan
            return sum((x - minimizer) ** 2 for x in trial.params.values())

        histories = [run_sampler(sampler_name, build_unit_cube(4), compute_loss, 100, seed) for seed in range(3)]
        assert np.mean([trial.status == "failed" for history in histories for trial in history.trials]) <= 0.2

    def test_ignores_reports_of_interrupted_trial(self, sampler_name):
        space = build_unit_cube(2)

        def suggest_params(is_interrupted):
            history = run_sampler(sampler_name, space, compute_sphere_loss, 12)
            add_pending_trial(history, space)
            if is_interrupted:
                trial_id = len(history.trials_by_id) - 1
                history.apply(TrialStarted(trial_id, 0, 0.0))
                history.apply(MetricsReported(["value"], [[1, 0.0, 99.0]], trial_id=trial_id))
                history.apply(history.launches[0])
            return add_pending_trial(history, space).params

        assert suggest_params(is_interrupted=True) == suggest_params(is_interrupted=False)

    @pytest.mark.parametrize("threshold", [0.9, 0.4])
    @pytest.mark.slow
    def test_is_robust_to_outlier_losses(self, sampler_name, threshold):
        def compute_loss(trial):
            return 1e30 if trial.params["x0"] > threshold else compute_sphere_loss(trial)

        task = (build_unit_cube(4), compute_loss, 60)
        assert compute_median_best_loss(sampler_name, *task) < compute_median_best_loss("random", *task) / 2

    def test_suggestion_cost_is_bounded(self, sampler_name, monkeypatch):
        model_class, method_name = {
            "tpe": (TpeSampler, "_compute_log_density"),
            "gp_bo": (GaussianProcess, "_compute_features"),
        }[sampler_name]
        original_method = getattr(model_class, method_name)
        row_counts = []

        def record_rows(self, *arrays):
            row_counts.extend(len(array) for array in arrays[:2])
            return original_method(self, *arrays)

        def count_processed_rows(trial_count):
            row_counts.clear()
            propose_from_random_observations(sampler_name, trial_count, 10)
            return sum(row_counts)

        monkeypatch.setattr(model_class, method_name, record_rows)
        assert 0 < count_processed_rows(10_000) <= 1.1 * count_processed_rows(1_000)

    @pytest.mark.parametrize(("trial_count", "dimension_count", "pending_count"), [(300, 5, 256), (60, 200, 4)])
    def test_handles_many_pending_trials_or_dimensions(self, sampler_name, trial_count, dimension_count, pending_count):
        proposal = propose_from_random_observations(sampler_name, trial_count, dimension_count, pending_count)
        point = next(iter(proposal.points))
        assert ((point >= 0) & (point <= 1)).all()

    def test_initial_design_ignores_results(self, sampler_name):
        task = (build_unit_cube(3), compute_sphere_loss, 14)
        maximized = serialize_configs(run_sampler(sampler_name, *task, options={"n_initial": 12}, goal="maximize"))
        minimized = serialize_configs(run_sampler(sampler_name, *task, options={"n_initial": 12}, goal="minimize"))
        assert maximized[:12] == minimized[:12]
        assert maximized[12:] != minimized[12:]


@pytest.mark.parametrize(
    ("sampler_name", "options"),
    [
        ("tpe", {"gamma": 0.001, "n_initial": 1}),
        ("tpe", {"gamma": 0.99, "n_initial": 1}),
        ("tpe", {"n_candidates": 1}),
        ("tpe", {"n_candidates": 500}),
        ("gp_bo", {"acquisition": "pi"}),
        ("gp_bo", {"acquisition": "ucb"}),
    ],
)
@pytest.mark.slow
def test_options_take_effect_and_outperform_random(sampler_name, options):
    task = (build_unit_cube(3), compute_sphere_loss)
    default_configs = serialize_configs(run_sampler(sampler_name, *task, 20))
    assert serialize_configs(run_sampler(sampler_name, *task, 20, options=options)) != default_configs
    random_loss = compute_median_best_loss("random", *task, 50)
    assert compute_median_best_loss(sampler_name, *task, 50, options=options) < random_loss


@pytest.mark.parametrize(("max_trials", "expected"), [(None, "gp_bo"), (100, "gp_bo"), (5000, "tpe")])
def test_choose_sampler_depends_on_budget(max_trials, expected):
    assert choose_sampler(Manifest(search_space=build_unit_cube(3), training={"max_trials": max_trials})) == expected


def test_choose_sampler_does_not_import_scipy():
    script = """
import sys
from hpo_cli.engines.samplers import choose_sampler
from hpo_cli.manifest.schema import Manifest
choose_sampler(Manifest())
assert "scipy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
