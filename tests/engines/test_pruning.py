"""Early stopping: the rung schedule, ASHA, and the `auto` rule."""

import math

import numpy as np
import pytest

from helpers.project import UNIT_RANGE
from helpers.samplers import compute_sphere_loss
from hpo_cli.core.trial import Trial, TrialState
from hpo_cli.engines.pruning import CONFIG, RungSchedule, should_continue_asha, should_continue_auto
from hpo_cli.manifest.schema import Manifest
from hpo_cli.testing.simulation import simulate

MAX_STEPS = 20
SPACE = dict.fromkeys("xyz", UNIT_RANGE)


def build_curve(asymptote):
    return [asymptote + 1 / step for step in range(1, MAX_STEPS + 1)]


def compute_sphere_curve(trial):
    return build_curve(compute_sphere_loss(trial))


def run_search(
    engine,
    objective,
    max_trials=40,
    seed=0,
    space=SPACE,
    training=None,
    rule="asha",
    reproducible=False,
    goal="minimize",
    **simulation_options,
):
    """Simulate a search with the early-stopping `rule`, and return its trials."""
    manifest = Manifest(
        engine=engine,
        search_space=space,
        seed=seed,
        training={"max_steps": MAX_STEPS, "max_trials": max_trials} | (training or {}),
        early_stopping=rule,
        objective={"goal": goal},
        reproducible=reproducible,
    )
    return simulate(manifest, objective, **simulation_options).history.trials


def build_schedule(completed_trials=(), goal="minimize", max_steps=None, space=SPACE, window=None, **early_stopping):
    manifest = Manifest(
        trial={"function": "train.py:objective"},
        search_space=space,
        early_stopping=early_stopping,
        objective={"goal": goal, "window": window},
        training={"max_steps": max_steps},
    )
    return RungSchedule(manifest, completed_trials)


def build_completed_trial(steps, report_interval=1, **params):
    curve = [(step, 1 / step) for step in range(report_interval, steps + 1, report_interval)]
    return Trial(0, params, 0, state=TrialState.COMPLETED, steps=steps, curve=curve)


def get_rung_steps(schedule, **params):
    return schedule.get_steps(build_completed_trial(1, **params))


def get_outcomes(trials):
    return [(trial.params, trial.status, trial.steps) for trial in trials]


def get_best_completed_loss(trials):
    return min(trial.loss for trial in trials if trial.status == "completed")


def count_steps(trials):
    return sum(trial.steps for trial in trials)


@pytest.mark.parametrize(("max_steps", "expected"), [(52, [2, 6, 18]), (18, [2, 6]), (2, [])])
def test_rungs_grow_geometrically_below_max_steps(max_steps, expected):
    assert get_rung_steps(build_schedule(max_steps=max_steps, min_steps=2)) == expected


def test_first_rung_adapts_to_length_and_window():
    short_trial = build_completed_trial(30)
    long_trial = build_completed_trial(27_000, report_interval=100)
    assert get_rung_steps(build_schedule([short_trial])) == [], "one trial cannot show whether lengths vary"
    assert get_rung_steps(build_schedule([short_trial] * 2, max_steps=10_000)) == [2, 6, 18]
    assert get_rung_steps(build_schedule([long_trial] * 2)) == [1000, 3000, 9000]
    assert get_rung_steps(build_schedule([long_trial] * 2, window=50)) == [5000, 15_000]


