"""Early stopping: the rungs at which trials are compared, and two pruning rules."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hpo_cli.core.aggregation import Curve
from hpo_cli.core.noise import estimate_noise_std, select_noisy_tail
from hpo_cli.core.parameter import Array
from hpo_cli.core.trial import Trial, TrialState
from hpo_cli.engines.trial_length import fit_length_model
from hpo_cli.manifest.schema import Manifest
from hpo_cli.models.learning_curves import extrapolate_loss

CALIBRATION_TRIAL_COUNT = 12
"""The rungs are computed from this many of the first completed trials."""

_MAX_RUNG_STEP = 2**40
_MAX_RUNG_FRACTION = 0.9
_DEFAULT_ASHA_RUNG_COUNT = 3
_WINDOW_SAMPLE_COUNT = 8  # Bounds the cost of a decision on a long curve.


@dataclass(frozen=True)
class PruningConfig:
    """The tuned constants of the rungs and of the `auto` rule."""

    rung_count: int = 8
    """The number of rungs of `auto`. They are spaced by a factor of √2, and the last is at 1/√2 of the length."""
    provisional_trial_count: int = 5
    """Rungs that are calibrated on one trial apply to this many of the first trials."""
    min_relative_speed: float = 0.5
    """A trial continues if it has reached the incumbent's loss after this fraction of its steps."""
    max_consecutive_prunings: int = 20
    """`min_relative_speed` falls linearly to 0 over this many, which tests that early losses do predict."""


CONFIG = PruningConfig()


class RungSchedule:
    """The steps at which trials may be pruned, calibrated on `completed_trials`.

    If trial lengths depend on the configuration, rungs are at equal fractions of each trial's
    length, because a trial with an annealed learning rate has a high loss until near its end.
    """

    def __init__(self, manifest: Manifest, completed_trials: Sequence[Trial]) -> None:
        assert manifest.early_stopping
        self._config = manifest.early_stopping
        self._objective = manifest.objectives.primary
        self._max_steps = manifest.training.max_steps
        self._length_model, needs_more_trials = fit_length_model(manifest.space, completed_trials)
        if manifest.trial.kind == "trainer" and self._max_steps:
            needs_more_trials = not completed_trials
            self._reference_length = float(self._max_steps)
        elif completed_trials:
            self._reference_length = statistics.median(trial.steps for trial in completed_trials)
        else:
            self._reference_length = 0.0

        method = self._config.method
        self._is_provisional = method == "auto" and needs_more_trials and len(completed_trials) == 1
        self._steps: list[int] = []
        """The rungs of a trial with the reference length."""
        if method == "auto" and (self._is_provisional or not needs_more_trials):
            self._steps = self._compute_auto_steps(completed_trials)
        elif method == "asha" and (self._config.min_steps or not needs_more_trials):
            self._steps = self._compute_asha_steps(completed_trials)
        self.rung_count = len(self._steps)

    def is_applicable_to(self, trial: Trial) -> bool:
        """Return whether `trial` may be pruned at these rungs.

        One completed trial cannot show whether lengths vary, so a schedule that is calibrated on
        one is provisional, and applies only to the first `CONFIG.provisional_trial_count` trials.
        """
        return not self._is_provisional or trial.number < CONFIG.provisional_trial_count

    def estimate_length(self, trial: Trial) -> float:
        """Return the steps that `trial` takes if it is not pruned, or 0 if no completed trial shows that yet."""
        if self._length_model is None:
            return self._reference_length
        return min(self._length_model(trial.params), self._max_steps or math.inf)

    def get_steps(self, trial: Trial) -> list[int]:
        """Return the step of each rung, scaled to the predicted length of `trial`."""
        if self._length_model is None:
            return self._steps
        length = self.estimate_length(trial)
        return [max(1, round(step * length / self._reference_length)) for step in self._steps]

    def get_losses(self, trial: Trial) -> list[float]:
        """Return the loss of `trial` at each rung, or NaN where it did not reach the rung.

        All are NaN for a failed, outdated or infeasible trial, which must not cause others' pruning.
        """
        is_infeasible = trial.state is TrialState.COMPLETED and not trial.is_feasible
        if trial.state is TrialState.FAILED or trial.is_outdated or is_infeasible:
            return [math.nan] * len(self._steps)
        curves = (self.get_curve_at(trial, step) for step in self.get_steps(trial))
        return [self.compute_loss(trial, curve) if curve else math.nan for curve in curves]

    def get_curve_at(self, trial: Trial, step: int) -> Curve:
        """Return the curve of `trial` as of `step`, or [] if it did not reach `step`.

        A trial that is valued at its best report keeps its curve after it has stopped itself.
        """
        first_repeat = trial.first_repeat
        keeps_curve = trial.is_valued_at_best and first_repeat.state is TrialState.COMPLETED
        return first_repeat.get_curve_until(step) or (first_repeat.curve if keeps_curve else [])

    def compute_loss(self, trial: Trial, curve: Curve) -> float:
        """Return the loss that `trial` would have if it ended after `curve`."""
        objective = self._objective
        if trial.is_valued_at_best:
            return min(objective.to_loss(value) for _, value in curve)
        return objective.to_loss(objective.compute_final_value(curve))

    def estimate_standard_error(self, trial: Trial) -> float:
        """Estimate the standard error of the current value of `trial` from its curve."""
        noise_std = estimate_noise_std([value for _, value in trial.curve])
        if self._objective.window:
            # Adjacent moving averages share most of their reports, so the estimate is too low.
            return noise_std * math.sqrt(self._objective.window)
        return noise_std / math.sqrt(len(select_noisy_tail(trial.curve)) or 1)

    def _compute_auto_steps(self, completed_trials: Sequence[Trial]) -> list[int]:
        """Return a geometric sequence of distinct steps, from `min_steps` or the second report on."""
        first_step = self._config.min_steps or self._estimate_report_step(completed_trials, report_count=2)
        fractions = (2 ** (-index / 2) for index in range(1, CONFIG.rung_count + 1))
        steps = {max(first_step, round(fraction * self._reference_length)) for fraction in fractions}
        return sorted(step for step in steps if step < _MAX_RUNG_FRACTION * self._reference_length)

    def _compute_asha_steps(self, completed_trials: Sequence[Trial]) -> list[int]:
        """Return a geometric sequence of steps with the ratio `reduction_factor`.

        It starts at `min_steps`, or by default `_DEFAULT_ASHA_RUNG_COUNT` rungs below the full length.
        """
        reduction_factor = self._config.reduction_factor
        step = self._config.min_steps
        step_limit: float = self._max_steps or _MAX_RUNG_STEP
        if step is None:
            default_step = int(self._reference_length) // reduction_factor**_DEFAULT_ASHA_RUNG_COUNT
            step = max(self._estimate_report_step(completed_trials, report_count=2), default_step)
            step_limit = max(trial.steps for trial in completed_trials)
        if self._length_model:
            step_limit = _MAX_RUNG_FRACTION * self._reference_length
        steps = []
        while step < step_limit:
            steps.append(step)
            step *= reduction_factor
        return steps

    def _estimate_report_step(self, completed_trials: Sequence[Trial], report_count: int) -> int:
        """Return the median step at which a trial has `report_count` reports and a full window."""
        report_count = max(report_count, self._objective.window or 1)
        steps = (trial.curve[min(report_count, len(trial.curve)) - 1][0] for trial in completed_trials)
        return max(1, int(statistics.median(steps)))


