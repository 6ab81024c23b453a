"""Estimate how a GPU's total throughput depends on the number of trials that share it.

Trials differ in speed because their parameters differ, so the estimate comes from a linear mixed model:

    log(steps per second × concurrency) = effect of the concurrency level + effect of the trial + noise

A trial that ran at two levels compares them precisely. Other trials contribute as far as trials resemble each other.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_MAX_TRIALS_PER_LEVEL = 24
"""Only the latest trials count, so that the estimate follows a change in other users' load."""
_MIN_INTERVALS_PER_LEVEL = 2

# Standard deviations of the log throughput.
_INTERVAL_NOISE_STD = 0.15
_SYSTEMATIC_NOISE_STD = 0.03
_PRIOR_TRIAL_STD = 0.5


class LogGain(NamedTuple):
    """The logarithm of the ratio of two throughputs."""

    mean: float
    standard_error: float


@dataclass
class _Measurement:
    """The totals of one trial at one concurrency level."""

    steps: float = 0.0
    gpu_seconds: float = 0.0
    interval_count: int = 0


class ThroughputModel:
    """The measured throughput of one GPU at each concurrency level."""

    def __init__(self) -> None:
        self._measurements: defaultdict[int, dict[int, _Measurement]] = defaultdict(dict)
        """By level, and then by trial id."""

    def record_interval(self, level: int, trial_id: int, steps: float, gpu_seconds: float) -> None:
        """Record that `trial_id` trained `steps` steps. `gpu_seconds` is the duration divided by the concurrency."""
        by_trial_id = self._measurements[level]
        measurement = by_trial_id.setdefault(trial_id, _Measurement())
        measurement.steps += steps
        measurement.gpu_seconds += gpu_seconds
        measurement.interval_count += 1
        if len(by_trial_id) > _MAX_TRIALS_PER_LEVEL:
            del by_trial_id[next(iter(by_trial_id))]

    def is_measured(self, level: int) -> bool:
        """Return whether `level` has enough intervals for `estimate_gain`."""
        interval_count = sum(measurement.interval_count for measurement in self._measurements[level].values())
        return interval_count >= _MIN_INTERVALS_PER_LEVEL

    def discard_level(self, level: int) -> None:
        self._measurements[level].clear()

    def estimate_gain(self, lower_level: int, upper_level: int) -> LogGain:
        """Compare `upper_level` with `lower_level` by generalized least squares. Both must be measured."""
        rows = [
            (level == upper_level, trial_id, measurement.steps / measurement.gpu_seconds, measurement.interval_count)
            for level in (lower_level, upper_level)
            for trial_id, measurement in self._measurements[level].items()
        ]
        is_upper, trial_ids, throughputs, interval_counts = map(np.array, zip(*rows, strict=True))
        targets = np.log(throughputs)
        design = np.column_stack([np.ones(len(rows)), is_upper])

        residuals = targets - np.where(is_upper, targets[is_upper].mean(), targets[~is_upper].mean())
        trial_variance = (residuals @ residuals + _PRIOR_TRIAL_STD**2) / (len(rows) - 1)
        noise_variances = _SYSTEMATIC_NOISE_STD**2 + _INTERVAL_NOISE_STD**2 / interval_counts
        covariance = trial_variance * np.equal.outer(trial_ids, trial_ids) + np.diag(noise_variances)

        weighted_design = np.linalg.solve(covariance, design)
        coefficient_covariance = np.linalg.inv(design.T @ weighted_design)
        coefficients = coefficient_covariance @ weighted_design.T @ targets
        return LogGain(float(coefficients[1]), float(np.sqrt(coefficient_covariance[1, 1])))
