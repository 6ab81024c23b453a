"""Estimate the noise in a learning curve, and average without overflow."""

import math
from collections.abc import Sequence
from itertools import pairwise

_MIN_VALUE_COUNT = 10
_BLOCK_COUNT = 10
_RECENT_VALUE_COUNT = 20
_MIN_TAIL_LENGTH = 4
# Noise dominates the last value once its standard deviation exceeds both of these fractions: of the
# curve's range, and of the tail's magnitude. A validation loss has noise of a few percent of its
# range, and an episode return in reinforcement learning of about 100%.
_NOISE_TO_RANGE_THRESHOLD = 0.15
_NOISE_TO_MAGNITUDE_THRESHOLD = 0.005
# The upper quartile of |a − 2b + c| for independent standard normal a, b and c.
_SECOND_DIFFERENCE_QUARTILE = 1.15 * math.sqrt(6)
_NORMAL_MEDIAN_ABSOLUTE_DEVIATION = 0.6745
# A curve is periodic if its recent differences have this correlation with those one period earlier.
# A longer period than the maximum leaves too small second differences to pass for noise.
_MIN_PERIODIC_CORRELATION = 0.95
_MAX_PERIOD = 50
_MIN_COMPARED_DIFFERENCES = 6
_MAX_COMPARED_DIFFERENCES = 24


def estimate_noise_std(values: Sequence[float]) -> float:
    """Estimate the standard deviation of `values` around a smooth trend, or 0 if they are too few.

    The estimator is the scaled upper quartile of the absolute second differences in the later half.
    """
    if len(values) < _MIN_VALUE_COUNT:
        return 0.0
    later_values = values[len(values) // 2 - 1 :]
    differences = [current - previous for previous, current in pairwise(later_values)]
    second_differences = sorted(abs(current - previous) for previous, current in pairwise(differences))
    upper_quartile = second_differences[(len(second_differences) - 1) * 3 // 4]
    return upper_quartile / _SECOND_DIFFERENCE_QUARTILE if math.isfinite(upper_quartile) else 0.0


def estimate_std_from_differences(differences: Sequence[float], order: int) -> float:
    """Estimate the standard deviation of independent normal noise from its `differences` of `order`.

    The estimator is the scaled median absolute difference, which tolerates more outliers than the
    upper quartile in `estimate_noise_std`.
    """
    variance_factor = math.comb(2 * order, order)
    magnitudes = sorted(map(abs, differences))
    midpoint = len(magnitudes) // 2
    median = compute_mean([magnitudes[midpoint], magnitudes[-1 - midpoint]])
    return median / math.sqrt(variance_factor) / _NORMAL_MEDIAN_ABSOLUTE_DEVIATION


def select_noisy_tail(curve: Sequence[tuple[int, float]]) -> list[float]:
    """Return the final values of `curve` to average if noise dominates its last value, else [].

    The tail covers the last quarter of the steps, and is halved while its trend exceeds the noise.
    """
    values = [value for _, value in curve]
    # Episode returns get noisier as an agent improves, so recent values are also estimated separately.
    noise_std = max(estimate_noise_std(values), estimate_noise_std(values[-_RECENT_VALUE_COUNT:]))
    if not noise_std or not math.isfinite(sum(values)):
        return []

    first_step, last_step = curve[0][0], curve[-1][0]
    tail_start_step = last_step - (last_step - first_step) / 4
    tail_length = max(_MIN_TAIL_LENGTH, sum(step > tail_start_step for step, _ in curve))
    tail = values[-tail_length:]

    block_size = len(values) // _BLOCK_COUNT
    block_starts = range(0, len(values) - block_size + 1, block_size)
    block_means = [compute_mean(values[start : start + block_size]) for start in block_starts]
    noise_threshold = max(
        _NOISE_TO_RANGE_THRESHOLD * (max(block_means) - min(block_means)),
        _NOISE_TO_MAGNITUDE_THRESHOLD * abs(compute_mean(tail)),
    )
    if noise_std <= noise_threshold or is_periodic(values):
        return []

    while (midpoint := len(tail) // 2) >= _MIN_TAIL_LENGTH:
        has_trend = abs(compute_mean(tail[midpoint:]) - compute_mean(tail[:midpoint])) > 3 * noise_std
        if not has_trend:
            break
        tail = tail[midpoint:]
    return tail


def is_periodic(values: Sequence[float]) -> bool:
    """Return whether the recent changes in `values` repeat with some period, as under a cyclic learning rate.

    The amplitude may decay. The first third of `values` is compared only if they are very few.
    """
    recent_values = values[-2 * _MAX_PERIOD - 1 :]
    scale = max(map(abs, recent_values), default=0.0) or 1.0
    differences = [current / scale - previous / scale for previous, current in pairwise(recent_values)]
    for period in range(2, min(_MAX_PERIOD, len(differences) // 2) + 1):
        available_count = min(_MAX_COMPARED_DIFFERENCES, 2 * len(values) // 3 - period)
        count = max(_MIN_COMPARED_DIFFERENCES, period, available_count)
        if count + period > len(differences):
            break
        later = differences[-count:]
        earlier = differences[-count - period : -period]
        # Two isolated spikes, as in sparse rewards, always repeat with the period between them.
        if 2 * later.count(0.0) > count:
            continue
        if math.sumprod(later, earlier) > _MIN_PERIODIC_CORRELATION * math.hypot(*later) * math.hypot(*earlier):
            return True
    return False


def compute_mean(values: Sequence[float]) -> float:
    """Return the mean of `values`, dividing first so that the sum cannot overflow."""
    return sum(value / len(values) for value in values)


def update_running_mean(previous_mean: float, value: float, count: int) -> float:
    """Return the mean of `count` values, given the last `value` and the `previous_mean` of the others."""
    if count == 1 or previous_mean == value:
        return value
    # Halving the operands keeps their difference from overflowing.
    return previous_mean + (value / 2 - previous_mean / 2) * (2 / count)
