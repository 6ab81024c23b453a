"""Detect parameters that have no measurable effect within their range."""

import math
from collections.abc import Container, Iterator, Mapping

import numpy as np

from hpo_cli.report.advice.base import Advice
from hpo_cli.report.importance import Importance
from hpo_cli.report.summary_text import get_ranking_metric_names
from hpo_cli.store.run_dir import Run

_MAX_LISTED_PARAMETERS = 8
_MIN_R_SQUARED = 0.7
_MAX_IMPORTANCE = 0.002
_MIN_ACTIVE_TRIALS = 20


def detect_irrelevant_parameters(
    run: Run, estimates: Mapping[str, Importance], excluded_names: Container[str]
) -> Iterator[Advice]:
    """Yield advice to fix the parameters that affect no objective and no outcome constraint.

    `estimates` must cover all of those metrics. Parameters in `excluded_names` are never reported.
    """
    metric_names = get_ranking_metric_names(run)
    if any(metric not in estimates for metric in metric_names):
        return
    constraints = run.history.objectives.outcome_constraints
    constrained_names = {name for constraint in constraints for name in constraint.expression.names}
    if any(derived.name in constrained_names for derived in run.manifest.space.derived):
        return

    names_by_metric = [_find_negligible_parameters(run, estimates[metric]) for metric in metric_names]
    negligible_names = [name for name in names_by_metric[0] if all(name in names for names in names_by_metric)]
    names = [name for name in negligible_names if name not in constrained_names and name not in excluded_names]
    if not names:
        return
    subject = ", ".join(names[:_MAX_LISTED_PARAMETERS])
    if len(names) > _MAX_LISTED_PARAMETERS:
        subject += f" and {len(names) - _MAX_LISTED_PARAMETERS} more"
    verb, pronoun = ("does", "it") if len(names) == 1 else ("do", "them")
    yield Advice(
        f"{subject} {verb} not matter within the range searched. In the next run, fix {pronoun} in trial.args."
    )


def _find_negligible_parameters(run: Run, importance: Importance) -> list[str]:
    """Return the parameters whose effect in `importance` is negligible both globally and near the best trial."""
    space = run.manifest.space
    if importance.trial_count < max(30, 4 * len(space)) or importance.r_squared < _MIN_R_SQUARED:
        return []
    # A few very poor trials can dominate the variance and mask an effect that ranks the good trials.
    max_effect = min(0.1, 0.5 * importance.top_loss_range)
    # Noise can mask an effect too.
    standard_error = math.sqrt((1 - importance.r_squared) / importance.trial_count)
    if 3 * standard_error > 0.1:
        return []
    finished_trials = [trial for trial in run.history.trials if trial.is_finished]
    return [
        name
        for name, share in importance.shares.items()
        if share < _MAX_IMPORTANCE
        and np.ptp(importance.loss_slices[name]) < max_effect
        and space[name].level_count != 1
        and sum(name in trial.params for trial in finished_trials) >= _MIN_ACTIVE_TRIALS
    ]
