"""Advice that a parameter does not reach the training."""

import math

import pytest

from helpers.project import UNIT_RANGE
from helpers.simulation import format_advice, simulate_function

XY_SPACE = {"x": UNIT_RANGE, "y": UNIT_RANGE}


def find_ignored_names(*args, **options):
    lines = format_advice(simulate_function(*args, **options)).splitlines()
    return [line.split()[0] for line in lines if "does not reach the training" in line]


@pytest.mark.parametrize("engine", ["random", "auto"])
def test_ignored_continuous_parameter_is_named(engine):
    names = find_ignored_names(lambda x, y: round(math.cos(4 * x), 5), XY_SPACE, engine=engine, max_trials=20)
    assert names == ["y"]


def test_ignored_category_is_named_from_ties():
    space = {"size": {"values": [1, 2, 3]}, "kind": {"values": ["a", "b"]}}
    assert find_ignored_names(lambda size, kind: size, space, engine="grid", max_trials=6) == ["kind"]


def test_small_effect_is_not_named():
    assert not find_ignored_names(lambda x, y: round(x**2 + 0.002 * y, 5), XY_SPACE, max_trials=20)


def test_parameter_determined_by_others_is_not_named():
    assert not find_ignored_names(lambda x, y: (x - 0.3) ** 2 + y, XY_SPACE, max_trials=20, constraints=["x + y == 1"])
