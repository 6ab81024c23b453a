"""Encoding, decoding and enumerating a search space."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpo_cli.core.parameter import Parameter
from hpo_cli.core.space import SearchSpace

PARAMETER_FIELDS = [
    {"kind": "float", "low": -3.0, "high": 7.5},
    {"kind": "float", "low": 1e-6, "high": 10.0, "log": True},
    {"kind": "float", "low": 0.1, "high": 0.7, "step": 0.1},
    {"kind": "float", "low": 2.0, "high": 2.0},
    {"kind": "int", "low": -2, "high": 3},
    {"kind": "int", "low": 1, "high": 9, "log": True},
    {"kind": "int", "low": 0, "high": 10, "step": 5},
    {"kind": "ordered", "low": 8, "high": 32, "values": (8, 16, 32)},
    {"kind": "category", "values": ("a", None, True, 1, [1, 2], {"k": 0})},
]


@st.composite
def generate_spaces(draw):
    """Draw up to four parameters, each of which may be conditional on one value of a discrete one."""
    parameters = []
    for index, fields in enumerate(draw(st.lists(st.sampled_from(PARAMETER_FIELDS), min_size=1, max_size=4))):
        discrete_parameters = [parameter for parameter in parameters if parameter.level_count]
        parent = draw(st.sampled_from([None, *discrete_parameters]))
        when = {}
        if parent:
            when[parent.name] = [parent.get_value(draw(st.integers(0, parent.level_count - 1)))]
        parameters.append(Parameter(f"p{index}", when=when, **fields))
    return SearchSpace(draw(st.permutations(parameters)))


@given(generate_spaces(), st.lists(st.floats(0, 1), min_size=4, max_size=4))
def test_decode_encode_round_trip(space, coordinates):
    point = np.array(coordinates[: len(space)])
    params = space.decode_point(point)
    for parameter in space.parameters:
        is_active = all(
            name in params and repr(params[name]) == repr(values[0]) for name, values in parameter.when.items()
        )
        assert (parameter.name in params) == is_active
        if is_active:
            assert parameter.contains_value(params[parameter.name])
    assert space.encode(params) == pytest.approx(space.snap_points(point[None])[0], nan_ok=True, abs=1e-9)


@given(generate_spaces().filter(lambda space: space.is_finite))
@pytest.mark.slow
def test_grid_yields_each_config_once(space):
    axes = [parameter.encode_levels(np.arange(parameter.level_count, dtype=float)) for parameter in space.parameters]
    expected = {repr(space.decode_point(np.array(point))) for point in itertools.product(*axes)}
    assert sorted(map(repr, space.iter_grid())) == sorted(expected)
    assert space.count_configs() == len(expected)


def test_grid_steps_are_exact_decimals():
    space = SearchSpace([Parameter("p", "float", 0.0, 0.3, step=0.1)])
    assert [params["p"] for params in space.iter_grid()] == [0, 0.1, 0.2, 0.3]


def test_grid_is_lazy():
    space = SearchSpace([Parameter(f"p{index}", "int", 0, 10**9) for index in range(20)])
    sixth_config = next(itertools.islice(space.iter_grid(), 5, None))
    assert list(sixth_config.values()) == [0] * 19 + [5]


def test_log_scale_accepts_adjacent_bounds():
    space = SearchSpace([Parameter("x", "float", 1e10, math.nextafter(1e10, 2e10), log=True)])
    for coordinate in (0.0, 0.5, 1.0):
        params = space.decode_point(np.array([coordinate]))
        assert space["x"].contains_value(params["x"])
        assert 0 <= space.encode(params)[0] <= 1
