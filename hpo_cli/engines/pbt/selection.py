"""PBT's exploit step: pure functions that select a donor for each member.

A member is an index into `ranks`. A lower rank is better, a failed member's rank is infinite, and
ties go to the lower index. At least one rank must be finite.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from numpy.random import Generator

from hpo_cli.core.objectives import Objectives
from hpo_cli.core.trial import Trial
from hpo_cli.manifest.schema import SelectionConfig


@dataclass(frozen=True)
class ExploitDecision:
    """The origin of a member's next interval. Only a clone's parameters are mutated."""

    origin: Literal["continued", "clone", "migrant"]
    weights_donor: int
    """The member whose checkpoint it starts from."""
    params_donor: int
    """The member whose mutable parameters it takes."""


def compute_ranks(objectives: Objectives, trials: Sequence[Trial]) -> list[float]:
    """Return the dense ranks of `trials`, with infeasible ones last; inf for a trial without a loss."""
    keys = [objectives.get_feasibility_sort_key(trial) if math.isfinite(trial.loss) else None for trial in trials]
    distinct_keys = sorted({key for key in keys if key is not None})
    rank_by_key = {key: float(rank) for rank, key in enumerate(distinct_keys)}
    return [math.inf if key is None else rank_by_key[key] for key in keys]


def get_subpopulation_size(config: SelectionConfig, population_size: int) -> int:
    """Return the number of members in each subpopulation, which is a contiguous range of members."""
    if config.strategy == "multi_frequency":
        return population_size // config.n_subpopulations
    return population_size


def select_donors(config: SelectionConfig, ranks: Sequence[float], cycle: int, rng: Generator) -> list[ExploitDecision]:
    """Return a decision for each member at selection number `cycle`, which counts from 1."""
    if config.strategy == "multi_frequency":
        decisions = _select_multi_frequency(config, ranks, cycle, rng)
    elif config.strategy == "tournament":
        decisions = _select_by_tournament(config, ranks, rng)
    else:
        top_members, replaced_members = split_by_truncation(config, ranks)
        decisions = _assign_random_donors(replaced_members, top_members, ranks, rng)
    return replace_failed_members(config, ranks, decisions)


def replace_failed_members(
    config: SelectionConfig, ranks: Sequence[float], decisions: dict[int, ExploitDecision]
) -> list[ExploitDecision]:
    """Return a decision for every member: the one in `decisions`, or else to continue.

    A member that would start from a failed trial instead clones the best of its subpopulation, or
    the best overall if that has also failed.
    """
    subpopulation_size = get_subpopulation_size(config, len(ranks))
    overall_best = sort_members(ranks)[0]
    fallback_donors = []
    for first_member in range(0, len(ranks), subpopulation_size):
        best_member = sort_members(ranks, range(first_member, first_member + subpopulation_size))[0]
        fallback_donors.append(best_member if math.isfinite(ranks[best_member]) else overall_best)

    all_decisions = []
    for member in range(len(ranks)):
        decision = decisions.get(member, ExploitDecision("continued", member, member))
        if not math.isfinite(ranks[decision.weights_donor]):
            decision = _create_clone_decision(fallback_donors[member // subpopulation_size])
        all_decisions.append(decision)
    return all_decisions


def sort_members(ranks: Sequence[float], members: Iterable[int] | None = None) -> list[int]:
    """Return `members`, by default all of them, from best to worst."""
    if members is None:
        members = range(len(ranks))
    return sorted(members, key=lambda member: (ranks[member], member))


def split_by_truncation(config: SelectionConfig, ranks: Sequence[float]) -> tuple[list[int], list[int]]:
    """Return the donors and the members to replace under truncation selection (Jaderberg et al. 2017)."""
    members = sort_members(ranks)
    top_count = max(1, math.floor(len(members) * config.truncation_fraction + 1e-9))
    retained_count = top_count if config.replace == "rest" else max(top_count, len(members) - top_count)
    return members[:top_count], members[retained_count:]


def _create_clone_decision(donor: int) -> ExploitDecision:
    return ExploitDecision("clone", donor, donor)


def _assign_random_donors(
    members: Sequence[int], donors: Sequence[int], ranks: Sequence[float], rng: Generator
) -> dict[int, ExploitDecision]:
    """Make each of `members` a clone of a random one of `donors`, excluding failed ones if possible."""
    donors = [donor for donor in donors if math.isfinite(ranks[donor])] or donors
    return {member: _create_clone_decision(donors[int(rng.integers(len(donors)))]) for member in members}


def _select_by_tournament(
    config: SelectionConfig, ranks: Sequence[float], rng: Generator
) -> dict[int, ExploitDecision]:
    """Make each member a clone of the best of `config.tournament_size` random members.

    With `config.elitism`, the best member continues instead.
    """
    sorted_members = sort_members(ranks)
    decisions = {}
    for member in range(len(ranks)):
        if config.elitism and member == sorted_members[0]:
            continue
        best_index = rng.integers(len(ranks), size=config.tournament_size).min()
        decisions[member] = _create_clone_decision(sorted_members[best_index])
    return decisions


def _select_multi_frequency(
    config: SelectionConfig, ranks: Sequence[float], cycle: int, rng: Generator
) -> dict[int, ExploitDecision]:
    """Apply MF-PBT (Doulazmi et al. 2025) to the subpopulations that evolve at `cycle`.

    Subpopulations are in descending order of evolution frequency. By rank, each consists of winners,
    survivors, members that are open for migration, and losers, which clone the winners.
    """
    subpopulation_size = len(ranks) // config.n_subpopulations
    sorted_members = sort_members(ranks)
    first_open_index = config.n_winners + config.n_survivors
    first_loser_index = first_open_index + config.n_open_for_migration
    decisions: dict[int, ExploitDecision] = {}
    for subpopulation, period in enumerate(config.evolution_frequency_ratios):
        if cycle % period:
            continue
        members = [member for member in sorted_members if member // subpopulation_size == subpopulation]
        decisions |= _assign_random_donors(members[first_loser_index:], members[: config.n_winners], ranks, rng)

        external_members = (member for member in sorted_members if member // subpopulation_size != subpopulation)
        migrant = next(external_members)
        for member in members[first_open_index:first_loser_index]:
            if ranks[migrant] >= ranks[member]:
                continue
            # Asymmetric migration: a faster subpopulation's parameters are greedy, so only its
            # weights migrate, and they are combined with the best local parameters.
            is_from_faster = migrant // subpopulation_size < subpopulation
            params_donor = members[0] if is_from_faster and math.isfinite(ranks[members[0]]) else migrant
            decisions[member] = ExploitDecision("migrant", migrant, params_donor)
            migrant = next(external_members)
    return decisions


def are_comparable(member_trials: Sequence[Trial]) -> bool:
    """Return whether `member_trials` are all current or all outdated, since a change of inputs may shift every loss."""
    return len({trial.is_outdated for trial in member_trials}) == 1
