"""Format numbers, parameters and untrusted text for display."""

import json
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from hpo_cli.core.secrets import mask_secrets

# Control characters except tab and newline, bidirectional overrides, and lone surrogates.
_UNSAFE_CHARACTER_PATTERN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_UNQUOTED_YAML_KEY_PATTERN = re.compile(r"(?!(?i:yes|no|on|off|true|false|null)\Z)[A-Za-z_][\w./-]*\Z")
_BYTE_UNITS = ("bytes", "kB", "MB", "GB", "TB", "PB")


def sanitize_text(text: str) -> str:
    """Mask secrets in `text`, and escape control characters so that a terminal does not interpret them."""
    return _UNSAFE_CHARACTER_PATTERN.sub(lambda match: match[0].encode("unicode_escape").decode(), mask_secrets(text))


def format_number(value: float | None, digits: int = 5) -> str:
    """Format `value` to `digits` significant digits, or as "-" if it is None or NaN."""
    return "-" if value is None or value != value else f"{value:.{digits}g}"


def format_value(value: Any) -> str:
    """Format `value` at full precision, as a command-line argument or a CSV field."""
    if isinstance(value, str | bool):
        return str(value)
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def format_short_value(value: Any, width: int = 40) -> str:
    """Format `value` in at most `width` characters, with floats rounded to 4 significant digits."""
    text = format_number(value, 4) if isinstance(value, float) else format_value(value)
    return truncate_text(text, width)


def truncate_text(text: str, width: int) -> str:
    """Return `text` sanitized, on one line, and in at most `width` characters."""
    text = sanitize_text(text).replace("\n", " ").replace("\t", " ")
    return text if len(text) <= width else text[: width - 3] + "..."


def format_params(params: Mapping[str, Any], width: int = 80) -> str:
    """Format `params` as `name=value` pairs in at most `width` characters."""
    assignments = (f"{name}={format_short_value(value)}" for name, value in params.items())
    return truncate_text(" ".join(assignments), width)


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or regular plural of `noun`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_duration(seconds: float) -> str:
    if 0.001 <= seconds < 9.95:
        return f"{seconds:.2g} s"
    if seconds < 59.5:
        return f"{seconds:.0f} s"
    if seconds < 59.5 * 60:
        minutes, remaining_seconds = divmod(round(seconds), 60)
        return f"{minutes} min {remaining_seconds} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min"


def format_byte_size(byte_count: float) -> str:
    byte_count = float(f"{byte_count:.3g}")  # Rounding may carry into the next unit.
    digit_count = len(str(int(byte_count)))
    unit_index = min(len(_BYTE_UNITS) - 1, (digit_count - 1) // 3)
    return f"{byte_count / 1000**unit_index:.3g} {_BYTE_UNITS[unit_index]}"


def format_yaml_value(value: Any) -> str:
    """Format `value` in flow style, so that it round-trips through both YAML 1.1 and 1.2."""
    if isinstance(value, list):
        return "[" + ", ".join(map(format_yaml_value, value)) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(format_yaml_lines(value)) + "}"
    text = json.dumps(value, ensure_ascii=False)
    if isinstance(value, float) and "." not in text:
        return text.replace("e", ".0e")  # YAML 1.1 parses 1e-05 as a string.
    return text


def format_yaml_lines(params: Mapping[str, Any]) -> list[str]:
    """Return one `key: value` line for each of `params`."""
    lines = []
    for name, value in params.items():
        key = name if _UNQUOTED_YAML_KEY_PATTERN.match(name) else format_yaml_value(name)
        lines.append(f"{key}: {format_yaml_value(value)}")
    return lines


def format_shell_command(arguments: Sequence[str]) -> str:
    """Return the shell-quoted `hpo` command line with `arguments`."""
    return shlex.join(["hpo", *arguments])


command_formatter = ContextVar[Callable[[Sequence[str]], str]]("command_formatter", default=format_shell_command)


def format_command(*arguments: str) -> str:
    """Return how the user runs `hpo` with `arguments`: a shell command, unless `command_formatter` is set."""
    return command_formatter.get()(arguments)


def format_resume_hint(run_path: str) -> str:
    return f"Continue with: {format_command('run', run_path)}"


def format_table(rows: Sequence[Sequence[str]], indent: str = "  ") -> list[str]:
    """Return one line for each of `rows`, with left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths, strict=False)).rstrip() for row in rows]


def format_install_hint(extra: str) -> str:
    """Explain how to install the optional dependency group `extra`."""
    return f"in hpo's checkout, run `pip install '.[{extra}]'`, or `pipx install --force '.[{extra}]'` if you used pipx"
