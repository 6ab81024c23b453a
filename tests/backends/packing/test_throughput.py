"""Comparing the throughput at two concurrency levels."""

import math

import pytest

from hpo_cli.backends.packing.throughput import ThroughputModel

pytestmark = pytest.mark.quick


def estimate_gain(serial_rates, packed_rates):
    """Estimate the gain of level 2 from each trial's steps per GPU second, by trial id, in ten intervals."""
    model = ThroughputModel()
    for level, rates in ((1, serial_rates), (2, packed_rates)):
        for trial_id, rate in [*rates.items()] * 10:
            model.record_interval(level, trial_id, rate, 1.0)
    return model.estimate_gain(1, 2)


def test_trial_at_both_levels_outweighs_faster_newcomers():
    gain = estimate_gain({0: 10}, {0: 9, 1: 50, 2: 80})
    assert gain.mean == pytest.approx(math.log(0.9), abs=0.03)
    assert gain.standard_error < 0.1


def test_dissimilar_trials_give_uncertain_estimate():
    assert estimate_gain({0: 10, 1: 100}, {2: 20, 3: 200}).standard_error > 1
