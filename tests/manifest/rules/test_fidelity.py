"""Validation of `fidelity: true`."""

import pytest

from helpers.project import UNIT_RANGE
from hpo_cli import UsageError
from hpo_cli.manifest.loading import load_manifest_data
from hpo_cli.manifest.resume_compatibility import find_forbidden_changes
from hpo_cli.manifest.schema import Manifest

pytestmark = pytest.mark.quick

EPOCHS = {"type": "int", "min": 3, "max": 30, "fidelity": True}


def load_space(directory, space, **sections):
    data = {"trial": {"function": "m:f"}, "training": {"max_trials": 5}, "search_space": space}
    return load_manifest_data(data | sections, directory)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"epochs": EPOCHS, "rows": EPOCHS}, "mark only one"),
        ({"epochs": EPOCHS | {"min": 0}}, "must be above 0"),
        ({"epochs": EPOCHS | {"min": 30}}, "below `max`"),
        ({"epochs": EPOCHS | {"step": 4}}, "must divide"),
        ({"epochs": {"values": [3, 30], "fidelity": True}}, "give `min` and `max`"),
        ({"epochs": {"expr": "2 * x", "fidelity": True}}, "no effect beside `expr`"),
        ({"a": {"values": ["b", "c"]}, "epochs": EPOCHS | {"when": {"a": "b"}}}, "every trial needs"),
        ({"epochs": EPOCHS, "y": UNIT_RANGE | {"when": {"epochs": 30}}}, "cannot depend on the fidelity"),
    ],
)
def test_invalid_fidelity_is_rejected(tmp_path, space, message):
    with pytest.raises(UsageError, match=message):
        load_space(tmp_path, {"x": UNIT_RANGE} | space)


def test_fidelity_needs_a_parameter_to_tune(tmp_path):
    with pytest.raises(UsageError, match="no parameter to tune"):
        load_space(tmp_path, {"epochs": EPOCHS})


def test_fidelity_needs_an_adaptive_engine(tmp_path):
    with pytest.raises(UsageError, match="needs the engine"):
        load_space(tmp_path, {"x": UNIT_RANGE, "epochs": EPOCHS}, engine="random")


def test_full_size_cannot_change_within_a_run():
    old, new = (Manifest(search_space={"x": UNIT_RANGE, "epochs": EPOCHS | {"max": high}}) for high in (30, 60))
    assert [diagnostic.path for diagnostic in find_forbidden_changes(old, new)] == [("search_space", "epochs", "max")]
