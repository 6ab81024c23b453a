"""Attribute the selected trial's gain over the baseline to the changed parameters, by Shapley values."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpo_cli.core.formatting import format_count, format_short_value
from hpo_cli.core.parameter import Array, Params, to_hashable
from hpo_cli.core.seeds import RandomStream, create_rng
from hpo_cli.engines.finalists import get_baseline_trial, select_best_trial, summarize_confirmations
from hpo_cli.report.abbreviation import abbreviate_names
from hpo_cli.report.importance import Importance
from hpo_cli.store.run_dir import Run

_PERMUTATION_COUNT = 24
_TARGET_CUMULATIVE_SHARE = 0.8
_MAX_KEY_CHANGES = 5

# Significance thresholds, in posterior standard deviations of the predicted gain. Selection bias
# inflates the total gain, so it has higher thresholds than a single change. With these values, none
# of 80 simulated searches in which no configuration was better than the baseline credited a change.
_CERTAIN_GAIN_STDS = 4.0
_LIKELY_GAIN_STDS = 3.0
_CONFIRMED_GAIN_STDS = 1.5
_SINGLE_CHANGE_STDS = 0.75
# The GP is overconfident in the corners of the space, so a gain that is only likely must also
# exceed this multiple of the cross-validated RMSE.
_LIKELY_GAIN_RMSES = 2.5


@dataclass(frozen=True)
class ParameterChange:
    """A parameter whose value differs between the baseline and the selected trial."""

    name: str
    baseline_value: Any
    selected_value: Any
    share: float
    """Its Shapley value, as a fraction of the sum of the positive Shapley values."""


@dataclass(frozen=True)
class KeyChanges:
    """The few parameter changes that account for most of the gain in one objective."""

    changes: list[ParameterChange]
    """In descending order of `share`."""
    other_change_count: int
    """The number of changed parameters that are not in `changes`."""

    @property
    def remaining_share(self) -> float:
        return max(0.0, 1 - sum(change.share for change in self.changes))

    @property
    def remainder_label(self) -> str | None:
        """A label such as "3 other changes", or None if `changes` is complete."""
        return format_count(self.other_change_count, "other change") if self.other_change_count else None

    def format_summary(self) -> str:
        """List the changes and their shares on one line."""
        labels = abbreviate_names((change.name for change in self.changes), 40)
        parts = []
        for label, change in zip(labels, self.changes, strict=True):
            transition = f"{format_short_value(change.baseline_value)} to {format_short_value(change.selected_value)}"
            parts.append(f"{label} {transition} ({change.share:.0%})")
        if self.remainder_label:
            parts.append(f"{self.remainder_label} ({self.remaining_share:.0%})")
        return ", ".join(parts)


def find_key_changes(run: Run, objective_index: int, importance: Importance | None) -> KeyChanges | None:
    """Return the changes from the baseline that explain the gain in the objective at `objective_index`.

    Return None unless the gain is significant, by the confirmation reruns or by the GP in `importance`.
    """
    space = run.manifest.space
    baseline_trial = get_baseline_trial(run.manifest, run.history)
    selected_trial = select_best_trial(run.manifest, run.history)
    if not (baseline_trial and selected_trial and math.isfinite(baseline_trial.loss)):
        return None
    if selected_trial.losses[objective_index] >= baseline_trial.losses[objective_index]:
        return None
    finalists = summarize_confirmations(run.manifest, run.history)
    confirmation = next((finalist for finalist in finalists if finalist.trial == baseline_trial.number), None)
    if confirmation and confirmation.ties:
        return None
    is_confirmed = confirmation is not None and confirmation.mean is not None

    baseline = baseline_trial.params
    selected = selected_trial.params
    # A conditional parameter that is active in only one trial belongs to the change of its parent.
    common_names = [name for name in space.axis_by_name if name in baseline and name in selected]
    changed_names = [name for name in common_names if to_hashable(baseline[name]) != to_hashable(selected[name])]
    if len(changed_names) == 1 and is_confirmed:
        name = changed_names[0]
        return KeyChanges([ParameterChange(name, baseline[name], selected[name], 1.0)], 0)
    if not (changed_names and importance):
        return None

    means, stds = importance.model.predict(np.array([space.encode(baseline), space.encode(selected)]))
    gain_std = math.hypot(*stds)
    if float(means[0] - means[1]) < _compute_gain_threshold(importance, gain_std, is_confirmed):
        return None

    shapley_values = _estimate_shapley_values(run, importance, baseline, selected, changed_names)
    positive_total = float(shapley_values[shapley_values > 0].sum())
    changes: list[ParameterChange] = []
    for index in np.argsort(-shapley_values, kind="stable")[:_MAX_KEY_CHANGES]:
        is_gain_explained = sum(change.share for change in changes) >= _TARGET_CUMULATIVE_SHARE
        is_negligible = shapley_values[index] < _SINGLE_CHANGE_STDS * gain_std
        if changes and (is_gain_explained or is_negligible):
            break
        name = changed_names[index]
        share = float(shapley_values[index]) / positive_total
        changes.append(ParameterChange(name, baseline[name], selected[name], share))
    return KeyChanges(changes, len(changed_names) - len(changes))


def _compute_gain_threshold(importance: Importance, gain_std: float, is_confirmed: bool) -> float:
    """Return the least significant predicted gain, in standardized units, given its posterior `gain_std`."""
    if is_confirmed:
        return _CONFIRMED_GAIN_STDS * gain_std
    standardized_rmse = math.sqrt(1 - importance.r_squared)
    likely_threshold = max(_LIKELY_GAIN_STDS * gain_std, _LIKELY_GAIN_RMSES * standardized_rmse)
    return min(likely_threshold, _CERTAIN_GAIN_STDS * gain_std)


def _estimate_shapley_values(
    run: Run, importance: Importance, baseline: Params, selected: Params, names: list[str]
) -> Array:
    """Estimate the loss reduction due to each of `names` on the way from `baseline` to `selected`.

    Average the marginal contributions to the GP's mean over random permutations and their reverses
    (antithetic sampling).
    """
    space = run.manifest.space
    rng = create_rng(run.manifest.seed, RandomStream.ANALYSIS)
    start_point = np.nan_to_num(space.encode(selected | baseline), nan=0.5)
    end_point = np.nan_to_num(space.encode(baseline | selected), nan=0.5)
    axes = np.array([space.axis_by_name[name] for name in names])
    permutations = [rng.permutation(len(names)) for _ in range(_PERMUTATION_COUNT)]
    permutations += [permutation[::-1] for permutation in permutations]
    contributions = np.zeros(len(names))
    for permutation in permutations:
        path = np.tile(start_point, (len(names) + 1, 1))
        for step, axis in enumerate(axes[permutation], start=1):
            path[step:, axis] = end_point[axis]
        contributions[permutation] -= np.diff(importance.model.predict_mean(space.snap_points(path)))
    return contributions / len(permutations)
