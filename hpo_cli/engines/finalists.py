"""Selection of a run's best trial, and statistics of the finalists' confirmation reruns."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product

from hpo_cli.core.history import History
from hpo_cli.core.noise import estimate_std_from_differences
from hpo_cli.core.trial import Trial, TrialState
from hpo_cli.manifest.schema import Manifest

type RerunValues = list[float | None]
"""A finalist's objective value on each confirmation seed; None where the rerun failed."""

_SIGNIFICANCE_LEVEL = 0.05
_FIRST_ROUND_REPEATS = 3
# The race tests after every round, so its significance level is this many times stricter.
_SEQUENTIAL_TESTING_FACTOR = 10

# Under noise alone, the best of 100 scores exceeds the best of the last 8 by about 1.1 ± 0.7
# standard deviations. An earlier PBT generation is selected only beyond this margin.
_EARLIER_GENERATION_MARGIN_STDS = 3.5
_NOISE_WINDOW_TRIALS = 400


@dataclass(frozen=True)
class Confirmation:
    """The statistics of one finalist's reruns."""

    trial: int
    """The finalist's trial number."""
    values: list[float | None]
    """One for each confirmation seed; None where the rerun failed."""
    mean: float | None
    low: float | None
    """With `high`, the 95% Student's t interval of the mean; None with fewer than two values."""
    high: float | None
    ties: bool
    """Whether the finalist is statistically indistinguishable from the selected trial."""


def get_baseline_trial(manifest: Manifest, history: History) -> Trial | None:
    """Return the trial with the default configuration, if `manifest` defines one."""
    return history.trials[0] if history.trials and manifest.has_baseline else None


def get_finalists(manifest: Manifest, history: History) -> list[Trial]:
    """Return the trials to confirm: the `confirm.top` best, and the baseline if it is eligible."""
    top_trials = history.get_top_trials(manifest.confirm.top) if manifest.confirm else []
    baseline = get_baseline_trial(manifest, history)
    if top_trials and baseline and history.objectives.is_eligible(baseline) and baseline not in top_trials:
        return [*top_trials, baseline]
    return top_trials


def select_best_trial(manifest: Manifest, history: History) -> Trial | None:
    """Return the trial that the run reports as its winner, or None if no trial is eligible.

    With multiple objectives, it is the compromise point of the Pareto front. Otherwise it is the
    best finalist once the confirmation reruns are complete, and the incumbent until then. In PBT,
    a trial of an earlier generation is selected only if it is significantly better than the
    incumbent, or if it meets the target and the incumbent does not.
    """
    if history.objectives.is_multi_objective:
        return history.objectives.find_compromise_trial(history.get_pareto_front())
    incumbent = history.incumbent
    lowest_loss_trial = history.lowest_loss_trial
    if incumbent and lowest_loss_trial and lowest_loss_trial.loss < incumbent.loss:
        budget = manifest.budget
        if budget.check_target(lowest_loss_trial.loss) and not budget.check_target(incumbent.loss):
            return lowest_loss_trial
        margin = _EARLIER_GENERATION_MARGIN_STDS * estimate_population_noise(history)
        return lowest_loss_trial if incumbent.loss - lowest_loss_trial.loss > margin else incumbent
    return next(iter(_rank_finalists(manifest, history)), incumbent)


def estimate_population_noise(history: History) -> float:
    """Estimate the standard deviation of the noise in a PBT run's losses.

    The result is the lower of two upper bounds, each a scaled median absolute value: of second
    differences along the lineages, and of differences between members of a generation.
    """
    trials = history.trials
    second_differences = []
    losses_by_end_step = defaultdict[int, list[float]](list)
    for trial in trials[-_NOISE_WINDOW_TRIALS:]:
        if trial.state is not TrialState.COMPLETED:
            continue
        losses_by_end_step[trial.end_step].append(trial.loss)
        parent = history.get_parent(trial)
        if parent and (grandparent := history.get_parent(parent)):
            second_differences.append(trial.loss - 2 * parent.loss + grandparent.loss)
    member_differences = [a - b for losses in losses_by_end_step.values() for a, b in pairwise(losses)]
    differences_by_order = {1: member_differences, 2: second_differences}
    upper_bounds = [
        estimate_std_from_differences(differences, order)
        for order, differences in differences_by_order.items()
        if differences
    ]
    return min(upper_bounds, default=0.0)


def summarize_confirmations(manifest: Manifest, history: History) -> list[Confirmation]:
    """Return each finalist's statistics, best first. Empty until every rerun has finished."""
    values_by_finalist = _rank_finalists(manifest, history)
    best_values = next(iter(values_by_finalist.values()), [])
    confirmations = []
    for trial, values in values_by_finalist.items():
        mean, low, high = _compute_t_interval([value for value in values if value is not None])
        is_tied = (
            values is not best_values
            and len(values) == len(best_values)
            and not _is_significantly_better(history, best_values, values, len(values_by_finalist))
        )
        confirmations.append(Confirmation(trial.number, values, mean, low, high, is_tied))
    return confirmations


