"""Where a run's worker time went, and how much of it early stopping saved."""

from dataclasses import dataclass

from hpo_cli.core.formatting import format_duration
from hpo_cli.core.trial import TrialState
from hpo_cli.engines.duration_model import DurationModel
from hpo_cli.engines.pruning import CALIBRATION_TRIAL_COUNT, RungSchedule
from hpo_cli.store.run_dir import Run

_DECIMAL_PLACES = 3


@dataclass(frozen=True)
class TimeUsage:
    """Seconds, summed over workers. The first four fields partition the elapsed time of every worker."""

    startup: float | None
    """Before each trial's first step. None if no trial reported twice, in which case `training` includes it."""
    training: float
    waiting: float
    """A worker had no trial to run."""
    overhead: float
    """A worker waited for hpo: for a suggestion, a pruning decision or a journal write."""
    saved_by_early_stopping: float | None
    """An estimate of what the pruned trials would have needed to finish. None if it cannot be estimated."""

    def get_seconds_by_label(self) -> dict[str, float]:
        """Return the parts of the worker time, by their labels in the summary."""
        if self.startup is None:
            trial_parts = {"start-up and training": self.training}
        else:
            trial_parts = {"start-up": self.startup, "training": self.training}
        return trial_parts | {"waiting": self.waiting, "hpo": self.overhead}

    def format_parts(self) -> str:
        """Return a phrase such as "12 s start-up, 40 s training, 3 s waiting, 0.8 s hpo"."""
        parts = self.get_seconds_by_label().items()
        return ", ".join(f"{format_duration(seconds)} {label}" for label, seconds in parts if seconds)

    def format_savings(self) -> str | None:
        """State what early stopping saved, also as a fraction of the time that trials would have taken without it."""
        saved_seconds = self.saved_by_early_stopping
        if not saved_seconds:
            return None
        fraction = saved_seconds / ((self.startup or 0.0) + self.training + saved_seconds)
        return f"Early stopping saved about {format_duration(saved_seconds)}, or {fraction:.0%} of the time in trials."


def compute_time_usage(run: Run) -> TimeUsage:
    """Partition the worker time of `run`, over all of its launches."""
    history = run.history
    finished_trials = [trial for trial in history.trials_by_id if trial.is_finished]
    model = DurationModel(finished_trials)
    trial_seconds = startup_seconds = import_seconds = 0.0
    overhead_seconds = history.worker_timeline.dispatch_seconds
    for trial in finished_trials:
        if trial.start_time is None or trial.end_time is None:  # It was cancelled while it was queued.
            continue
        trial_seconds += trial.seconds
        startup_seconds += model.estimate_startup_seconds(trial)
        # A trial's own clock excludes its worker's launch and imports, and its waits for the runner.
        untimed_seconds = max(0.0, trial.end_time - trial.start_time - trial.seconds)
        if trial.is_cold_start or run.manifest.trial.fresh_process:
            import_seconds += untimed_seconds
        else:
            overhead_seconds += untimed_seconds

    for seconds in history.worker_timeline.list_unfinished_attempt_seconds(history.time):
        trial_seconds += seconds
        startup_seconds += min(seconds, model.typical_startup_seconds)

    trial_seconds += import_seconds
    startup_seconds = startup_seconds + import_seconds if model.has_measurements else 0.0
    worker_seconds = history.worker_timeline.compute_worker_seconds(history.time)
    waiting_seconds = max(0.0, worker_seconds - trial_seconds - overhead_seconds)
    saved_seconds = _estimate_saved_seconds(run, model)
    return TimeUsage(
        startup=round(startup_seconds, _DECIMAL_PLACES) if model.has_measurements else None,
        training=round(max(0.0, trial_seconds - startup_seconds), _DECIMAL_PLACES),
        waiting=round(waiting_seconds, _DECIMAL_PLACES),
        overhead=round(overhead_seconds, _DECIMAL_PLACES),
        saved_by_early_stopping=None if saved_seconds is None else round(saved_seconds, _DECIMAL_PLACES),
    )


def _estimate_saved_seconds(run: Run, model: DurationModel) -> float | None:
    """Estimate the seconds of the steps and the repeats that pruned trials skipped.

    Returns None if a trial was pruned at a rung, and its full length or its speed is unknown.
    """
    history = run.history
    manifest = run.manifest
    first_repeats = [trial.first_repeat for trial in history.trials]
    completed_trials = [trial for trial in first_repeats if trial.state is TrialState.COMPLETED]
    schedule = RungSchedule(manifest, completed_trials[:CALIBRATION_TRIAL_COUNT]) if manifest.early_stopping else None
    saved_seconds = 0.0
    for trial in history.trials:
        if trial.state is not TrialState.PRUNED:
            continue
        full_steps: float = trial.steps
        if schedule and not trial.repeat:  # Only a first repeat is pruned at a rung.
            full_steps = schedule.estimate_length(trial)
            if not full_steps or (full_steps > trial.steps and not model.has_measurements):
                return None
        skipped_repeat_count = manifest.trial.repeats - 1 - trial.repeat
        saved_seconds += model.estimate_remaining_seconds(trial, full_steps)
        saved_seconds += skipped_repeat_count * model.estimate_rerun_seconds(trial, full_steps)
    return saved_seconds
