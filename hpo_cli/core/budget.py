"""A run's termination criteria: its budgets and its target value."""

from collections.abc import Sequence
from dataclasses import dataclass

from hpo_cli.core.aggregation import Objective

_COST_RELATIVE_TOLERANCE = 1e-12


@dataclass(frozen=True)
class StopReason:
    """Why no more trials are started."""

    message: str
    failed: bool = False
    rerun_ids: Sequence[int] = ()
    """The ids of the failed trials to rerun when the run is continued."""


@dataclass(frozen=True)
class Budget:
    """The manifest's termination criteria. Each `check_` method returns None until its criterion is met."""

    objective: Objective
    target: float | None = None
    max_trials: int | None = None
    max_time: float | None = None
    max_total_steps: int | None = None
    max_cost: float | None = None
    patience: int | None = None

    def check_target(self, loss: float) -> StopReason | None:
        if self.target is not None and loss <= self.objective.to_loss(self.target):
            return StopReason(f"the target of {self.target:g} was reached")
        return None

    def check_time(self, elapsed_seconds: float) -> StopReason | None:
        if self.max_time and elapsed_seconds >= self.max_time:
            return StopReason(f"the budget of {self.max_time:g} s is spent")
        return None

    def check_trial_count(self, trial_count: float) -> StopReason | None:
        if self.max_trials and trial_count >= self.max_trials:
            return StopReason(f"all {trial_count:.0f} trials have run")
        return None

    def check_total_steps(self, projected_steps: float) -> StopReason | None:
        """Check `projected_steps`, the total that includes the next trial's steps."""
        if self.max_total_steps and projected_steps > self.max_total_steps:
            return StopReason(f"the budget of {self.max_total_steps} steps is spent")
        return None

    def check_cost(self, spent_cost: float) -> StopReason | None:
        if self.max_cost and spent_cost >= self.max_cost * (1 - _COST_RELATIVE_TOLERANCE):
            return StopReason(f"the cost budget of {self.max_cost:g} is spent")
        return None

    def check_patience(self, trials_without_improvement: int) -> StopReason | None:
        if self.patience and trials_without_improvement >= self.patience:
            return StopReason(f"the last {trials_without_improvement} trials brought no real gain")
        return None

    def compute_spent_fraction(
        self, trial_count: float, elapsed_seconds: float, spent_steps: int, spent_cost: float
    ) -> float:
        """Return the largest spent fraction of any budget, capped at 1, or 0 if there is no budget."""
        spent_and_limits = (
            (trial_count, self.max_trials),
            (elapsed_seconds, self.max_time),
            (spent_steps, self.max_total_steps),
            (spent_cost, self.max_cost),
        )
        fractions = (spent / limit for spent, limit in spent_and_limits if limit)
        return min(1.0, max(fractions, default=0.0))
