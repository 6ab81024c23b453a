"""Losses are bounded, and keep the order of the reported values."""

import math
import sys

import pytest

from hpo_cli.core.aggregation import Objective
from hpo_cli.core.loss_range import MAX_EXACT_LOSS, clamp_magnitude

pytestmark = pytest.mark.quick

MAGNITUDES = [5e-324, 1.0, 1e299, MAX_EXACT_LOSS, 2e300, 1e308, 1.0000001e308, sys.float_info.max]


@pytest.mark.parametrize("value", [0.0, 5e-324, -0.1, MAX_EXACT_LOSS, -MAX_EXACT_LOSS, math.inf, -math.inf])
def test_clamp_preserves_ordinary_and_infinite_values(value):
    assert clamp_magnitude(value) == value


@pytest.mark.parametrize("goal", ["minimize", "maximize"])
def test_losses_preserve_strict_order(goal):
    values = sorted([*MAGNITUDES, *(-value for value in MAGNITUDES)], reverse=goal == "maximize")
    losses = [Objective(goal=goal).to_loss(value) for value in values]
    assert losses == sorted(set(losses))


def test_sum_of_a_million_extreme_differences_is_finite():
    to_loss = Objective().to_loss
    assert math.isfinite(1e6 * (to_loss(sys.float_info.max) - to_loss(-sys.float_info.max)))
