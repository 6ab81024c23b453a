"""The prior that discourages early trials on the bounds of the search space."""

import numpy as np
import pytest

from hpo_cli.engines.samplers.base import Observations
from hpo_cli.engines.samplers.boundary_penalty import build_boundary_penalty
from hpo_cli.manifest.schema import Manifest

pytestmark = pytest.mark.quick

SPACE = Manifest(search_space={"lr": {"min": 1e-6, "max": 1.0, "log": True}, "kind": {"values": ["a", "b"]}}).space


def build_penalty(trial_count, **options):
    observations = Observations(np.full((trial_count, 2), 0.25), np.zeros(trial_count), trial_count, **options)
    return build_boundary_penalty(SPACE, observations)


def test_penalty_applies_at_numeric_bounds_and_decays():
    candidates = np.array([[0.0, 0.25], [1.0, 0.75], [0.5, 0.25]])
    at_min, at_max, at_center = build_penalty(4)(candidates)
    assert at_min == at_max < -1
    assert at_center == pytest.approx(0)
    assert build_penalty(100)(candidates).min() > -0.1


def test_penalty_ends_once_poor_trials_are_cheap():
    assert build_penalty(4, are_poor_trials_cheap=True) is None
