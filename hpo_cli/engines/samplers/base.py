"""The interface between the search engine and a sampler."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from hpo_cli.core.parameter import Array
from hpo_cli.engines.multi_objective import MultiObjectiveObservations
from hpo_cli.engines.priors import LogPrior


@dataclass(frozen=True)
class Observations:
    """A sampler's input: one row per trial that is not outdated, in order of trial number.

    The arrays belong to the engine and must not be modified.
    """

    points: Array
    """(n, d) valid points in the unit cube."""
    losses: Array
    """(n,) lower is better; inf for a failed trial, and NaN while the result is unknown.
    A pruned trial has its estimated final loss."""
    trial_number: int
    """The number of the trial to propose."""
    sampler_state: Any = None
    """The `Proposal.sampler_state` that was recorded with the most recent trial."""
    log_prior: LogPrior | None = None
    """A term, in nats, to add to the log acquisition value of candidates."""
    are_poor_trials_cheap: bool = False
    """Whether ASHA has pruned a trial. A poor one then costs only the steps to the first rung."""
    multi_objective: MultiObjectiveObservations | None = None
    """The full results, if there are multiple objectives or outcome constraints.
    `losses` is then a scalarization of them."""
    has_source_tasks: bool = False
    """Whether `log_prior` includes a source task that the results have not refuted."""


@dataclass(frozen=True)
class Proposal:
    """A sampler's output."""

    points: Iterable[Array]
    """In order of preference; the engine takes the first that is not a duplicate.
    NaN is allowed only on inactive axes."""
    sampler_state: Any = None
    """A small JSON value, recorded with the trial and passed back in the next `Observations`."""


class Sampler(Protocol):
    """A strategy for choosing the points of a search."""

    is_adaptive: bool
    """Whether proposals depend on the results of earlier trials."""

    def propose_points(self, observations: Observations, rng: np.random.Generator) -> Proposal:
        """Propose points. The result must depend only on `observations` and `rng`, despite any cache."""
