"""Rules for a command trial: its command line, placeholders, config file and metric source."""

import importlib.util
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import yaml

from hpo_cli.core.formatting import format_install_hint
from hpo_cli.manifest.diagnostics import Diagnostic, KeyPath, find_closest_match, suggest_choice
from hpo_cli.manifest.schema import Manifest, TrialConfig
from hpo_cli.manifest.value_types import format_for_error
from hpo_cli.worker import template
from hpo_cli.worker.config_file import list_config_keys
from hpo_cli.worker.metrics import metric_files
from hpo_cli.worker.metrics.patterns import compile_pattern

_COMMAND_PATH: KeyPath = ("trial", "command")
_PLACEHOLDER_SOURCE_PATHS: tuple[KeyPath, ...] = ((), ("search_space",), ("trial",))
_SHELL_OPERATORS = {"|", "||", "&&", ";", ">", ">>", "<", "2>&1", "&", "#"}
_MAX_CHECKED_PLACEHOLDERS = 2000


def check_command(manifest: Manifest, base_directory: Path) -> Iterator[Diagnostic]:
    """Check a manifest that sets `trial.command`, resolving its paths against `base_directory`."""
    trial = manifest.trial
    yield from _check_patterns(trial)
    if trial.config and not os.path.isfile(base_directory / trial.config):
        message = f"there is no file {base_directory / trial.config}; paths are relative to the manifest"
        yield Diagnostic(("trial", "config"), message)
    try:
        arguments = template.split_command(trial.command or "")
        first_arguments = template.split_command(trial.first_args or "")
        resume_arguments = template.split_command(trial.resume_args or "")
    except ValueError as error:
        yield Diagnostic(_COMMAND_PATH, f"cannot be split into arguments ({str(error).lower()}); write it as a list")
        return
    if not arguments or any("\0" in argument for argument in arguments):
        yield Diagnostic(_COMMAND_PATH, "must name a program, such as `python train.py {args}`")
        return
    yield from _check_shell_syntax(trial, arguments)
    yield from _check_metric_source(trial)
    yield from _check_placeholders(manifest, [*arguments, *first_arguments, *resume_arguments], base_directory)


def _check_patterns(trial: TrialConfig) -> Iterator[Diagnostic]:
    for name, pattern in trial.patterns.items():
        path = ("trial", "patterns", name)
        try:
            if compile_pattern(pattern).groups != 1:
                yield Diagnostic(path, r"needs one group around the number, as in 'loss (\S+)'")
        except ValueError as error:
            yield Diagnostic(path, f"is not a regular expression: {error}")


def _check_shell_syntax(trial: TrialConfig, arguments: list[str]) -> Iterator[Diagnostic]:
    """Reject shell operators and a leading variable assignment in `arguments`, since no shell interprets them."""
    operators = [argument for argument in arguments if argument in _SHELL_OPERATORS]
    if operators and isinstance(trial.command, str):
        message = f"runs without a shell, so `{operators[0]}` would not work; put the line in a script"
        yield Diagnostic(_COMMAND_PATH, message)
    if assignment := re.match(r"(\w+)=", arguments[0]):
        yield Diagnostic(_COMMAND_PATH, f"runs without a shell; put {assignment[1]} under trial.env")


def _check_metric_source(trial: TrialConfig) -> Iterator[Diagnostic]:
    if not trial.metrics_from:
        return
    path = ("trial", "metrics_from")
    file_format = metric_files.detect_format(trial.metrics_from)
    if file_format is None:
        yield Diagnostic(path, "must name .csv or .jsonl files or TensorBoard's events.out.tfevents.*, or be `wandb`")
    else:
        library = metric_files.REQUIRED_LIBRARIES.get(file_format)
        if library and not importlib.util.find_spec(library):
            yield Diagnostic(path, f"needs {library} where hpo is installed; {format_install_hint(library)}")
    if trial.patterns:
        yield Diagnostic(path, "cannot go with trial.patterns, which reads printed text; remove one")


