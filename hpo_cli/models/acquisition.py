"""Acquisition functions, and an evolutionary optimizer that maximizes them over a search space."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import erfcx

from hpo_cli.core.parameter import Array
from hpo_cli.core.space import SearchSpace

_UCB_STD_MULTIPLIER = 2.0


@dataclass(frozen=True)
class OptimizerConfig:
    """The tuned constants of `maximize_acquisition`."""

    round_count: int = 6
    initial_mutation_std: float = 0.4
    """In unit-cube coordinates."""
    mutation_std_decay: float = 0.6
    """The factor by which it shrinks in each round."""
    offspring_count: int = 112
    """In each round. The first also has this many uniform samples."""
    parent_count: int = 8
    """The best candidates so far, which are the parents in each later round."""
    crossover_probability: float = 0.3
    """For each coordinate."""


CONFIG = OptimizerConfig()


def compute_log_ei(improvement: Array, std: Array) -> Array:
    """Return the log expected improvement, up to an additive constant.

    This is the LogEI formulation (Ament et al. 2023), which does not underflow where
    `improvement / std` is very negative.
    """
    z = np.clip(improvement / std, -1e4, 20.0)
    log_h: Array = np.log1p(z * math.sqrt(math.pi / 2) * erfcx(-z / math.sqrt(2))) - z * z / 2
    return log_h + np.log(np.maximum(std, improvement / 20.0))


def compute_pi_score(improvement: Array, std: Array) -> Array:
    """Return the z-score of `improvement`, which is monotonic in the probability of improvement."""
    return improvement / std


def compute_ucb(improvement: Array, std: Array) -> Array:
    """Return the upper confidence bound on `improvement` (GP-UCB, Srinivas et al. 2010)."""
    return improvement + _UCB_STD_MULTIPLIER * std


ACQUISITIONS = {"log_ei": compute_log_ei, "pi": compute_pi_score, "ucb": compute_ucb}
"""Each takes the predicted improvement over the incumbent, and its standard deviation."""


def maximize_acquisition(
    acquisition: Callable[[Array], Array],
    space: SearchSpace,
    start_points: Array,
    rng: np.random.Generator,
    excluded_points: Array | None = None,
    free_axes: NDArray[np.bool_] | None = None,
    round_count: int | None = None,
) -> Array:
    """Maximize `acquisition` over `space` with an elitist evolutionary algorithm.

    Args:
        start_points: The parents of the first round, which also samples the space uniformly.
        excluded_points: Points that are neither scored nor returned.
        free_axes: If given, candidates differ from `start_points[0]` only on these axes, and on
            those that are inactive in it.
        round_count: The number of rounds; by default, `CONFIG.round_count`.

    Returns:
        Distinct valid points, in descending order of acquisition value.
    """
    candidates = start_points[:0]
    scores = np.empty(0)
    excluded_hashes = _hash_points(candidates if excluded_points is None else excluded_points)
    # The infinite sentinel keeps `searchsorted` within bounds.
    visited_hashes = np.sort(np.append(excluded_hashes, np.inf))
    for round_index in range(round_count or CONFIG.round_count):
        mutation_std = CONFIG.initial_mutation_std * CONFIG.mutation_std_decay**round_index
        if len(candidates):
            parents = candidates[np.argsort(-scores)[: CONFIG.parent_count]]
            offspring = _sample_offspring(space, parents, CONFIG.offspring_count, mutation_std, rng)
        else:
            uniform_points = rng.random((CONFIG.offspring_count, len(space)))
            local_points = _sample_offspring(space, start_points, CONFIG.offspring_count, mutation_std, rng)
            offspring = np.vstack([uniform_points, local_points])
        if free_axes is not None:
            offspring = np.where(free_axes | np.isnan(start_points[0]), offspring, start_points[0])
        offspring = space.repair_points(offspring)

        hashes, first_indices = np.unique(_hash_points(offspring), return_index=True)
        is_new = visited_hashes[np.searchsorted(visited_hashes, hashes)] != hashes
        visited_hashes = np.sort(np.concatenate([visited_hashes, hashes[is_new]]))
        offspring = offspring[first_indices[is_new]]

        candidates = np.vstack([candidates, offspring])
        scores = np.concatenate([scores, acquisition(offspring)])
    return candidates[np.argsort(-scores)]


def recombine_parents(parents: Array, parent_indices: NDArray[np.intp], rng: np.random.Generator) -> Array:
    """Return the uniform crossover of the two rows of `parents` in each column of `parent_indices`."""
    first_parents, second_parents = parents[parent_indices]
    is_swapped = rng.random(first_parents.shape) < CONFIG.crossover_probability
    return np.asarray(np.where(is_swapped, second_parents, first_parents))


def _sample_offspring(
    space: SearchSpace, parents: Array, count: int, mutation_std: float, rng: np.random.Generator
) -> Array:
    """Sample `count` points by uniform crossover of two `parents` and mutation of random axes.

    A mutated numeric coordinate gets Gaussian noise. Mutated categorical coordinates, and inactive
    ones, are resampled.
    """
    shape = (count, len(space))
    recombined = recombine_parents(parents, rng.integers(len(parents), size=(2, count)), rng)
    mutated = recombined + np.maximum(mutation_std, space.cell_widths) * rng.standard_normal(shape)
    # Each offspring has its own mutation rate, with at least 1.5 mutated axes in expectation.
    is_mutated = rng.random(shape) < np.maximum(rng.random((count, 1)) ** 2, 1.5 / len(space))
    is_resampled = np.isnan(recombined) | (is_mutated & space.categorical_mask)
    return np.where(is_resampled, rng.random(shape), np.where(is_mutated, mutated, recombined))


def _hash_points(points: Array) -> Array:
    """Hash each row of `points` to a float by a fixed projection. Collisions are negligible."""
    weights = np.sin(np.arange(1, points.shape[1] + 1))
    return np.asarray((np.where(np.isnan(points), -1.0, points) * weights).sum(axis=1))
