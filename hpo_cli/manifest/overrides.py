"""Applies `--set key.path=value` overrides to a manifest's data."""

from dataclasses import replace
from typing import Any

from hpo_cli.core.errors import UsageError
from hpo_cli.manifest.diagnostics import KeyPath, ManifestError, SourceMap
from hpo_cli.manifest.schema import SHORT_FORMS, ParameterConfig
from hpo_cli.manifest.yaml_reader import read_yaml

# Mappings whose keys are chosen by the user and may contain dots.
_FREE_FORM_PATHS = (("trial", "args"), ("trial", "patterns"), ("trial", "env"))


def apply_override(data: dict[Any, Any], assignment: str) -> KeyPath:
    """Apply the `key.path=value` `assignment` to `data` in place, and return the path of the key.

    Missing parent mappings are created. A key may itself contain dots: the longest existing key matches.
    """
    dotted_key, separator, text = assignment.partition("=")
    if not (separator and dotted_key.strip()):
        raise UsageError(f"--set {assignment}: write it as key.path=value, such as training.max_trials=200")
    segments = dotted_key.strip().split(".")
    parent = data
    path: KeyPath = ()
    while True:
        segment_count = _count_key_segments(parent, path, segments)
        key = ".".join(segments[:segment_count])
        segments = segments[segment_count:]
        path = (*path, key)
        if not segments:
            parent[key] = text if _is_verbatim(path, text) else _parse_value(assignment, text)
            return path
        child = _ensure_section(parent, key)
        if path == ("objective",) and isinstance(child, list) and child:
            # `objective.1.goal` selects an objective, and `objective.goal` means the first.
            has_index = len(segments) > 1 and segments[0] in map(str, range(len(child)))
            index = int(segments.pop(0)) if has_index else 0
            path = (*path, index)
            child = child[index]
        if not isinstance(child, dict):
            raise UsageError(f"--set {assignment}: {key} is not a mapping; set its entire value")
        parent = child


def _ensure_section(parent: dict[Any, Any], key: str) -> Any:
    """Return `parent[key]`, after expanding a short form or replacing a missing value with an empty mapping."""
    if parent.get(key) is None:
        parent[key] = {}
    elif isinstance(parent[key], str) and key in SHORT_FORMS:
        parent[key] = {SHORT_FORMS[key]: parent[key]}
    return parent[key]


def _count_key_segments(parent: dict[Any, Any], path: KeyPath, segments: list[str]) -> int:
    """Return how many leading `segments` form the next key of `parent`, the mapping at `path`."""
    for count in range(len(segments), 0, -1):
        if ".".join(segments[:count]) in parent:
            return count
    if path == ("search_space",):
        # The name of a new parameter extends to the first field name, as in `model.lr.min`.
        for count in range(1, len(segments)):
            if segments[count] in ParameterConfig.model_fields:
                return count
        return len(segments)
    return len(segments) if path in _FREE_FORM_PATHS else 1


def _is_verbatim(path: KeyPath, text: str) -> bool:
    """Return whether `text` is a command line or a regular expression, which YAML would misparse."""
    if path == ("trial", "command"):
        return not text.startswith("[")
    return path[:-1] == ("trial", "patterns") and text.startswith("^")


def _parse_value(assignment: str, text: str) -> Any:
    """Parse `text` as YAML. An error message quotes `assignment`."""
    try:
        value, diagnostics = read_yaml(text, SourceMap(""))
    except ManifestError as error:
        diagnostics = list(error.diagnostics)
    if diagnostics:
        source_map = SourceMap(f"--set {assignment[:80]}")
        raise UsageError(source_map.format_diagnostic(replace(diagnostics[0], line=None)))
    return value
