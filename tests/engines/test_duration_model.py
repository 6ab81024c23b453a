"""Start-up time in pruning decisions and in the cost model. It counts only where `max_time` ends the run."""

import numpy as np
import pytest

from helpers.project import UNIT_RANGE
from hpo_cli.core.aggregation import ReportBatch
from hpo_cli.core.trial import Trial, TrialState
from hpo_cli.engines.cost_model import build_cost_budget
from hpo_cli.engines.duration_model import DurationModel
from hpo_cli.engines.observations import ObservationCache
from hpo_cli.manifest.schema import Manifest
from hpo_cli.testing.simulation import simulate

STEP_COUNT = 20


def build_trial(startup_seconds, step_seconds, steps=STEP_COUNT, is_cold_start=False):
    state = TrialState.COMPLETED if steps == STEP_COUNT else TrialState.PRUNED
    seconds = startup_seconds + steps * step_seconds
    trial = Trial(0, {}, 0, state=state, steps=steps, seconds=seconds, is_cold_start=is_cold_start)
    rows = [(step, startup_seconds + step * step_seconds, 0.5) for step in range(1, steps + 1)]
    trial.timing.add_reports(ReportBatch(["loss"], rows))
    return trial


def compute_crossing_curve(trial):
    return [trial.params["x"] + trial.params["y"] / step for step in range(1, STEP_COUNT + 1)]


def run_search(training, engine="random", seed=0, objective=compute_crossing_curve, **simulation_options):
    manifest = Manifest(
        engine=engine, search_space=dict.fromkeys("xy", UNIT_RANGE), training=training, early_stopping="auto", seed=seed
    )
    return simulate(manifest, objective, **simulation_options)


def get_decisions(run):
    return [(trial.params, trial.status, trial.steps) for trial in run.history.trials]


def test_typical_startup_ignores_cold_starts():
    cold_trials = [build_trial(8, 1, is_cold_start=True) for _ in range(2)]
    assert DurationModel([*cold_trials, build_trial(0.5, 1)]).typical_startup_seconds == 0.5


def test_cold_start_is_not_attributed_to_configuration():
    cold_trial = build_trial(8, 1, is_cold_start=True)
    model = DurationModel([cold_trial, build_trial(0.5, 1)])
    assert model.estimate_rerun_seconds(cold_trial, STEP_COUNT) == 20.5


@pytest.mark.parametrize(("step_seconds", "expected"), [(2, 2), (0.1, 1), (9, 3)])
def test_speed_from_one_report_stays_within_measured_speeds(step_seconds, expected):
    pruned_trial = build_trial(5, step_seconds, steps=1)
    model = DurationModel([build_trial(5, 1), build_trial(5, 3), pruned_trial])
    assert model.estimate_remaining_seconds(pruned_trial, STEP_COUNT) == expected * (STEP_COUNT - 1)


@pytest.mark.parametrize(
    "training",
    [{"max_trials": 16}, {"max_total_steps": 150}, {"max_trials": 16, "max_time": 10**6}],
    ids=["trials", "steps", "distant time limit"],
)
def test_timing_does_not_affect_decisions_under_other_budgets(training):
    rng = np.random.default_rng(0)
    slow_run = run_search(training, "tpe", startup_seconds=200, duration=lambda trial: rng.uniform(0.5, 5))
    assert get_decisions(slow_run) == get_decisions(run_search(training, "tpe"))


def test_rebuilt_engine_makes_same_decisions_under_max_time():
    original, rebuilt = (
        run_search({"max_time": 600}, "tpe", startup_seconds=30, rebuild=rebuild) for rebuild in (False, True)
    )
    assert get_decisions(rebuilt) == get_decisions(original)


@pytest.mark.parametrize("startup_seconds", [0, 30])
def test_cost_model_charges_pruned_trial_one_startup(startup_seconds):
    full_seconds = startup_seconds + STEP_COUNT
    run = run_search({"max_time": 12 * full_seconds}, startup_seconds=startup_seconds)
    cache = ObservationCache(run.manifest, run.history)
    table = cache.get_table_before(len(run.history.trials))
    log_cost_model = build_cost_budget(run.manifest, run.history, table, cache.rung_schedule).log_cost_model
    assert table.is_pruned.any()
    assert np.exp(log_cost_model.predict(table.points)[0]) == pytest.approx(full_seconds, rel=0.001)
