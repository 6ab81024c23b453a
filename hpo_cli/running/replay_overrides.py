"""Resolves each `NAME=VALUE` of `hpo replay --set`, and applies it to the replayed trial."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpo_cli.core.errors import UsageError
from hpo_cli.core.formatting import format_value
from hpo_cli.core.parameter import Params, is_number
from hpo_cli.core.trial import TrialSuggestion
from hpo_cli.engines.requests import override_params
from hpo_cli.manifest.diagnostics import find_closest_match
from hpo_cli.manifest.loading import load_manifest_data
from hpo_cli.manifest.schema import Manifest
from hpo_cli.worker import template

_REPLAY_KEY_PATTERN = re.compile(r"(?:trial|objective|resources)\..+|training\.(?:max|report)_steps")
"""The manifest keys that affect a replay."""
_OPTION_START_PATTERN = re.compile(r"--|-[a-zA-Z]|\{(?:args|overrides)\}")


@dataclass(frozen=True)
class ReplayOverrides:
    """The differences between a replay and the original trial."""

    manifest: Manifest
    params: Params
    """Values that replace the trial's. They may lie outside the search space."""
    max_steps: int | None = None
    new_constant_names: tuple[str, ...] = ()
    """Constants that the run's trials did not receive."""

    def apply_to(self, suggestions: list[TrialSuggestion]) -> list[TrialSuggestion]:
        """Return `suggestions`, a trial's repeats or PBT intervals, with the overrides applied.

        A PBT schedule is truncated to `max_steps`, or extended with the parameters of its last interval.
        """
        suggestions = [
            suggestion.copy_suggestion(params=self._override_params(suggestion.params)) for suggestion in suggestions
        ]
        if self.max_steps and self.manifest.is_pbt:
            *intervals, last = (interval for interval in suggestions if interval.start_step < self.max_steps)
            return [*intervals, last.copy_suggestion(max_steps=self.max_steps - last.start_step)]
        return [
            suggestion.copy_suggestion(max_steps=self.max_steps or suggestion.max_steps) for suggestion in suggestions
        ]

    def _override_params(self, params: Params) -> Params:
        """Return the overridden `params`. Raise UsageError for an inactive parameter or a violated constraint."""
        params = override_params(self.manifest, params, self.params)
        if inactive_names := self.params.keys() - params.keys():
            name = min(inactive_names)
            parent_names = " and ".join(self.manifest.search_space[name].when)
            raise UsageError(f"--set {name}: is inactive in this trial; set {parent_names} too")
        params = params | self.params
        if violation := next(self.manifest.space.iter_violations(params), None):
            raise UsageError(f"--set: no trial can have these values: {violation.message}")
        return params


def resolve_overrides(manifest: Manifest, base_directory: Path, assignments: Mapping[str, Any]) -> ReplayOverrides:
    """Resolve each name in `assignments`.

    In order of precedence, a name is a parameter, a constant, a manifest key, an option in the command,
    `max_steps`, or a new constant.
    """
    params: Params = {}
    manifest_values: dict[str, Any] = {}
    new_constant_names = []
    for name, value in assignments.items():
        command = manifest_values.get("trial.command", manifest.trial.command)
        if name in manifest.search_space:
            params[name] = _validate_parameter_value(manifest, name, value)
        elif name in manifest.trial.args:
            manifest_values[f"trial.args.{name}"] = value
        elif _REPLAY_KEY_PATTERN.fullmatch(name):
            manifest_values[name] = value
        elif new_command := _replace_option_value(command, name, value):
            manifest_values["trial.command"] = new_command
        elif name == "max_steps" and manifest.training.max_steps:
            manifest_values["training.max_steps"] = value
        else:
            _validate_new_constant(manifest, name)
            manifest_values[f"trial.args.{name}"] = value
            new_constant_names.append(name)
    if manifest_values:
        overrides = [_format_override(key, value) for key, value in manifest_values.items()]
        manifest = load_manifest_data(manifest.to_dict(), base_directory, overrides).manifest
    max_steps = manifest.training.max_steps if "training.max_steps" in manifest_values else None
    return ReplayOverrides(manifest, params, max_steps, tuple(new_constant_names))


def may_have_own_seed(manifest: Manifest) -> bool:
    """Return whether the trial is a command that is not given `{seed}`, so that `--seed` may not reach it."""
    return manifest.trial.kind == "command" and "{seed}" not in manifest.trial.model_dump_json()


def _format_override(key: str, value: Any) -> str:
    if key == "trial.command" and isinstance(value, str):
        value = template.split_command(value)
    return f"{key}={json.dumps(value)}"


def _validate_parameter_value(manifest: Manifest, name: str, value: Any) -> Any:
    """Return `value`, normalized if it is in the domain of parameter `name`. Raise UsageError if it is unusable."""
    if name not in manifest.searched_parameters:
        return value
    parameter = manifest.space[name]
    if parameter.contains_value(value):
        return parameter.normalize_value(value)
    if parameter.kind != "category" and not is_number(value):
        raise UsageError(f"--set {name}: must be a number, not {format_value(value)}")
    if parameter.values and any(name in config.when for config in manifest.search_space.values()):
        raise UsageError(f"--set {name}: other parameters depend on it, so it must be one of its listed values")
    return value


def _replace_option_value(command: Any, name: str, value: Any) -> list[str] | None:
    """Return `command` with `value` in its `--name=old`, `name=old` or `--name old`, or None if it has none."""
    arguments = template.split_command(command or [])
    escaped_value = format_value(value).replace("{", "{{").replace("}", "}}")
    for index, argument in enumerate(arguments):
        option, equals_sign, _ = argument.partition("=")
        if option.lstrip("-").replace("-", "_") != name.replace("-", "_"):
            continue
        if equals_sign:
            arguments[index] = f"{option}={escaped_value}"
            return arguments
        if option.startswith("-"):
            if index + 1 == len(arguments) or _OPTION_START_PATTERN.match(arguments[index + 1]):
                raise UsageError(f"--set {name}: {option} takes no value; change it with --set trial.command=...")
            arguments[index + 1] = escaped_value
            return arguments
    return None


def _validate_new_constant(manifest: Manifest, name: str) -> None:
    """Raise UsageError if `name` is probably a mistake, or if the command would not receive it."""
    if name == "seed" and not may_have_own_seed(manifest):
        raise UsageError("--set seed: use --seed N")
    if name != "seed" and name.partition(".")[0] in Manifest.model_fields and not manifest.trial.config:
        raise UsageError(f"--set {name}: has no part in a replay; to give it to the trial, write trial.args.{name}")
    if closest_name := find_closest_match(name, [*manifest.search_space, *manifest.trial.args]):
        raise UsageError(f"--set {name}: did you mean `{closest_name}`? For a new constant, write trial.args.{name}")
    placeholders: set[str] = set()
    for argument in template.split_command(manifest.trial.command or []):
        placeholders.update(template.find_placeholders(argument))
    catch_all_placeholders = template.ALL_PARAMS_PLACEHOLDERS + template.SERIALIZED_PARAMS_PLACEHOLDERS
    if placeholders & manifest.search_space.keys() and placeholders.isdisjoint(catch_all_placeholders):
        raise UsageError(f"--set {name}: the command would not pass it on; add it with --set trial.command=...")
