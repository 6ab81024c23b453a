"""Mirrors an Optuna study as the history of a search, so that the same engine as in a run makes its suggestions."""

import math
from collections.abc import Sequence
from typing import Any

from optuna.trial import FrozenTrial
from optuna.trial import TrialState as OptunaState

from hpo_cli.core.budget import StopReason
from hpo_cli.core.events import MetricsReported, RunLaunched, TrialEnded, TrialStarted, TrialSuggested
from hpo_cli.core.history import History
from hpo_cli.core.parameter import Params
from hpo_cli.core.seeds import RandomStream, create_rng
from hpo_cli.core.trial import TrialState
from hpo_cli.engines.factory import create_search_engine, resolve_engine_options
from hpo_cli.manifest.schema import Manifest
from hpo_cli.store.journal import FORMAT_VERSION


class MirroredSearch:
    """A history and its engine, which are valid while the space and the other parts of `manifest` stay the same."""

    def __init__(self, manifest: Manifest, constraint_keys: Sequence[str]) -> None:
        self.manifest = manifest
        self._constraint_keys = constraint_keys
        self._history = History(manifest.objectives)
        engine_name = manifest.engine.name
        options = resolve_engine_options(engine_name, manifest)
        self._history.apply(RunLaunched(FORMAT_VERSION, manifest.to_dict(), engine_name, options))
        self._engine = create_search_engine(manifest, self._history)
        self._id_by_number: dict[int, int] = {}
        """The id in the history of each of Optuna's trial numbers."""

    def suggest_config(self, number: int) -> Params:
        """Add Optuna's trial `number` with a new configuration, and return that, or {} if there is none left."""
        response = self._engine.suggest()
        if isinstance(response, StopReason) or not response:
            return {}
        self._add_trial(number, response[0].params, response[0].sampler_state)
        return dict(response[0].params)

    def contains_trial(self, number: int) -> bool:
        return number in self._id_by_number

    def update_trial(self, trial: FrozenTrial, config: Params, planned_config: Params) -> bool:
        """Add `trial` with the axis values `config`, and its result if it has one.

        Return False if it was added with other values, in which case this object must be replaced.

        Args:
            planned_config: What `suggest_config` returned for it. It supplies the values that it has not asked for.
        """
        if trial.number not in self._id_by_number:
            self._add_trial(trial.number, self._fill_config(trial.number, planned_config | config))
        mirrored_trial = self._history.trials_by_id[self._id_by_number[trial.number]]
        if mirrored_trial.params != self._fill_config(trial.number, mirrored_trial.params | config):
            return False
        if trial.state.is_finished() and not mirrored_trial.is_finished:
            self._end_trial(mirrored_trial.id, trial)
        return True

    def _fill_config(self, number: int, config: Params) -> Params:
        """Return the active parameters of `config`, with a random value for each that it lacks.

        The trial's result does not depend on those, and varied values let the model learn that.
        """
        space = self.manifest.space
        active_names = {parameter.name for parameter in space.parameters if space.is_active(parameter, config)}
        if active_names == config.keys():
            return config
        point = create_rng(self.manifest.seed, RandomStream.ANALYSIS, number).random(len(space))
        return space.decode_point(point, config)

    def _add_trial(self, number: int, config: Params, sampler_state: Any = None) -> None:
        trial_id = self._id_by_number[number] = len(self._history.trials)
        self._history.apply(TrialSuggested(trial_id, config, 0, sampler_state=sampler_state, trial_id=trial_id))
        self._history.apply(TrialStarted(trial_id, 0, 0.0))

    def _end_trial(self, trial_id: int, trial: FrozenTrial) -> None:
        """Apply the result of `trial`. One without a finite value is a failure, which the search learns to avoid."""
        metric_names = [str(objective.metric) for objective in self.manifest.objectives.all]
        curve = [value for _, value in sorted(trial.intermediate_values.items())]
        state, values = TrialState.COMPLETED, trial.values or [math.nan]
        if trial.state == OptunaState.PRUNED:
            state, values = TrialState.PRUNED, curve[-1:] or [math.nan]
        if trial.state == OptunaState.FAIL or not all(map(math.isfinite, values)):
            self._history.apply(TrialEnded(trial_id, 0.0, TrialState.FAILED, [math.nan], {}, 0, 0.0))
            return
        if curve and self.manifest.early_stopping:
            rows: list[Sequence[Any]] = [(step, 0.0, value) for step, value in enumerate(curve, 1)]
            self._history.apply(MetricsReported(metric_names[:1], rows, trial_id=trial_id))
        metrics = dict(zip(metric_names, values, strict=True))
        constraint_values = trial.constraints if self._constraint_keys else {}
        for index, key in enumerate(self._constraint_keys):  # Optuna counts a missing constraint as satisfied.
            metrics[format_constraint_name(index)] = constraint_values.get(key, 0.0)
        self._history.apply(TrialEnded(trial_id, 0.0, state, values, metrics, len(curve) or 1, 0.0))


def format_constraint_name(index: int) -> str:
    """Return the metric that stands for a study's constraint, under a name that no parameter is likely to have."""
    return f"_optuna_constraint_{index}"
