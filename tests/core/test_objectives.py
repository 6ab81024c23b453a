"""Ranking trials."""

import pytest

from helpers.project import PBT_MANIFEST, resolve_manifest
from hpo_cli.core.trial import Trial, TrialState

pytestmark = pytest.mark.quick


def test_ranking_prefers_end_step_over_generation():
    trials = [
        Trial(0, {}, 0, max_steps=5, start_step=25, generation=3, state=TrialState.COMPLETED, loss=2.0),
        Trial(1, {}, 0, max_steps=10, start_step=20, generation=2, state=TrialState.COMPLETED, loss=1.0),
        Trial(2, {}, 0, max_steps=10, start_step=15, generation=2, state=TrialState.COMPLETED, loss=0.0),
    ]
    top_trials = resolve_manifest(PBT_MANIFEST).objectives.select_top_trials(trials, 3)
    assert [trial.number for trial in top_trials] == [1, 0, 2]
