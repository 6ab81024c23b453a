"""Best-so-far curves: a run's best objective values as a function of the budget that it consumed."""

from collections.abc import Sequence
from dataclasses import dataclass

from hpo_cli.core.formatting import format_count, format_duration
from hpo_cli.core.trial import Trial
from hpo_cli.store.run_dir import Run

RESOURCES = ("trials", "steps", "seconds")


@dataclass(frozen=True)
class CurvePoint:
    """The state of a run when one of its trials ended."""

    consumed: dict[str, float]
    """The cumulative amount of each of `RESOURCES`."""
    best_values: list[float]
    """For each objective, the best value of any eligible trial so far. Empty before the first such trial."""


type Curve = list[CurvePoint]


def build_best_so_far_curve(run: Run) -> Curve:
    """Return one point for each finished trial of `run`, in order of end time."""
    finished_trials = [trial for trial in run.history.trials if trial.is_finished]
    finished_trials.sort(key=lambda trial: trial.end_time or 0)
    curve: Curve = []
    incumbents: list[Trial] = []  # One for each objective.
    step_count = 0
    for trial_count, trial in enumerate(finished_trials, start=1):
        step_count += sum(repeat.steps for repeat in trial.get_repeats())
        if run.history.objectives.is_eligible(trial):
            if not incumbents:
                incumbents = [trial] * len(trial.losses)
            for index, incumbent in enumerate(incumbents):
                if trial.losses[index] < incumbent.losses[index]:
                    incumbents[index] = trial
        consumed = {"trials": trial_count, "steps": step_count, "seconds": trial.end_time or 0}
        curve.append(CurvePoint(consumed, [incumbent.values[index] for index, incumbent in enumerate(incumbents)]))
    return curve


def compute_common_budget(curves: Sequence[Curve]) -> dict[str, float]:
    """Return, for each resource, the smallest total among the non-empty `curves`."""
    totals = [curve[-1].consumed for curve in curves if curve]
    return {resource: min((total[resource] for total in totals), default=0) for resource in RESOURCES}


def get_best_within_budget(curve: Curve, resource: str, budget: float) -> list[float]:
    """Return the best objective values that `curve` reached with at most `budget` of `resource`."""
    return next((point.best_values for point in reversed(curve) if point.consumed[resource] <= budget), [])


def format_budget(resource: str, amount: float) -> str:
    if resource == "seconds":
        return format_duration(amount)
    return format_count(int(amount), resource.removesuffix("s"))
