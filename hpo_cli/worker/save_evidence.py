"""Concludes from what a trial has saved whether it keeps its best model.

A script that saves whenever its metric improves writes a file exactly as often as the metric improved. Counts are
compared, and not times, since output that is buffered arrives long after the write that followed it.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from hpo_cli.core.final_model import SavedModel


class SaveEvidence(NamedTuple):
    save_counts: Collection[int] | None = None
    """How often the trial saved each file that may hold a model. None if some writes may have gone unseen."""
    has_earlier_weights: bool = False
    """Whether it saved or restored weights that its torch model had had earlier."""

    def classify_saved_model(self, losses_by_fold: Sequence[Sequence[float]]) -> SavedModel:
        """Return which model the trial saved, given the monitored loss of each report in each fold."""
        if self.has_earlier_weights:
            return "best"
        if self.save_counts is not None and not self.save_counts:
            return "none"
        if all(losses[-1] == min(losses) for losses in losses_by_fold):
            return "undecided"
        min_count, max_count = _count_improvements(losses_by_fold)
        report_count = sum(map(len, losses_by_fold))
        matching_counts = [count for count in self.save_counts or () if min_count <= count <= max_count]
        # One save at the end of each fold, or one after every report, may match by chance.
        if any(len(losses_by_fold) < count < report_count for count in matching_counts):
            return "best"
        return "undecided" if matching_counts else "other"


def _count_improvements(losses_by_fold: Sequence[Sequence[float]]) -> tuple[int, int]:
    """Return the number of new best losses without ties, and with them, since rounding may hide an improvement."""
    strict_count = tie_count = 0
    for losses in losses_by_fold:
        best_loss = math.inf
        for loss in losses:
            strict_count += loss < best_loss
            tie_count += loss == best_loss
            best_loss = min(best_loss, loss)
    return strict_count, strict_count + tie_count
