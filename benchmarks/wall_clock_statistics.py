"""The statistics of wall_clock.py: the quality target, and median times to reach it under right-censoring."""

import math
import statistics
from dataclasses import dataclass
from typing import NamedTuple


class TrialRecord(NamedTuple):
    seconds: float
    """From the start of the tuner's command to the end of the trial."""
    status: str
    loss: float | None
    """The last value that a completed trial printed, negated if it is maximized. None for any other trial."""


@dataclass(frozen=True)
class Estimate:
    """A measured quantity, or a lower bound on it if `is_censored`."""

    value: float
    is_censored: bool = False

    def __truediv__(self, divisor):
        return Estimate(self.value / divisor, self.is_censored)

    def __format__(self, specification):
        return f"{'> ' if self.is_censored else ''}{self.value:{specification}}"


@dataclass(frozen=True)
class TuningRun:
    """The trials of one tuner on one script and seed, which was observed for `seconds`."""

    seconds: float
    trials: list[TrialRecord]

    @property
    def best_loss(self):
        return min((trial.loss for trial in self.trials if trial.loss is not None), default=math.inf)

    def find_time_to_target(self, target_loss):
        """Return when a completed trial first reached `target_loss`, censored at `seconds` if none did."""
        times = [trial.seconds for trial in self.trials if trial.loss is not None and trial.loss <= target_loss]
        return Estimate(min(times)) if times else Estimate(self.seconds, is_censored=True)


def compute_target_loss(peer_runs):
    """Return the median of the best losses of `peer_runs`."""
    return statistics.median(run.best_loss for run in peer_runs)


def compute_censored_median(estimates):
    """Return the median of `estimates`. It is censored unless it is the same for any value of the censored ones."""
    lower_bound = statistics.median(estimate.value for estimate in estimates)
    upper_bound = statistics.median(math.inf if estimate.is_censored else estimate.value for estimate in estimates)
    return Estimate(lower_bound, is_censored=upper_bound > lower_bound)


def compute_geometric_mean(estimates):
    """Return the geometric mean of `estimates`, which is censored if any of them is."""
    mean = statistics.geometric_mean(estimate.value for estimate in estimates)
    return Estimate(mean, any(estimate.is_censored for estimate in estimates))
