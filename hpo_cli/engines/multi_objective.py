"""A search's results with multiple objectives or outcome constraints, and their scalarizations."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hpo_cli.core import pareto
from hpo_cli.core.parameter import Array

# The scalarization's reference point is this quantile of the first results.
_REFERENCE_QUANTILE = 0.95
_REFERENCE_SAMPLE_SIZE = 100
_MAX_RANKED_TRIALS = 100
# Each objective is augmented by this multiple of their sum, so that a point with an extreme
# trade-off is dominated too (α-dominance; Ikeda et al. 2001).
_AUGMENTATION_WEIGHT = 0.05
_MARGIN_KNEE = 2.0  # Margins are compressed logarithmically above this multiple of their median.


@dataclass(frozen=True)
class MultiObjectiveObservations:
    """The objectives and constraint values of n trials."""

    losses: Array
    """(n, objectives); inf for a failed trial, and NaN while unknown."""
    constraint_operands: Array
    """(n, comparisons, 2): the operands of each comparison `left <= right` in the outcome
    constraints; NaN while unknown."""
    violations: Array
    """(n,); 0 for a feasible trial, and NaN while unknown."""

    def __getitem__(self, rows: NDArray[np.intp] | NDArray[np.bool_] | slice) -> MultiObjectiveObservations:
        return MultiObjectiveObservations(self.losses[rows], self.constraint_operands[rows], self.violations[rows])

    def scalarize_by_dominance(self) -> Array:
        """Return one loss per trial, with infeasible trials ranked last.

        With multiple objectives, it is the number of feasible trials that dominate the trial
        (Fonseca and Fleming 1993).
        """
        losses = self.losses[:, 0].copy()
        if self.losses.shape[1] > 1:
            is_finite = np.isfinite(losses)
            is_feasible = is_finite & ~(self.violations > 0)
            losses[is_finite] = pareto.count_dominators(self.losses[is_finite], self.losses[is_feasible])
        return self._apply_infeasibility_penalty(losses)

    def scalarize_randomly(self, rng: np.random.Generator) -> Array:
        """Return one loss per trial, with infeasible trials ranked last.

        With multiple objectives, it is a rank under a Chebyshev scalarization whose weights are
        drawn from `rng`, so that suggestions cover the Pareto front (as in ParEGO; Knowles 2006).
        """
        losses = self.losses[:, 0].copy()
        is_finite = np.isfinite(losses)
        if self.losses.shape[1] > 1 and is_finite.any():
            scaled_losses = pareto.rescale_losses(self.losses.compress(is_finite, axis=0))
            losses[is_finite] = _rank_by_random_chebyshev(scaled_losses, self.violations[is_finite] > 0, rng)
        return self._apply_infeasibility_penalty(losses)

    def compute_constraint_margins(self) -> Array:
        """Return (n, comparisons) margins of order 1, which are negative where a comparison holds.

        Positive operands, such as times and sizes, are compared by their log ratio. Large margins
        are compressed by arcsinh, since a model needs to be accurate only near 0.
        """
        margins = np.empty(self.constraint_operands.shape[:2])
        for column, operands in enumerate(self.constraint_operands.transpose(1, 0, 2)):
            operands = np.where(np.isfinite(operands), operands, np.nan)
            left, right = (operands if (operands <= 0).any() else np.log(operands)).T
            differences = left - right
            magnitudes = np.abs(differences[~np.isnan(differences)])
            median_magnitude = float(np.median(magnitudes)) if len(magnitudes) else 0.0
            scale = _MARGIN_KNEE * median_magnitude or 1.0
            margins[:, column] = _MARGIN_KNEE * np.arcsinh(differences / scale)
        return margins

    def _apply_infeasibility_penalty(self, losses: Array) -> Array:
        """Raise the `losses` of infeasible trials above all others, in order of violation (Deb 2000)."""
        is_finite = np.isfinite(losses)
        is_infeasible = is_finite & (self.violations > 0)
        if not is_infeasible.any():
            return losses
        max_magnitude = float(np.abs(losses[is_finite]).max())
        penalties = (1 + max_magnitude) * (1 + np.minimum(self.violations, 1e3))
        return np.where(is_infeasible, penalties, losses)


def _rank_by_random_chebyshev(losses: Array, is_infeasible: NDArray[np.bool_], rng: np.random.Generator) -> Array:
    """Rank the rows of (n, objectives) `losses` by an augmented Chebyshev scalarization.

    The `_MAX_RANKED_TRIALS` best rows along a random direction are ordered by the number of feasible
    rows among them that weakly dominate them, then by the scalarization. All others tie for last.
    """
    ideal_point = losses.min(axis=0)
    reference_point = np.quantile(losses[:_REFERENCE_SAMPLE_SIZE], _REFERENCE_QUANTILE, axis=0)
    min_scale: Array = np.maximum(1e-6 * np.ptp(losses, axis=0), 1e-300)
    normalized = (losses - reference_point) / np.maximum(reference_point - ideal_point, min_scale)
    normalized += _AUGMENTATION_WEIGHT * normalized.sum(axis=1, keepdims=True)

    direction = np.abs(rng.standard_normal(len(reference_point))) + 1e-9
    scalarized = np.where(is_infeasible, np.inf, (normalized / direction).max(axis=1))
    top_count = min(_MAX_RANKED_TRIALS, len(scalarized))
    top_rows = np.argpartition(scalarized, top_count - 1)[:top_count]
    top_rows = top_rows[np.argsort(scalarized[top_rows], kind="stable")]

    feasible_top_rows = top_rows[~is_infeasible[top_rows]]
    dominator_counts = (normalized[top_rows, None] >= normalized[feasible_top_rows]).all(axis=2).sum(axis=1)
    ranks = np.full(len(scalarized), _MAX_RANKED_TRIALS + 1.0)
    ranks[top_rows] = dominator_counts + np.arange(top_count) / _MAX_RANKED_TRIALS
    return ranks
