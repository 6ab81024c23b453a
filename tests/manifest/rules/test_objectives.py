"""Validation of multiple objectives and outcome constraints."""

import pytest

from helpers.multi_objective import LATENCY_OBJECTIVE, LOSS_OBJECTIVE, TWO_OBJECTIVE_MANIFEST, XY_MANIFEST
from helpers.project import PBT_MANIFEST, UNIT_RANGE, resolve_manifest
from hpo_cli.manifest.diagnostics import ManifestError

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("data", "message_pattern"),
    [
        (
            PBT_MANIFEST | {"objective": [LOSS_OBJECTIVE, LATENCY_OBJECTIVE]},
            "objective: PBT .* write the others as `constraints`",
        ),
        (TWO_OBJECTIVE_MANIFEST | {"early_stopping": "auto"}, "early_stopping: would stop"),
        (TWO_OBJECTIVE_MANIFEST | {"confirm": {"top": 2}}, "trial.repeats"),
        (XY_MANIFEST | {"objective": [LOSS_OBJECTIVE, LOSS_OBJECTIVE]}, "loss is an objective already"),
        (XY_MANIFEST | {"objective": [LOSS_OBJECTIVE, {"metric": "ms"}]}, r"objective.1.*goal: say which way"),
        (
            XY_MANIFEST | {"objective": [LOSS_OBJECTIVE, LATENCY_OBJECTIVE | {"gaol": "max"}]},
            "gaol: unknown key; did you mean .goal",
        ),
        (XY_MANIFEST | {"objective": [LOSS_OBJECTIVE] * 5}, "the limit is 4"),
        (
            XY_MANIFEST | {"search_space": {"width": UNIT_RANGE}, "constraints": ["widht < 1"]},
            "did you mean .width.*backticks",
        ),
    ],
)
def test_invalid_objectives_error_names_alternative(data, message_pattern):
    with pytest.raises(ManifestError, match=message_pattern):
        resolve_manifest(data)
