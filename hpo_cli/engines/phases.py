"""Decides which phases run, how often they repeat, and how the run as a whole ended."""

from collections import Counter
from collections.abc import Callable, Sequence

from hpo_cli.core.budget import StopReason
from hpo_cli.core.history import History
from hpo_cli.core.trial import TrialState
from hpo_cli.engines.base import Engine

type PhaseRunner = Callable[[Engine], StopReason]
"""Runs the trials of an engine until it has no more, and returns why."""

_MAX_REPEATS_PER_FILE = 3
"""A file that still changes after causing this many repeats is assumed to change forever."""


def run_phase_sequence(engines: Sequence[Engine], history: History, run_phase: PhaseRunner) -> StopReason:
    """Call `run_phase` for each of `engines`, and return why the run ended.

    An edit to a file that trials read can invalidate the results of a phase that has ended, so the
    sequence repeats until it has run without one.
    """
    pass_count_by_path = Counter[str]()
    while True:
        edit_cursor = len(history.edit_log)
        reason = _run_pass(engines, run_phase)
        if reason.failed:
            return reason
        edited_paths = set(history.edit_log[edit_cursor:])
        pass_count_by_path.update(edited_paths)
        if all(pass_count_by_path[path] > _MAX_REPEATS_PER_FILE for path in edited_paths):
            return reason if history.incumbent else _explain_missing_incumbent(history, reason, sorted(edited_paths))


def _run_pass(engines: Sequence[Engine], run_phase: PhaseRunner) -> StopReason:
    """Run each phase once. Return the stop reason of the first failed phase, or else of the budgeted phase."""
    for engine in engines:
        reason = run_phase(engine)
        if reason.failed:
            return reason
        if engine.is_budgeted:
            budgeted_reason = reason
    return budgeted_reason


def _explain_missing_incumbent(history: History, reason: StopReason, unstable_paths: Sequence[str]) -> StopReason:
    """Extend `reason` with why no trial is eligible. The run fails unless the cause is an outcome constraint.

    `unstable_paths` are the files that changed during the last pass.
    """
    trials = history.trials
    if closest_trial := history.objectives.find_least_infeasible_trial(trials):
        return StopReason(
            f"{reason.message}, and none met the outcome constraints (trial {closest_trial.number} came nearest)"
        )
    if unstable_paths and any(trial.state is TrialState.COMPLETED for trial in trials):
        cause = f"{unstable_paths[0]} kept changing"
    else:
        cause = "none succeeded"
    failed_ids = [trial.id for trial in trials if trial.state is TrialState.FAILED]
    return StopReason(f"{reason.message}, and {cause}", failed=True, rerun_ids=failed_ids)
