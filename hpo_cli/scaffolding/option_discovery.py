"""Builds a script's options from what a probe observed: the runtime's records, the command line and the files read."""

import ast
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hpo_cli.core.diagnostic_log import suppress_and_log
from hpo_cli.core.parameter import is_number
from hpo_cli.runtime.constants import evaluate_literal, find_definitions, is_literal
from hpo_cli.scaffolding.config_options import iter_config_options, iter_override_options
from hpo_cli.scaffolding.default_ranges import is_learning_rate
from hpo_cli.scaffolding.invocation import Invocation
from hpo_cli.scaffolding.options import Channel, ScriptOption, Syntax, are_values_equal, parse_scalar

type TraceRecord = tuple[str, str, str]
type Fields = dict[str, Any]

_CHANNEL_BY_SOURCE = {"constants": Channel.GLOBALS, "literals": Channel.GLOBALS, "environment": Channel.ENVIRONMENT}
_OVERRIDE_SOURCES = ("omegaconf", "yacs")
"""These libraries hold a configuration, which the script may or may not update from its command line."""
_KEY_PATTERN = re.compile(r"(?:--?|\+{0,2})[A-Za-z_][\w.-]*")
_SHELL_DEFAULT_PATTERN = re.compile(r"""\$\{([A-Za-z_]\w*):?[-=]["']?([^}"'$]*)["']?\}""")
_MAX_SOURCE_BYTES = 1 << 20


def parse_records(trace: Sequence[TraceRecord], kind: str) -> list[tuple[str, Fields]]:
    """Return the subject and the fields of each record of `kind` in `trace`."""
    return [(subject, json.loads(payload)) for record_kind, subject, payload in trace if record_kind == kind]


def read_option_values(trace: Sequence[TraceRecord]) -> dict[tuple[str, str], Any]:
    """Return the last value that the script received for each option in `trace`, by source and name."""
    return {
        (source, fields["name"]): parse_scalar(fields["value"])
        for source, record in parse_records(trace, "options")
        for fields in record["options"]
        if not record.get("is_unparsed")
    }


def discover_options(
    invocation: Invocation, trace: Sequence[TraceRecord], read_paths: Collection[str], written_paths: Collection[str]
) -> list[ScriptOption]:
    """Return the options of the script that `invocation` ran. Those that take precedence in a script come first."""
    command = invocation.command
    records = parse_records(trace, "options")
    main_records = [(source, record) for source, record in records if not record.get("is_fallback")]
    fallback_records = [(source, record) for source, record in records if record.get("is_fallback")]
    recorded_options = list(_iter_recorded_options(main_records, command))
    if _is_configured_by_globals(read_paths) and not any(_is_argument(option) for option in recorded_options):
        recorded_options = [_to_command_option(option, invocation) for option in recorded_options]
    argument_options = [option for option in recorded_options if _is_argument(option)]
    if invocation.forwards_arguments:
        argument_options += _iter_unparsed_options(command, argument_options)
    else:
        argument_options = [option for option in argument_options if option.is_given]

    variables = dict(_SHELL_DEFAULT_PATTERN.findall(invocation.read_wrapper() or ""))
    variables = {name: os.environ.get(name) or text for name, text in variables.items()} | {**invocation.environment}
    variable_options = {option.name: option for option in recorded_options if option.channel is Channel.ENVIRONMENT}
    for name, text in variables.items():
        variable_options.setdefault(name, ScriptOption(name, parse_scalar(text), "shell", Channel.ENVIRONMENT))

    config_options = list(iter_config_options(invocation, sorted(set(read_paths) - set(written_paths))))
    constants = [option for option in recorded_options if option.channel is Channel.GLOBALS]
    options = [
        *argument_options,
        *iter_override_options(argument_options, config_options),
        *variable_options.values(),
        *config_options,
        *sorted(constants, key=lambda option: option.source == "literals"),
    ]
    # The values in the modules that a script imports count only if it has no learning rate of its own.
    if not any(map(is_learning_rate, options)):
        options += _iter_recorded_options(fallback_records, command)
    return options


