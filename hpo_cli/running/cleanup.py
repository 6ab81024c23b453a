"""Decides which of the files that a run's trials saved `hpo clean` may delete."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from hpo_cli.core.trial import Trial, TrialState
from hpo_cli.engines.factory import create_engines
from hpo_cli.engines.finalists import get_finalists, select_best_trial, summarize_confirmations
from hpo_cli.running.checkpoint_manager import get_referenced_ids
from hpo_cli.store.run_dir import Run
from hpo_cli.store.trial_files import TrialFiles, find_linked_trial_numbers, scan_trial_directories
from hpo_cli.worker import template
from hpo_cli.worker.job import CHECKPOINT_NAME

_LOG_PATTERNS = ("*.log", "*tfevents*", "*.wandb")
_PLACEHOLDER_PATTERN = re.compile(r"\{[^{}]*\}")


@dataclass(frozen=True)
class CleanupPlan:
    """What `hpo clean` deletes and keeps in one run."""

    deletions: list[TrialFiles]
    """For each directory that has something to delete, those entries."""
    kept_numbers_by_reason: dict[str, list[int]]
    """The trials whose directories stay whole. Each is listed under its first reason only."""
    skipped_paths: list[str]
    """The symbolic links and mount points, relative to the run directory, that were not entered."""


def plan_cleanup(run: Run, keep_count: int) -> CleanupPlan:
    """Select the files of the trials of `run` that are neither among the best `keep_count` nor otherwise needed."""
    trial_directories, skipped_paths = scan_trial_directories(run.directory.path)
    reason_by_number: dict[int, str] = {}
    for reason, trials in _iter_kept_trials(run, keep_count):
        for trial in trials:
            reason_by_number.setdefault(trial.number, reason)
    linked_numbers = find_linked_trial_numbers(run.directory.path, trial_directories, reason_by_number)
    reason_by_number |= dict.fromkeys(sorted(linked_numbers), "linked from a trial that stays")

    log_patterns = _list_log_patterns(run)
    # `hpo best --trial N --format command` refers to these files.
    input_paths = set(template.get_file_paths("", run.manifest.trial.config).values())
    deletions = []
    for entry in trial_directories:
        # A directory that the journal does not know is not a losing trial's.
        if entry.trial_number in reason_by_number or entry.trial_number >= len(run.history.trials):
            continue
        files = {
            path: status
            for path, status in entry.files.items()
            if path not in input_paths and not _is_log(path, log_patterns)
        }
        if files:
            deletions.append(replace(entry, files=files))

    kept_numbers_by_reason: dict[str, list[int]] = {}
    for trial_number, reason in reason_by_number.items():
        kept_numbers_by_reason.setdefault(reason, []).append(trial_number)
    return CleanupPlan(deletions, kept_numbers_by_reason, skipped_paths)


def _iter_kept_trials(run: Run, keep_count: int) -> Iterator[tuple[str, list[Trial]]]:
    """Yield each reason to keep the files of a trial, with the trials to which it applies."""
    history = run.history
    selected_trial = select_best_trial(run.manifest, history)
    yield "the winner", [selected_trial] if selected_trial else []
    if history.objectives.is_multi_objective:
        yield "on the Pareto front", history.get_pareto_front()
    yield f"among the best {keep_count}", _rank_completed_trials(run, selected_trial)[:keep_count]
    previous_winners = [launch.previous_winner for launch in history.launches if launch.previous_winner is not None]
    yield "the winner before the run was continued", [history.trials[number] for number in previous_winners]
    yield "needed to continue the run", _list_trials_needed_to_continue(run)


def _rank_completed_trials(run: Run, selected_trial: Trial | None) -> list[Trial]:
    """Sort the completed trials: `selected_trial`, the confirmed finalists, other eligible trials, and the rest.

    The rest are outdated or infeasible. They can win once an edit is reverted or a constraint is relaxed.
    """
    history = run.history
    objectives = history.objectives
    completed_trials = [trial for trial in history.trials if trial.state is TrialState.COMPLETED]
    completed_trials.sort(key=lambda trial: (not objectives.is_eligible(trial), objectives.get_sort_key(trial)))
    finalists = [history.trials[finalist.trial] for finalist in summarize_confirmations(run.manifest, history)]
    return [trial for trial in dict.fromkeys([selected_trial, *finalists, *completed_trials]) if trial]


def _list_trials_needed_to_continue(run: Run) -> list[Trial]:
    """Return the trials whose files a continuation of `run` would read, or that it could still select."""
    history = run.history
    if run.status == "finished" and not run.manifest.is_pbt:
        # Extending a search starts new trials from scratch. A trial that the budget interrupted would resume.
        return history.get_pending_trials()
    trials = [*history.unfinished_trials.values(), *get_finalists(run.manifest, history)]
    trials += [
        trial
        for trial in history.trials
        if trial.state is TrialState.COMPLETED and history.objectives.needs_more_repeats(trial)
    ]
    if any(trial.has_checkpoint for trial in history.trials):
        trial_ids = get_referenced_ids(history, create_engines(run.manifest, history))
        trials += [history.trials_by_id[trial_id] for trial_id in trial_ids]
    return sorted(trials, key=lambda trial: trial.number)


def _list_log_patterns(run: Run) -> list[str]:
    """Return the patterns of the file names that are logs, including the file from which metrics are read."""
    metric_file_pattern = _PLACEHOLDER_PATTERN.sub("*", os.path.basename(run.manifest.trial.metrics_from or ""))
    is_specific = bool(metric_file_pattern.strip("*"))
    return [*_LOG_PATTERNS, metric_file_pattern] if is_specific else list(_LOG_PATTERNS)


def _is_log(path: str, log_patterns: list[str]) -> bool:
    """Return whether `path` matches `log_patterns`. A checkpoint is deleted whole, so nothing in it is a log."""
    name = os.path.basename(path)
    return not path.startswith(f"{CHECKPOINT_NAME}/") and any(fnmatchcase(name, pattern) for pattern in log_patterns)
