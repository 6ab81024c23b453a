"""Errors and warnings about a manifest, their source locations, and spelling suggestions."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from hpo_cli.core.errors import UsageError

type KeyPath = tuple[str | int, ...]
"""The mapping keys and list indices from the manifest's root to a value."""

_MAX_PRINTED_DIAGNOSTICS = 100
_MAX_PRINTED_CHOICES = 20
_MAX_KEY_LENGTH = 100
_MIN_SIMILARITY = 0.7


@dataclass(frozen=True)
class Diagnostic:
    """An error or warning about the manifest key at `path`."""

    path: KeyPath
    message: str
    line: int | None = None
    """Overrides the line that the source map has for `path`."""
    is_warning: bool = False
    depends_on: tuple[KeyPath, ...] = ()
    """Suppress this diagnostic if one of these paths, or a key below it, failed schema validation.

    The empty path stands for any top-level key, since a misspelled section may hold what appears to be missing.
    """


@dataclass
class SourceMap:
    """The origin of each manifest key: a line of the file `name`, or a `--set` override."""

    name: str
    lines: dict[KeyPath, int] = field(default_factory=dict)
    overridden_paths: list[KeyPath] = field(default_factory=list)

    def get_line(self, diagnostic: Diagnostic) -> int:
        """Return the line of the diagnostic's key or of its nearest ancestor, or 0 if there is no file."""
        if diagnostic.line:
            return diagnostic.line
        for length in range(len(diagnostic.path), -1, -1):
            prefix = diagnostic.path[:length]
            if prefix in self.lines:
                return self.lines[prefix]
        return 0

    def format_diagnostic(self, diagnostic: Diagnostic) -> str:
        """Format `diagnostic` as `file:line: key.path: message`."""
        if any(has_prefix(diagnostic.path, path) for path in self.overridden_paths):
            location = "--set"
        elif line := self.get_line(diagnostic):
            location = f"{self.name}:{line}"
        else:
            location = self.name
        return ": ".join(filter(None, [location, format_key_path(diagnostic.path), diagnostic.message]))


class ManifestError(UsageError):
    """All errors of a manifest. The message lists the distinct `diagnostics` in line order."""

    def __init__(self, source_map: SourceMap, diagnostics: Sequence[Diagnostic]) -> None:
        self.diagnostics = diagnostics
        sorted_diagnostics = sorted(diagnostics, key=source_map.get_line)
        lines = list(dict.fromkeys(map(source_map.format_diagnostic, sorted_diagnostics)))
        omitted_count = len(lines) - _MAX_PRINTED_DIAGNOSTICS
        if omitted_count > 0:
            lines = [*lines[:_MAX_PRINTED_DIAGNOSTICS], f"... and {omitted_count} more"]
        super().__init__("\n".join(lines))


def has_prefix(path: KeyPath, prefix: KeyPath) -> bool:
    return path[: len(prefix)] == prefix


def format_key_path(path: KeyPath) -> str:
    """Format `path` as in `objective[1].goal`."""
    segments = [f"[{key}]" if isinstance(key, int) else f".{key}"[:_MAX_KEY_LENGTH] for key in path]
    return "".join(segments).removeprefix(".")


def find_closest_match(value: object, choices: Iterable[str]) -> str | None:
    """Return the item of `choices` most similar to `value`, ignoring case, or None if none is close."""
    choice_by_lowercase = {choice.lower(): choice for choice in choices}
    query = str(value).lower()[:_MAX_KEY_LENGTH]
    matches = difflib.get_close_matches(query, choice_by_lowercase, n=1, cutoff=_MIN_SIMILARITY)
    return choice_by_lowercase[matches[0]] if matches else None


def suggest_choice(value: object, choices: Iterable[str]) -> str:
    """Return the hint for a `value` that is not in `choices`: the closest match, or else the choices."""
    choices = list(choices)
    if match := find_closest_match(value, choices):
        return f"did you mean `{match}`?"
    ellipsis = ", ..." if len(choices) > _MAX_PRINTED_CHOICES else ""
    return f"choose from {', '.join(choices[:_MAX_PRINTED_CHOICES])}{ellipsis}"
