"""Formats values as compact YAML for a generated manifest, quoting only where it is required."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

from hpo_cli.core.formatting import format_yaml_value

# Strings that YAML 1.1 and 1.2 both read back unchanged without quotes.
_PLAIN_SCALAR_PATTERN = re.compile(
    r"(?!(?i:true|false|null|yes|no|on|off)\Z)(?:--?)?[A-Za-z_][\w./-]*(?: [A-Za-z_]\w*)?\Z"
)
_PLAIN_COMMAND_PATTERN = re.compile(r"[\w./][^#'\"\n]*[^:]")
# The characters that `shlex.quote` leaves unquoted, and the braces of placeholders.
_UNQUOTED_ARGUMENT_PATTERN = re.compile(r"[\w@%+=:,./{}-]+\Z")


def format_flow_value(value: Any) -> str:
    """Format `value` on one line, in YAML's flow style."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_format_key(key)}: {format_flow_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(format_flow_value, value)) + "]"
    if isinstance(value, str) and _PLAIN_SCALAR_PATTERN.match(value):
        return value
    return format_yaml_value(value)


def _format_key(key: Any) -> str:
    # The keys of a `flag` are read as strings, so they need no quotes.
    return key if key in ("true", "false") else format_flow_value(str(key))


def format_command_scalar(arguments: Sequence[str]) -> str:
    """Join `arguments` with shell quoting, and format the line as the YAML value of `trial.command`."""
    line = " ".join(
        argument if _UNQUOTED_ARGUMENT_PATTERN.match(argument) else shlex.quote(argument) for argument in arguments
    )
    if _PLAIN_COMMAND_PATTERN.fullmatch(line) and ": " not in line:
        return line
    return format_yaml_value(line)


def escape_braces(argument: str) -> str:
    """Double the braces in `argument`, so that none forms a placeholder. `${...}` is never one, and is kept."""
    return re.sub(r"\$\{[^}]*\}|([{}])", lambda match: 2 * match[1] if match[1] else match[0], argument)
