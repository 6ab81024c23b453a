"""Find points that satisfy parameter constraints, even where rejection sampling would find none."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice, product

import numpy as np

from hpo_cli.core.parameter import Array, Parameter

_MAX_FEASIBLE_POINTS = 1000
_MAX_ATTEMPTS = 100_000
# A random walk ends early once it has made this many attempts and found this many points.
_EARLY_EXIT_ATTEMPTS = 8_000
_EARLY_EXIT_POINTS = 30
_PROPOSAL_BATCH_SIZE = 256


class FeasibleRegion:
    """The feasible set of a group of parameters that constraints couple, represented by sampled points.

    Args:
        axes: The index of each of `parameters` in the full search space.
        parameters: The coupled parameters.
        count_violations: Returns the number of constraints that coordinates on `axes` violate.
        project_points: Moves rows of such coordinates, in place, onto the plane of the equality constraints.
    """

    def __init__(
        self,
        axes: list[int],
        parameters: Sequence[Parameter],
        count_violations: Callable[[Sequence[float]], int],
        project_points: Callable[[Array], None],
    ) -> None:
        self.axes = axes
        self._parameters = parameters
        self._count_violations = count_violations
        self._project_points = project_points

    def repair_points(self, points: Array) -> None:
        """Move each infeasible row of `points`, in place, to the nearest known feasible point."""
        coordinates = np.nan_to_num(points[:, self.axes], nan=0.5)
        infeasible_rows = [row for row, point in enumerate(coordinates.tolist()) if self._count_violations(point)]
        if not infeasible_rows:
            return
        feasible_points = self._feasible_points
        if len(feasible_points):
            # Squared Euclidean distances, without the term that is constant in each row.
            distances = (feasible_points**2).sum(axis=1) - 2 * coordinates[infeasible_rows] @ feasible_points.T
            points[np.ix_(infeasible_rows, self.axes)] = feasible_points[distances.argmin(axis=1)]

    @cached_property
    def _feasible_points(self) -> Array:
        points = []
        for attempt, point in enumerate(self._iter_attempts()):
            if point is not None:
                points.append(point)
            if len(points) >= _MAX_FEASIBLE_POINTS:
                break
            if attempt > _EARLY_EXIT_ATTEMPTS and len(points) >= _EARLY_EXIT_POINTS and not self._is_enumerable:
                break
        feasible_points = np.array(points).reshape(len(points), len(self.axes))
        self._project_points(feasible_points)
        return feasible_points

    @cached_property
    def _is_enumerable(self) -> bool:
        grid_size = math.prod(parameter.level_count or math.inf for parameter in self._parameters)
        return grid_size <= _MAX_ATTEMPTS

    def _iter_attempts(self) -> Iterator[list[float] | None]:
        """Yield a feasible point or None for each attempt. The seed is fixed, so that runs reproduce."""
        rng = np.random.default_rng(0)
        if not self._is_enumerable:
            return islice(self._run_random_walk(rng), _MAX_ATTEMPTS)
        coordinates_by_axis = [
            parameter.encode_levels(np.arange(parameter.level_count or 1.0)).tolist() for parameter in self._parameters
        ]
        grid = list(product(*coordinates_by_axis))
        shuffled_grid = (list(grid[index]) for index in rng.permutation(len(grid)))
        return (None if self._count_violations(point) else point for point in shuffled_grid)

    def _run_random_walk(self, rng: np.random.Generator) -> Iterator[list[float] | None]:
        """Resample random subsets of the coordinates, and accept moves that add no violations."""
        point = rng.random(len(self.axes))
        violation_count = math.inf
        while True:
            # Sampling beyond [0, 1] and clipping puts some coordinates exactly on a bound.
            samples = np.clip(rng.uniform(-0.02, 1.02, (_PROPOSAL_BATCH_SIZE, len(point))), 0, 1)
            resample_masks = rng.random(samples.shape) < rng.random((_PROPOSAL_BATCH_SIZE, 1))
            for sample, resample_mask in zip(samples, resample_masks, strict=True):
                proposal = np.where(resample_mask, sample, point)
                proposal_violation_count = self._count_violations(proposal.tolist())
                if proposal_violation_count <= violation_count:
                    point = proposal
                    violation_count = proposal_violation_count
                is_new_feasible_point = proposal_violation_count == 0 and resample_mask.any()
                yield proposal.tolist() if is_new_feasible_point else None