def should_continue_asha(loss: float, other_losses: Array, reduction_factor: int) -> bool:
    """Return whether `loss` is in the best 1 / `reduction_factor` of the losses at its rung.

    This is the stopping variant of ASHA (Li et al. 2020). NaN in `other_losses` is ignored.
    """
    recorded_losses = other_losses[~np.isnan(other_losses)]
    promoted_count = max(1, (len(recorded_losses) + 1) // reduction_factor)
    return bool(np.count_nonzero(recorded_losses < loss) < promoted_count)


def should_continue_auto(schedule: RungSchedule, trial: Trial, rung: int, incumbent: Trial, pruning_count: int) -> bool:
    """Return whether `trial` keeps up with `incumbent` at `rung`, or is on course to overtake it.

    It keeps up if it has reached the loss that `incumbent` had after half as many reports. A lag in time needs no
    model of the curve or of its scale: the threshold is loose while curves are steep or noisy, and tight once they
    flatten. `pruning_count` is the number of consecutive trials that have been pruned.
    """
    step = schedule.get_steps(incumbent)[rung]
    incumbent_curve = schedule.get_curve_at(incumbent, step) or incumbent.first_repeat.curve
    relative_speed = CONFIG.min_relative_speed * (1 - pruning_count / CONFIG.max_consecutive_prunings)
    lagged_count = relative_speed * len(incumbent_curve)
    if lagged_count < 1 or len(trial.curve) < 2:
        return True
    report_counts = np.linspace(lagged_count, len(incumbent_curve), _WINDOW_SAMPLE_COUNT).astype(int)
    threshold = max(schedule.compute_loss(incumbent, incumbent_curve[:count]) for count in report_counts.tolist())
    if schedule.compute_loss(trial, trial.curve) - schedule.estimate_standard_error(trial) <= threshold:
        return True
    # Only first repeats are compared, since repeats may be folds that differ in difficulty.
    return _estimate_final_loss(schedule, trial) < schedule.compute_loss(incumbent, incumbent.first_repeat.curve)


def _estimate_final_loss(schedule: RungSchedule, trial: Trial) -> float:
    """Extrapolate the curve of the running `trial` from its last loss and up to two equally spaced earlier ones."""
    curve = trial.curve
    spacing = max(1, (len(curve) - 1) // 2)
    report_counts = range(len(curve), 0, -spacing)[:3]
    losses = [schedule.compute_loss(trial, curve[:count]) for count in reversed(report_counts)]
    remaining_reports = max(0.0, schedule.estimate_length(trial) / max(1, trial.steps) - 1) * len(curve)
    return extrapolate_loss(losses, remaining_reports / spacing)
