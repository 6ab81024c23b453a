"""Expands the placeholders in a trial's command line, environment variables and constants."""

import json
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from hpo_cli.core.formatting import format_value
from hpo_cli.worker.hydra_overrides import OVERRIDE_PATTERN, format_hydra_value, has_hydra_arguments, runs_hydra_script
from hpo_cli.worker.job import Job, JobSpec

TERMINAL_COLUMNS = "400"
"""On a pipe, progress bars and tables wrap at 80 columns, which can separate a metric's name from its value."""
ALL_PARAMS_PLACEHOLDERS = ("args", "overrides")
SERIALIZED_PARAMS_PLACEHOLDERS = ("params_file", "config_file", "params_json")
COMMON_PLACEHOLDERS = ("seed", "trial_dir", "trial", "repeat")
PBT_PLACEHOLDERS = ("steps", "start_step", "end_step", "load_dir", "save_dir", "checkpoint_dir")

_TOKEN_PATTERN = re.compile(r"\$\{[^}]*\}|(?P<escaped_brace>\{\{|\}\})|\{(?P<name>[^{}]*?)(?:!(?P<conversion>[rs]))?\}")
"""Matches `${variable}`, which is left unchanged, an escaped brace, or `{name}`, `{name!s}` or `{name!r}`."""
_OPTION_PATTERN = re.compile(r"--?[^\W\d][^\s={}]*")


def split_command(command: str | Sequence[str]) -> list[str]:
    """Split `command` into arguments as a shell would. Raise ValueError on an unclosed quote."""
    if not isinstance(command, str):
        return list(command)
    return shlex.split(re.sub(r"\s\\\s", " ", command))  # Remove line continuations.


def find_placeholders(text: str) -> list[str]:
    return [match["name"] for match in _TOKEN_PATTERN.finditer(text) if match["name"] is not None]


def get_file_paths(trial_directory: str, config_path: str | None) -> dict[str, str]:
    """Return the paths in `trial_directory` of `{params_file}` and, if there is a `config_path`, `{config_file}`."""
    paths = {"params_file": os.path.join(trial_directory, "params.json")}
    if config_path:
        paths["config_file"] = os.path.join(trial_directory, f"config{os.path.splitext(config_path)[1]}")
    return paths


def fill_constants(value: Any, context: Mapping[str, Any]) -> Any:
    """Return a deep copy of `value` with the placeholders in `context`, such as `{seed}`, filled in.

    A string that is exactly one placeholder takes the type of its replacement.
    """
    if isinstance(value, dict):
        return {key: fill_constants(item, context) for key, item in value.items()}
    if isinstance(value, list):
        return [fill_constants(item, context) for item in value]
    if not isinstance(value, str):
        return value
    full_match = _TOKEN_PATTERN.fullmatch(value)
    if full_match and full_match["name"] in context:
        return context[full_match["name"]]
    return _TOKEN_PATTERN.sub(lambda match: str(context.get(match["name"], match[0])), value)


def build_context(job: Job) -> dict[str, Any]:
    """Return the values for `job` of placeholders such as `{seed}`, which are also its `HPO_` variables."""
    context: dict[str, Any] = {"seed": job.seed, "trial_dir": job.directory, "trial": job.number, "repeat": job.repeat}
    if job.spec.resumable:
        context |= {
            "steps": job.steps,
            "start_step": job.start_step,
            "end_step": job.start_step + (job.steps or 0),
            "load_dir": job.load_dir or "",
            "save_dir": job.save_dir,
            "checkpoint_dir": job.save_dir,
        }
    return context


def build_command_line(job: Job) -> list[str]:
    spec = job.spec
    templates = [*spec.target, *(spec.resume_args if job.load_dir else spec.first_args)]
    params, context = _get_substitutions(job)
    is_hydra = has_hydra_arguments(templates)
    if not is_hydra and any(map(OVERRIDE_PATTERN.fullmatch, templates)):
        is_hydra = runs_hydra_script(spec.target, spec.cwd)
    return expand_arguments(templates, params, context, spec.flags, spec.multi_argument_names, is_hydra)


