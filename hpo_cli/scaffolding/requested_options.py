"""The options that the user asks to search, with `--search` or at a prompt, because their names are unusual."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from hpo_cli.core.errors import HpoError
from hpo_cli.core.formatting import format_short_value
from hpo_cli.scaffolding.default_ranges import suggest_range
from hpo_cli.scaffolding.options import ScriptOption

_MAX_LISTED_OPTIONS = 20
_EVALUATION_PATTERN = re.compile(r"(?:\A|_)(?:test|val|valid|validation|eval|k?folds?|cv|splits?)(?:_|\Z)")
"""These options may define the evaluation, so they are not offered."""


def list_requestable_options(options: Sequence[ScriptOption], rejected: Collection[ScriptOption]) -> list[ScriptOption]:
    """Return the first of `options` that would have a range if they were requested, apart from `rejected` ones."""
    option_by_key: dict[str, ScriptOption] = {}
    for option in options:
        if (
            option not in rejected
            and not (option.is_seed or _EVALUATION_PATTERN.search(option.normalized_name))
            and _is_requestable(option)
        ):
            option_by_key.setdefault(option.manifest_key, option)
    return list(option_by_key.values())[:_MAX_LISTED_OPTIONS]


def mark_requested_options(options: Sequence[ScriptOption], names: Collection[str]) -> list[ScriptOption]:
    """Return `options` with `is_requested` set on those in `names`. Raise HpoError for an unknown name."""
    keys = [_normalize_key(name) for name in names]
    marked = [
        replace(option, is_requested=True)
        if _normalize_key(option.manifest_key) in keys and _is_requestable(option)
        else option
        for option in options
    ]
    marked_keys = {_normalize_key(option.manifest_key) for option in marked if option.is_requested}
    for name, key in zip(names, keys, strict=True):
        if key not in marked_keys:
            problem = f"--search {name}: the script has no number, flag or choice with that name."
            raise HpoError("\n".join([problem, *format_search_arguments(list_requestable_options(options, ()))]))
    return marked


def describe_option(option: ScriptOption) -> str:
    return f"{option.manifest_key} (now {format_short_value(option.default)})"


def format_search_arguments(options: Sequence[ScriptOption]) -> list[str]:
    """Return the lines that offer `options` for `--search`."""
    rows = [f"  --search {describe_option(option)}" for option in options]
    return ["Add any of these to `hpo init`, before the `--`:", *rows] if rows else []


def _is_requestable(option: ScriptOption) -> bool:
    return option.is_passable and suggest_range(replace(option, is_requested=True)) is not None


def _normalize_key(name: str) -> str:
    return name.lstrip("-+").replace("-", "_")
