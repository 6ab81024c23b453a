"""Parses the `name=value` arguments of `hpo add` and `hpo replay --set`."""

from collections.abc import Sequence
from typing import Any

from hpo_cli.core.errors import UsageError
from hpo_cli.core.formatting import format_value
from hpo_cli.manifest.diagnostics import ManifestError, SourceMap
from hpo_cli.manifest.schema import Manifest
from hpo_cli.manifest.yaml_reader import read_yaml


def parse_assignments(manifest: Manifest, assignments: Sequence[str]) -> dict[str, Any]:
    """Parse `assignments` to a dict. A value is matched against its parameter's `values` first, then read as YAML."""
    value_by_name: dict[str, Any] = {}
    for assignment in assignments:
        name, separator, text = assignment.partition("=")
        if not (name and separator) or name in value_by_name:
            raise UsageError(f"{assignment}: give each name once, as name=value, such as lr=0.001")
        choices = manifest.space[name].values if name in manifest.space.axis_by_name else ()
        matches = [choice for choice in choices if format_value(choice) == text]
        value_by_name[name] = matches[0] if matches else _parse_yaml_or_string(text)
    return value_by_name


def _parse_yaml_or_string(text: str) -> Any:
    try:
        value, _ = read_yaml(text, SourceMap(""))
    except ManifestError:
        return text
    return value
