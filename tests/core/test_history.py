"""The history's trial states, and the links between trials and their checkpoint parents."""

import pytest

from helpers.project import SEARCH_MANIFEST, resolve_manifest
from hpo_cli.core.events import TrialEnded, TrialSuggested
from hpo_cli.core.history import History
from hpo_cli.core.trial import TrialState

pytestmark = pytest.mark.quick


@pytest.fixture
def history():
    return History(resolve_manifest(SEARCH_MANIFEST).objectives)


def add_trial(history, trial_number, state=TrialState.COMPLETED, **suggestion_fields):
    """Add a trial of 10 steps to `history`, bring it to `state`, and return it."""
    trial_id = len(history.trials_by_id)
    history.apply(TrialSuggested(trial_number, {"x": 0.5}, seed=0, trial_id=trial_id, **suggestion_fields))
    if state is not TrialState.UNFINISHED:
        end_trial(history, trial_id, state)
    return history.trials_by_id[trial_id]


def end_trial(history, trial_id, state=TrialState.COMPLETED):
    history.apply(TrialEnded(trial_id, time=0.0, state=state, values=[1.0], metrics={}, steps=10, seconds=1.0))


@pytest.mark.parametrize(("state", "expected_loss"), [(TrialState.PRUNED, 1.0), (TrialState.CANCELLED, float("inf"))])
def test_stopped_trial_has_loss_only_if_pruned(history, state, expected_loss):
    trial = add_trial(history, 0, state)
    assert trial.status == "stopped"
    assert trial.loss == expected_loss


def test_continued_trial_is_not_its_own_parent(history):
    original = add_trial(history, 0)
    continued = add_trial(history, 0, TrialState.UNFINISHED, start_step=10, parent_id=original.id)
    assert history.get_lineage(continued) == [original, continued]
    end_trial(history, continued.id)
    assert history.get_lineage(continued) == [original, continued]
    assert history.spent_steps == 20


def test_rerun_inherits_only_unfinished_children(history):
    parent = add_trial(history, 0)
    finished_child = add_trial(history, 1, parent_id=parent.id)
    pending_child = add_trial(history, 2, TrialState.UNFINISHED, parent_id=parent.id)
    rerun = add_trial(history, 0)
    assert history.get_parent(finished_child) is parent
    assert history.get_parent(pending_child) is rerun
    end_trial(history, pending_child.id)
    assert pending_child.parent_id == rerun.id


def test_unknown_parent_is_rejected(history):
    with pytest.raises(ValueError, match="unknown parent"):
        add_trial(history, 0, parent_id=0)
