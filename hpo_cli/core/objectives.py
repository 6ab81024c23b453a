"""Compare trials: losses, feasibility, ranking and the Pareto front."""

import heapq
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from hpo_cli.core import pareto
from hpo_cli.core.aggregation import MetricAggregator, Objective
from hpo_cli.core.fidelity import Fidelity
from hpo_cli.core.outcome_constraints import OutcomeConstraint
from hpo_cli.core.trial import Trial, TrialState


@dataclass(frozen=True)
class Objectives:
    """A run's objectives and outcome constraints, which together define the order of its trials."""

    all: tuple[Objective, ...]
    outcome_constraints: tuple[OutcomeConstraint, ...] = ()
    repeat_count: int = 1
    """The number of seeds on which each configuration is evaluated."""
    constants: Mapping[str, Any] = field(default_factory=dict)
    """The manifest's `trial.args`, to which outcome constraints may refer."""
    fidelity: Fidelity | None = None

    @classmethod
    def from_manifest(cls, manifest: Mapping[str, Any]) -> Objectives:
        """Build the objectives from `manifest`, given as plain data."""
        sections = manifest.get("objective", {})
        if not isinstance(sections, list):
            sections = [sections]
        field_names = {objective_field.name for objective_field in fields(Objective)}
        objectives = [Objective(**{key: section[key] for key in section.keys() & field_names}) for section in sections]
        trial_section = manifest.get("trial", {})
        return cls(
            all=tuple(objectives),
            outcome_constraints=OutcomeConstraint.from_manifest(manifest),
            repeat_count=trial_section.get("repeats", 1),
            constants=trial_section.get("args", {}),
            fidelity=Fidelity.from_manifest(manifest),
        )

    @cached_property
    def primary(self) -> Objective:
        """The first objective. Its reports define a trial's steps, `value` and `loss`."""
        return self.all[0]

    @cached_property
    def is_multi_objective(self) -> bool:
        return len(self.all) > 1

    @cached_property
    def secondary_metrics(self) -> dict[str, Objective]:
        """The other metrics that each trial must report, for later objectives and outcome constraints."""
        objective_by_metric = {str(objective.metric): objective for objective in self.all[1:]}
        objective_metrics = {objective.metric for objective in self.all}
        for constraint in self.outcome_constraints:
            for metric in constraint.metrics:
                if metric not in objective_metrics:
                    objective_by_metric[metric] = Objective(metric)
        default_aggregate = self.primary.aggregate if self.primary.aggregate in ("mean", "last") else None
        return {
            metric: replace(objective, aggregate=objective.aggregate or default_aggregate)
            for metric, objective in objective_by_metric.items()
        }

    def needs_more_repeats(self, trial: Trial) -> bool:
        return trial.role == "search" and trial.repeat + 1 < self.repeat_count

    def create_aggregator(self) -> MetricAggregator:
        return MetricAggregator(self.primary)

    def to_loss(self, value: float) -> float:
        return self.primary.to_loss(value)

    def to_losses(self, values: Sequence[float]) -> list[float]:
        return [objective.to_loss(value) for objective, value in zip(self.all, values, strict=True)]

    def describe_non_finite_value(self, values: Sequence[float]) -> str | None:
        """Return the failure message for the first non-finite of `values`, or None if all are finite."""
        for objective, value in zip(self.all, values, strict=False):
            if not math.isfinite(value):
                return f"reported {objective.metric or 'the value'} = {value}"
        return None

    def get_constraint_bindings(self, trial: Trial) -> dict[str, Any]:
        """Return the bindings with which outcome constraints are evaluated for `trial`.

        An objective's metric is bound to its aggregated value, not to its last report.
        """
        values = {str(objective.metric): value for objective, value in zip(self.all, trial.values, strict=False)}
        return {**trial.metrics, **values, **self.constants, **trial.params}

    def compute_violation(self, trial: Trial) -> float:
        """Return the total outcome constraint violation of `trial`, which is 0 if it is feasible."""
        if not self.outcome_constraints:
            return 0.0
        if trial.state is TrialState.FAILED:
            return math.inf
        bindings = self.get_constraint_bindings(trial)
        return sum(constraint.compute_violation(bindings) for constraint in self.outcome_constraints)

    def get_violated_constraints(self, trial: Trial) -> list[OutcomeConstraint]:
        return [
            constraint
            for constraint in self.outcome_constraints
            if constraint.compute_violation(self.get_constraint_bindings(trial))
        ]

    def is_complete(self, trial: Trial) -> bool:
        """Return whether `trial` ran unpruned, on every seed, with the current code."""
        return trial.state is TrialState.COMPLETED and not (trial.is_outdated or self.needs_more_repeats(trial))

    def get_size(self, trial: Trial) -> float:
        """Return what `trial` counts toward `max_trials`: its fidelity as a fraction of the maximum, or else 1."""
        return self.fidelity.get_size(trial.params) if self.fidelity else 1

    def is_full_size(self, trial: Trial) -> bool:
        return self.fidelity is None or self.get_size(trial) == 1

    def is_eligible(self, trial: Trial) -> bool:
        """Return whether `trial` may be selected as the run's result."""
        return trial.is_feasible and self.is_complete(trial) and self.is_full_size(trial)

    def get_feasibility_sort_key(self, trial: Trial) -> tuple[float, float]:
        """Order feasible trials by loss, followed by infeasible ones by violation (Deb's rules)."""
        return trial.violation, trial.loss

    def get_sort_key(self, trial: Trial) -> tuple[int, float, float, int]:
        """Order trials best first. The leading term, the end step, only separates PBT generations."""
        return -trial.end_step, trial.violation, trial.loss, trial.number

    def find_least_infeasible_trial(self, trials: Iterable[Trial]) -> Trial | None:
        """Return the complete but infeasible one of `trials` with the smallest violation."""
        full_size_trials = filter(self.is_full_size, trials)
        infeasible_trials = (trial for trial in full_size_trials if self.is_complete(trial) and not trial.is_feasible)
        return min(infeasible_trials, key=self.get_feasibility_sort_key, default=None)

    def find_pareto_front(self, trials: Iterable[Trial]) -> list[Trial]:
        """Return the non-dominated eligible `trials`, sorted by their losses."""
        eligible_trials = list(filter(self.is_eligible, trials))
        if not eligible_trials:
            return []
        losses = np.array([trial.losses for trial in eligible_trials])
        return [eligible_trials[index] for index in pareto.find_pareto_front(losses).tolist()]

    def find_compromise_trial(self, pareto_front: Sequence[Trial]) -> Trial | None:
        """Return the trial of `pareto_front` that is nearest to the ideal point."""
        if not pareto_front:
            return None
        losses = np.array([trial.losses for trial in pareto_front])
        return pareto_front[pareto.find_compromise_point(losses)]

    def select_top_trials(self, trials: Iterable[Trial], count: int) -> list[Trial]:
        """Return the best `count` eligible `trials`, best first."""
        return heapq.nsmallest(count, filter(self.is_eligible, trials), key=self.get_sort_key)
