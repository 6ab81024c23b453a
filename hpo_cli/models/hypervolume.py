"""Expected hypervolume improvement (EHVI; Emmerich et al. 2006), computed by box decomposition.

With an independent normal prediction for each objective, EHVI is a sum over the boxes of the
non-dominated region. Each term is a product of differences of expected improvements.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr

from hpo_cli.core import pareto
from hpo_cli.core.parameter import Array


class BoxDecomposition:
    """A partition into boxes of the region that no row of `losses` dominates.

    The region extends from `lower_bounds` to `reference_point`.
    """

    def __init__(self, losses: Array, reference_point: Array, lower_bounds: Array) -> None:
        losses = losses[(losses < reference_point).all(axis=1)]
        lower = np.full((1, len(reference_point)), -np.inf)
        upper = reference_point[None]
        for pareto_point in losses[pareto.find_pareto_front(losses)]:
            lower, upper = _remove_dominated_region(lower, upper, pareto_point)

        # Boxes share few distinct coordinates, so the expected improvement is computed once for
        # each coordinate, and a box holds indices into them.
        self._axis_grids = []
        box_count = len(lower)
        for axis in range(len(reference_point)):
            bounds = np.concatenate([lower[:, axis], upper[:, axis]])
            coordinates, indices = np.unique(bounds, return_inverse=True)
            coordinates = np.maximum(coordinates, lower_bounds[axis])
            self._axis_grids.append((coordinates, indices[:box_count], indices[box_count:]))

    def compute_log_ehvi(self, predictions: Sequence[tuple[Array, Array]]) -> Array:
        """Return each candidate's log EHVI. `predictions` has a (mean, std) pair per objective."""
        volumes: Array = np.ones(1)
        for (mean, std), axis_grid in zip(predictions, self._axis_grids, strict=True):
            coordinates, lower_indices, upper_indices = axis_grid
            z = np.maximum((coordinates[:, None] - mean) / std, -12.0)
            improvement = std * (z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi))
            volumes = volumes * (improvement[upper_indices] - improvement[lower_indices])
        total_volumes: Array = np.maximum(volumes.sum(axis=0), 1e-300)
        return np.log(total_volumes)


def _remove_dominated_region(lower: Array, upper: Array, point: Array) -> tuple[Array, Array]:
    """Subtract the region that `point` dominates from the boxes with corners `lower` and `upper`.

    Each box that intersects the region is replaced by at most one box per axis.
    """
    intersects = (upper > point).all(axis=1)
    lower_parts = [lower[~intersects]]
    upper_parts = [upper[~intersects]]
    lower, upper = lower[intersects], upper[intersects]
    for axis, coordinate in enumerate(point):
        is_split = lower[:, axis] < coordinate
        lower_parts.append(lower[is_split])
        upper_parts.append(upper[is_split])
        upper_parts[-1][:, axis] = coordinate
        lower[is_split, axis] = coordinate
    return np.concatenate(lower_parts), np.concatenate(upper_parts)
