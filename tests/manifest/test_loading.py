"""Fuzzing the loader: every input gives a valid manifest or an error that names the file."""

import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers.project import PBT_MANIFEST, QUADRATIC_SOURCE, SEARCH_MANIFEST, UNIT_RANGE
from hpo_cli import UsageError
from hpo_cli.cli.run_plan import format_run_plan
from hpo_cli.manifest.loading import load_manifest_data, load_manifest_file

COMMAND_SECTIONS = {
    "name": "n",
    "trial": {"command": "run {args} {seed}", "args": {"k": [1]}, "patterns": {"loss": "(.)"}, "timeout": "1m"},
    "search_space": {
        "x": UNIT_RANGE | {"step": 0.5, "default": 0.5},
        "c": {"values": [True, False], "flag": {"true": "--c"}, "when": {"x": [0.5]}},
        "n": {"type": "int", "min": 1, "max": 8, "log": True},
    },
}
PBT_SPACE = {"x": UNIT_RANGE | {"initial": {"min": 0.5}, "mutation": {"method": "noise"}}}
BASE_MANIFESTS = [
    SEARCH_MANIFEST | COMMAND_SECTIONS | {"early_stopping": {"min_steps": 1}, "confirm": {"top": 1}},
    PBT_MANIFEST | COMMAND_SECTIONS | {"search_space": PBT_SPACE},
    {
        "selection_strategy": {"strategy": "multi_frequency", "n_winners": 1},
        "training": {"pop_size": 8, "max_steps": 9},
    },
]
KEYS = st.sampled_from(
    ["min", "max", "values", "step", "default", "when", "initial", "flag", "true", "x", "name", 1, None]
)
SCALARS = st.sampled_from(
    [None, True, 0, -1, 1, 3, 0.5, 1e300, -1e300, 5e-324, 2**70, "", "x", "1e3", "{", "\0", "int", "pbt"]
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3), max_leaves=5
)
YAML_PUNCTUATION = st.text(":-[]{}&*!?|>'\"<,\n ", max_size=5).map(str.encode)


def assert_loads_or_reports_error(path):
    """Assert that `path` gives a usage error, or a manifest that has a plan and round-trips through JSON."""
    try:
        manifest = load_manifest_file(path).manifest
    except UsageError as error:
        assert str(error).startswith(str(path))
    else:
        assert format_run_plan(manifest)
        saved_data = json.loads(json.dumps(manifest.to_dict()))
        assert load_manifest_data(saved_data, path.parent).manifest.to_dict() == manifest.to_dict()


@settings(max_examples=600)
@given(st.sampled_from(BASE_MANIFESTS), st.data())
@pytest.mark.slow
def test_fuzzed_structure_loads_or_reports_error(project, base, data):
    manifest = json.loads(json.dumps(base))
    mapping = manifest
    key = data.draw(st.sampled_from(list(mapping)))
    while isinstance(mapping[key], dict) and data.draw(st.integers(0, 5)):
        mapping = mapping[key]
        key = data.draw(st.sampled_from(list(mapping)))
    mapping[data.draw(st.just(key) | KEYS)] = data.draw(VALUES)
    assert_loads_or_reports_error(project.write_file("m.yaml", yaml.safe_dump(manifest, sort_keys=False)))


@settings(max_examples=300)
@given(st.integers(0, 400), st.integers(0, 5), st.binary(max_size=4) | YAML_PUNCTUATION)
@pytest.mark.slow
def test_fuzzed_bytes_load_or_report_error(project, start, length, replacement):
    project.write_file("train.py", QUADRATIC_SOURCE)
    content = yaml.safe_dump(BASE_MANIFESTS[0], default_flow_style=None).encode()
    path = project.path / "m.yaml"
    path.write_bytes(content[:start] + replacement + content[start + length :])
    assert_loads_or_reports_error(path)
