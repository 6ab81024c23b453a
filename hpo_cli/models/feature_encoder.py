"""The encoding of unit-cube points as model inputs."""

import numpy as np

from hpo_cli.core.parameter import Array
from hpo_cli.core.space import SearchSpace


class FeatureEncoder:
    """One column per numeric parameter, then a one-hot column per category in `observed_points`."""

    def __init__(self, space: SearchSpace, observed_points: Array) -> None:
        self._numeric_axes = np.flatnonzero(~space.categorical_mask)
        one_hot_axes: list[int] = []
        one_hot_coordinates: list[float] = []
        for axis in np.flatnonzero(space.categorical_mask).tolist():
            column = observed_points[:, axis]
            coordinates = sorted(set(column[~np.isnan(column)].tolist()))
            one_hot_axes += [axis] * len(coordinates)
            one_hot_coordinates += coordinates
        self._one_hot_axes = np.array(one_hot_axes, dtype=np.intp)
        self._one_hot_coordinates = np.array(one_hot_coordinates)
        self.axes = np.concatenate([self._numeric_axes, self._one_hot_axes])
        """The search-space axis of each column."""
        self.numeric_count = len(self._numeric_axes)

    def encode_points(self, points: Array) -> tuple[Array, Array]:
        """Return the numeric columns of `points`, centered on 0, and the one-hot columns.

        An inactive parameter is 0 in all of its columns.
        """
        numeric = points[:, self._numeric_axes] - 0.5
        numeric[np.isnan(numeric)] = 0.0
        one_hot = (points[:, self._one_hot_axes] == self._one_hot_coordinates).astype(float)
        return numeric, one_hot
