"""Splits a trial's seconds into start-up, which pruning cannot save, and training, which it can."""

import statistics
from collections.abc import Sequence

from hpo_cli.core.trial import Trial, TrialState


class DurationModel:
    """The start-up time and the seconds per step of finished `trials`.

    A trial that reported at least twice measures both itself. One that did not, such as a trial that was
    pruned at its first report, gets estimates from the others.
    """

    def __init__(self, trials: Sequence[Trial]) -> None:
        self._startup_seconds: dict[Trial, float] = {}
        self._step_seconds: dict[Trial, float] = {}
        for trial in trials:
            startup_seconds = trial.timing.startup_seconds
            step_seconds = trial.timing.step_seconds
            if startup_seconds is not None and step_seconds is not None:
                self._startup_seconds[trial] = min(startup_seconds, trial.seconds)
                self._step_seconds[trial] = step_seconds
        self.has_measurements = bool(self._step_seconds)
        self._min_step_seconds = min(self._step_seconds.values(), default=0.0)
        self._max_step_seconds = max(self._step_seconds.values(), default=0.0)

        warm_startups = [seconds for trial, seconds in self._startup_seconds.items() if not trial.is_cold_start]
        self.typical_startup_seconds = statistics.median(warm_startups or list(self._startup_seconds.values()) or [0.0])
        """What a new trial will pay: the median, without workers' first trials if there are others."""

    def estimate_startup_seconds(self, trial: Trial) -> float:
        """Return the part of `trial.seconds` that passed before its first step began."""
        if trial in self._startup_seconds:
            return self._startup_seconds[trial]
        if trial.state is TrialState.PRUNED and trial.steps and self.has_measurements:
            return max(0.0, trial.seconds - trial.steps * self._estimate_step_seconds(trial))
        return min(self.typical_startup_seconds, trial.seconds)

    def estimate_remaining_seconds(self, trial: Trial, full_steps: float) -> float:
        """Return how much longer the pruned `trial` would have taken to reach `full_steps`."""
        return max(0.0, full_steps - trial.steps) * self._estimate_step_seconds(trial)

    def estimate_rerun_seconds(self, trial: Trial, full_steps: float) -> float:
        """Return how long the configuration of `trial` would take on a warm worker, without pruning.

        `full_steps` applies only if `trial` was pruned.
        """
        seconds = trial.seconds
        if trial.is_cold_start:
            seconds -= max(0.0, self.estimate_startup_seconds(trial) - self.typical_startup_seconds)
        if trial.state is TrialState.PRUNED:
            seconds += self.estimate_remaining_seconds(trial, full_steps)
        return seconds

    def _estimate_step_seconds(self, trial: Trial) -> float:
        if trial in self._step_seconds:
            return self._step_seconds[trial]
        # Noise in the start-up time can exceed a short trial's training time, so the estimate is clipped.
        step_seconds = (trial.seconds - self.typical_startup_seconds) / max(1, trial.steps)
        return min(max(step_seconds, self._min_step_seconds), self._max_step_seconds)