def _check_placeholders(manifest: Manifest, arguments: list[str], base_directory: Path) -> Iterator[Diagnostic]:
    """Check the placeholders in `arguments`, `trial.env` and `trial.metrics_from`."""
    trial = manifest.trial
    text_by_placeholder: dict[str, str] = {}
    for text in [*arguments, *trial.env.values(), trial.metrics_from or ""]:
        # The braces of JSON in an environment variable are not placeholders.
        if text in arguments or not text.startswith(('{"', "{'")):
            text_by_placeholder |= dict.fromkeys(template.find_placeholders(text), text)
    placeholders = set(text_by_placeholder)

    yield from _check_placeholder_names(manifest, text_by_placeholder)
    if "config_file" in placeholders and not trial.config:
        message = "{config_file} is a copy of trial.config; add that key"
        yield Diagnostic(_COMMAND_PATH, message, depends_on=_PLACEHOLDER_SOURCE_PATHS)
    elif (
        trial.config
        and not trial.globals
        and placeholders.isdisjoint([*template.ALL_PARAMS_PLACEHOLDERS, "params_file"])
    ):
        yield from _check_config_file(manifest, base_directory / trial.config, placeholders)
    yield from _check_conditional_arguments(manifest, arguments)
    yield from _check_all_parameters_passed(manifest, placeholders)


def _check_placeholder_names(manifest: Manifest, text_by_placeholder: dict[str, str]) -> Iterator[Diagnostic]:
    """Check that each placeholder is defined. `text_by_placeholder` gives an argument that contains it."""
    known_names = [
        *manifest.search_space,
        *manifest.trial.args,
        *template.ALL_PARAMS_PLACEHOLDERS,
        *template.SERIALIZED_PARAMS_PLACEHOLDERS,
        *template.COMMON_PLACEHOLDERS,
    ]
    if manifest.is_pbt:
        known_names += template.PBT_PLACEHOLDERS
    for name, text in list(text_by_placeholder.items())[:_MAX_CHECKED_PLACEHOLDERS]:
        placeholder = "{" + name + "}"
        if name in template.PBT_PLACEHOLDERS and name not in known_names:
            message = f"{placeholder} is only filled in under PBT; remove it"
            yield Diagnostic(_COMMAND_PATH, message, depends_on=(("engine",),))
        elif name not in known_names:
            hint = suggest_choice(name, known_names)
            message = f"{format_for_error(placeholder)} names nothing (a plain brace is `{{{{`); {hint}"
            yield Diagnostic(_COMMAND_PATH, message, depends_on=_PLACEHOLDER_SOURCE_PATHS)
        elif name in template.ALL_PARAMS_PLACEHOLDERS and text != placeholder:
            yield Diagnostic(_COMMAND_PATH, f"{placeholder} becomes several arguments, so it must stand alone")


def _check_config_file(manifest: Manifest, config_path: Path, placeholders: Collection[str]) -> Iterator[Diagnostic]:
    """Reject parameters and constants that the file at `config_path` lacks, since the script is unlikely to read them.

    Names that are in `placeholders`, or that only affect other parameters, are exempt.
    """
    try:
        file_keys = list_config_keys(config_path)
    except OSError:
        return
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        yield Diagnostic(("trial", "config"), f"cannot be read: {' '.join(str(error).split())[:200]}")
        return
    parent_names = {parent for config in manifest.search_space.values() for parent in config.when}
    path_by_name: dict[str, KeyPath] = {name: ("search_space", name) for name in manifest.search_space}
    path_by_name |= {name: ("trial", "args", name) for name in manifest.trial.args}
    for name in path_by_name.keys() - {*file_keys, *placeholders, *parent_names, *_find_expression_inputs(manifest)}:
        hint = _suggest_config_key(name, file_keys, path_by_name)
        if not hint.endswith("?"):
            hint += "."
        message = (
            f"{config_path.name} has no such key; {hint} "
            f"If the script does read it, add it to {config_path.name} with any value"
        )
        yield Diagnostic(path_by_name[name], message)


