"""Aggregate a trial's metric reports into its objective value.

Engines, reports and checkpoint selection all use this one definition.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from hpo_cli.core.loss_range import MAX_EXACT_LOSS, clamp_magnitude
from hpo_cli.core.noise import compute_mean, select_noisy_tail

type Curve = list[tuple[int, float]]
"""A learning curve, as (step, aggregated value) pairs."""
type ResetMode = Literal["kept", "void", "fold"]
"""What a batch does to the earlier reports: keep them, discard them (`void`), or close them as a
finished cross-validation fold."""

_FIRST_METRIC_COLUMN = 2
# Every float is an integer multiple of 2^-1074, so fixed-point sums at this scale are exact.
_FIXED_POINT_BITS = 1074
# Curves are downsampled geometrically: the first 250 reports are kept, and about 2,500 of a million.
_DOWNSAMPLING_RATIO = 1.004


@dataclass(frozen=True)
class Objective:
    """A metric, its direction, and the rule that reduces its reports to one value."""

    metric: str | None = None
    """None if the trial reports a single unnamed value."""
    goal: Literal["minimize", "maximize"] = "minimize"
    aggregate: Literal["last", "best", "mean"] | None = None
    """None means `last`, but is valid only if the last report is unambiguously the result."""
    window: int | None = None
    """The moving-average length. With None, only a noise-dominated tail is averaged."""
    expr: str | None = None
    """An expression of other metrics, which a worker evaluates and reports under the name `metric`."""

    def compute_final_value(self, curve: Curve) -> float:
        """Return the last value of `curve`, or the mean of its tail if noise dominates it."""
        if self.window is None and self.aggregate in (None, "last"):
            noisy_tail = select_noisy_tail(curve)
            if noisy_tail:
                return compute_mean(noisy_tail)
        return curve[-1][1] if curve else math.nan

    def to_loss(self, value: float) -> float:
        """Convert `value` to a loss to minimize. A non-finite value becomes infinity.

        A finite loss is clamped, so that code that adds or subtracts losses cannot overflow.
        """
        if not -MAX_EXACT_LOSS <= value <= MAX_EXACT_LOSS:
            if not math.isfinite(value):
                return math.inf
            value = clamp_magnitude(value)
        return value if self.goal == "minimize" else -value


@dataclass(slots=True)
class ReportBatch:
    """Consecutive reports of the same metrics."""

    names: Sequence[str]
    rows: list[Sequence[Any]]
    """Each row holds a step, the trial's elapsed seconds, and one value for each of `names`."""
    reset_mode: ResetMode = "kept"

    def get_metrics(self, row_index: int) -> dict[str, float]:
        values = map(float, self.rows[row_index][_FIRST_METRIC_COLUMN:])
        return dict(zip(self.names, values, strict=True))


class MetricAggregator:
    """Incremental aggregation of one trial attempt's reports, in bounded memory."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._window_size = objective.window or 1
        self.curve: Curve = []
        """The downsampled learning curve. It always ends with the latest report."""
        self.metrics: dict[str, float]
        """All metrics of the report that determines `value`."""
        self.latest_metrics: dict[str, float]
        self._moving_average: _MovingAverage
        self._reset_state()

    def add_reports(self, reports: ReportBatch) -> bool:
        """Aggregate `reports`, and return whether one of them now determines `value` and `metrics`."""
        if reports.reset_mode == "void":
            self._reset_state()
        metric = self._objective.metric
        column = _FIRST_METRIC_COLUMN + (reports.names.index(metric) if metric else 0)
        values = self._smooth_values([float(row[column]) for row in reports.rows])

        last_index = len(values) - 1
        selected_index: int | None = last_index
        if self._objective.aggregate == "mean":
            values = self._compute_running_means(values, starts_fold=reports.reset_mode == "fold")
        elif self._objective.aggregate == "best":
            selected_index = self._accumulate_best(values)

        if selected_index is not None:
            self.metrics = reports.get_metrics(selected_index)
        self.latest_metrics = self.metrics if selected_index == last_index else reports.get_metrics(-1)
        self.value = values[-1]
        self._extend_curve(reports, values)
        return selected_index is not None

    def _reset_state(self) -> None:
        self.value = math.nan
        self.metrics = self.latest_metrics = {}
        self.curve.clear()
        self._moving_average = _MovingAverage(self._window_size)
        self._fold_values: list[float] = []
        self._running_mean = 0.0
        self._latest_value = 0.0
        self._report_count = 0
        self._next_retained_count = 1
        self._is_last_point_retained = True

    def _smooth_values(self, values: list[float]) -> list[float]:
        """Return the moving average after each of `values`."""
        if self._window_size == 1:
            return values
        return [self._moving_average.add_value(value) for value in values]

    def _compute_running_means(self, values: list[float], starts_fold: bool) -> list[float]:
        """Return the mean after each of `values`: over all reports, or over each fold's last report."""
        if starts_fold:
            self._fold_values.append(self._latest_value)
        self._latest_value = values[-1]
        means = []
        for count, value in enumerate(values, self._report_count + 1):
            self._running_mean += value / count - self._running_mean / count
            if self._fold_values:
                means.append(compute_mean([*self._fold_values, value]))
            else:
                means.append(self._running_mean)
        return means

    def _accumulate_best(self, values: list[float]) -> int | None:
        """Replace `values` in place by the best so far. Return the index of the new best, if any."""
        to_loss = self._objective.to_loss
        best_value = self.value
        best_index = None
        for index, value in enumerate(values):
            # The mean of a partial window is noisier, so it counts only until the window is full.
            is_filling_window = self._report_count + index < self._window_size
            if is_filling_window or to_loss(value) < to_loss(best_value) or not math.isfinite(best_value):
                best_value = value
                best_index = index
            values[index] = best_value
        return best_index

    def _extend_curve(self, reports: ReportBatch, values: list[float]) -> None:
        """Append the downsampled `values` to `curve`, independently of how reports were batched."""
        if not self._is_last_point_retained:
            self.curve.pop()
        previous_count = self._report_count
        self._report_count += len(values)
        retained_indices = []
        while self._next_retained_count <= self._report_count:
            retained_indices.append(self._next_retained_count - previous_count - 1)
            self._next_retained_count = int(self._next_retained_count * _DOWNSAMPLING_RATIO) + 1
        self.curve += [(int(reports.rows[index][0]), values[index]) for index in retained_indices]
        self._is_last_point_retained = retained_indices[-1:] == [len(values) - 1]
        if not self._is_last_point_retained:
            self.curve.append((int(reports.rows[-1][0]), values[-1]))


class _MovingAverage:
    """A moving average in exact fixed-point arithmetic, so that an outlier leaves no rounding error."""

    def __init__(self, window_size: int) -> None:
        self._window_size = window_size
        self._values = deque[float]()
        self._fixed_point_sum = 0
        self._non_finite_count = 0

    def add_value(self, value: float) -> float:
        """Add `value` and return the window's mean, which is NaN while it holds a non-finite value."""
        self._values.append(value)
        self._update_sum(value, sign=1)
        if len(self._values) > self._window_size:
            self._update_sum(self._values.popleft(), sign=-1)
        if self._non_finite_count:
            return math.nan
        return self._fixed_point_sum / (len(self._values) << _FIXED_POINT_BITS)

    def _update_sum(self, value: float, sign: int) -> None:
        if math.isfinite(value):
            numerator, denominator = value.as_integer_ratio()
            self._fixed_point_sum += sign * (numerator << _FIXED_POINT_BITS) // denominator
        else:
            self._non_finite_count += sign