def test_rungs_scale_with_predicted_length():
    completed_trials = [
        build_completed_trial(epochs * 64 // batch, epochs=epochs, batch=batch, x=0.5)
        for epochs, batch in ((27, 64), (54, 32), (27, 32), (81, 96))
    ]
    schedule = build_schedule(completed_trials, space=dict.fromkeys(("epochs", "batch", "x"), UNIT_RANGE))
    assert get_rung_steps(schedule, epochs=54, batch=64) == [2, 6, 18]
    assert get_rung_steps(schedule, epochs=54, batch=16) == [8, 24, 72]


def test_rung_uses_first_report_at_or_after():
    trial = Trial(0, {}, 0, curve=[(1, 0.9), (5, 0.7), (6, 0.6), (10, 0.5)])
    schedule = build_schedule(goal="maximize", max_steps=52, min_steps=2)
    assert schedule.get_losses(trial) == pytest.approx([-0.7, -0.6, math.nan], nan_ok=True)


@pytest.mark.parametrize(
    ("loss", "other_losses", "expected"),
    [
        (9.0, [], True),
        (9.0, [1], False),
        (1.0, [1, 1, 1], True),
        (2.5, [1, 2, 3, 4, 5, 6, 7, 8], True),
        (3.5, [1, 2, 3, 4, 5, 6, 7, 8], False),
        (1.5, [1, 2, *[math.nan] * 6], False),
    ],
)
def test_asha_promotes_top_third(loss, other_losses, expected):
    assert should_continue_asha(loss, np.array(other_losses, dtype=float), 3) is expected


@pytest.mark.parametrize("rule", ["asha", "auto"])
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_diverged_trials_do_not_set_threshold(seed, rule):
    def compute_curve(trial):
        lr = 10 ** (4 * trial.params["x"] - 5)
        return [math.nan if lr > 0.01 and epoch >= 14 else 0.1 + 1 / (1 + 100 * lr * epoch) for epoch in range(1, 21)]

    trials = run_search("gp_bo", compute_curve, seed=seed, space={"x": UNIT_RANGE}, rule=rule)
    assert get_best_completed_loss(trials) < 0.16


@pytest.mark.parametrize("rule", ["asha", "auto"])
@pytest.mark.parametrize("seed", range(6))
def test_long_annealing_schedules_survive_pruning(seed, rule):
    def compute_curve(trial):
        epoch_count = trial.params["epochs"]
        offset = (trial.params["x"] - 0.5) ** 2
        return [
            0.5 / epoch**0.5 + (1 + math.cos(math.pi * epoch / epoch_count)) / 4 + offset
            for epoch in range(1, epoch_count + 1)
        ]

    space = {"x": UNIT_RANGE, "epochs": {"type": "int", "min": 2, "max": 60}}
    trials = run_search("gp_bo", compute_curve, seed=seed, space=space, training={"max_steps": None}, rule=rule)
    assert get_best_completed_loss(trials) < 0.07
    assert sum(trial.status == "stopped" for trial in trials) > 5


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("engine", ["random", "tpe", "gp_bo"])
def test_asha_saves_steps_and_completes_best(engine, workers):
    trials = run_search(engine, compute_sphere_curve, workers=workers)
    assert count_steps(trials) < 0.8 * MAX_STEPS * len(trials)
    assert {trial.steps for trial in trials if trial.status == "stopped"} <= {2, 6, 18}
    assert min(trials, key=compute_sphere_loss).status == "completed"


@pytest.mark.parametrize("workers", [1, 4])
def test_auto_saves_steps_on_parallel_curves(workers):
    trials = run_search("random", compute_sphere_curve, rule="auto", workers=workers)
    assert count_steps(trials) < 2 / 3 * MAX_STEPS * len(trials)
    assert min(trials, key=compute_sphere_loss).status == "completed"


def decide_at_step_eight(losses, incumbent_losses, pruning_count=0):
    """Return the `auto` decision on a trial of 32 steps that has reported the eight `losses`."""
    curve = list(enumerate(incumbent_losses, 1))
    incumbent = Trial(0, {}, 0, state=TrialState.COMPLETED, steps=32, curve=curve, loss=incumbent_losses[-1])
    schedule = build_schedule([incumbent] * 2, method="auto")
    trial = Trial(1, {}, 0, steps=8, curve=list(enumerate(losses, 1)))
    return should_continue_auto(schedule, trial, schedule.get_steps(trial).index(8), incumbent, pruning_count)


POWER_LAW = [1 / step for step in range(1, 33)]


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([0.24] * 8, True),
        ([0.26] * 8, False),
        ([1 - step / 30 for step in range(1, 9)], True),
        ([0.9] * 7 + [0.89], False),
    ],
    ids=["half the speed", "slower", "on course to win", "improving too slowly"],
)
def test_auto_compares_with_incumbent_at_half_the_steps(losses, expected):
    assert decide_at_step_eight(losses, POWER_LAW) is expected


def test_auto_tolerates_the_noise_of_the_incumbent():
    assert decide_at_step_eight([0.5] * 8, [*POWER_LAW[:5], 0.6, *POWER_LAW[6:]])


