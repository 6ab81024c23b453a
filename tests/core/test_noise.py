"""Telling a periodic curve from a noisy one."""

import math
import random

import pytest

from hpo_cli.core.aggregation import Objective
from hpo_cli.core.noise import is_periodic

pytestmark = pytest.mark.quick

CYCLES = {
    "warm restarts": lambda phase: 1 + math.cos(math.pi * (phase % 1)),
    "triangular": lambda phase: abs(2 * (phase % 1) - 1),
    "sinusoid": lambda phase: 1 + math.sin(2 * math.pi * phase),
}


@pytest.mark.parametrize("cycle", CYCLES.values(), ids=CYCLES)
@pytest.mark.parametrize(("period", "length"), [(2, 12), (3, 15), (4, 20), (5, 15), (5, 40), (6.3, 60), (20, 200)])
@pytest.mark.parametrize("decay", [1.0, 0.97])
def test_periodic_curve_is_valued_at_last_report(cycle, period, length, decay):
    values = [0.05 + 0.3 / step**2 + decay**step * cycle(step / period) for step in range(1, length + 1)]
    assert Objective().compute_final_value(list(enumerate(values))) == values[-1]


@pytest.mark.parametrize("length", [20, 60, 300])
def test_noise_is_rarely_periodic(length):
    rng = random.Random(0)
    samplers = [lambda: rng.gauss(0, 1), lambda: rng.expovariate(1), lambda: float(rng.random() < 0.15)]
    periodic_count = sum(is_periodic([sample() for _ in range(length)]) for sample in samplers * 100)
    assert periodic_count <= 6
