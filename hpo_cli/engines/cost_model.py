"""Accounting for a search's budget of steps, time or cost, and prediction of a trial's cost."""

import math
from dataclasses import dataclass

import numpy as np

from hpo_cli.core.history import History
from hpo_cli.core.parameter import Array
from hpo_cli.core.space import SearchSpace
from hpo_cli.core.trial import Trial, TrialState
from hpo_cli.engines.duration_model import DurationModel
from hpo_cli.engines.observations import ObservationTable
from hpo_cli.engines.pruning import RungSchedule
from hpo_cli.manifest.schema import Manifest
from hpo_cli.models.additive import MAX_TRAINING_ROWS, AdditiveModel

_MIN_COST_OBSERVATIONS = 2
_EXPONENT_PRIOR_WEIGHT = 0.2  # The ridge weight of the prior that cost is proportional to steps.
_OPTIMISM_STD_MULTIPLIER = 0.5
_MIN_TRIAL_SECONDS = 1e-6


@dataclass(frozen=True)
class CostBudget:
    """The unspent part of `max_cost` or `max_time`, and a model of a trial's cost."""

    log_cost_model: AdditiveModel
    """Predicts the logarithm of the cost, since the parameters' effects on cost are multiplicative."""
    remaining_budget: float
    remaining_fraction: float

    def can_afford(self, point: Array) -> bool:
        """Return whether a lower confidence bound on the cost at `point` fits in `remaining_budget`."""
        mean, std = self.log_cost_model.predict(point[None])
        return bool(mean[0] - _OPTIMISM_STD_MULTIPLIER * std[0] <= math.log(self.remaining_budget))


def estimate_committed_steps(manifest: Manifest, table: ObservationTable) -> float:
    """Estimate the total steps of the trials in `table`, plus the minimum that one more needs.

    A pending trial counts as the mean of the finished ones. Returns 0 without `max_total_steps`.
    """
    if not manifest.budget.max_total_steps:
        return 0
    finished_steps = table.steps[~np.isnan(table.costs)]
    mean_steps = finished_steps.mean() if len(finished_steps) else manifest.training.max_steps or 1
    committed_steps = len(table.losses) * float(mean_steps)
    early_stopping = manifest.early_stopping
    if early_stopping and early_stopping.method == "auto" and table.is_complete.any():
        return committed_steps + float(np.median(table.steps[table.is_complete]))
    return committed_steps + 1e-6


def estimate_committed_cost(table: ObservationTable) -> float:
    """Estimate the total cost of the trials in `table`. A pending trial counts as the mean."""
    finished_costs = table.costs[~np.isnan(table.costs)]
    return len(table.losses) * float(finished_costs.mean()) if len(finished_costs) else 0.0


def build_cost_budget(
    manifest: Manifest, history: History, table: ObservationTable, rung_schedule: RungSchedule | None
) -> CostBudget | None:
    """Fit a cost model to `table`, and compute the remaining budget.

    Returns None if neither cost nor time is limited, if that budget is not binding, or if too few
    costs are known.
    """
    budget = manifest.budget
    if not (budget.max_cost or budget.max_time):
        return None
    has_cost = np.isfinite(table.losses) & (table.costs > 0)
    has_full_cost = has_cost & ~table.is_pruned
    if np.count_nonzero(has_full_cost) < _MIN_COST_OBSERVATIONS:
        return None
    if budget.max_cost:
        total_budget = budget.max_cost
        spent_budget = estimate_committed_cost(table)
    else:
        total_budget = budget.max_time or 0.0
        spent_budget = history.time
    if not _is_budget_binding(manifest, table, spent_budget, total_budget):
        return None

    rows = np.flatnonzero(has_cost)[-MAX_TRAINING_ROWS:]
    full_seconds = None
    if not budget.max_cost:
        full_seconds = _estimate_full_seconds(manifest, [history.trials[row] for row in rows.tolist()], rung_schedule)
    if full_seconds is not None:
        model = AdditiveModel(manifest.space, table.points[rows], np.log(full_seconds))
    else:
        full_steps = np.median(table.steps[has_full_cost])
        step_ratios = np.where(table.is_pruned[rows], full_steps / np.maximum(table.steps[rows], 1), 1.0)
        model = _fit_log_cost_model(manifest.space, table.points[rows], table.costs[rows], np.maximum(step_ratios, 1.0))
    return CostBudget(
        log_cost_model=model,
        remaining_budget=max(total_budget - spent_budget, 1e-9),
        remaining_fraction=1 - spent_budget / total_budget,
    )


def _is_budget_binding(manifest: Manifest, table: ObservationTable, spent_budget: float, total_budget: float) -> bool:
    """Return False if `max_trials` or `max_total_steps` will be reached before half of `total_budget` is spent."""
    budget = manifest.budget
    spent_and_limits = ((table.trial_count, budget.max_trials), (float(table.steps.sum()), budget.max_total_steps))
    return all(spent_budget * limit >= spent * total_budget / 2 for spent, limit in spent_and_limits if limit)


def _estimate_full_seconds(manifest: Manifest, trials: list[Trial], rung_schedule: RungSchedule | None) -> Array | None:
    """Return the seconds that each of `trials` would take on a warm worker, unpruned and on all its seeds.

    Returns None if their reports do not separate start-up from training.
    """
    first_repeats = [trial.first_repeat for trial in trials]
    model = DurationModel(first_repeats)
    if not model.has_measurements:
        return None
    seconds = []
    for trial in first_repeats:
        is_pruned = trial.state is TrialState.PRUNED
        full_steps = rung_schedule.estimate_length(trial) if rung_schedule and is_pruned else trial.steps
        seconds.append(model.estimate_rerun_seconds(trial, full_steps))
    return manifest.trial.repeats * np.maximum(seconds, _MIN_TRIAL_SECONDS)


def _fit_log_cost_model(space: SearchSpace, points: Array, costs: Array, step_ratios: Array) -> AdditiveModel:
    """Fit the log cost of a full-length trial to the `costs` observed at `points`.

    `step_ratios` is the full length divided by the steps that each trial ran. Startup cost does not
    depend on the length, so cost is modeled as steps to a power between 0 and 1. That exponent is
    fitted by ridge regression, after partialling out the parameters' effects (Frisch-Waugh-Lovell).
    """
    log_costs = np.log(costs)
    log_ratios = np.log(step_ratios)
    if log_ratios.any():
        cost_residuals = _compute_residuals(space, points, log_costs)
        ratio_residuals = _compute_residuals(space, points, log_ratios)
        numerator = _EXPONENT_PRIOR_WEIGHT - cost_residuals @ ratio_residuals
        denominator = _EXPONENT_PRIOR_WEIGHT + ratio_residuals @ ratio_residuals
        log_costs += log_ratios * np.clip(numerator / denominator, 0, 1)
    return AdditiveModel(space, points, log_costs)


def _compute_residuals(space: SearchSpace, points: Array, targets: Array) -> Array:
    predictions, _ = AdditiveModel(space, points, targets).predict(points)
    return targets - predictions