def _suggest_config_key(name: str, file_keys: Collection[str], assigned_names: Collection[str]) -> str:
    """Suggest one of `file_keys` for the dotted `name`: its acronym, a close match, or its unassigned siblings."""
    section, _, leaf = name.rpartition(".")
    acronym = "".join(part[:1] for part in leaf.split("_"))  # `lr` for `learning_rate`.
    acronym_key = f"{section}.{acronym}" if section else acronym
    siblings = [key for key in file_keys if key.rpartition(".")[0] == section and key not in assigned_names]
    choices = siblings if siblings and not find_closest_match(name, file_keys) else file_keys
    return suggest_choice(acronym_key if acronym_key in file_keys else name, choices)


def _check_conditional_arguments(manifest: Manifest, arguments: list[str]) -> Iterator[Diagnostic]:
    """Reject an argument that would be dropped for one inactive parameter while it holds an active one."""
    configs = manifest.search_space
    for argument in arguments:
        for name in template.find_placeholders(argument):
            if name not in configs or not configs[name].when:
                continue
            remaining_names = template.find_placeholders(template.remove_inactive_items(argument, [name]))
            dropped_names = [
                other for other in remaining_names if other in configs and configs[other].when != configs[name].when
            ]
            if name in remaining_names and dropped_names:
                message = (
                    f"{format_for_error(argument)} is left out when {name} is inactive, "
                    f"and {dropped_names[0]} with it; give each its own argument"
                )
                yield Diagnostic(_COMMAND_PATH, message)


def _check_all_parameters_passed(manifest: Manifest, placeholders: set[str]) -> Iterator[Diagnostic]:
    """If `placeholders` pass parameters individually, check that they omit none."""
    trial = manifest.trial
    passes_all = not placeholders.isdisjoint(template.ALL_PARAMS_PLACEHOLDERS + template.SERIALIZED_PARAMS_PLACEHOLDERS)
    passes_all |= bool(trial.config) or trial.globals
    if passes_all or metric_files.is_wandb(trial.metrics_from) or placeholders.isdisjoint(manifest.search_space):
        return
    passed_names = placeholders | _find_expression_inputs(manifest)
    if missing_names := [name for name in manifest.search_space if name not in passed_names]:
        message = f"never passes {', '.join(missing_names)} to the program; add {{{missing_names[0]}}}, or use {{args}}"
        yield Diagnostic(_COMMAND_PATH, message)
    if missing_constants := [name for name in trial.args if name not in passed_names]:
        message = f"passes {', '.join(missing_constants)} only through HPO_PARAMS_FILE"
        yield Diagnostic(_COMMAND_PATH, message, is_warning=True)


def find_required_globals(manifest: Manifest) -> frozenset[str]:
    """Return the parameters and constants of `manifest` that reach its script only through `trial.globals`."""
    trial = manifest.trial
    if not trial.globals or trial.config:
        return frozenset()
    texts = [*template.split_command(trial.command or ""), *trial.env.values()]
    placeholders = {name for text in texts for name in template.find_placeholders(text)}
    if not placeholders.isdisjoint(template.ALL_PARAMS_PLACEHOLDERS + template.SERIALIZED_PARAMS_PLACEHOLDERS):
        return frozenset()
    parent_names = {parent for config in manifest.search_space.values() for parent in config.when}
    names = frozenset([*manifest.search_space, *trial.args])
    return names - placeholders - parent_names - _find_expression_inputs(manifest)


def _find_expression_inputs(manifest: Manifest) -> set[str]:
    """Return the names that derived parameters use, and the parents that activate those."""
    expressions = " ".join(config.expr or "" for config in manifest.search_space.values())
    names = {backticked or bare for backticked, bare in re.findall(r"`([^`]+)`|(\w+)", expressions)}
    parent_names: set[str] = set()
    for name in names & manifest.search_space.keys():
        parent_names.update(manifest.search_space[name].when)
    return names | parent_names