def build_environment(job: Job) -> dict[str, str]:
    """Return `trial.env` filled in for `job`, without the variables that refer to an inactive parameter."""
    if not job.spec.env:
        return {}
    inactive_names = job.spec.searched_names - job.params.keys()
    return {
        name: fill_placeholders(job, text)
        for name, text in job.spec.env.items()
        if inactive_names.isdisjoint(find_placeholders(text))
    }


def fill_placeholders(job: Job, text: str, escape: Callable[[str], str] = str) -> str:
    """Replace each placeholder in `text` that has a value for `job`, passing the value through `escape`."""
    params, context = _get_substitutions(job)
    values = {**context, **params}

    def replace_token(match: re.Match[str]) -> str:
        return escape(_format_placeholder(match, values[match["name"]])) if match["name"] in values else match[0]

    return _TOKEN_PATTERN.sub(replace_token, text)


def is_checkpoint_updated_in_place(spec: JobSpec) -> bool:
    """Return whether the script loads from where it saves, which must then start as a copy of the parent's."""
    has_fixed_paths = bool(spec.checkpoint_paths) and not uses_placeholder(spec, "load_dir")
    return has_fixed_paths or uses_placeholder(spec, "checkpoint_dir")


def uses_placeholder(spec: JobSpec, *names: str) -> bool:
    """Return whether the command, the environment or the constants of `spec` hold one of the placeholders `names`."""
    texts = (*spec.target, *spec.first_args, *spec.resume_args, *spec.env.values(), json.dumps(spec.args))
    return any(f"{{{name}}}" in text for text in texts for name in names)


def _get_substitutions(job: Job) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the parameters and constants of `job`, and the values of the built-in placeholders.

    A searched parameter shadows a built-in placeholder of the same name, even while it is inactive.
    """
    spec = job.spec
    context = build_context(job)
    params = {**job.params, **fill_constants(spec.args, context)}
    built_in_values = {**context, **get_file_paths(job.directory, spec.config_path), "params_json": params}
    return params, {name: value for name, value in built_in_values.items() if name not in spec.searched_names}


def expand_arguments(
    templates: Sequence[str],
    params: Mapping[str, Any],
    context: Mapping[str, Any],
    flags: Mapping[str, Sequence[str]],
    multi_argument_names: Collection[str] = (),
    is_hydra: bool = False,
) -> list[str]:
    """Expand `templates` to an argument list.

    A placeholder without a value names an inactive parameter, and its argument is omitted.

    Args:
        params: The active parameters and the constants.
        context: The values of the built-in placeholders.
        flags: The flags for false and for true, by boolean parameter. An empty flag is omitted.
        multi_argument_names: The parameters whose list items become separate arguments.
        is_hydra: Whether an argument of the form `key=value` is a Hydra override, whose value may need quotes.
    """
    selected_flags = {
        name: flags[name][value] for name, value in params.items() if name in flags and isinstance(value, bool)
    }
    replacements = {**context, **params, **selected_flags}
    list_arguments = {
        name: [_format_argument(item) for item in params[name]]
        for name in multi_argument_names
        if isinstance(params.get(name), list)
    }

    arguments: list[str] = []
    for index, template in enumerate(templates):
        inactive_names = {name for name in find_placeholders(template) if name not in replacements}
        template = remove_inactive_items(template, inactive_names)
        names = find_placeholders(template)
        first_name = names[0] if names else None
        prefix = template.removesuffix(f"{{{first_name}}}")
        sole_name = None if prefix else first_name  # Set if the template is exactly one placeholder.
        if sole_name in ALL_PARAMS_PLACEHOLDERS and sole_name not in params:
            arguments += _expand_all_params(params, selected_flags, list_arguments, is_hydra=sole_name == "overrides")
        elif first_name in list_arguments and (not prefix or prefix.endswith("=")):
            if option := prefix.removesuffix("="):
                arguments.append(option)
            arguments += list_arguments[first_name]
        elif any(name not in replacements for name in names):
            if sole_name and sole_name not in flags and index and _OPTION_PATTERN.fullmatch(templates[index - 1]):
                arguments.pop()  # In `--momentum {momentum}`, the option is omitted along with its value.
        elif sole_name and isinstance(params.get(sole_name), float):
            arguments.append(_format_argument(params[sole_name]))
        elif is_hydra and (override := OVERRIDE_PATTERN.fullmatch(template)):
            arguments.append(override["key"] + _fill_hydra_value(override["value"], replacements))
        elif sole_name not in selected_flags or selected_flags[sole_name]:
            arguments.append(_fill_template(template, replacements))
    return arguments


def _format_placeholder(match: re.Match[str], value: Any, format_default: Callable[[Any], str] = format_value) -> str:
    """Format `value` with Python's `str` or `repr` if the placeholder `match` says so, or else `format_default`."""
    if match["conversion"]:
        return str(value) if match["conversion"] == "s" else repr(value)
    return format_default(value)


