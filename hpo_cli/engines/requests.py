"""Validates control requests (`hpo stop`, `hpo add`), and creates trials for enqueued configurations."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from hpo_cli.core import formatting
from hpo_cli.core.budget import StopReason
from hpo_cli.core.events import ControlRequest
from hpo_cli.core.history import History
from hpo_cli.core.parameter import Params
from hpo_cli.core.seeds import RandomStream, create_rng, derive_search_seed
from hpo_cli.core.trial import Trial, TrialState, TrialSuggestion
from hpo_cli.engines.base import Engine
from hpo_cli.engines.finalists import select_best_trial
from hpo_cli.manifest.diagnostics import SourceMap
from hpo_cli.manifest.rules.relations import check_partial_config
from hpo_cli.manifest.schema import Manifest


class DuplicateConfigError(Exception):
    """No trial can be created for an enqueued configuration, because it has been tried."""


class EnqueuedTrialPhase(Engine):
    """Runs the trials that the user enqueued, even after the time limit or the target is reached."""

    is_budgeted = False

    def get_trials_to_resume(self) -> list[Trial]:
        """Return the unstarted trials from `hpo add`, and the requested reruns of failed trials."""
        reruns_failed_trials = any(launch.rerun_failed for launch in self._history.launches)
        trials = []
        for trial in self._history.get_pending_trials():
            replaces_failure = trial.replaced_trial is not None and trial.replaced_trial.state is TrialState.FAILED
            is_requested = trial.origin == "added" or (reruns_failed_trials and replaces_failure)
            if is_requested and trial.start_time is None:
                trials.append(trial)
        return trials

    def suggest(self) -> Sequence[TrialSuggestion] | StopReason:
        return StopReason("the enqueued trials have run")

    def get_required_checkpoint_ids(self) -> set[int]:
        return set()


def get_rejection_reason(manifest: Manifest, history: History, request: ControlRequest) -> str | None:
    """Return why `request` must be rejected, or None if it is valid.

    The sender calls this, and the runner calls it again, because a request file is untrusted input.
    """
    if request.action == "stop":
        if request.launch_count != len(history.launches):
            return "the runner that it was meant for has ended"
        return None

    if request.action == "cancel":
        if not 0 <= request.trial_number < len(history.trials):
            return f"there is no trial {request.trial_number}; `hpo watch` shows those that are running"
        trial = history.trials[request.trial_number]
        return f"trial {trial.number} has already {trial.status}" if trial.is_finished else None

    diagnostics = list(check_partial_config(manifest, (), request.params))
    if diagnostics:
        return "\n".join(map(SourceMap("").format_diagnostic, diagnostics))
    if manifest.is_pbt:
        immutable_names = [name for name in request.params if not manifest.searched_parameters[name].mutable]
        if immutable_names:
            return f"{immutable_names[0]} has `mutable: false`, so a member cannot change it; leave it out"
        return None
    try:
        suggest_enqueued_trial(manifest, history, request.params)
    except DuplicateConfigError as error:
        return str(error)
    return None


def list_search_requests(manifest: Manifest, history: History) -> list[ControlRequest]:
    """Return the enqueued configurations that may become trials of their own now."""
    if manifest.is_pbt:  # `PbtEngine` applies them to clones.
        return []
    if manifest.defaults and not history.trials:  # Trial 0 is reserved for the baseline.
        return []
    return list(history.enqueued_configs.values())


def suggest_enqueued_trial(manifest: Manifest, history: History, partial_config: Params) -> TrialSuggestion:
    """Return a search trial with the values in `partial_config`, or raise DuplicateConfigError.

    The other parameters are copied from the best trial. If the result is a duplicate or violates a
    parameter constraint, they are sampled at random instead.
    """
    space = manifest.space
    fixed_params = manifest.full_size_params | manifest.normalize_partial_config(partial_config)
    trial_number = len(history.trials)
    best_trial = select_best_trial(manifest, history) or history.objectives.find_least_infeasible_trial(history.trials)
    preferred_params = override_params(manifest, best_trial.params if best_trial else {}, fixed_params)
    preferred_params = space.project_config(preferred_params, fixed_params)
    active_names = preferred_params.keys() & space.axis_by_name.keys()
    is_fully_specified = active_names <= fixed_params.keys()

    rng = create_rng(manifest.seed, RandomStream.SUGGEST, trial_number)
    for params in chain([preferred_params], space.sample_feasible_configs(rng, fixed_params)):
        duplicate = next((trial for trial in history.trials if trial.params == params), None)
        if duplicate is None and space.is_feasible(params):
            return TrialSuggestion(
                trial_number,
                params,
                derive_search_seed(manifest.seed, trial_number, manifest.trial.repeats),
                manifest.training.max_steps,
                origin="added",
                sampler_state=history.trials[-1].sampler_state if history.trials else None,
            )
        if duplicate and is_fully_specified:
            return _suggest_duplicate_rerun(duplicate)
    raise DuplicateConfigError(
        "every configuration with these values has been tried; give more of them to run one again"
    )


def _suggest_duplicate_rerun(duplicate: Trial) -> TrialSuggestion:
    """Suggest a rerun of `duplicate`, unless it is pending or has completed on the current code."""
    if not duplicate.is_finished:
        raise DuplicateConfigError(f"trial {duplicate.number} has this configuration, and is in progress")
    if duplicate.state is TrialState.COMPLETED and duplicate.is_current:
        value = formatting.format_number(duplicate.value)
        raise DuplicateConfigError(f"trial {duplicate.number} had this configuration, and scored {value}")
    return duplicate.suggest_rerun().copy_suggestion(origin="added")


def override_params(manifest: Manifest, params: Params, overrides: Params) -> Params:
    """Return the configuration that results from applying `overrides` to `params`.

    A conditional parameter that becomes active gets its default, or else the center of its range.
    """
    center = np.full(len(manifest.space), 0.5)
    return manifest.space.decode_point(center, manifest.full_size_params | manifest.defaults | params | overrides)
