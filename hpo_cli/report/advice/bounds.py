"""Recommend a wider range for a parameter whose optimum appears to lie beyond one of its bounds."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from hpo_cli.core.formatting import format_yaml_value
from hpo_cli.core.parameter import Parameter
from hpo_cli.core.trial import Trial, TrialState
from hpo_cli.engines.finalists import select_best_trial
from hpo_cli.report.advice.base import Advice, build_budget_overrides, format_run_command
from hpo_cli.report.advice.boundary_slope import has_slope_toward_bound
from hpo_cli.report.importance import Importance
from hpo_cli.store.run_dir import Run

_BOUND_TOLERANCE = 0.05  # In encoded coordinates, where a parameter's range is [0, 1].
_MIN_FRACTION_AT_BOUND = 0.7
_MIN_IMPORTANCE = 0.02
_SIGN_TEST_THRESHOLD = 2.5  # A z-score.
_BUDGET_FACTOR = 1.5


def suggest_wider_bounds(run: Run, estimates: Sequence[Importance | None]) -> Iterator[Advice]:
    """Yield advice for each bound at which the best trials lie, and beyond which the loss should improve.

    `estimates` has one entry for each objective. With multiple objectives, most of the Pareto
    front must lie at the bound, not only one of its extremes.
    """
    selected_trial = select_best_trial(run.manifest, run.history)
    if selected_trial is None:
        return
    best_trials = run.history.get_pareto_front() if len(estimates) > 1 else [selected_trial]
    for parameter in run.manifest.space.parameters:
        if parameter.kind == "category" or parameter.level_count in (1, 2):
            continue
        if parameter.name in run.manifest.full_size_params:  # A winner is always at its upper bound.
            continue
        values = _get_active_values(best_trials, parameter)
        for is_upper in (False, True):
            count_at_bound = sum(_is_near_bound(parameter, value, is_upper) for value in values)
            if count_at_bound < _MIN_FRACTION_AT_BOUND * len(best_trials):
                continue
            override = _build_widening_override(parameter, is_upper)
            if override and _is_optimum_beyond_bound(run, estimates, parameter, is_upper):
                yield _build_advice(run, parameter, is_upper, override)


def _build_advice(run: Run, parameter: Parameter, is_upper: bool, override: str) -> Advice:
    bound = _get_bound(parameter, is_upper)
    if is_upper:
        direction = "go higher"
    elif bound == 0:
        direction = "be negative"
    else:
        direction = "go lower"
    text = f"The best values of {parameter.name} lie at its bound of {bound:g}. If it can {direction}, widen the range:"
    overrides = [f"search_space.{parameter.name}.{override}", *build_budget_overrides(run, _BUDGET_FACTOR)]
    return Advice(text, format_run_command(run.directory.display_path, overrides), (parameter.name,))


def _get_bound(parameter: Parameter, is_upper: bool) -> float:
    return parameter.high if is_upper else parameter.low


def _get_active_values(trials: Sequence[Trial], parameter: Parameter) -> list[float]:
    return [trial.params[parameter.name] for trial in trials if parameter.name in trial.params]


def _is_near_bound(parameter: Parameter, value: float, is_upper: bool) -> bool:
    bound = parameter.normalize_value(_get_bound(parameter, is_upper))
    return abs(parameter.encode(value) - parameter.encode(bound)) <= _BOUND_TOLERANCE


def _is_optimum_beyond_bound(
    run: Run, estimates: Sequence[Importance | None], parameter: Parameter, is_upper: bool
) -> bool:
    """Return whether every objective that `parameter` affects, and at least one, improves toward the bound."""
    if run.manifest.is_pbt:
        return _is_bound_preferred_by_siblings(run, parameter, is_upper)
    if len(estimates) == 1 and has_slope_toward_bound(run, parameter, is_upper):
        return True
    # The best value of a parameter that has no effect can lie at a bound by chance.
    sensitive_estimates = [
        estimate for estimate in estimates if estimate and estimate.shares[parameter.name] >= _MIN_IMPORTANCE
    ]
    if None in estimates or not sensitive_estimates:
        return False
    if len(estimates) == 1 and _are_top_trials_monotonic(run, parameter, is_upper):
        return True
    return all(_is_loss_decreasing_at_bound(estimate, parameter, is_upper) for estimate in sensitive_estimates)


def _is_loss_decreasing_at_bound(importance: Importance, parameter: Parameter, is_upper: bool) -> bool:
    """Return whether the predicted loss along `parameter` is lowest at the bound, and still has a slope there."""
    losses = importance.loss_slices[parameter.name].round(9)
    if is_upper:
        losses = losses[::-1]
    interior_index = int(np.argmax(losses != losses[0]))
    if parameter.level_count is None:
        interior_index += 1
    loss_range = np.ptp(losses)
    has_slope = losses[interior_index] - losses[0] > 0.01 * loss_range
    return bool(losses[0] <= losses.min() and loss_range > 0.2 and has_slope)


def _are_top_trials_monotonic(run: Run, parameter: Parameter, is_upper: bool) -> bool:
    """Return whether the top trials rank in order of their distance from the bound.

    This detects a slope that is too small for the GP to resolve.
    """
    values = _get_active_values(run.history.get_top_trials(10), parameter)
    return len(set(values)) >= 4 and len(values) >= 8 and values == sorted(values, reverse=is_upper)


def _is_bound_preferred_by_siblings(run: Run, parameter: Parameter, is_upper: bool) -> bool:
    """Test whether, of two PBT trials with one parent, the one at the bound has the lower loss (sign test).

    Siblings start from the same checkpoint, so their losses are directly comparable.
    """
    name = parameter.name
    children_by_parent: defaultdict[int, list[Trial]] = defaultdict(list)
    for trial in run.history.trials:
        if (
            trial.state is TrialState.COMPLETED
            and trial.is_feasible
            and trial.parent_id is not None
            and name in trial.params
        ):
            children_by_parent[trial.parent_id].append(trial)
    signs = []
    for siblings in children_by_parent.values():
        for pair in pairwise(siblings):
            farther, nearer = sorted(pair, key=lambda trial: trial.params[name], reverse=not is_upper)
            if farther.params[name] != nearer.params[name] and _is_near_bound(parameter, nearer.params[name], is_upper):
                signs.append(np.sign(farther.loss - nearer.loss))
    return bool(sum(signs) > _SIGN_TEST_THRESHOLD * math.sqrt(len(signs)))


def _build_widening_override(parameter: Parameter, is_upper: bool) -> str | None:
    """Return the `key=value` override that extends one bound of `parameter`, or None if it cannot be extended."""
    if parameter.values:
        values = sorted([*parameter.values, _extrapolate_value(parameter.values, is_upper)])
        return f"values={format_yaml_value(values)}"
    new_bound = _extrapolate_bound(parameter, is_upper)
    if parameter.level_count:
        # Extend by a multiple of the step, so that the existing values stay on the grid.
        old_bound = _get_bound(parameter, is_upper)
        signed_step = (parameter.step or 1) * (1 if is_upper else -1)
        new_bound = old_bound + signed_step * math.ceil((new_bound - old_bound) / signed_step)
        if parameter.log:
            new_bound = max(new_bound, 1)
        if new_bound == old_bound or new_bound < 0 < parameter.low:
            return None
    key = "max" if is_upper else "min"
    if parameter.kind == "int":
        return f"{key}={int(new_bound)}"
    rounded_bound = float(f"{new_bound:.12g}")
    return f"{key}={format_yaml_value(rounded_bound)}"


def _extrapolate_bound(parameter: Parameter, is_upper: bool) -> float:
    """Return the bound that doubles a linear range, or adds a decade to a logarithmic one.

    A bound that would cross 0 or 1, which are often hard limits, moves only halfway there.
    """
    low, high = parameter.low, parameter.high
    if parameter.reverse:
        return 1 - (1 - high) / 10 if is_upper else max(low / 2, 1 - (1 - low) * 10)
    if parameter.log:
        return high * 10 if is_upper else low / 10
    if is_upper:
        new_high = 2 * high - low
        return (1 + high) / 2 if low >= 0 and high < 1 <= new_high else new_high
    new_low = 2 * low - high
    return low / 2 if new_low <= 0 < low else new_low


def _extrapolate_value(values: Sequence[float], is_upper: bool) -> float:
    """Extend the sorted `values` by one: geometrically if the outer two have one sign, else arithmetically."""
    neighbor, outermost = values[-2:] if is_upper else values[1::-1]
    arithmetic_value = 2 * outermost - neighbor
    new_value = outermost * outermost / neighbor if neighbor * outermost > 0 else arithmetic_value
    new_value = float(f"{new_value:.3g}") if isinstance(outermost, float) else round(new_value)
    is_outside_range = new_value > outermost if is_upper else new_value < outermost
    return new_value if is_outside_range else arithmetic_value
