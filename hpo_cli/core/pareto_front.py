"""Maintain a run's Pareto front incrementally."""

import numpy as np

from hpo_cli.core.objectives import Objectives
from hpo_cli.core.trial import Trial


class ParetoFront:
    """The non-dominated eligible trials. An update's cost is independent of the dominated trials."""

    def __init__(self, objectives: Objectives, trials: list[Trial]) -> None:
        self._objectives = objectives
        self.members = {trial.number: trial for trial in objectives.find_pareto_front(trials)}
        self._trial_numbers = np.array(list(self.members), dtype=np.intp)
        member_losses = np.array([trial.losses for trial in self.members.values()])
        self._losses = member_losses.reshape(-1, len(objectives.all)).T
        """A row for each objective, and a column for each of `_trial_numbers`."""

    def add_trial(self, trial: Trial) -> None:
        """Add `trial` if it is eligible and non-dominated, and remove the members that it dominates."""
        if trial.number in self.members or not self._objectives.is_eligible(trial):
            return
        trial_losses = np.array(trial.losses)[:, None]
        member_is_no_worse = (self._losses <= trial_losses).all(axis=0)
        member_is_no_better = (self._losses >= trial_losses).all(axis=0)
        if (member_is_no_worse & ~member_is_no_better).any():
            return
        is_dominated = member_is_no_better & ~member_is_no_worse
        for trial_number in self._trial_numbers[is_dominated].tolist():
            del self.members[trial_number]
        self.members[trial.number] = trial
        self._trial_numbers = np.append(self._trial_numbers[~is_dominated], trial.number)
        self._losses = np.hstack([self._losses[:, ~is_dominated], trial_losses])
