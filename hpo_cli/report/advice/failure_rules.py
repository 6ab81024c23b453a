"""Find the condition on one parameter, or the conjunction of two, that best separates the failed trials."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hpo_cli.core.parameter import Array, Parameter
from hpo_cli.core.space import SearchSpace

type Mask = NDArray[np.bool_]
"""One entry for each trial."""

MIN_FAILURE_COUNT = 3
INVERSE_SIGNIFICANCE_LEVEL = 200
"""Multiplied by the number of hypotheses (Bonferroni correction)."""
_SECOND_CONDITION_INVERSE_SIGNIFICANCE_LEVEL = 20
_MAX_THRESHOLDS_PER_PARAMETER = 40
_MAX_PAIRED_CONDITIONS = 400
_MIN_FAILURE_RATE = 0.5
_MIN_RELATIVE_RISK = 3


@dataclass(frozen=True)
class Condition:
    """Holds for the trials whose value of `parameter` has `relation` to that of one failed trial."""

    parameter: Parameter
    relation: str
    """One of `is`, `>=` and `<=`."""
    threshold_index: int
    """The index of that failed trial."""
    is_satisfied: Mask


def find_failure_rule(space: SearchSpace, points: Array, is_failed: Mask, is_included: Mask) -> list[Condition]:
    """Return the one or two conditions under which the `is_included` trials fail significantly often, or none.

    `points` holds each trial's encoded configuration, with NaN where a parameter is inactive.
    """
    is_failed = is_failed & is_included
    if not MIN_FAILURE_COUNT <= is_failed.sum() < is_included.sum():
        return []
    conditions = [
        condition
        for parameter in space.parameters
        for condition in _iter_conditions(parameter, points[:, space.axis_by_name[parameter.name]], is_failed)
    ]
    if not conditions:
        return []
    labels = is_failed[is_included]
    membership = np.array([condition.is_satisfied[is_included] for condition in conditions], dtype=np.float32)
    single_scores = _score_regions(membership.sum(axis=1), membership[:, labels].sum(axis=1), labels)
    best_single_score = float(single_scores.max())

    indices = np.argsort(-single_scores, kind="stable")[:_MAX_PAIRED_CONDITIONS]
    paired = membership[indices]
    pair_scores = _score_regions(paired @ paired.T, paired[:, labels] @ paired[:, labels].T, labels)
    axes = np.array([space.axis_by_name[conditions[index].parameter.name] for index in indices])
    pair_scores[axes[:, None] >= axes] = 0
    best_pair_score = float(pair_scores.max())

    condition_count = len(conditions)
    is_single_significant = best_single_score >= math.log(INVERSE_SIGNIFICANCE_LEVEL * condition_count)
    # A second condition must explain more than the best of that many irrelevant ones would.
    min_gain = math.log(_SECOND_CONDITION_INVERSE_SIGNIFICANCE_LEVEL * condition_count) if is_single_significant else 0
    pair_count = max(1, math.comb(condition_count, 2))
    rules = []
    if best_pair_score >= max(math.log(INVERSE_SIGNIFICANCE_LEVEL * pair_count), best_single_score + min_gain):
        best_pair = np.unravel_index(pair_scores.argmax(), pair_scores.shape)
        rules.append([conditions[indices[position]] for position in best_pair])
    if is_single_significant:
        rules.append([conditions[indices[0]]])
    for rule in rules:
        is_inside = get_region(rule)[is_included]
        if labels[is_inside].mean() >= max(_MIN_FAILURE_RATE, _MIN_RELATIVE_RISK * labels[~is_inside].mean()):
            return rule
    return []


def get_region(rule: list[Condition]) -> Mask:
    """Return which trials satisfy all conditions of `rule`."""
    return np.asarray(np.logical_and.reduce([condition.is_satisfied for condition in rule]))


def _iter_conditions(parameter: Parameter, coordinates: Array, is_failed: Mask) -> Iterator[Condition]:
    """Yield the conditions on `parameter`, whose encoded values are `coordinates`, that a failed trial bounds."""
    _, unique_indices = np.unique(np.where(is_failed, coordinates, np.nan), return_index=True)
    threshold_indices = [int(i) for i in unique_indices if is_failed[i] and not np.isnan(coordinates[i])]
    if len(threshold_indices) > _MAX_THRESHOLDS_PER_PARAMETER:
        positions = np.linspace(0, len(threshold_indices) - 1, _MAX_THRESHOLDS_PER_PARAMETER).astype(int)
        threshold_indices = [threshold_indices[i] for i in positions]
    comparisons = {"is": np.equal} if parameter.kind == "category" else {">=": np.greater_equal, "<=": np.less_equal}
    for threshold_index in threshold_indices:
        for relation, compare in comparisons.items():
            is_satisfied = compare(coordinates, coordinates[threshold_index])
            if is_failed[is_satisfied].mean() > is_failed.mean():
                yield Condition(parameter, relation, threshold_index, is_satisfied)


def _score_regions(sizes: NDArray[np.float32], failure_counts: NDArray[np.float32], is_failed: Mask) -> Array:
    """Return the negative log hypergeometric probability of `failure_counts` in regions with `sizes` trials.

    A region whose failure rate is not above that of all of `is_failed` scores 0.
    """
    trial_count = len(is_failed)
    failure_count = int(is_failed.sum())
    log_factorials = np.array([math.lgamma(n + 1) for n in range(trial_count + 1)])

    def compute_log_binomial(n: int, k: NDArray[np.int64]) -> Array:
        return np.asarray(log_factorials[n] - log_factorials[k] - log_factorials[n - k])

    inside_counts = sizes.astype(np.int64)
    inside_failure_counts = failure_counts.astype(np.int64)
    surprisals = (
        compute_log_binomial(trial_count, inside_counts)
        - compute_log_binomial(failure_count, inside_failure_counts)
        - compute_log_binomial(trial_count - failure_count, inside_counts - inside_failure_counts)
    )
    return np.where(inside_failure_counts * trial_count > failure_count * inside_counts, surprisals, 0.0)
