"""Validation of derived parameters, parameter constraints and `first_trials`."""

import pytest

from helpers.project import SEARCH_MANIFEST, UNIT_RANGE, resolve_manifest
from hpo_cli import UsageError


@pytest.mark.parametrize(
    ("sections", "message_pattern"),
    [
        ({"constraints": ["x < 2", "x > 2"]}, r"constraints\[1\]: no configuration was found"),
        ({"constraints": ["x < 0.2", "x > 0.8"]}, "satisfies them all"),
        ({"search_space": {"x": UNIT_RANGE, "y": {"expr": "xx * 2"}}}, r"y.expr: xx is no parameter or constant; .*x"),
        ({"search_space": {"x": UNIT_RANGE, "y": {"expr": "z"}, "z": {"expr": "y"}}}, "computed from itself"),
        ({"search_space": {"x": UNIT_RANGE, "y": {"expr": "9**9**9"}}}, "y has no value: its value is too large"),
        ({"search_space": {"max-lr": UNIT_RANGE, "y": {"expr": "max-lr / 2"}}}, "write `max-lr` in backticks"),
        (
            {"search_space": {"x": UNIT_RANGE | {"default": 1}}, "constraints": ["x < 1"]},
            "no trial can have the defaults",
        ),
        ({"first_trials": [{"x": 2}]}, r"first_trials\[0\].x: 2 is not a value of x"),
        ({"first_trials": [{"x": 1}], "constraints": ["x < 1"]}, "it violates `x < 1`"),
        ({"search_space": {"x": UNIT_RANGE | {"log": "reverse"}}}, "must be below 1"),
    ],
)
def test_unsatisfiable_manifest_is_rejected(sections, message_pattern):
    with pytest.raises(UsageError, match=message_pattern):
        resolve_manifest(SEARCH_MANIFEST | sections)