def _is_argument(option: ScriptOption) -> bool:
    return option.channel is Channel.ARGUMENT


def _iter_recorded_options(records: list[tuple[str, Fields]], command: Sequence[str]) -> Iterator[ScriptOption]:
    """Yield each option of `records` once, with its last value and its location in `command`."""
    override_flags = [record["override_flag"] for _, record in records if "override_flag" in record]
    override_flag = max(override_flags, default="")
    latest: dict[tuple[str, str], tuple[Fields, Fields]] = {}
    for source, record in records:
        if override_flags or source not in _OVERRIDE_SOURCES:
            latest |= {(source, fields["name"]): (fields, record) for fields in record["options"]}

    for (source, name), (fields, record) in latest.items():
        option = ScriptOption(
            name,
            parse_scalar(fields["value"]),
            source,
            _CHANNEL_BY_SOURCE.get(source, Channel.ARGUMENT),
            choices=tuple(fields.get("choices") or ()),
            true_flag=fields.get("on"),
            false_flag=fields.get("off"),
            takes_multiple_values=fields.get("many", False),
        )
        if not _is_argument(option):
            yield option
            continue
        if source in _OVERRIDE_SOURCES and override_flag and override_flag not in command:
            option = replace(option, preceding_flag=override_flag)
        yield _locate_option(option, fields, record, command)


def _locate_option(option: ScriptOption, fields: Fields, record: Fields, command: Sequence[str]) -> ScriptOption:
    """Return `option` with its syntax and its position in `command`, from its `fields` in `record`."""
    # Earlier arguments belong to the interpreter or a launcher, as the `-m` of `python -m` does.
    start_index = len(command)
    for argument in reversed(record["arguments"]):
        if start_index <= 1 or command[start_index - 1] != argument:
            break
        start_index -= 1
    if "leading_count" in record:
        option = replace(option, insertion_index=max(start_index, len(command) - record["leading_count"]))
    if option.source == "yacs" or re.match(r"-[^-]", option.name):
        option = replace(option, syntax=Syntax.SEPARATE)

    spellings = [option.name, option.true_flag, option.false_flag, *fields.get("aliases", ())]
    indices = [] if fields.get("positional") else _find_given_indices(option, spellings, command, start_index)
    if indices and record.get("is_unparsed"):
        text = command[indices[-1]]
        is_enabled = text.replace("_", "-") == option.true_flag
        option = replace(option, default=is_enabled if option.true_flag else parse_scalar(text.rpartition("=")[2]))
    if indices and command[indices[0]].startswith("+"):  # Hydra adds a key that its config lacks only with a plus.
        option = replace(option, name=command[indices[0]].partition("=")[0])
    if "offset" in fields:  # It counts from the end, since the script's arguments follow its launcher's.
        index: int | None = len(command) - fields["offset"] if len(command) - fields["offset"] >= start_index else None
    else:
        is_positional = bool(fields.get("positional") or fields.get("passed"))
        index = None if indices else _find_positional_index(option, command, is_positional)
    if index:
        return replace(option, syntax=Syntax.POSITIONAL, given_indices=(index,), insertion_index=index)
    if fields.get("positional"):
        return replace(option, syntax=Syntax.POSITIONAL)
    return replace(option, given_indices=tuple(indices))


def _find_given_indices(
    option: ScriptOption, spellings: Sequence[str | None], command: Sequence[str], start_index: int
) -> list[int]:
    """Return the indices of the arguments that set `option` by one of `spellings`, from `start_index` on."""
    names = {_normalize_spelling(spelling) for spelling in spellings if spelling}
    indices = []
    for index in range(start_index, len(command)):
        key, separator, _ = command[index].partition("=")
        if _normalize_spelling(key) in names:
            is_last = index + 1 == len(command) or command[index + 1].startswith("--")
            is_key = key.startswith("-") or option.syntax is Syntax.SEPARATE
            if separator or option.true_flag or (is_last and is_key):
                indices.append(index)
            elif is_key:
                indices += [index, index + 1]
        elif key[:2] in names and re.fullmatch(r"-[A-Za-z][\d.][\d.e-]*", key):  # As in `-b16`.
            indices.append(index)
    return indices


