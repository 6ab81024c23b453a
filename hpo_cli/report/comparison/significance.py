"""Test whether one run's selected trial is significantly better than those of the other runs."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hpo_cli.core.formatting import format_number
from hpo_cli.report.comparison.best_so_far import Curve, format_budget
from hpo_cli.report.comparison.leads import iter_leads
from hpo_cli.report.result import Result
from hpo_cli.report.summary_text import get_objective_names
from hpo_cli.store.run_dir import Run

_SIGNIFICANCE_LEVEL = 0.05
_MIN_TAIL_SIZE = 3
_MAX_TAIL_SIZE = 5
_UNEQUAL_BUDGET_RATIO = 1.2


@dataclass(frozen=True)
class _RunSample:
    """One run's observations of one objective."""

    name: str
    best_value: float
    """The best objective value in the search."""
    search_losses: list[float]
    """The losses of all eligible trials, in ascending order."""
    confirmation_losses: list[float]
    """The selected trial's losses on fresh seeds."""
    confirmation_mean: float | None
    """The selected trial's mean objective value on those seeds."""
    finalist_count: int

    @property
    def is_confirmed(self) -> bool:
        return len(self.confirmation_losses) > 1

    @property
    def loss_estimates(self) -> list[float]:
        """The best loss in the search, followed by the mean confirmation loss if there is one."""
        if not self.confirmation_losses:
            return [self.search_losses[0]]
        return [self.search_losses[0], statistics.mean(self.confirmation_losses)]


def build_verdict(
    runs: Sequence[Run], results: Sequence[Result], curves: Sequence[Curve], common_budget: Mapping[str, float]
) -> list[str]:
    """Return a verdict for each objective, which all `runs` must share, the leads at equal budgets, and caveats."""
    runs_with_winner = [(run, result) for run, result in zip(runs, results, strict=True) if result.best]
    if not runs_with_winner:
        return ["No verdict: no run has a winner."]
    if len(runs_with_winner) == 1:
        only_run, _ = runs_with_winner[0]
        return [f"Verdict: only {only_run.directory.display_path} has a winner."]

    objective_names = get_objective_names(runs[0])
    can_confirm = len(objective_names) == 1 and not any(run.manifest.is_pbt for run in runs)
    lines = []
    for objective_index, name in enumerate(objective_names):
        samples = [_collect_sample(run, result, objective_index) for run, result in runs_with_winner]
        label = f"Verdict on {name}" if len(objective_names) > 1 else "Verdict"
        lines.append(f"{label}: {_describe_ranking(samples, can_confirm)}")

    lines += iter_leads(runs, curves, common_budget)
    resource = "steps" if any(result.steps > len(result.trials) for result in results) else "trials"
    for run, curve in zip(runs, curves, strict=True):
        if curve and curve[-1].consumed[resource] > _UNEQUAL_BUDGET_RATIO * common_budget[resource]:
            amount = format_budget(resource, curve[-1].consumed[resource])
            lines.append(f"The budgets differ: {run.directory.display_path} had {amount}.")
    for run in runs:
        if run.status != "finished":
            lines.append(f"{run.directory.display_path} has not finished, so this may change.")
    return lines


def _collect_sample(run: Run, result: Result, objective_index: int) -> _RunSample:
    assert result.best
    objectives = run.history.objectives
    objective = objectives.all[objective_index]
    trials = sorted(filter(objectives.is_eligible, run.history.trials), key=lambda trial: trial.losses[objective_index])
    confirmation = result.best.confirm
    confirmation_values = [value for value in confirmation.values if value is not None] if confirmation else []
    return _RunSample(
        name=run.directory.display_path,
        best_value=trials[0].values[objective_index],
        search_losses=[trial.losses[objective_index] for trial in trials],
        confirmation_losses=[objective.to_loss(value) for value in confirmation_values],
        confirmation_mean=confirmation.mean if confirmation else None,
        finalist_count=len(result.finalists),
    )


