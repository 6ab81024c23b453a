"""Decides which saved manifest values a resumed run keeps, and which of its trials are rerun."""

import os
from collections.abc import Iterable
from pathlib import Path

from hpo_cli.core.formatting import format_yaml_value
from hpo_cli.core.trial import Trial, TrialState
from hpo_cli.manifest.diagnostics import ManifestError
from hpo_cli.manifest.loading import LoadedManifest
from hpo_cli.manifest.resume_compatibility import find_forbidden_changes, has_trial_definition_changed
from hpo_cli.manifest.schema import Manifest
from hpo_cli.store.run_dir import Run
from hpo_cli.store.upgrade import get_changed_defaults

_STEP_DEPENDENT_DEFAULTS = (("training", "evo_steps"), ("training", "report_steps"))
"""PBT derives these defaults from `max_steps`, which a resumed run may increase."""


def resolve_resumed_manifest(saved_run: Run, loaded: LoadedManifest) -> Manifest:
    """Return the manifest in `loaded`, with the name and the defaults that `saved_run` must keep.

    Raises:
        ManifestError: The manifest has a change that is incompatible with `saved_run`.
    """
    values = loaded.manifest.to_dict()
    explicit_values = loaded.unresolved.to_dict()
    saved_values = saved_run.manifest.to_dict()
    has_default_name = not loaded.unresolved.is_set("name") or values["name"] == Path(loaded.file_name or "").stem
    if has_default_name:
        values["name"] = saved_run.manifest.name
    for section, key in _list_preserved_defaults(saved_run, loaded):
        if section in values and key in saved_values.get(section, {}) and key not in explicit_values.get(section, {}):
            values[section][key] = saved_values[section][key]
    manifest = Manifest.model_validate(values)

    diagnostics = list(find_forbidden_changes(saved_run.manifest, manifest, may_start_over=_can_restart(saved_run)))
    if diagnostics:
        error = ManifestError(loaded.source_map, diagnostics)
        if saved_run.history.incumbent and not manifest.is_pbt:
            relative_path = os.path.relpath(saved_run.directory.path, loaded.base_directory)
            line = f"warm_start: [{format_yaml_value(relative_path)}]"
            error.args = (f"{error}\nA new run can learn from this one, with this line in its manifest:\n  {line}",)
        raise error
    return manifest


def select_reruns(saved_run: Run, manifest: Manifest, rerun_failed: bool) -> list[Trial]:
    """Return the trials of `saved_run` to run again under `manifest`.

    If the trial definition changed, these are all finished trials. Otherwise they are the trials that aborted the
    run and the failed confirmations and tests, plus the failed search trials if `rerun_failed` is set.
    """
    history = saved_run.history
    auxiliary_trials = [
        trial for trial in history.auxiliary_trials.values() if trial.is_finished and trial.role != "restore"
    ]
    if has_trial_definition_changed(saved_run.manifest, manifest):
        finished = [trial for trial in history.trials if trial.is_finished and trial.state is not TrialState.CANCELLED]
        return finished + auxiliary_trials

    reruns: list[Trial] = []
    if history.end_event:
        reruns += [history.trials_by_id[trial_id] for trial_id in history.end_event.rerun_ids]
    reruns += [trial for trial in auxiliary_trials if trial.state is TrialState.FAILED and trial.role != "probe"]
    if rerun_failed:
        trials: Iterable[Trial] = history.trials
        if manifest.is_pbt:  # Only each member's last trial: after an earlier failure, a clone replaced the member.
            trials = {trial.member: trial for trial in history.trials}.values()
        reruns += [trial for trial in trials if trial.state is TrialState.FAILED]
    return list(dict.fromkeys(reruns))


def _list_preserved_defaults(saved_run: Run, loaded: LoadedManifest) -> list[tuple[str, str]]:
    """Return each (section, key) that keeps its value from `saved_run` unless `loaded` sets it explicitly."""
    keys = list(get_changed_defaults(saved_run.history.launches[0]))
    if saved_run.manifest.is_pbt and loaded.manifest.is_pbt and not loaded.unresolved.training.evo_steps:
        keys += _STEP_DEPENDENT_DEFAULTS
    return keys


def _can_restart(saved_run: Run) -> bool:
    """Return whether `saved_run` failed before any trial completed, or because its manifest needs a correction."""
    history = saved_run.history
    if history.end_event is None or history.end_event.status != "failed":
        return False
    if any(history.trials_by_id[trial_id].phase == "manifest" for trial_id in history.end_event.rerun_ids):
        return True
    return not any(trial.state is TrialState.COMPLETED for trial in history.trials)
