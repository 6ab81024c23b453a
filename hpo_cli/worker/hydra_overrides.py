"""Formats values in Hydra's override grammar, and recognizes the commands that use it."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hpo_cli.core.formatting import format_value

OVERRIDE_PATTERN = re.compile(r"(?P<key>(?:\+{1,2}|~)?[^\W\d][\w./@$-]*=)(?P<value>.*)", re.DOTALL)

_UNQUOTED_PATTERN = re.compile(r"(?:\$\{[^}]*\}|[A-Za-z0-9_/+.$%*@?|:\- ])+")
_NON_STRING_PATTERN = re.compile(r"[-+]?(?:[0-9_.]+(?:e[-+]?[0-9]+)?|inf|nan)|true|false|null", re.IGNORECASE)
_HYDRA_ARGUMENT_PATTERN = re.compile(r"\{overrides\}\Z|(?:\+{1,2}[^\W\d]|hydra[./])[\w./@-]*=")
_IMPORT_PATTERN = re.compile(rb"^[ \t]*(?:import|from)[ \t]+hydra\b", re.MULTILINE)


def has_hydra_arguments(templates: Iterable[str]) -> bool:
    """Return whether any of `templates` is `{overrides}`, or an override that only Hydra has, such as `+name=1`."""
    return any(map(_HYDRA_ARGUMENT_PATTERN.match, templates))


def runs_hydra_script(arguments: Iterable[str], cwd: str) -> bool:
    """Return whether the first Python file in `arguments`, relative to `cwd`, imports Hydra."""
    script = next((argument for argument in arguments if argument.endswith(".py")), None)
    with contextlib.suppress(OSError):
        return bool(script and _IMPORT_PATTERN.search(Path(cwd, script).read_bytes()))
    return False


def format_hydra_value(value: Any) -> str:
    """Format `value` in Hydra's override grammar, where an unquoted `a,b` is a sweep and `1e-5` is a number."""
    if isinstance(value, list):
        return "[" + ",".join(map(format_hydra_value, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{format_hydra_value(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return format_value(value)
    is_plain_string = _UNQUOTED_PATTERN.fullmatch(value) and not _NON_STRING_PATTERN.fullmatch(value)
    if is_plain_string and value == value.strip():
        return value
    # Backslashes are doubled only before a quote, including the closing one.
    escaped = re.sub(r"(\\+)(?='|\Z)", r"\1\1", value).replace("'", "\\'")
    return f"'{escaped}'"