def _describe_ranking(samples: Sequence[_RunSample], can_confirm: bool) -> str:
    """Name the best of `samples`, or those that tie with it. With `can_confirm`, suggest how to break a tie."""
    are_all_confirmed = all(sample.is_confirmed for sample in samples)
    ranked_samples = sorted(samples, key=lambda sample: sample.loss_estimates[-1])
    best, *others = ranked_samples
    # Bonferroni correction: the pair to test was chosen from the data.
    alpha = _SIGNIFICANCE_LEVEL / math.comb(len(samples), 2)
    tied_names = [other.name for other in others if not _is_significantly_better(best, other, alpha)]

    def format_sample(sample: _RunSample) -> str:
        if sample.confirmation_mean is None:
            return f"{sample.name} {format_number(sample.best_value)}"
        suffix = "" if are_all_confirmed else " (fresh mean)"
        return f"{sample.name} {format_number(sample.confirmation_mean)}{suffix}"

    label = "Means on fresh seeds" if are_all_confirmed else "Best values"
    values_text = f"{label}: {', '.join(map(format_sample, ranked_samples))}."
    if not tied_names:
        return f"{best.name} is ahead: its winner leads by more than the noise. {values_text}"
    text = f"too close to call between {', '.join([best.name, *tied_names[:-1]])} and {tied_names[-1]}. {values_text}"
    if can_confirm:
        remedy = "a higher confirm.repeats" if are_all_confirmed else "--set confirm.top=3"
        text += f" To settle it, continue each run with {remedy}."
    return text


def _is_significantly_better(best: _RunSample, other: _RunSample, alpha: float) -> bool:
    """Return whether `best` has a lower loss than `other` at significance level `alpha`."""
    if best.is_confirmed and other.is_confirmed:
        return _is_significant_by_welch_test(best, other, alpha)
    # The gap is the smallest over both runs' estimates.
    gap = min(other.loss_estimates) - max(best.loss_estimates)
    # Exact rank test: by chance, all of one run's trials come first in 2 of `ordering_count` orderings.
    ordering_count = math.comb(len(best.search_losses) + len(other.search_losses), len(best.search_losses))
    are_separated = gap > 0 and best.search_losses[-1] < min(other.loss_estimates)
    if are_separated and ordering_count > 2 / alpha:
        return True
    return gap > _compute_critical_gap(best, other, alpha)


def _is_significant_by_welch_test(best: _RunSample, other: _RunSample, alpha: float) -> bool:
    """Apply Welch's one-sided t-test to the confirmation losses of `best` and `other`.

    The best run's trial was selected by that mean, so `alpha` is divided by its number of finalists.
    """
    from scipy.special import stdtrit

    groups = (best.confirmation_losses, other.confirmation_losses)
    gap = statistics.mean(other.confirmation_losses) - statistics.mean(best.confirmation_losses)
    standard_errors = [statistics.stdev(losses) / math.sqrt(len(losses)) for losses in groups]
    gap_standard_error = math.hypot(*standard_errors)
    if not gap_standard_error:
        return gap > 0
    # The Welch-Satterthwaite equation.
    degrees_of_freedom = 1 / sum(
        (standard_error / gap_standard_error) ** 4 / (len(losses) - 1)
        for standard_error, losses in zip(standard_errors, groups, strict=True)
    )
    return gap > gap_standard_error * float(stdtrit(degrees_of_freedom, 1 - alpha / best.finalist_count))


def _compute_critical_gap(best: _RunSample, other: _RunSample, alpha: float) -> float:
    """Return the gap between two searches' minimum losses that noise alone exceeds with probability `alpha`.

    Noise spreads out a run's lowest losses, so their mean excess over the next lowest bounds the
    scale of an exponential tail. In units of that scale, the gap between two runs' minima is
    logistic, shifted by the logarithm of the ratio of their trial counts.
    """
    scales = [statistics.stdev(sample.confirmation_losses) for sample in (best, other) if sample.is_confirmed]
    total_tail_size = 0
    for sample in (best, other):
        # A discrete metric such as accuracy has many ties, which would hide its noise.
        unique_losses = sorted(set(sample.search_losses))
        tail_size = min(_MAX_TAIL_SIZE, len(unique_losses) // 2)
        if tail_size >= _MIN_TAIL_SIZE:
            scales.append(statistics.mean(unique_losses[tail_size] - loss for loss in unique_losses[:tail_size]))
            total_tail_size += tail_size
    if not scales:
        return math.inf
    total_tail_size = max(total_tail_size, _MIN_TAIL_SIZE)
    # This tends to log(2 / alpha), and is larger for a scale that was estimated from few losses.
    critical_value: float = total_tail_size * ((2 / alpha) ** (1 / total_tail_size) - 1)
    shift = max(0.0, math.log(len(best.search_losses) / len(other.search_losses)))
    return max(scales) * (critical_value + shift)
