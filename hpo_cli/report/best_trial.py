"""Format the selected trial, or any other, for `hpo best`, and cache that output during a run."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from hpo_cli.core.errors import HpoError, UsageError
from hpo_cli.core.formatting import format_command, format_yaml_lines, truncate_text
from hpo_cli.core.secrets import mask_params, mask_secrets, mask_value
from hpo_cli.core.trial import Trial, TrialState
from hpo_cli.engines.finalists import select_best_trial
from hpo_cli.report.pbt_schedule import format_schedule_yaml, list_schedule_changes
from hpo_cli.report.summary_text import explain_missing_winner
from hpo_cli.running.rerun_commands import RerunCommandBuilder
from hpo_cli.running.runner import ProgressCallback
from hpo_cli.store import best_cache
from hpo_cli.store.best_cache import BestTrialCache
from hpo_cli.store.run_dir import Run, RunDirectory

_MAX_SAVE_DUTY_CYCLE = 0.01  # The fraction of the runner's time that refreshing the cache may take.
_MIN_SAVE_INTERVAL_SECONDS = 0.5


def resolve_trial(run: Run, trial_number: int | None) -> Trial:
    """Return the trial with `trial_number`, or the selected trial if that is None.

    Raises:
        UsageError: If `trial_number` is out of range.
        HpoError: If the run has no eligible trial to select.
    """
    trials = run.history.trials
    run_path = run.directory.display_path
    if trial_number is not None:
        if trial_number >= len(trials):
            raise UsageError(f"{run_path} has no trial {trial_number}; it has {len(trials):,}, counted from 0")
        return trials[trial_number]
    if selected_trial := select_best_trial(run.manifest, run.history):
        return selected_trial
    if least_infeasible_trial := run.history.objectives.find_least_infeasible_trial(trials):
        hint = f"To use it all the same, add --trial {least_infeasible_trial.number}"
    elif run.status == "running":
        hint = f"Follow the run with: {format_command('watch', run_path)}"
    else:
        hint = f"Continue the run with: {format_command('run', run_path)}"
    raise HpoError(f"{explain_missing_winner(run)} {hint}")


def format_trial_outputs(run: Run, trial: Trial, is_winner: bool) -> BestTrialCache:
    """Render `trial` in each `--format` that applies to it, with notes that depend on `is_winner`."""
    # The absolute path makes the cached commands valid from any working directory.
    command_builder = RerunCommandBuilder(Run(RunDirectory(run.directory.path), run.manifest, run.history))
    schedule = list_schedule_changes(run, trial) if run.manifest.is_pbt else []
    schedule = mask_value("schedule", schedule)
    params = mask_params(trial.params)
    yaml_text = format_schedule_yaml(schedule) if schedule else "\n".join(format_yaml_lines(params))
    outputs = {"json": json.dumps(schedule or params), "yaml": yaml_text or "{}"}
    if not run.manifest.trial.is_external:
        outputs["command"] = command_builder.build_command(trial)
    if len(schedule) < 2:
        outputs["args"] = mask_secrets(command_builder.format_arguments(trial))
    if math.isfinite(trial.value):
        objective_values, _ = run.history.get_latest_results(trial)
        outputs["value"] = " ".join(map(repr, objective_values))
    return BestTrialCache(outputs, list(_iter_notes(run, trial, is_winner)))


def _iter_notes(run: Run, trial: Trial, is_winner: bool) -> Iterator[str]:
    """Yield the caveats that `hpo best` prints with `trial`."""
    history = run.history
    if is_winner and not (history.end_event and history.end_event.status == "finished"):
        yield f"The run has not finished. Trial {trial.number} is the best so far."
    if trial.state is not TrialState.COMPLETED:
        yield f"Trial {trial.number} has not completed; its status is {trial.status}."
    elif violated_constraints := history.objectives.get_violated_constraints(trial):
        expressions = " and ".join(constraint.text for constraint in violated_constraints)
        yield f"Trial {trial.number} violates {expressions}."
    if trial.is_outdated:
        yield f"Trial {trial.number} is outdated: its code or data has changed since it ran."
    if is_winner and history.objectives.is_multi_objective:
        pareto_front = history.get_pareto_front()
        if len(pareto_front) > 1:
            numbers = truncate_text(", ".join(str(other.number) for other in pareto_front), 100)
            yield f"Trial {trial.number} is the most balanced of the Pareto front. Choose with --trial from: {numbers}"


@contextmanager
def cache_best_trial(run: Run, on_progress: ProgressCallback) -> Iterator[ProgressCallback]:
    """Yield a callback that calls `on_progress` and refreshes the best-trial cache, with rate limiting.

    The cache is written once more when the block exits normally.
    """
    history = run.history
    saved_trial_counts = (0, 0)
    next_save_time = 0.0

    def save_cache() -> None:
        if selected_trial := select_best_trial(run.manifest, history):
            best_cache.save(run.directory.path, format_trial_outputs(run, selected_trial, is_winner=True))

    def handle_progress(trial: Trial | None, now: float) -> None:
        nonlocal saved_trial_counts, next_save_time
        on_progress(trial, now)
        trial_counts = (len(history.trials_by_id), len(history.unfinished_trials))
        if trial is not None or trial_counts == saved_trial_counts:
            return
        start_time = time.monotonic()
        if start_time > next_save_time:
            save_cache()
            save_seconds = time.monotonic() - start_time
            saved_trial_counts = trial_counts
            next_save_time = start_time + max(_MIN_SAVE_INTERVAL_SECONDS, save_seconds / _MAX_SAVE_DUTY_CYCLE)

    yield handle_progress
    save_cache()