def test_auto_loosens_with_consecutive_prunings():
    assert decide_at_step_eight([0.4] * 8, POWER_LAW, CONFIG.max_consecutive_prunings // 2)
    assert decide_at_step_eight([1e9] * 8, POWER_LAW, CONFIG.max_consecutive_prunings)


def test_auto_compares_first_repeats():
    """The first fold is the hard one, so the second trial is on course to win it without reaching the mean."""

    def compute_curve(trial):
        losses = [2 - step / 15 if trial.number else 1.0 for step in range(1, MAX_STEPS + 1)]
        return [loss - 10 * trial.repeat for loss in losses]

    sections = {"trial": {"function": "train.py:objective", "repeats": 2}, "training": {"max_trials": 2}}
    manifest = Manifest(
        engine="random", search_space=SPACE, early_stopping="auto", objective={"metric": "loss"}, **sections
    )
    assert simulate(manifest, compute_curve).history.trials[1].first_repeat.steps == MAX_STEPS


def test_auto_needs_two_reports():
    trials = run_search("random", lambda trial: [trial.number] * 4, 10, rule="auto", training={"max_steps": 4})
    assert min(trial.steps for trial in trials) == 2


@pytest.mark.parametrize("seed", range(4))
def test_auto_reserves_steps_for_last_trial(seed):
    trials = run_search("gp_bo", compute_sphere_curve, None, seed, training={"max_total_steps": 200}, rule="auto")
    assert 200 - 2 * MAX_STEPS < count_steps(trials) <= 200


def test_auto_completes_first_and_sixth_trials():
    """Each trial is worse than the last, so the sixth completes only to show whether lengths vary."""
    trials = run_search("random", lambda trial: build_curve(trial.number), 8, rule="auto", training={"max_steps": None})
    assert [trial.number for trial in trials if trial.status == "completed"] == [0, 5]


@pytest.mark.parametrize("goal", ["minimize", "maximize"])
@pytest.mark.parametrize("seed", range(4))
def test_auto_waits_for_long_warm_up(seed, goal):
    sign = 1 if goal == "minimize" else -1

    def compute_curve(trial):
        x = trial.params["x"]
        progress = np.cumsum(np.minimum(np.arange(1, 101) / (1 + 40 * x), 1) ** 2)
        return (sign * (1 - (0.5 + 0.4 * x) * (1 - np.exp(-progress / 5)))).tolist()

    trials = run_search(
        "sobol", compute_curve, 20, seed, space={"x": UNIT_RANGE}, training={"max_steps": 100}, rule="auto", goal=goal
    )
    assert min(trial.steps for trial in trials if trial.params["x"] > 0.7) > 30


@pytest.mark.parametrize("seed", range(4))
def test_auto_finds_slow_starters(seed):
    """As with a learning rate in boosting, a low `x` converges more slowly, and to a lower loss."""

    def compute_losses(x):
        return [0.3 + 0.1 * x + 0.4 * math.exp(-0.05 * 60**x * step) for step in range(1, MAX_STEPS + 1)]

    space = {"x": UNIT_RANGE | {"default": 0.8}}
    trials = run_search("gp_bo", lambda trial: compute_losses(trial.params["x"]), 15, seed, space, rule="auto")
    optimum = min(compute_losses(x)[-1] for x in np.linspace(0, 1, 50))
    assert get_best_completed_loss(trials) - optimum < 0.05 * (compute_losses(0.8)[-1] - optimum)


def test_auto_backs_off_and_finds_a_late_crossing():
    """Up to the last rung, every curve is flat and the first trial leads. Then the later trials overtake it."""

    def compute_curve(trial):
        offset = 1 + trial.params["x"] if trial.number else 0
        return [offset] * (MAX_STEPS - 2) + [-offset if trial.number > 5 else offset] * 2

    trials = run_search("random", compute_curve, 60, rule="auto")
    assert get_best_completed_loss(trials) < -1


@pytest.mark.parametrize("rule", ["asha", "auto"])
def test_maximization_mirrors_minimization(rule):
    def compute_negated_curve(trial):
        return [-loss for loss in compute_sphere_curve(trial)]

    maximized = run_search("tpe", compute_negated_curve, goal="maximize", rule=rule)
    assert get_outcomes(maximized) == get_outcomes(run_search("tpe", compute_sphere_curve, rule=rule))


def test_baseline_is_never_pruned():
    space = dict.fromkeys("xyz", UNIT_RANGE | {"default": 1.0})
    trials = run_search(
        "random", compute_sphere_curve, space=space, workers=4, duration=lambda trial: 1 if trial.number else 50
    )
    assert trials[0].status == "completed"
    assert compute_sphere_loss(trials[0]) == max(map(compute_sphere_loss, trials))


@pytest.mark.parametrize("engine", ["tpe", "gp_bo"])
def test_sampler_learns_from_pruned_trials(engine):
    """The first trial is unbeatable, so all that the sampler learns about the others comes from their rungs."""

    def compute_curve(trial):
        return [compute_sphere_loss(trial) if trial.number else -0.01] * MAX_STEPS

    def compute_median_late_loss(engine):
        late_trials = []
        for seed in range(3):
            trials = run_search(engine, compute_curve, 18, seed, rule="auto")
            assert sum(trial.status == "completed" for trial in trials) <= 2
            late_trials += trials[9:]
        return np.median([compute_sphere_loss(trial) for trial in late_trials])

    assert compute_median_late_loss(engine) < compute_median_late_loss("random") / 2


@pytest.mark.parametrize("engine", ["tpe", "gp_bo"])
@pytest.mark.parametrize("rule", ["asha", "auto"])
def test_rebuilt_engine_is_deterministic(engine, rule):
    original = run_search(engine, compute_sphere_curve, 20, rule=rule, workers=3)
    rebuilt = run_search(engine, compute_sphere_curve, 20, rule=rule, workers=3, rebuild=True)
    assert get_outcomes(rebuilt) == get_outcomes(original)


@pytest.mark.parametrize("engine", ["tpe", "gp_bo"])
@pytest.mark.parametrize("rule", ["asha", "auto"])
def test_reproducible_mode_ignores_timing(engine, rule):
    def collect_outcomes(duration):
        options = {"rule": rule, "reproducible": True, "workers": 4, "duration": duration}
        return get_outcomes(run_search(engine, compute_sphere_curve, 25, **options))

    assert collect_outcomes(lambda trial: 1 + trial.number % 3) == collect_outcomes(lambda trial: 9 - trial.number % 5)


def test_pruning_fits_more_trials_in_step_budget():
    trials = run_search("random", compute_sphere_curve, None, training={"max_total_steps": 200})
    assert 200 <= count_steps(trials) < 200 + MAX_STEPS
    assert len(trials) > 2 * 200 / MAX_STEPS
