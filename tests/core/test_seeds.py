"""Deriving trial seeds from a run's seed."""

import pytest

from hpo_cli.core.seeds import derive_rerun_seed, derive_trial_seed

pytestmark = pytest.mark.quick


def test_seeds_are_distinct_31_bit_integers():
    seeds = [derive_trial_seed(7, number) for number in range(20_000)]
    seeds += [derive_rerun_seed(7, number) for number in range(100)]
    assert len(set(seeds)) == len(seeds)
    assert min(seeds) >= 0
    assert max(seeds) < 2**31
    assert not set(seeds) & {derive_trial_seed(8, number) for number in range(100)}
