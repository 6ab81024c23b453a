"""The JSON Schema, as an editor with a strict YAML 1.2 parser applies it."""

import json

import jsonschema
import pytest

from helpers.project import SEARCH_MANIFEST, resolve_manifest
from hpo_cli.manifest.json_schema import render_json_schema

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(("text", "is_valid"), [("6_000_000", True), ("six million", False), ("6__0", False)])
def test_schema_accepts_digit_separators(text, is_valid):
    """An editor parses `6_000_000` as a string, and hpo as a number."""
    data = SEARCH_MANIFEST | {
        "training": {"max_trials": 2, "max_steps": text},
        "search_space": {"x": {"min": 0.5, "max": text}},
    }
    assert jsonschema.Draft202012Validator(json.loads(render_json_schema())).is_valid(data) == is_valid
    if is_valid:
        assert resolve_manifest(data).training.max_steps == 6_000_000
