"""Formatting values for users to copy."""

import pytest
import yaml

from helpers.manifests import build_space_yaml, load_yaml_text
from hpo_cli.core.formatting import format_byte_size, format_yaml_lines

pytestmark = pytest.mark.quick


def test_yaml_output_round_trips_in_both_versions(project):
    """PyYAML reads YAML 1.1, and the manifest loader reads YAML 1.2."""
    params = {"lr": 1e-5, "big": 1e22, "on": "off", "text": "1e-5", "a: b": [1e-7, {"no": None}]}
    lines = format_yaml_lines(params)
    assert yaml.safe_load("\n".join(lines)) == params
    override = "trial.args={" + ", ".join(lines) + "}"
    assert load_yaml_text(project, build_space_yaml("x: {values: [1]}"), override).manifest.trial.args == params


@pytest.mark.parametrize(
    ("byte_count", "expected"),
    [(0, "0 bytes"), (999, "999 bytes"), (1234, "1.23 kB"), (999_499, "999 kB"), (999_999, "1 MB"), (2e15, "2 PB")],
)
def test_byte_size_is_rounded_before_unit_is_chosen(byte_count, expected):
    assert format_byte_size(byte_count) == expected