def run_seed_race(manifest: Manifest, history: History) -> tuple[dict[Trial, RerunValues], list[tuple[Trial, int]]]:
    """Replay the finalists' race over the reruns in `history`.

    This is racing with paired t-tests (t-race; Birattari 2009). Each round doubles the number of
    repeats, and then eliminates the finalists that are significantly worse than the best.

    Returns:
        Each finalist's values from the completed rounds, and the (finalist, repeat) pairs of the
        current round that have no result yet. The race is over if there are none.
    """
    survivors = get_finalists(manifest, history)
    values: dict[Trial, RerunValues] = {trial: [] for trial in survivors}
    max_repeats = manifest.confirm.repeats if manifest.confirm else 0
    comparison_count = _SEQUENTIAL_TESTING_FACTOR * len(values)
    repeat_count = 0
    while survivors and repeat_count < max_repeats:
        next_repeat_count = min(max_repeats, max(_FIRST_ROUND_REPEATS, 2 * repeat_count))
        reruns = {
            (trial, repeat): history.get_auxiliary_trial("confirm", trial.number, repeat)
            for repeat, trial in product(range(repeat_count, next_repeat_count), survivors)
        }
        missing_reruns = [key for key, rerun in reruns.items() if not (rerun and rerun.is_current)]
        if missing_reruns:
            return values, missing_reruns
        for (trial, _), rerun in reruns.items():
            values[trial].append(rerun.value if rerun and rerun.state is TrialState.COMPLETED else None)
        repeat_count = next_repeat_count

        best_trial = min(survivors, key=lambda trial: _get_finalist_sort_key(history, trial, values[trial]))
        best_values = values[best_trial]
        if None not in best_values:
            survivors = [
                trial
                for trial in survivors
                if not _is_significantly_better(history, best_values, values[trial], comparison_count)
            ]
    return values, []


def is_infeasible_on_reruns(history: History, trial: Trial, repeat_count: int) -> bool:
    """Return whether most of the first `repeat_count` reruns of `trial` violate an outcome constraint.

    Failed reruns are not counted.
    """
    reruns = (history.get_auxiliary_trial("confirm", trial.number, repeat) for repeat in range(repeat_count))
    feasibility = [rerun.is_feasible for rerun in reruns if rerun and rerun.state is TrialState.COMPLETED]
    return 2 * sum(feasibility) < len(feasibility)


def _rank_finalists(manifest: Manifest, history: History) -> dict[Trial, RerunValues]:
    """Return each finalist's rerun values, best finalist first. Empty until the race is over."""
    values, missing_reruns = run_seed_race(manifest, history)
    if missing_reruns:
        return {}
    return dict(sorted(values.items(), key=lambda item: _get_finalist_sort_key(history, *item)))


def _get_finalist_sort_key(history: History, trial: Trial, values: RerunValues) -> tuple[bool, int, int, float]:
    """Sort by feasibility, then by rounds survived, then by fewest failures, then by mean loss."""
    successful_values = [value for value in values if value is not None]
    mean_loss = history.objectives.to_loss(statistics.mean(successful_values or [0.0]))
    is_infeasible = is_infeasible_on_reruns(history, trial, len(values))
    return is_infeasible, -len(values), -len(successful_values), mean_loss


def _is_significantly_better(
    history: History, best_values: RerunValues, other_values: RerunValues, comparison_count: int
) -> bool:
    """Return whether `best_values` are better than `other_values` by a t-test that is paired by seed.

    The best finalist was selected on the same data, so the test has a Bonferroni correction for
    `comparison_count`. The mean difference must also exceed the half-width of the confidence
    interval of `best_values`. Seeds on which either rerun failed are ignored.
    """
    to_loss = history.objectives.to_loss
    best_losses = []
    differences = []
    for best_value, other_value in zip(best_values, other_values, strict=False):
        if best_value is not None and other_value is not None:
            best_loss = to_loss(best_value)
            best_losses.append(best_loss)
            differences.append(to_loss(other_value) - best_loss)
    mean_difference, difference_low, _ = _compute_t_interval(differences, _SIGNIFICANCE_LEVEL / comparison_count)
    best_mean, _, best_high = _compute_t_interval(best_losses)
    if mean_difference is None or difference_low is None or best_mean is None or best_high is None:
        return False
    return difference_low > 0 and mean_difference > best_high - best_mean


def _compute_t_interval(
    values: Sequence[float], significance_level: float = _SIGNIFICANCE_LEVEL
) -> tuple[float | None, float | None, float | None]:
    """Return the mean of `values` and the bounds of its two-sided Student's t interval.

    The bounds are None with fewer than two values, and the mean is None with none.
    """
    if len(values) < 2:
        return (values[0] if values else None), None, None
    from scipy.special import stdtrit

    # `statistics` uses exact fractions, so a penalty value near the largest float does not overflow.
    mean = statistics.mean(values)
    degrees_of_freedom = len(values) - 1
    standard_error = statistics.pstdev(values) / math.sqrt(degrees_of_freedom)
    half_width = standard_error * float(stdtrit(degrees_of_freedom, 1 - significance_level / 2))
    return mean, mean - half_width, mean + half_width
