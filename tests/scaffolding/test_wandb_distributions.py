"""Converting wandb's distributions to parameter declarations."""

import math

import pytest

from hpo_cli.scaffolding.wandb_distributions import convert_distribution

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"min": 1, "max": 5}, {"type": "int", "min": 1, "max": 5}),
        ({"min": 0, "max": 0.5}, {"min": 0.0, "max": 0.5}),
        ({"distribution": "uniform", "min": 0, "max": 1}, {"min": 0.0, "max": 1.0}),
        ({"distribution": "log_uniform", "min": math.log(0.01), "max": 0}, {"min": 0.01, "max": 1.0, "log": True}),
        ({"distribution": "inv_log_uniform", "min": 0, "max": math.log(100)}, {"min": 0.01, "max": 1.0, "log": True}),
        ({"distribution": "inv_log_uniform_values", "min": 0.1, "max": 2}, {"min": 0.1, "max": 2.0, "log": True}),
        (
            {"distribution": "q_uniform", "min": 30, "max": 100, "q": 16},
            {"type": "int", "min": 32, "max": 96, "step": 16},
        ),
        (
            {"distribution": "q_uniform", "min": 0, "max": 0.3, "q": 0.1},
            {"type": "float", "min": 0, "max": 0.3, "step": 0.1},
        ),
        ({"distribution": "q_log_uniform_values", "min": 8, "max": 32, "q": 8}, {"values": [8, 16, 24, 32]}),
        (
            {"distribution": "q_log_uniform", "min": 0, "max": math.log(64)},
            {"type": "int", "min": 1, "max": 64, "log": True},
        ),
        ({"distribution": "normal", "mu": 1, "sigma": 2}, {"min": -5.0, "max": 7.0}),
        ({"distribution": "categorical", "values": ["a", "b", "a"]}, {"values": ["a", "b"]}),
    ],
)
def test_distribution_converts_to_equivalent_range(spec, expected):
    assert convert_distribution(spec)[0] == expected


def test_beta_bounds_are_parsed_as_numbers():
    """YAML 1.1 reads 1e-2 as a string."""
    spec = {"distribution": "q_beta", "min": "1e-2", "max": "1e-1", "q": 0.01}
    assert convert_distribution(spec)[0] == {"type": "float", "min": 0.01, "max": 0.1, "step": 0.01}
