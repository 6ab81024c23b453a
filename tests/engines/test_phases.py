"""The sequence of phases repeats after an edit, and ends even if a file never stops changing."""

from itertools import repeat
from types import SimpleNamespace

import pytest

from helpers.project import SEARCH_MANIFEST, resolve_manifest
from hpo_cli.core.budget import StopReason
from hpo_cli.core.events import SourcesEdited, SourceVersionAdded, TrialEnded, TrialSuggested
from hpo_cli.core.history import History
from hpo_cli.core.trial import TrialState
from hpo_cli.engines.phases import run_phase_sequence

pytestmark = pytest.mark.quick


def run_with_edits(edited_paths):
    """Run a phase that completes one trial and then edits the next of `edited_paths`, which that trial read.

    Return the run's stop reason and the number of passes.
    """
    history = History(resolve_manifest(SEARCH_MANIFEST).objectives)
    remaining_paths = iter(edited_paths)

    def run_phase(engine):
        trial_id = len(history.trials_by_id)
        path = next(remaining_paths, None)
        history.apply(SourceVersionAdded({path: history.source_digests.get(path, "original")} if path else {}))
        history.apply(TrialSuggested(0, {"x": 0.5}, seed=0, trial_id=trial_id))
        history.apply(
            TrialEnded(trial_id, 0.0, TrialState.COMPLETED, [1.0], {}, 1, 1.0, source_version_id=trial_id + 1)
        )
        if path:
            history.apply(SourcesEdited({path: f"edit {trial_id}"}))
        return StopReason("the budget is spent")

    reason = run_phase_sequence([SimpleNamespace(is_budgeted=True)], history, run_phase)
    return reason, len(history.trials_by_id)


@pytest.mark.parametrize("edited_paths", [[], ["train.py"] * 3, ["train.py", "model.py", "data.py"] * 2])
def test_sequence_repeats_after_each_edit(edited_paths):
    reason, pass_count = run_with_edits(edited_paths)
    assert not reason.failed
    assert pass_count == len(edited_paths) + 1


def test_file_that_keeps_changing_fails_the_run_by_name():
    reason, _ = run_with_edits(repeat("config.yaml"))
    assert reason.failed
    assert "config.yaml kept changing" in reason.message
