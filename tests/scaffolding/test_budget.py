"""How `hpo init` extrapolates a trial's duration from an interrupted try."""

import math

import pytest

from hpo_cli.scaffolding.budget import extrapolate_trial_seconds
from hpo_cli.scaffolding.draft import ManifestDraft
from hpo_cli.scaffolding.invocation import Invocation
from hpo_cli.scaffolding.objective_selection import ObjectiveCandidate
from hpo_cli.scaffolding.options import Channel, ScriptOption
from hpo_cli.scaffolding.probe_run import Observation
from hpo_cli.worker.metrics.discovery import DiscoveredMetric


@pytest.mark.parametrize(("report_seconds", "expected"), [(math.inf, 40), (0.5, 4)])
def test_duration_follows_effective_length_and_forked_probes(report_seconds, expected):
    options = [ScriptOption("epochs", 6, "hydra"), ScriptOption("epochs", 10_000, "config.yaml", Channel.CONFIG)]
    objective = ObjectiveCandidate("val_loss", "minimize", DiscoveredMetric("val_loss", None, 3))
    draft = ManifestDraft(Invocation(("python", "train.py")), options, objective)
    observation = Observation("", {}, None, 20.0, [], [], [], [objective.metric], [objective])
    assert extrapolate_trial_seconds(draft, observation, report_seconds) == expected
