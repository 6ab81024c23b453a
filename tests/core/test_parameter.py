"""Mapping one parameter to and from the unit interval."""

from collections import Counter

import numpy as np
import pytest

from helpers.project import SEARCH_MANIFEST, resolve_manifest
from hpo_cli.core.parameter import Parameter

pytestmark = pytest.mark.quick


def test_integer_endpoints_get_full_probability():
    coordinates = (np.arange(40_000) + 0.5) / 40_000
    linear_counts = Counter(map(Parameter("n", "int", 1, 4).decode, coordinates))
    assert linear_counts == dict.fromkeys([1, 2, 3, 4], 10_000)
    log_counts = Counter(map(Parameter("n", "int", 1, 8, log=True).decode, coordinates))
    for value in range(1, 9):
        expected_count = 40_000 * np.log((value + 0.5) / (value - 0.5)) / np.log(17)
        assert log_counts[value] == pytest.approx(expected_count, abs=2)


@pytest.mark.parametrize("parameter", [Parameter("n", "int", 3, 3, log=True), Parameter("x", "float", 3.0, 3.0)])
def test_equal_bounds_decode_to_constant(parameter):
    assert {parameter.decode(coordinate) for coordinate in (0.0, 0.5, 1.0)} == {3}


def test_reverse_log_scales_distance_from_one():
    space = {"gamma": {"min": 0.9, "max": 0.9999, "log": "reverse"}}
    gamma = resolve_manifest(SEARCH_MANIFEST | {"search_space": space}).space["gamma"]
    values = [gamma.decode(coordinate) for coordinate in (0, 1 / 3, 2 / 3, 1)]
    assert values == pytest.approx([0.9, 0.99, 0.999, 0.9999], abs=1e-12)
    assert gamma.encode(0.999) == pytest.approx(2 / 3)
