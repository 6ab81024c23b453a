"""Samplers that do not depend on results: random, Sobol and grid."""

from itertools import chain

import numpy as np

from hpo_cli.core.seeds import RandomStream, create_rng
from hpo_cli.core.space import SearchSpace
from hpo_cli.engines.samplers.base import Observations, Proposal


class RandomSampler:
    """Random search (Bergstra and Bengio 2012): independent uniform points in the unit cube."""

    is_adaptive = False

    def __init__(self, space: SearchSpace) -> None:
        self._space = space

    def propose_points(self, observations: Observations, rng: np.random.Generator) -> Proposal:
        return Proposal([rng.random(len(self._space))])


class SobolSampler:
    """Quasi-Monte Carlo search: trial n gets point n of a Sobol sequence, scrambled by `seed`."""

    is_adaptive = False

    def __init__(self, space: SearchSpace, seed: int) -> None:
        from scipy.stats import qmc

        self._sequence = qmc.Sobol(len(space), rng=create_rng(seed, RandomStream.DESIGN))
        self._points = self._sequence.random(64)

    def propose_points(self, observations: Observations, rng: np.random.Generator) -> Proposal:
        while len(self._points) <= observations.trial_number:
            # The sequence's balance properties require a power of 2 points.
            self._points = np.vstack([self._points, self._sequence.random(len(self._points))])
        return Proposal([self._points[observations.trial_number]])


class GridSampler:
    """Grid search over a finite `space`.

    It starts on the diagonal, so that one bad value of one parameter cannot fail all of the first
    trials.
    """

    is_adaptive = False
    _DIAGONAL_POINT_COUNT = 8

    def __init__(self, space: SearchSpace) -> None:
        level_counts = np.array([parameter.level_count for parameter in space.parameters])
        diagonal = [
            space.decode_point((index % level_counts + 0.5) / level_counts)
            for index in range(self._DIAGONAL_POINT_COUNT)
        ]
        self._points = map(space.encode, chain(diagonal, space.iter_grid()))

    def propose_points(self, observations: Observations, rng: np.random.Generator) -> Proposal:
        return Proposal(self._points)
