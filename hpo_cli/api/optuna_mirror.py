"""Follows the trials of an Optuna study, and answers the `suggest_*` calls of each from one joint suggestion."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from hpo_cli.api.optuna_history import MirroredSearch, format_constraint_name
from hpo_cli.api.optuna_space import InferredSpace, build_parameter, to_optuna_value
from hpo_cli.core.parameter import Params
from hpo_cli.engines.factory import resolve_engine_name
from hpo_cli.manifest.schema import Manifest

_PRUNING_SECTION = {"method": "asha", "min_steps": 1, "reduction_factor": 2}
"""Optuna's pruner decides. These rungs only let the engine estimate the final losses of pruned trials."""


class StudyMirror:
    """The work for a suggestion is incremental, unless the space has changed. It is not thread-safe.

    Args:
        directions: The study's directions.
        list_trials: Returns all trials of the study.
        engine: The manifest's `engine`.
        seed: The manifest's `seed`.
    """

    def __init__(
        self, directions: Sequence[StudyDirection], list_trials: Callable[[], list[FrozenTrial]], engine: str, seed: int
    ) -> None:
        self._objectives = [
            {"metric": f"_optuna_objective_{index}", "goal": direction.name.lower()}
            for index, direction in enumerate(directions)
        ]
        self._list_trials = list_trials
        self._engine = engine
        self._seed = seed
        self._space = InferredSpace()
        self._constraint_keys: dict[str, None] = {}
        self._has_pruned_trial = False
        self._has_completed_trial = False
        self._search: MirroredSearch | None = None
        self._search_options: dict[str, Any] = {}

        # The following are keyed by Optuna's trial number.
        self.own_numbers: set[int] = set()
        """The trials that this process has started."""
        self._plans: dict[int, Params] = {}
        """The joint suggestion for each trial of this process."""
        self._declared_names: dict[int, set[str]] = {}
        """The names that each unfinished trial has used."""
        self._finished_numbers: set[int] = set()
        self._configs: dict[int, Params | None] = {}
        """The axis values of finished trials, until an axis changes."""

    def sample_value(self, number: int, name: str, distribution: BaseDistribution) -> Any:
        """Return the value of parameter `name` for trial `number`."""
        is_first_call = number not in self._declared_names
        if is_first_call:
            self._read_space(self._list_trials())
        is_new_name = name not in self._space.axes
        has_axis_changed = self._declare_parameter(number, name, distribution)
        if is_new_name:
            # Trials that start together would otherwise all get the center.
            return self._sample_alone(number, name, distribution, is_central=number == 0 or self._has_completed_trial)
        if has_axis_changed or number not in self._plans:
            self._plan_trial(number)
        planned_config = self._plans[number]
        axis = self._space.axes[name]
        # A concurrent trial may have declared another range since.
        if name not in planned_config or not (axis.is_dynamic or axis.distribution == distribution):
            return self._sample_alone(number, name, distribution, is_central=False)
        return axis.to_trial_value(distribution, planned_config[name])

    def _sample_alone(self, number: int, name: str, distribution: BaseDistribution, is_central: bool) -> Any:
        """Return a random value, or if `is_central` the center of a numeric range, as an initial design starts."""
        parameter = build_parameter(distribution)
        coordinate = np.random.default_rng([self._seed, number, zlib.crc32(name.encode())]).random()
        is_numeric = parameter.kind != "category"
        return to_optuna_value(distribution, parameter.decode(0.5 if is_central and is_numeric else coordinate))

    def _declare_parameter(self, number: int, name: str, distribution: BaseDistribution) -> bool:
        """Record that trial `number` uses `name` with `distribution`. Return whether that adds or changes an axis."""
        declared_names = self._declared_names.setdefault(number, set())
        if name in declared_names:
            return False
        declared_names.add(name)
        if not self._space.record_distribution(name, distribution):
            return False
        self._search = None
        self._configs.clear()
        for planned_config in self._plans.values():
            planned_config.pop(name, None)
        return True

    def _read_space(self, trials: Iterable[FrozenTrial]) -> None:
        """Record the distributions and the constraints that `trials` have declared since the last call."""
        for trial in trials:
            if trial.number in self._finished_numbers:
                continue
            for name, distribution in list(trial.distributions.items()):
                self._declare_parameter(trial.number, name, distribution)
            if trial.state.is_finished():
                self._finished_numbers.add(trial.number)
                self._declared_names.pop(trial.number, None)
                self._constraint_keys |= dict.fromkeys(trial.constraints)
                self._has_completed_trial |= trial.state == TrialState.COMPLETE
                self._has_pruned_trial |= trial.state == TrialState.PRUNED and bool(trial.intermediate_values)

    def _plan_trial(self, number: int) -> None:
        """Bring the search up to date with the study, and let it suggest all parameters of trial `number`."""
        trials = self._list_trials()
        self._read_space(trials)
        changed_trials = [trial for trial in trials if trial.number not in self._configs]
        for trial in changed_trials:
            if trial.number in self._finished_numbers:
                config = self._configs[trial.number] = self._convert_params(trial)
                if config and trial.state == TrialState.COMPLETE:
                    self._space.record_complete_config(config)

        options = self._get_search_options(len(trials))
        search = self._search if options == self._search_options else None
        if not (search and self._update_search(search, changed_trials, number)):
            search = self._search = self._create_search(options)
            self._search_options = options
            self._update_search(search, trials, number)
        self._plans[number] = search.suggest_config(number)

    def _convert_params(self, trial: FrozenTrial) -> Params | None:
        return self._space.convert_params(trial, self._plans.get(trial.number, {}))

    def _get_search_options(self, trial_count: int) -> dict[str, Any]:
        """Return what the search's manifest depends on, apart from the axes."""
        manifest = Manifest.model_validate({"engine": self._engine, "training": {"max_trials": trial_count}})
        return {
            "engine": resolve_engine_name(manifest),
            "conditions": self._space.infer_conditions(),
            "constraint_keys": list(self._constraint_keys),
            "has_pruned_trial": self._has_pruned_trial,
        }

    def _create_search(self, options: dict[str, Any]) -> MirroredSearch:
        constraint_keys = options["constraint_keys"]
        manifest_data = {
            "engine": options["engine"],
            "seed": self._seed,
            "objective": self._objectives,
            "search_space": {
                name: axis.declare() | {"when": options["conditions"].get(name)}
                for name, axis in self._space.axes.items()
            },
            "constraints": [f"{format_constraint_name(index)} <= 0" for index in range(len(constraint_keys))],
            "early_stopping": _PRUNING_SECTION if options["has_pruned_trial"] else None,
        }
        return MirroredSearch(Manifest.model_validate(manifest_data), constraint_keys)

    def _update_search(self, search: MirroredSearch, trials: Iterable[FrozenTrial], planned_number: int) -> bool:
        """Add `trials` to `search`, except `planned_number`. Return False if it holds a trial that is now different."""
        for trial in trials:
            config = self._get_observed_config(trial, planned_number)
            if config is None:
                if search.contains_trial(trial.number):
                    return False
            elif not search.update_trial(trial, config, self._plans.get(trial.number, {})):
                return False
        return True

    def _get_observed_config(self, trial: FrozenTrial, planned_number: int) -> Params | None:
        """Return the known axis values of `trial`, or None if the search for `planned_number` must not count it."""
        if trial.number in self._configs:
            return self._configs[trial.number] or None
        if trial.number == planned_number or trial.state == TrialState.WAITING:
            return None
        # An earlier trial of another process may be choosing its values now. Counting it keeps the two from
        # making the same suggestion.
        is_being_planned = trial.number < planned_number and trial.number not in self.own_numbers
        return self._convert_params(trial) if is_being_planned or trial.number in self._declared_names else None
