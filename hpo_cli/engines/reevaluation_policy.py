"""Selects the outdated trials to rerun, so that the winner or the Pareto front is measured on the current inputs."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from hpo_cli.core import pareto
from hpo_cli.core.history import History
from hpo_cli.core.trial import Trial, TrialState
from hpo_cli.engines.finalists import get_baseline_trial
from hpo_cli.manifest.schema import Manifest

# The number of eligible results to obtain. A PBT rerun may have to retrain the member's entire schedule.
_MIN_RESULTS, _MAX_RESULTS = 3, 10
_MIN_PBT_RESULTS, _MAX_PBT_RESULTS = 1, 3
_MAX_ATTEMPTS_PER_RESULT = 3


def is_reevaluation(trial: Trial) -> bool:
    """Return whether `trial` reruns a configuration whose latest completed result is outdated."""
    replaced_trial = trial.replaced_trial
    while replaced_trial and replaced_trial.state is TrialState.FAILED:
        replaced_trial = replaced_trial.replaced_trial
    return replaced_trial is not None and replaced_trial.is_outdated and replaced_trial.state is TrialState.COMPLETED


def select_due_reruns(manifest: Manifest, history: History) -> list[Trial]:
    """Return the outdated results whose configurations should run again now, most important first.

    A rerun counts once it is eligible, or while it is pending. If it fails or is infeasible, another becomes due.
    """
    groups = _group_outdated_results(history)
    if not groups:
        return []
    if history.objectives.is_multi_objective and not manifest.is_pbt:
        results = [result for group in groups for result in _select_front_results(history, group)]
    else:
        results = list(_select_top_results(manifest, history, groups))
    baseline = None if manifest.is_pbt else get_baseline_trial(manifest, history)
    if baseline and baseline.is_outdated and baseline.state is TrialState.COMPLETED:
        results.append(baseline)
    return list({result.number: result for result in results if _needs_rerun(history, result)}.values())


def _needs_rerun(history: History, result: Trial) -> bool:
    latest_trial = history.trials[result.number]
    return latest_trial.is_outdated and latest_trial.state in (TrialState.COMPLETED, TrialState.FAILED)


def _is_disqualified(history: History, result: Trial) -> bool:
    """Return whether the configuration of `result` has been rerun without an eligible result."""
    latest_trial = history.trials[result.number]
    return latest_trial.is_finished and not (
        _needs_rerun(history, result) or history.objectives.is_eligible(latest_trial)
    )


def _group_outdated_results(history: History) -> list[list[Trial]]:
    """Group the outdated results by the changed inputs that they read, since only such results are comparable.

    The group with the latest result is first, and each group is sorted best first. Replaced trials are included.
    """
    current_inputs = history.source_digests.items()
    changed_inputs = [frozenset(version.items() - current_inputs) for version in history.source_versions]
    groups: defaultdict[frozenset[tuple[str, str]], dict[int, Trial]] = defaultdict(dict)
    for trial in reversed(history.trials_by_id):
        is_result = trial.is_outdated and trial.role == "search" and trial.state is TrialState.COMPLETED
        if is_result and history.objectives.is_full_size(trial) and not history.objectives.needs_more_repeats(trial):
            key = frozenset().union(*(changed_inputs[repeat.source_version_id] for repeat in trial.get_repeats()))
            groups[key].setdefault(trial.number, trial)
    return [sorted(group.values(), key=history.objectives.get_sort_key) for group in groups.values()]


def _select_front_results(history: History, group: Sequence[Trial]) -> list[Trial]:
    """Return the Pareto front of `group`, ordered so that every prefix is spread evenly along it."""
    results = [result for result in group if result.is_feasible and not _is_disqualified(history, result)]
    if not results:
        return [] if history.incumbent else list(group[:_MIN_RESULTS])  # The change may have made them feasible.
    front = [results[row] for row in sorted(pareto.find_pareto_front(np.array([result.losses for result in results])))]
    # Both ends, and then the indices in bit-reversed order.
    inner_indices = sorted(range(1, len(front) - 1), key=lambda index: f"{index:032b}"[::-1])
    return [front[index] for index in (0, len(front) - 1, *inner_indices)]


def _select_top_results(manifest: Manifest, history: History, groups: list[list[Trial]]) -> Iterator[Trial]:
    """Yield the best results of the latest of `groups`, and then of any group that could outperform the incumbent."""
    incumbent = history.incumbent
    min_results, max_results = (_MIN_PBT_RESULTS, _MAX_PBT_RESULTS) if manifest.is_pbt else (_MIN_RESULTS, _MAX_RESULTS)
    reruns = [trial for trial in history.trials if not trial.is_outdated and is_reevaluation(trial)]
    pending_count = sum(not trial.is_finished for trial in reruns)
    result_count = sum(map(history.objectives.is_eligible, reruns))
    if result_count >= max_results or len(reruns) >= _MAX_ATTEMPTS_PER_RESULT * max_results:
        return
    for group in groups:
        # Under PBT, a result has been superseded once the incumbent has trained for longer.
        candidates = [
            result
            for result in group
            if _needs_rerun(history, result)
            and not (incumbent and result.end_step < incumbent.end_step and manifest.is_pbt)
        ]
        if len(reruns) >= (min_results if incumbent else max_results):
            candidates = [result for result in candidates if result.is_feasible]
        if not candidates:
            continue
        if (missing_count := min_results - result_count - pending_count) > 0:
            yield from candidates[:missing_count]
            return
        if not pending_count and _could_outperform_incumbent(history, candidates[0], group):
            yield candidates[0]
            return


def _could_outperform_incumbent(history: History, candidate: Trial, group: Sequence[Trial]) -> bool:
    """Estimate the loss of `candidate` optimistically: by the lowest change in `group` so far, less their range."""
    rerun_pairs = [(result, history.trials[result.number]) for result in group]
    changes = [rerun.loss - result.loss for result, rerun in rerun_pairs if history.objectives.is_complete(rerun)]
    changes = list(filter(math.isfinite, changes))
    if history.incumbent is None or not changes:
        return True
    return candidate.loss + min(changes) - (max(changes) - min(changes)) < history.incumbent.loss
