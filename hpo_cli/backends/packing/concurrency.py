"""Choose how many trials run on one GPU, from its utilization and its measured throughput.

The candidates are the concurrency levels 1, 2, 4 and 8, since a doubling is large enough to measure. Utilization
predicts whether the next level will help, and throughput then confirms or refutes it.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

from hpo_cli.backends.packing import MAX_TRIALS_PER_GPU
from hpo_cli.backends.packing.throughput import LogGain, ThroughputModel

_LEVELS = (1, 2, 4, MAX_TRIALS_PER_GPU)
_LOW_UTILIZATION = 0.6
"""Below this, the next level is assumed to double the throughput until that is refuted. Above, a gain needs proof."""
_SATURATED_UTILIZATION = 0.9
"""Above this, the next level is not tried."""
_MIN_LOG_GAIN = math.log(1.05)
"""A smaller gain does not pay for the results that the search must do without."""
_MIN_SCALING_EXPONENT = 0.5
"""A saturated GPU gets more trials while its throughput grows at least as this power of their number."""

_MIN_SAMPLES = 8
_MAX_SAMPLES_WITHOUT_THROUGHPUT = 150
_SAMPLE_HORIZON = 1500
_MIN_RETRY_SECONDS = 300.0
_RETRY_TIME_FACTOR = 10
"""A rejected level is tried again after this many times the duration of its last measurement."""


@dataclass
class _LevelState:
    """The utilization at one concurrency level, and the period over which its throughput was measured."""

    utilization: float = 0.0
    sample_count: int = 0
    measured_seconds: float = 0.0
    last_interval_time: float = 0.0


class ConcurrencyController:
    """Maintains `limit`, the number of trials to run on one GPU."""

    def __init__(self) -> None:
        self.limit = 1
        self._states = defaultdict[int, _LevelState](_LevelState)
        self._throughput = ThroughputModel()

    def record_utilization(self, trial_count: int, utilization: float) -> None:
        """Add a sample to the moving average of the level that is nearest to `trial_count`."""
        state = self._states[_get_nearest_level(trial_count)]
        state.sample_count += 1
        state.utilization += (utilization - state.utilization) / min(state.sample_count, _SAMPLE_HORIZON)

    def record_interval(self, trial_id: int, steps: float, seconds: float, concurrency: float, now: float) -> None:
        """Record that `trial_id` trained `steps` steps in `seconds`, while `concurrency` trials ran on average."""
        level = _get_nearest_level(concurrency)
        self._throughput.record_interval(level, trial_id, steps, seconds / concurrency)
        state = self._states[level]
        state.measured_seconds += min(seconds, now - state.last_interval_time)
        state.last_interval_time = now

    def update_limit(self, now: float, is_time_sliced: bool) -> None:
        """Set `limit` to the highest level up to which each step is known or expected to raise the throughput.

        Unless `is_time_sliced`, full utilization does not imply that the GPU is saturated.
        """
        self._discard_expired_levels(now)
        self.limit = 1
        first_state = self._states[1]
        has_baseline = self._throughput.is_measured(1) or first_state.sample_count >= _MAX_SAMPLES_WITHOUT_THROUGHPUT
        if first_state.sample_count < _MIN_SAMPLES or not has_baseline:
            return

        utilization = 0.0
        baseline_level = 1
        is_scaling = not is_time_sliced
        for level, next_level in pairwise(_LEVELS):
            if self._states[level].sample_count >= _MIN_SAMPLES:
                utilization = self._states[level].utilization
            is_next_measured = self._throughput.is_measured(next_level)
            if is_next_measured and self._throughput.is_measured(baseline_level):
                gain = self._throughput.estimate_gain(baseline_level, next_level)
                if not _is_gain_sufficient(gain, utilization):
                    return
                is_scaling = gain.mean > _MIN_SCALING_EXPONENT * math.log(next_level / baseline_level)
            else:
                should_try = not is_next_measured and (is_scaling or utilization < _SATURATED_UTILIZATION)
                if not (should_try or utilization < _LOW_UTILIZATION):
                    return
                is_scaling = False
            if is_next_measured:
                baseline_level = next_level
            self.limit = next_level
            utilization *= next_level / level  # This prediction is used if `next_level` has no samples.

    def _discard_expired_levels(self, now: float) -> None:
        for level, state in list(self._states.items()):
            retry_seconds = max(_MIN_RETRY_SECONDS, _RETRY_TIME_FACTOR * state.measured_seconds)
            if level > self.limit and state.measured_seconds and now > state.last_interval_time + retry_seconds:
                self._throughput.discard_level(level)
                del self._states[level]


def _is_gain_sufficient(gain: LogGain, utilization: float) -> bool:
    """Return whether `gain` justifies doubling the trials on a GPU that had `utilization`."""
    if utilization < _LOW_UTILIZATION:
        return gain.mean > _MIN_LOG_GAIN or gain.mean + 2 * gain.standard_error > math.log(2)
    return gain.mean - gain.standard_error / 2 > _MIN_LOG_GAIN


def _get_nearest_level(concurrency: float) -> int:
    return min(_LEVELS, key=lambda level: abs(math.log(level / concurrency)))
