"""Applying `--set KEY=VALUE` to a manifest."""

import pytest

from helpers.manifests import build_space_yaml, load_yaml_text
from hpo_cli import UsageError

pytestmark = pytest.mark.quick

MANIFEST_TEXT = build_space_yaml("model: {values: [a]}\n  model.lr: {min: 0.1, max: 1.0}") + "engine: tpe"


def test_override_matches_longest_existing_key(project):
    overrides = ("search_space.model.lr.max=2.5", "engine.gamma=0.3", "trial.args.opt.name=adam", "trial.timeout=1h30m")
    manifest = load_yaml_text(project, MANIFEST_TEXT, *overrides).manifest
    assert manifest.space["model.lr"].high == 2.5
    assert manifest.engine.name == "tpe"
    assert manifest.engine.gamma == 0.3
    assert manifest.trial.args == {"opt.name": "adam"}
    assert manifest.trial.timeout == 5400


def test_unknown_override_key_gets_suggestion(project):
    with pytest.raises(UsageError, match=r"--set: training\.max_trial: unknown key; did you mean `max_trials`"):
        load_yaml_text(project, MANIFEST_TEXT, "training.max_trial=3")
