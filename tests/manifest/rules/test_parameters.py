"""Validation of parameter declarations."""

import pytest

from helpers.manifests import build_space_yaml, load_yaml_text
from helpers.project import PBT_MANIFEST
from hpo_cli import UsageError
from hpo_cli.manifest.loading import load_manifest_data

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ("p: {min: 1, max: 4}", "ambiguous; add `type: int` or `type: float`"),
        ("p: {min: -5.0, max: -1.0, log: true}", "real values (1e-5), not exponents"),
    ],
)
def test_ambiguous_bounds_are_rejected(project, declaration, message):
    with pytest.raises(UsageError) as error:
        load_yaml_text(project, build_space_yaml(declaration))
    assert message in str(error.value)


def test_immutable_child_requires_immutable_parent(tmp_path):
    space = {"a": {"values": ["x", "y"]}, "b": {"values": [1, 2], "when": {"a": "x"}, "mutable": False}}
    with pytest.raises(UsageError, match="add `mutable: false` to a"):
        load_manifest_data(PBT_MANIFEST | {"trial": {"trainer": "m:T"}, "search_space": space}, tmp_path)