def _normalize_spelling(spelling: str) -> str:
    return spelling.lstrip("+").replace("_", "-").replace(".init-args.", ".")


def _find_positional_index(option: ScriptOption, command: Sequence[str], is_positional: bool) -> int | None:
    """Return the index of the one argument that is the value of `option` and follows no option's name.

    That is also how a wrapper takes a learning rate that it passes on as `--lr $1`.
    """
    if not (is_positional or isinstance(option.default, float)) or option.default is None:
        return None
    indices = [
        index
        for index in range(1, len(command))
        if are_values_equal(parse_scalar(command[index]), option.default)
        and (is_positional or _is_bare_argument(command, index))
    ]
    return indices[0] if len(indices) == 1 else None


def _is_bare_argument(command: Sequence[str], index: int) -> bool:
    """Return whether only values and the script's path come before the argument at `index`."""
    is_key = [_KEY_PATTERN.fullmatch(argument) and not os.path.exists(argument) for argument in command[1:index]]
    return not any(is_key) and isinstance(parse_scalar(command[index]), float)


def _iter_unparsed_options(command: Sequence[str], known_options: list[ScriptOption]) -> Iterator[ScriptOption]:
    """Yield the `--key value`, `key=value` and `KEY VALUE` arguments of `command` that no known parser has read."""
    used_indices = {index for option in known_options for index in option.given_indices}
    for index, argument in enumerate(command):
        key, separator, text = argument.partition("=")
        if not index or index in used_indices or not _KEY_PATTERN.fullmatch(key):
            continue
        if separator:
            yield ScriptOption(key, parse_scalar(text), given_indices=(index,), insertion_index=index)
        elif index + 1 < len(command) and index + 1 not in used_indices and not command[index + 1].startswith("-"):
            value = parse_scalar(command[index + 1])
            is_name = key.startswith("--") or key.isupper() or (is_number(value) and not os.path.exists(key))
            if is_name and "=" not in command[index + 1]:
                used_indices.add(index + 1)
                indices = (index, index + 1)
                yield ScriptOption(key, value, syntax=Syntax.SEPARATE, given_indices=indices, insertion_index=index)


def _is_configured_by_globals(read_paths: Collection[str]) -> bool:
    """Return whether one of the Python files in `read_paths` assigns to `globals()` from `sys.argv`."""
    for path in read_paths:
        with suppress_and_log(OSError):
            if path.endswith(".py") and os.path.getsize(path) < _MAX_SOURCE_BYTES:
                source = Path(path).read_bytes()
                if b"sys.argv" in source and re.search(rb"globals\(\)(?:\[\w+\] *=|\.update)", source):
                    return True
    return False


def _to_command_option(option: ScriptOption, invocation: Invocation) -> ScriptOption:
    """Return the top-level constant `option` as `--name=value`, with the value that the command's files or it set."""
    if option.source != "constants" or "." in option.name:
        return option
    command = invocation.command
    option = ScriptOption(f"--{option.name}", option.default)
    for argument in command:
        if argument.endswith(".py"):
            values = _read_constants(Path(invocation.cwd, argument))
            option = replace(option, default=values.get(option.manifest_key, option.default))
    if indices := _find_given_indices(option, [option.name], command, 1):
        value = parse_scalar(command[indices[-1]].rpartition("=")[2])
        option = replace(option, default=value, given_indices=tuple(indices))
    return option


def _read_constants(path: Path) -> Mapping[str, Any]:
    with suppress_and_log(OSError, SyntaxError, ValueError):
        definitions_by_name = find_definitions(ast.parse(path.read_bytes()))
        nodes = {name: definitions[0].node for name, definitions in definitions_by_name.items()}
        return {name: evaluate_literal(node) for name, node in nodes.items() if is_literal(node)}
    return {}
