"""Infers a static search space from the distributions that the trials of an Optuna study have declared so far."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial

from hpo_cli.core.parameter import Parameter, Params, is_number
from hpo_cli.manifest.schema import ParameterConfig

# A range that changes this often within this many uses depends on other parameters. A single change is the user's edit.
_DYNAMIC_CHANGE_COUNT = 2
_DYNAMIC_WINDOW = 10
_MAX_PARENT_LEVELS = 32
_UNIT_RANGE = {"type": "float", "min": 0.0, "max": 1.0}


def declare_distribution(distribution: BaseDistribution) -> dict[str, Any]:
    """Return the manifest's declaration of `distribution`. Choices that are not all numbers are declared by label."""
    if isinstance(distribution, CategoricalDistribution):
        choices: tuple[Any, ...] = tuple(distribution.choices)
        if all(is_number(choice) and math.isfinite(choice) for choice in choices):
            return {"values": list(dict.fromkeys(choices))}
        # Optuna identifies a choice by the first one that equals it.
        return {"values": list(dict.fromkeys(_format_label(distribution, choice) for choice in choices))}
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    is_integer = isinstance(distribution, IntDistribution)
    return {
        "type": "int" if is_integer else "float",
        "min": distribution.low,
        "max": distribution.high,
        "log": distribution.log,
        "step": None if is_integer and distribution.step == 1 else distribution.step,
    }


def _format_label(distribution: CategoricalDistribution, choice: Any) -> str:
    return f"choice {int(distribution.to_internal_repr(choice))}"


def build_parameter(distribution: BaseDistribution) -> Parameter:
    return ParameterConfig.model_validate(declare_distribution(distribution)).build_parameter("")


def to_optuna_value(distribution: BaseDistribution, value: Any) -> Any:
    """Convert `value`, from the declaration of `distribution`, to what a trial receives."""
    if not isinstance(distribution, CategoricalDistribution):
        return value
    index = int(value.removeprefix("choice ")) if isinstance(value, str) else distribution.to_internal_repr(value)
    return distribution.to_external_repr(index)


class Axis:
    """One named parameter of the study.

    It has the range of its latest distribution. If the range depends on other parameters, the axis is dynamic: it is
    the position in [0, 1] within whichever range a trial declares, so that every point of it can be realized.
    """

    def __init__(self, distribution: BaseDistribution) -> None:
        self.distribution = distribution
        self.parameter = build_parameter(distribution)
        self.is_dynamic = False
        self._recent_changes = deque[bool](maxlen=_DYNAMIC_WINDOW)

    def record_distribution(self, distribution: BaseDistribution) -> bool:
        """Record one trial's use of `distribution`, and return whether that changes the axis."""
        if self.is_dynamic:
            return False
        has_changed = distribution != self.distribution
        self._recent_changes.append(has_changed)
        if has_changed:
            self.distribution = distribution
            self.is_dynamic = sum(self._recent_changes) >= _DYNAMIC_CHANGE_COUNT
            self.parameter = ParameterConfig.model_validate(self.declare()).build_parameter("")
        return has_changed

    def declare(self) -> dict[str, Any]:
        return dict(_UNIT_RANGE) if self.is_dynamic else declare_distribution(self.distribution)

    def to_axis_value(self, distribution: BaseDistribution, value: Any) -> Any:
        """Convert a trial's `value` of `distribution`. Return None if it lies outside the axis."""
        if isinstance(distribution, CategoricalDistribution):
            if distribution != self.distribution:
                return None
            if self.parameter.kind == "category":
                return _format_label(distribution, value)
        if self.is_dynamic:
            return min(max(build_parameter(distribution).encode(value), 0.0), 1.0)
        parameter = self.parameter
        return parameter.normalize_value(value) if parameter.low <= value <= parameter.high else None

    def to_trial_value(self, distribution: BaseDistribution, axis_value: Any) -> Any:
        """Invert `to_axis_value`."""
        value = build_parameter(distribution).decode(axis_value) if self.is_dynamic else axis_value
        return to_optuna_value(distribution, value)


class InferredSpace:
    """The axes of a study in order of first use, and the conditions that explain which trials use them."""

    def __init__(self) -> None:
        self.axes: dict[str, Axis] = {}
        self._complete_name_sets: dict[frozenset[str], dict[str, set[Any]]] = {}
        """For each set of names that a completed trial has used, the values that its discrete axes had in those."""

    def record_distribution(self, name: str, distribution: BaseDistribution) -> bool:
        """Record that a trial has declared `name` with `distribution`. Return whether that adds or changes an axis."""
        if name not in self.axes:
            self.axes[name] = Axis(distribution)
        elif not self.axes[name].record_distribution(distribution):
            return False
        self._complete_name_sets.clear()
        return True

    def convert_params(self, trial: FrozenTrial, planned_config: Params) -> Params | None:
        """Return the parameters of `trial` as axis values, or None if one lies outside its axis.

        A value that came from `planned_config` is returned as it is there, without a round trip's rounding.
        """
        config = {}
        for name, value in trial.params.items():
            axis = self.axes[name]
            distribution = trial.distributions[name]
            is_planned = axis.is_dynamic and name in planned_config
            if is_planned and axis.to_trial_value(distribution, planned_config[name]) == value:
                config[name] = planned_config[name]
            else:
                config[name] = axis.to_axis_value(distribution, value)
        return None if None in config.values() else config

    def record_complete_config(self, config: Mapping[str, Any]) -> None:
        """Record the axis values of a completed trial. Only such a trial shows which parameters were inactive.

        These records are discarded whenever an axis is added or changed.
        """
        values_by_name = self._complete_name_sets.setdefault(frozenset(config), {})
        for name, value in config.items():
            if 1 < (self.axes[name].parameter.level_count or 0) <= _MAX_PARENT_LEVELS:
                values_by_name.setdefault(name, set()).add(value)

    def infer_conditions(self) -> dict[str, dict[str, list[Any]]]:
        """Return the `when` of each axis that some completed trials lack, if one earlier axis explains which."""
        conditions = {}
        names = list(self.axes)
        for index, name in enumerate(names):
            if all(name in name_set for name_set in self._complete_name_sets):
                continue
            candidates = [self._find_condition(name, parent) for parent in reversed(names[:index])]
            # The parent with the fewest observed values is the least likely to explain it by coincidence.
            if best := min(filter(None, candidates), key=lambda candidate: candidate[0], default=None):
                conditions[name] = best[1]
        return conditions

    def _find_condition(self, name: str, parent: str) -> tuple[int, dict[str, list[Any]]] | None:
        """Return how many values of `parent` were observed and the condition on it, if it determines the use of `name`.

        A value that no completed trial has had is assumed to activate `name`.
        """
        active_values: set[Any] = set()
        inactive_values: set[Any] = set()
        for name_set, values_by_name in self._complete_name_sets.items():
            if parent in values_by_name:
                (active_values if name in name_set else inactive_values).update(values_by_name[parent])
            elif name in name_set:
                return None
        if not (active_values and inactive_values) or active_values & inactive_values:
            return None
        parameter = self.axes[parent].parameter
        all_values = map(parameter.get_value, range(parameter.level_count or 0))
        activating_values = [value for value in all_values if value not in inactive_values]
        return len(active_values) + len(inactive_values), {parent: activating_values}
