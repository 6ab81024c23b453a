"""The lengths of the training intervals between selections, and the progress of a PBT run.

Without `evo_steps`, intervals are short at first, when bad configurations are evident early; long
in the middle, where short comparisons favor greedy configurations; and short again at the end.
They depend on wall-clock time only if `max_time` is the only budget, so that all other runs are
reproducible.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from hpo_cli.core.history import History
from hpo_cli.core.trial import Trial, TrialState
from hpo_cli.manifest.schema import Manifest

# Interval lengths, as fractions of a member's total steps.
INITIAL_INTERVAL_FRACTION = 0.055
_MIDDLE_INTERVAL_FRACTION = 0.1
_FINAL_INTERVAL_FRACTION = 0.03
_MAX_INTERVAL_FRACTION = 0.34  # The cap on an interval that is extended to amortize its overhead.

_MAX_REMAINING_FRACTION = 0.4  # Of the remaining steps, for every interval but the last.
_MIN_REMAINDER_RATIO = 0.6  # A remainder that is shorter than this, relative to an interval, joins it.
_INCONCLUSIVE_GROWTH_FACTOR = 1.5  # Applied after an interval that did not separate the members.
_MAX_GROWTH_FACTOR = 20

# The target for each interval. With the short calibration intervals, the total is about 10%.
_TARGET_OVERHEAD_FRACTION = 0.07
# The overhead is measured on the fastest of the first intervals, since the first may also load data.
_CALIBRATION_INTERVAL_COUNT = 3


@dataclass(frozen=True)
class ScheduleProgress:
    """The progress of a run at a selection, and the length of the next interval."""

    generation: int
    """The generation of the results that the selection is based on."""
    completed_fraction: float
    """The steps so far, as a fraction of a member's total steps."""
    interval_fraction: float
    """`interval_steps` as a fraction of a member's total steps."""
    interval_steps: int
    is_calibrating: bool = False
    """Whether the intervals so far only measured throughput, and are too short to select on."""


