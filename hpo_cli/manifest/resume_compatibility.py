"""Decides which manifest changes are allowed when a run is resumed."""

import json
from collections.abc import Iterator
from typing import Any

from hpo_cli.core.parameter import Parameter
from hpo_cli.core.secret_detection import remove_secrets
from hpo_cli.manifest.diagnostics import Diagnostic, KeyPath, has_prefix
from hpo_cli.manifest.schema import BUDGET_KEYS, Manifest
from hpo_cli.manifest.value_types import format_for_error

type Difference = tuple[KeyPath, Any, Any]
"""A key's path, its old value and its new value."""

# Keys that do not affect the results of finished trials.
_ALWAYS_CHANGEABLE_PATHS: tuple[KeyPath, ...] = (
    ("resources",),
    ("confirm",),
    ("objective", "target"),
    *(("training", key) for key in BUDGET_KEYS),
    ("warm_start",),
    *(("trial", key) for key in ("timeout", "retries", "fresh_process", "resumable")),
)
# Keys that define how a trial is launched and how its metrics are read.
_TRIAL_DEFINITION_PATHS: tuple[KeyPath, ...] = (
    ("training", "cost_metric"),
    *(("objective", key) for key in ("metric", "expr", "aggregate", "window", "step_metric")),
    *(("trial", key) for key in ("patterns", "command", "args", "env", "metrics_from", "first_args", "resume_args")),
    *(("trial", key) for key in ("checkpoint_paths", "outputs")),
)
_REVERT_HINT = "put it back, or start a new run"


def has_trial_definition_changed(old: Manifest, new: Manifest) -> bool:
    """Return whether `new` launches trials or reads their metrics differently, which invalidates `old`'s results."""
    return any(path[:2] in _TRIAL_DEFINITION_PATHS for path, _, _ in _iter_non_secret_differences(old, new))


def find_forbidden_changes(old: Manifest, new: Manifest, may_start_over: bool = False) -> Iterator[Diagnostic]:
    """Yield an error for each change from `old` to `new` that would alter the meaning of finished trials.

    With `may_start_over`, the run has no results to preserve, so the trial definition may change too.
    """
    changeable_paths = list(_ALWAYS_CHANGEABLE_PATHS)
    if old.is_pbt:
        changeable_paths.append(("training", "max_steps"))
    if may_start_over:
        changeable_paths += _TRIAL_DEFINITION_PATHS
    for name in old.searched_parameters.keys() & new.searched_parameters.keys():
        changeable_paths += _iter_changeable_parameter_paths(old, new, name)
        if not _contains_domain(new.space[name], old.space[name]):
            message = f"a range may only widen, keeping all its old values; {_REVERT_HINT}"
            yield Diagnostic(("search_space", name), message)
    for path, old_value, new_value in _iter_non_secret_differences(old, new):
        if not any(has_prefix(path, prefix) for prefix in changeable_paths):
            yield Diagnostic(path, f"cannot {_describe_change(old_value, new_value)} within a run; {_REVERT_HINT}")
    for name in old.defaults.keys() ^ new.defaults.keys():
        message = f"cannot be added or removed within a run; {_REVERT_HINT}"
        yield Diagnostic(("search_space", name, "default"), message)


def iter_differences(old: Any, new: Any, path: KeyPath = (), absent: Any = ...) -> Iterator[Difference]:
    """Recursively compare the nested dicts `old` and `new`. `absent` is the value reported for a missing key."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            if key in old and key in new:
                yield from iter_differences(old[key], new[key], (*path, key), absent)
            else:
                yield (*path, key), old.get(key, absent), new.get(key, absent)
    elif old != new:
        yield path, old, new
    elif path[:2] == ("trial", "args") and json.dumps(old) != json.dumps(new):
        # 1, 1.0 and True compare equal, but a trial can distinguish them.
        yield path, old, new


def _iter_changeable_parameter_paths(old: Manifest, new: Manifest, name: str) -> Iterator[KeyPath]:
    """Yield the keys of parameter `name` that may differ, provided that its domain only widens."""
    if old.search_space[name].fidelity:  # Its bounds determine each trial's size, and which trials can win.
        return
    for key in ("min", "max", "values", "type"):
        yield "search_space", name, key
    # A condition may gain values that were added to its parent's domain.
    for parent, values in new.space[name].when.items():
        if parent in old.space.axis_by_name:
            existing_values = list(filter(old.space[parent].contains_value, values))
            if existing_values == old.space[name].when.get(parent):
                yield "search_space", name, "when", parent


def _contains_domain(new: Parameter, old: Parameter) -> bool:
    """Return whether every value of `old` is also a value of `new`."""
    if old.values:
        return bool(new.values) and all(map(new.contains_value, old.values))
    return new.kind == old.kind and new.contains_value(old.low) and new.high >= old.high


def _describe_change(old_value: object, new_value: object) -> str:
    if old_value is ... or (old_value is None and isinstance(new_value, dict)):
        return "be added"
    if new_value is ... or (new_value is None and isinstance(old_value, dict)):
        return "be removed"
    return f"change from {format_for_error(old_value)} to {format_for_error(new_value)}"


def _iter_non_secret_differences(old: Manifest, new: Manifest) -> Iterator[Difference]:
    """Yield the differences that remain without credentials, since a rotated token changes no result.

    Other values of `trial.env` are compared even if they are masked, because they may affect the training.
    """
    for path, old_value, new_value in iter_differences(_to_comparable_dict(old), _to_comparable_dict(new)):
        if remove_secrets(f"{path[-1]}={old_value!r}") != remove_secrets(f"{path[-1]}={new_value!r}"):
            yield path, old_value, new_value


def _to_comparable_dict(manifest: Manifest) -> dict[str, Any]:
    """Dump `manifest` without its outcome constraints, which filter results but do not change them.

    Multiple objectives are transposed to one list for each key, so that paths have the form `("objective", key)`.
    """
    data = manifest.model_dump(warnings=False)
    data["constraints"] = [constraint.text for constraint in manifest.space.constraints]
    objectives = [section.model_dump() for section in manifest.objective_sections.values()]
    if len(objectives) > 1:
        data["objective"] = {key: [objective[key] for objective in objectives] for key in objectives[0]}
    else:
        data["objective"] = objectives[0]
    return data
