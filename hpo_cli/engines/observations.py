"""A search's history as arrays, updated incrementally at an amortized constant cost per trial."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hpo_cli.core.history import History
from hpo_cli.core.loss_range import clamp_magnitude
from hpo_cli.core.parameter import Array, Params
from hpo_cli.core.trial import Trial, TrialState
from hpo_cli.engines.multi_objective import MultiObjectiveObservations
from hpo_cli.engines.pruning import CALIBRATION_TRIAL_COUNT, RungSchedule
from hpo_cli.manifest.schema import Manifest
from hpo_cli.models.learning_curves import impute_final_losses

_RESULT_DTYPE = np.dtype(
    [
        ("loss", float),
        ("steps", float),
        ("cost", float),
        ("is_pruned", bool),
        ("is_eligible", bool),
        ("is_complete", bool),
        ("is_outdated", bool),
        ("seconds", float),
    ],
    align=True,
)
_UNKNOWN_RESULT = np.array((np.nan, 0, np.nan, False, False, False, False, np.nan), dtype=_RESULT_DTYPE)


@dataclass(frozen=True)
class ObservationTable:
    """The first n trials of a search, with one row per trial number.

    The arrays are views into an `ObservationCache` and must not be modified.
    """

    points: Array
    """(n, d) the configurations, encoded in the unit cube."""
    losses: Array
    """inf for a failed trial, and NaN while the result is unknown."""
    steps: Array
    costs: Array
    """NaN for a pending trial."""
    is_pruned: NDArray[np.bool_]
    """Pruned at a rung, so that the loss is an intermediate one."""
    is_eligible: NDArray[np.bool_]
    """Complete and feasible."""
    is_complete: NDArray[np.bool_]
    """Trained to the end on every seed with the current code, whether feasible or not."""
    is_outdated: NDArray[np.bool_]
    rung_losses: Array
    """(n, rungs); see `RungSchedule.get_losses`."""
    secondary_values: Array
    """The secondary objectives' losses, both operands of each comparison in the outcome constraints,
    and the violation. It has no columns for a single unconstrained objective."""
    objective_count: int
    seconds: Array
    """NaN for a pending trial."""
    sizes: Array
    """What each trial counts toward `max_trials`."""
    is_at_level: NDArray[np.bool_]
    """False for a trial with another value of the fidelity. Only what it spent is known then."""

    @property
    def trial_count(self) -> float:
        """The part of `max_trials` that is committed."""
        return float(self.sizes.sum())

    @property
    def is_current(self) -> NDArray[np.bool_]:
        """Whether each trial is at this table's level of the fidelity, and not outdated."""
        return self.is_at_level & ~self.is_outdated

    def scalarize_losses(self) -> Array:
        """Return one final loss for each trial, by dominance if there are other objectives or outcome constraints."""
        multi_objective = self.to_multi_objective()
        return multi_objective.scalarize_by_dominance() if multi_objective else self.estimate_final_losses()

    def to_multi_objective(self) -> MultiObjectiveObservations | None:
        """Return all objectives and constraint values, or None for a single unconstrained objective."""
        if not self.secondary_values.shape[1]:
            return None
        split_columns = [self.objective_count - 1, -1]
        secondary_losses, operands, violations = np.split(self.secondary_values, split_columns, axis=1)
        losses = np.vstack([self.estimate_final_losses(), secondary_losses.T]).T  # Column-major, for speed.
        losses[np.isinf(losses).any(axis=1)] = np.inf
        operand_pairs = operands.reshape(len(operands), operands.shape[1] // 2, 2)
        return MultiObjectiveObservations(losses, operand_pairs, violations[:, 0])

    def estimate_final_losses(self) -> Array:
        """Return `losses`, with an imputed final loss for each pruned trial."""
        if not self.is_pruned.any():
            return self.losses
        best_loss = self.losses[self.is_eligible].min() if self.is_eligible.any() else -np.inf
        return impute_final_losses(self.losses, self.rung_losses, self.is_pruned, best_loss)

    def count_consecutive_prunings(self) -> int:
        """Count the pruned trials since the last completed one, among the trials before the first pending one.

        Later trials are ignored because pruned trials finish sooner, which would inflate the count.
        """
        pending_rows = np.flatnonzero(np.isnan(self.costs))
        finished_count = pending_rows[0] if len(pending_rows) else len(self.costs)
        last_complete_row = np.flatnonzero(self.is_complete[:finished_count]).max(initial=-1)
        return int(np.count_nonzero(self.is_pruned[last_complete_row + 1 : finished_count]))


class ObservationCache:
    """Maintains the arrays of an `ObservationTable` as `history` grows.

    With a `lag`, the table for trial n contains only the results of trials up to n − `lag`.
    If `manifest` is from `Manifest.pin_fidelity`, it contains only the results at that level.
    """

    def __init__(self, manifest: Manifest, history: History, lag: int | None = None) -> None:
        self._manifest = manifest
        self._history = history
        self._space = manifest.space
        self._lag = lag
        self.rung_schedule = RungSchedule(manifest, []) if manifest.early_stopping else None
        """The rungs as of the latest call of `get_table_before`; None without early stopping."""
        self._calibration_trials: list[Trial] = []
        self._source_digests = dict(history.source_digests)
        self._synced_trial_count = 0
        self._change_log_cursor = 0
        self._point_keys: set[bytes] = set()
        self._level_params = {
            name: value for name, value in manifest.full_size_params.items() if self._space[name].level_count == 1
        }

        objectives = history.objectives
        operand_count = 2 * sum(constraint.comparison_count for constraint in objectives.outcome_constraints)
        secondary_count = len(objectives.all) - 1 + operand_count
        rung_count = self.rung_schedule.rung_count if self.rung_schedule else 0
        # These arrays have spare capacity: rows beyond the last trial.
        self._results = np.empty(0, dtype=_RESULT_DTYPE)
        self._points = np.empty((0, len(self._space)))
        self._sizes = np.empty(0)
        self._is_at_level = np.empty(0, dtype=bool)
        self._rung_losses = np.empty((0, rung_count))
        self._secondary_values = np.empty((0, secondary_count + 1 if secondary_count else 0))

    def is_new(self, params: Params) -> bool:
        """Return whether no cached trial has the configuration `params`."""
        return self._space.encode(params).tobytes() not in self._point_keys

    def is_at_level(self, trial: Trial) -> bool:
        """Return whether `trial` has the value of the fidelity that this cache is restricted to, if any."""
        return self._level_params.items() <= trial.params.items()

    def get_eligible_losses(self) -> Array:
        """Return the losses by trial number, regardless of the lag; inf unless a trial is eligible."""
        self._sync_with_history()
        return np.where(self._results["is_eligible"], self._results["loss"], np.inf)

    def get_table_before(self, trial_number: int) -> ObservationTable:
        """Return the observations that trial `trial_number` may depend on, and update the rungs."""
        self._sync_with_history()
        results = self._results[:trial_number]
        first_masked_row = max(0, trial_number - self._lag + 1) if self._lag else trial_number
        if self._lag:
            results = results.copy()
            results[first_masked_row:] = _UNKNOWN_RESULT
        if self.rung_schedule:
            complete_rows = np.flatnonzero(results["is_complete"])
            self._update_rung_schedule(complete_rows[:CALIBRATION_TRIAL_COUNT].tolist())

        rung_losses = self._rung_losses[:trial_number]
        secondary_values = self._secondary_values[:trial_number]
        if self._lag:
            rung_losses = rung_losses.copy()
            rung_losses[first_masked_row:] = np.nan
            secondary_values = secondary_values.copy()
            secondary_values[first_masked_row:] = np.nan
        return ObservationTable(
            points=self._points[:trial_number],
            losses=results["loss"],
            steps=results["steps"],
            costs=results["cost"],
            is_pruned=results["is_pruned"],
            is_eligible=results["is_eligible"],
            is_complete=results["is_complete"],
            is_outdated=results["is_outdated"],
            rung_losses=rung_losses,
            secondary_values=secondary_values,
            objective_count=len(self._history.objectives.all),
            seconds=results["seconds"],
            sizes=self._sizes[:trial_number],
            is_at_level=self._is_at_level[:trial_number],
        )

    def _update_rung_schedule(self, calibration_numbers: list[int]) -> None:
        """Recompute the rungs and every row if the trials `calibration_numbers` have changed."""
        trials = self._history.trials
        calibration_trials = [trials[trial_number].first_repeat for trial_number in calibration_numbers]
        if calibration_trials == self._calibration_trials:
            return
        self._calibration_trials = calibration_trials
        self.rung_schedule = RungSchedule(self._manifest, calibration_trials)
        self._rung_losses = np.full((len(self._results), self.rung_schedule.rung_count), np.nan)
        for trial in trials:
            self._update_row(trial)

    def _sync_with_history(self) -> None:
        """Add the new trials, and update the rows of those that changed since the previous call."""
        history = self._history
        self._ensure_capacity(len(history.trials))
        for trial in history.trials[self._synced_trial_count :]:
            point = self._space.encode(trial.params)
            self._points[trial.number] = point
            self._sizes[trial.number] = history.objectives.get_size(trial)
            if self.is_at_level(trial):
                self._is_at_level[trial.number] = True
                self._point_keys.add(point.tobytes())

        if self._source_digests != history.source_digests:  # An edit may have outdated any trial.
            self._source_digests = dict(history.source_digests)
            changed_trials = iter(history.trials)
        else:
            changed_trials = history.iter_changed_trials(self._change_log_cursor)
        for trial in changed_trials:
            self._update_row(trial)
        self._synced_trial_count = len(history.trials)
        self._change_log_cursor = len(history.change_log)

    def _ensure_capacity(self, row_count: int) -> None:
        """Grow the arrays to twice `row_count` rows if they have fewer than `row_count`."""
        if row_count <= len(self._results):
            return
        added_rows = 2 * row_count - len(self._results)
        padding = ((0, added_rows), (0, 0))
        self._results = np.concatenate([self._results, np.full(added_rows, _UNKNOWN_RESULT)])
        self._points = np.pad(self._points, padding)
        self._sizes = np.pad(self._sizes, padding[0])
        self._is_at_level = np.pad(self._is_at_level, padding[0])
        self._rung_losses = np.pad(self._rung_losses, padding, constant_values=np.nan)
        self._secondary_values = np.pad(self._secondary_values, padding, constant_values=np.nan)

    def _update_row(self, trial: Trial) -> None:
        row = trial.number
        self._results[row] = _UNKNOWN_RESULT
        self._rung_losses[row] = np.nan
        self._secondary_values[row] = np.nan
        if not trial.is_finished:
            return

        repeats = trial.get_repeats()
        steps = sum(repeat.steps for repeat in repeats)
        cost = sum(repeat.cost for repeat in repeats)
        seconds = sum(repeat.seconds for repeat in repeats)
        if trial.state is TrialState.CANCELLED or not self._is_at_level[row]:  # Only its use of the budget counts.
            self._results["steps"][row] = steps
            self._results["cost"][row] = cost
            self._results["seconds"][row] = seconds
            return

        objectives = self._history.objectives
        is_pruned = trial.first_repeat.state is TrialState.PRUNED and self.rung_schedule is not None
        is_complete = objectives.is_complete(trial)
        is_eligible = is_complete and trial.is_feasible
        self._results[row] = (trial.loss, steps, cost, is_pruned, is_eligible, is_complete, trial.is_outdated, seconds)
        if self._secondary_values.shape[1]:
            self._secondary_values[row] = self._list_secondary_values(trial)
            if is_pruned or trial.state is TrialState.FAILED:
                # Intermediate metrics do not determine whether the final ones would be feasible.
                self._secondary_values[row, len(objectives.all) - 1 :] = np.nan
        if self.rung_schedule:
            self._rung_losses[row] = self.rung_schedule.get_losses(trial)

    def _list_secondary_values(self, trial: Trial) -> list[float]:
        """Return the row of `ObservationTable.secondary_values` for the finished `trial`."""
        objectives = self._history.objectives
        bindings = objectives.get_constraint_bindings(trial)
        values = list(trial.losses[1:])
        for constraint in objectives.outcome_constraints:
            for operands in constraint.evaluate_comparisons(bindings):
                values.extend(map(clamp_magnitude, operands))
        values.append(trial.violation)
        return values
