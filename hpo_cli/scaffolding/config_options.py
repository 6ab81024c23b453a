"""The keys of the config files that a script has read, as options."""

import os
from collections.abc import Iterable, Iterator, Sequence

import yaml

from hpo_cli.core.diagnostic_log import suppress_and_log
from hpo_cli.scaffolding.invocation import Invocation
from hpo_cli.scaffolding.options import Channel, ScriptOption, parse_scalar
from hpo_cli.tracking.locations import is_within
from hpo_cli.worker.config_file import CONFIG_SUFFIXES, read_config_values

_MAX_FILE_BYTES = 1 << 17
_MAX_FILE_COUNT = 40
_TOOL_FILE_NAMES = ("pyproject.toml", "uv.toml", "setup.cfg", "tox.ini")
_SAVED_MODEL_KEYS = ("architectures", "transformers_version", "tokenizer_class", "peft_type")
"""A file with one of these describes a pretrained model's weights, which a changed value would not fit."""


def iter_config_options(invocation: Invocation, read_paths: Iterable[str]) -> Iterator[ScriptOption]:
    """Yield the values in the config files among `read_paths`. Files that the command names come first."""
    named_paths = {resolve_argument_path(invocation, argument) for argument in invocation.command}
    paths = [
        path
        for path in read_paths
        if path.lower().endswith(CONFIG_SUFFIXES) and os.path.basename(path) not in _TOOL_FILE_NAMES
    ]
    paths.sort(key=lambda path: (os.path.realpath(path) not in named_paths, path.count(os.sep)))
    for path in paths[:_MAX_FILE_COUNT]:
        with suppress_and_log(OSError, ValueError, RecursionError, yaml.YAMLError):
            values = read_config_values(path) if os.path.getsize(path) <= _MAX_FILE_BYTES else {}
            if values.keys().isdisjoint(_SAVED_MODEL_KEYS):
                source = os.path.relpath(path) if is_within(path, os.path.dirname(os.getcwd())) else path
                for key, value in values.items():
                    yield ScriptOption(key, parse_scalar(value), source, Channel.CONFIG)


def iter_override_options(
    argument_options: Sequence[ScriptOption], config_options: Sequence[ScriptOption]
) -> Iterator[ScriptOption]:
    """If one of `argument_options` overrides a config's key by the script's own code, yield the other keys likewise.

    That also reaches the keys which a config inherits from another file.
    """
    option_by_key = {option.name: option for option in reversed(config_options)}
    examples = [
        option
        for option in argument_options
        if option.source == "command" and option.is_given and option.manifest_key in option_by_key
    ]
    if not examples or len({option.source for option in config_options}) < 2:
        return
    example = examples[0]
    prefix = example.name.removesuffix(example.manifest_key)
    passed_keys = {option.manifest_key for option in argument_options}
    for key, option in reversed(option_by_key.items()):
        if key not in passed_keys:
            yield ScriptOption(
                prefix + key, option.default, syntax=example.syntax, insertion_index=example.insertion_index
            )


def resolve_argument_path(invocation: Invocation, argument: str) -> str:
    """Return the real path that `argument` names, alone or as in `--config=PATH`."""
    return os.path.realpath(os.path.join(invocation.cwd, argument.rpartition("=")[2]))
