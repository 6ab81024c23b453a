"""The Pareto front, computed in one pass and maintained incrementally."""

import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.multi_objective import TWO_OBJECTIVE_MANIFEST, compute_loss_and_latency
from helpers.project import resolve_manifest
from helpers.simulation import simulate_manifest
from hpo_cli.testing.simulation import simulate

GOALS = st.lists(st.sampled_from(["minimize", "maximize"]), min_size=2, max_size=4)
METRIC_ROW = st.lists(st.sampled_from([0.0, 1.0, 2.0, -1.0, math.nan]), min_size=5, max_size=5)


def is_dominated(losses, all_losses):
    return any(all(other <= losses) and any(other < losses) for other in all_losses)


@given(GOALS, st.lists(METRIC_ROW, min_size=1, max_size=7))
@pytest.mark.extended
def test_front_is_feasible_nondominated_set(goals, rows):
    signs = [1 if goal == "minimize" else -1 for goal in goals]
    feasible_losses = {}
    for number, row in enumerate(rows):
        losses = np.multiply(signs, row[: len(goals)])
        if row[4] <= 1 and not np.isnan(losses).any():
            feasible_losses[number] = losses
    expected = {
        number for number, losses in feasible_losses.items() if not is_dominated(losses, feasible_losses.values())
    }

    history = simulate_manifest(
        lambda trial: dict(zip("abcde", rows[trial.number], strict=True)),
        objective=[{"metric": name, "goal": goal} for name, goal in zip("abcd", goals, strict=False)],
        constraints=["e <= 1"],
        training={"max_trials": len(rows)},
    ).history
    assert {trial.number for trial in history.get_pareto_front()} == expected
    assert {trial.number for trial in history.objectives.find_pareto_front(history.trials)} == expected


def test_incremental_front_matches_recomputation():
    rng = random.Random(0)
    base = TWO_OBJECTIVE_MANIFEST | {"engine": "random"}
    history = simulate_manifest(compute_loss_and_latency, base, training={"max_trials": 1}).history

    def check_front_and_report(trial):
        assert history.get_pareto_front() == history.objectives.find_pareto_front(history.trials)
        return {"loss": rng.randrange(6), "ms": rng.randrange(6)}

    assert len(simulate(resolve_manifest(base), check_front_and_report, history=history).history.trials) == 30
