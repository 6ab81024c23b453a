"""Predict a trial's peak GPU memory from its parameters."""

import math
from typing import Any

import numpy as np

from hpo_cli.core.parameter import Array
from hpo_cli.core.space import SearchSpace
from hpo_cli.models.additive import MAX_TRAINING_ROWS, AdditiveModel

_MIN_OBSERVATIONS = 4
_MIN_BYTES = 1 << 20  # A trial that never used the GPU has a peak of 0, which has no logarithm.
_STD_MULTIPLIER = 1.0


class PeakMemoryModel:
    """A regression of the logarithm of trials' peak memory on their parameters in `space`."""

    def __init__(self, space: SearchSpace) -> None:
        self._space = space
        self._observations: dict[int, tuple[Array, int]] = {}
        self._regression: AdditiveModel | None = None

    def record_peak(self, trial_id: int, params: dict[str, Any], peak_bytes: int) -> None:
        """Add the peak of `trial_id`, or replace the one that it had so far."""
        self._observations[trial_id] = (self._space.encode(params), peak_bytes)
        if len(self._observations) > MAX_TRAINING_ROWS:
            del self._observations[next(iter(self._observations))]
        self._regression = None

    def get_min_peak(self) -> int:
        """Return the smallest recent peak, or 0 if there is none."""
        return min((peak_bytes for _, peak_bytes in self._observations.values()), default=0)

    def predict_peak(self, params: dict[str, Any]) -> int:
        """Return an upper estimate of the peak of a trial with `params`, or 0 if no peak is known.

        The estimate is wide until the parameters' effects are known, unless they have had none.
        """
        peaks = [peak_bytes for _, peak_bytes in self._observations.values()]
        if len(peaks) < _MIN_OBSERVATIONS:
            return max(peaks, default=0)
        if self._regression is None:
            points = np.array([point for point, _ in self._observations.values()])
            self._regression = AdditiveModel(self._space, points, np.log(np.maximum(peaks, _MIN_BYTES)))
        mean, std = self._regression.predict(self._space.encode(params)[None])
        log_spread = float(np.log(np.maximum(peaks, _MIN_BYTES)).std())
        return round(math.exp(mean[0] + _STD_MULTIPLIER * min(std[0], log_spread)))