def get_final_step(manifest: Manifest) -> int | None:
    """Return the step at which every member ends, or None if only `max_time` limits the run."""
    training = manifest.training
    step_limits = []
    if training.max_steps is not None:
        step_limits.append(training.max_steps)
    if training.max_total_steps is not None:
        step_limits.append(training.max_total_steps // (training.pop_size or 1))
    return min(step_limits, default=None)


def plan_interval_lengths(manifest: Manifest) -> list[int]:
    """Return the length of each interval, assuming that every interval separates the members.

    If only `max_time` limits the run, only the first length is known.
    """
    final_step = get_final_step(manifest)
    lengths = [get_first_interval_length(manifest)]
    start_step = lengths[0]
    while final_step and start_step < final_step:
        lengths.append(_compute_interval_length(manifest, start_step, final_step))
        start_step += lengths[-1]
    return lengths


def get_first_interval_length(manifest: Manifest) -> int:
    """Return the number of steps in the trials of the initial population."""
    if final_step := get_final_step(manifest):
        return _compute_interval_length(manifest, 0, final_step)
    return manifest.training.evo_steps or _get_min_interval_length(manifest)


def compute_progress(manifest: Manifest, history: History, trials: Sequence[Trial]) -> ScheduleProgress:
    """Return the progress after `trials`: a generation, or one member's trial in asynchronous PBT.

    At least one of `trials` must have completed, before the final step.
    """
    completed_trials = [trial for trial in trials if trial.state is TrialState.COMPLETED]
    best_trial = min(completed_trials, key=history.objectives.get_feasibility_sort_key)
    start_step = best_trial.end_step
    growth_factor = _INCONCLUSIVE_GROWTH_FACTOR if _is_inconclusive(history, completed_trials) else 1.0

    is_calibrating = False
    final_step = get_final_step(manifest)
    if final_step:
        steps = _compute_interval_length(manifest, start_step, final_step, growth_factor)
    else:
        final_step, min_amortized_steps = _estimate_steps_from_timing(manifest, history, completed_trials)
        if manifest.training.evo_steps:
            steps = manifest.training.evo_steps
        else:
            steps = _compute_interval_length(manifest, start_step, final_step, growth_factor, min_amortized_steps)
            steps = min(steps, _MAX_GROWTH_FACTOR * start_step)
            is_calibrating = start_step < INITIAL_INTERVAL_FRACTION * final_step / 2 or steps > 3 * start_step
    return ScheduleProgress(
        generation=best_trial.generation or 0,
        completed_fraction=start_step / final_step,
        interval_fraction=steps / final_step,
        interval_steps=steps,
        is_calibrating=is_calibrating,
    )


def _compute_interval_length(
    manifest: Manifest,
    start_step: int,
    final_step: int,
    growth_factor: float = 1.0,
    min_amortized_steps: float = 0.0,
) -> int:
    """Return the length of the interval from `start_step`, in a run that ends at `final_step`.

    Without `evo_steps`, the scheduled length is multiplied by `growth_factor`, raised to
    `min_amortized_steps`, and rounded to a multiple of `report_steps`.
    """
    remaining_steps = final_step - start_step
    if manifest.training.evo_steps:
        return min(manifest.training.evo_steps, remaining_steps)

    # The selection of an immutable parameter is permanent, so it needs a longer first interval.
    is_all_mutable = all(config.mutable for config in manifest.searched_parameters.values())
    initial_fraction = INITIAL_INTERVAL_FRACTION if is_all_mutable else _MIDDLE_INTERVAL_FRACTION
    ramp_up_steps = min(initial_fraction * final_step + start_step / 2, _MIDDLE_INTERVAL_FRACTION * final_step)
    ramp_down_steps = max(_FINAL_INTERVAL_FRACTION * final_step, _MAX_REMAINING_FRACTION * remaining_steps)
    target_steps = min(growth_factor * ramp_up_steps, ramp_down_steps)
    target_steps = max(target_steps, min(min_amortized_steps, _MAX_INTERVAL_FRACTION * final_step))

    report_steps = manifest.training.report_steps or 1
    min_steps = _get_min_interval_length(manifest)
    steps = max(min_steps, report_steps * round(target_steps / report_steps))
    if remaining_steps < steps + max(min_steps, _MIN_REMAINDER_RATIO * steps):
        return remaining_steps
    return steps


def _get_min_interval_length(manifest: Manifest) -> int:
    """Return the number of steps that fill the objective's window of reports."""
    return (manifest.training.report_steps or 1) * (manifest.first_objective.window or 1)


def _is_inconclusive(history: History, completed_trials: Sequence[Trial]) -> bool:
    """Return whether half of `completed_trials` tie for best, or none improved on the best parent."""
    if len(completed_trials) < 2:
        return False
    losses = sorted(trial.loss for trial in completed_trials)
    parent_losses = [parent.loss for parent in map(history.get_parent, completed_trials) if parent]
    return losses[0] == losses[len(losses) // 2] or losses[0] >= min(parent_losses, default=math.inf)


def _estimate_steps_from_timing(
    manifest: Manifest, history: History, completed_trials: Sequence[Trial]
) -> tuple[int, float]:
    """Estimate the step at which `max_time` is reached, and the shortest efficient interval.

    An interval is efficient if its overhead is at most `_TARGET_OVERHEAD_FRACTION` of its duration.
    """
    overhead_seconds, seconds_per_step = _fit_duration_model(history, completed_trials)
    min_amortized_steps = (
        overhead_seconds / seconds_per_step * (1 - _TARGET_OVERHEAD_FRACTION) / _TARGET_OVERHEAD_FRACTION
    )
    first_trial = completed_trials[0]
    if first_trial.parent_id is None:  # The overhead is unknown until a second length has been measured.
        min_amortized_steps = max(min_amortized_steps, 4 * (first_trial.max_steps or 1))

    worker_count = history.launches[-1].workers
    if history.gpu_usage:  # Packing may use only some of the workers.
        worker_count = len({trial.worker for trial in completed_trials})
    members_per_worker = math.ceil((manifest.training.pop_size or 1) / worker_count)
    elapsed_seconds = max(trial.end_time or 0.0 for trial in completed_trials)
    member_seconds = ((manifest.training.max_time or 0.0) - elapsed_seconds) / members_per_worker
    reserved_seconds = max(overhead_seconds, min(_TARGET_OVERHEAD_FRACTION * member_seconds, 10 * overhead_seconds))
    remaining_steps = round((member_seconds - reserved_seconds) / seconds_per_step)

    start_step = first_trial.end_step
    min_remaining_steps = max(_get_min_interval_length(manifest), round(_FINAL_INTERVAL_FRACTION * start_step))
    return start_step + max(min_remaining_steps, remaining_steps), min_amortized_steps


def _fit_duration_model(history: History, completed_trials: Sequence[Trial]) -> tuple[float, float]:
    """Fit duration = overhead + steps × seconds per step, and return those two coefficients.

    The overhead covers startup, loading and saving. The line passes through the mean duration of
    `completed_trials` and the duration of the fastest calibration interval in their lineage.
    """
    steps = completed_trials[0].max_steps or 1
    mean_seconds = statistics.mean(map(_get_wall_seconds, completed_trials))
    calibration_trials = history.get_lineage(completed_trials[0])[:_CALIBRATION_INTERVAL_COUNT]
    fastest_trial = min(calibration_trials, key=_get_wall_seconds)
    fastest_steps = fastest_trial.max_steps or 1
    fastest_seconds = _get_wall_seconds(fastest_trial)

    seconds_per_step = mean_seconds / steps  # With only one length, the overhead is not identifiable.
    if steps > fastest_steps:
        slope = (mean_seconds - fastest_seconds) / (steps - fastest_steps)
        seconds_per_step = max(slope, seconds_per_step / _MAX_GROWTH_FACTOR)
    return max(0.0, fastest_seconds - seconds_per_step * fastest_steps), seconds_per_step


def _get_wall_seconds(trial: Trial) -> float:
    """Return the duration of `trial` as the runner measured it, which includes all overhead."""
    return max(1e-6, trial.seconds, (trial.end_time or 0.0) - (trial.start_time or 0.0))