def _fill_template(
    template: str, values: Mapping[str, Any], format_default: Callable[[Any], str] = format_value
) -> str:
    """Unescape the braces in `template`, and replace each placeholder by its item in `values`."""

    def replace_token(match: re.Match[str]) -> str:
        if match["escaped_brace"]:
            return match[0][0]
        return match[0] if match["name"] is None else _format_placeholder(match, values[match["name"]], format_default)

    return _TOKEN_PATTERN.sub(replace_token, template)


def _fill_hydra_value(template: str, values: Mapping[str, Any]) -> str:
    """Fill in `template`, the value of a Hydra override, so that Hydra reads each of `values` unchanged."""
    if template.startswith(("'", '"')):
        return _fill_template(template, values)
    if template.startswith(("[", "{{")) or _TOKEN_PATTERN.fullmatch(template):
        return _fill_template(template, values, format_hydra_value)
    # Hydra has no quotes for part of a value, such as the directory in `{trial_dir}/model.pt`.
    text = _fill_template(template, values)
    has_string = any(isinstance(values[name], str) for name in find_placeholders(template))
    return format_hydra_value(text) if has_string else text


def _expand_all_params(
    params: Mapping[str, Any], selected_flags: dict[str, str], list_arguments: dict[str, list[str]], is_hydra: bool
) -> list[str]:
    """Expand `{args}` to `--name=value` for each of `params`, or `{overrides}` to `name=value` if `is_hydra`.

    `{args}` omits a null value, since a command line has no spelling for it and an option's default is usually None.
    """
    arguments = []
    for name, value in params.items():
        if name in selected_flags:
            if selected_flags[name]:
                arguments.append(selected_flags[name])
        elif is_hydra:
            arguments.append(f"{name}={format_hydra_value(value)}")
        elif name in list_arguments:
            arguments += [f"--{name}", *list_arguments[name]]
        elif value is not None:
            arguments.append(f"--{name}={format_value(value)}")
    return arguments


def _format_argument(value: Any) -> str:
    """Format `value` as a separate argument. argparse parses -1e-05 as an option, so it becomes -0.00001."""
    if isinstance(value, float) and value < 0 and "e" in repr(value):
        return format(Decimal(repr(value)), "f")
    return format_value(value)


def remove_inactive_items(template: str, inactive_names: Iterable[str]) -> str:
    """Remove `inactive_names` from a list in `template`, such as `--hidden=[{a},{b}]`, unless that would empty it."""
    for name in inactive_names:
        item = re.escape(f"{{{name}}}")
        template = re.sub(rf",\s*{item}(?=\s*[,\])]|\Z)|(?:(?<=[=\[(])|\A){item}\s*,\s*", "", template)
    return template
