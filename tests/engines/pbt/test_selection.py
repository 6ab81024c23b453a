"""PBT's selection strategies, as pure functions of the members' losses."""

import json
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpo_cli.engines.pbt.selection import ExploitDecision, select_donors
from hpo_cli.manifest.schema import SelectionConfig

pytestmark = pytest.mark.quick

TRUNCATION = {"strategy": "truncation"}
MULTI_FREQUENCY = {
    "strategy": "multi_frequency",
    "evolution_frequency_ratios": [1, 3],
    "n_winners": 1,
    "n_survivors": 1,
    "n_open_for_migration": 1,
    "n_losers": 1,
}
STRATEGIES = [{}, {"elitism": False}, TRUNCATION, TRUNCATION | {"replace": "rest"}, MULTI_FREQUENCY]
LOSSES = st.lists(st.sampled_from([0.0, 1.0, 2.0, 3.0, math.inf]), min_size=8, max_size=8)


def select_replacements(config, losses, cycle=1, seed=0):
    """Return the decision for each member that is replaced, by member index."""
    decisions = select_donors(SelectionConfig(**config), losses, cycle, np.random.default_rng(seed))
    return {member: decision for member, decision in enumerate(decisions) if decision.origin != "continued"}


def build_clone(donor):
    return ExploitDecision("clone", donor, donor)


def build_migrant(weights_donor, params_donor):
    return ExploitDecision("migrant", weights_donor, params_donor)


def test_multi_frequency_matches_reference_decisions(find_reference_data):
    cases = [json.loads(line) for line in find_reference_data("multi_frequency_cases.jsonl").read_text().splitlines()]
    assert len(cases) == 101
    for case in cases:
        losses = [-fitness for fitness in case.pop("fitness")]
        cycle = case.pop("cycle")
        expected_decisions = case.pop("slots")
        replacements = select_replacements({"strategy": "multi_frequency", **case}, losses, cycle)
        for member, expected in enumerate(expected_decisions):
            if expected is None:
                assert member not in replacements
            elif "weights" in expected:
                assert replacements[member] == build_migrant(expected["weights"], expected["params"])
            else:
                assert replacements[member] in map(build_clone, expected["clone_of_one_of"])


def test_multi_frequency_migrates_between_subpopulations():
    losses = [1, 4, 6, 8, 2, 3, 5, 7]
    # Only the fast subpopulation evolves. Its open member takes the weights and parameters of the slow one's best.
    fast_replacements = {2: build_migrant(4, 4), 3: build_clone(0)}
    assert select_replacements(MULTI_FREQUENCY, losses, cycle=1) == fast_replacements
    # The slow subpopulation evolves too. It takes the fast one's best weights, with its own best parameters.
    slow_replacements = {6: build_migrant(0, 4), 7: build_clone(4)}
    assert select_replacements(MULTI_FREQUENCY, losses, cycle=3) == fast_replacements | slow_replacements


def test_multi_frequency_skips_migration_on_tie():
    assert select_replacements(MULTI_FREQUENCY, [1, 2, 3, 4, 3, 9, 9, 9]) == {3: build_clone(0)}


def test_truncation_replaces_worst_fraction():
    assert select_replacements(TRUNCATION, [3, 1, 3, 1]) == {2: build_clone(1)}
    assert select_replacements(TRUNCATION | {"replace": "rest"}, [3, 1, 2]) == {0: build_clone(1), 2: build_clone(1)}
    assert select_replacements(TRUNCATION, [3]) == {}
    assert len(select_replacements(TRUNCATION | {"truncation_fraction": 0.29}, list(range(100)))) == 29


def test_tournament_samples_with_replacement_and_keeps_elite():
    samples = [select_replacements({}, [2, 1, 3, 4], seed=seed) for seed in range(2000)]
    assert all(set(replacements) == {0, 2, 3} for replacements in samples)
    donor_counts = Counter(decision.weights_donor for replacements in samples for decision in replacements.values())
    frequencies = [donor_counts[member] / 6000 for member in (1, 0, 2, 3)]
    assert frequencies == pytest.approx([7 / 16, 5 / 16, 3 / 16, 1 / 16], abs=0.02)


@given(
    st.sampled_from(STRATEGIES),
    LOSSES.filter(lambda losses: min(losses) < math.inf),
    st.integers(1, 6),
    st.integers(0, 99),
)
def test_failed_member_is_replaced_never_copied(config, losses, cycle, seed):
    replacements = select_replacements(config, losses, cycle, seed)
    for decision in replacements.values():
        assert losses[decision.weights_donor] < math.inf
        assert losses[decision.params_donor] < math.inf
    assert all(member in replacements for member, loss in enumerate(losses) if loss == math.inf)
    if config.get("elitism", True):
        assert losses.index(min(losses)) not in replacements


def test_failed_member_clones_own_subpopulation_best():
    """The member's subpopulation does not evolve in this cycle."""
    assert select_replacements(MULTI_FREQUENCY, [1, 2, 3, 4, 6, 5, math.inf, 7])[6] == build_clone(5)
