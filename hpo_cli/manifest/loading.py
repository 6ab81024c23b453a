"""Loads a manifest from a file or a dict: parse, apply overrides, validate, and resolve defaults."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hpo_cli.core.errors import UsageError
from hpo_cli.core.secrets import register_manifest
from hpo_cli.manifest.built_in import load_builtin_plugin
from hpo_cli.manifest.diagnostics import Diagnostic, ManifestError, SourceMap
from hpo_cli.manifest.foreign_key_hints import get_document_hint
from hpo_cli.manifest.overrides import apply_override
from hpo_cli.manifest.resolve import resolve_defaults
from hpo_cli.manifest.rules import check_rules
from hpo_cli.manifest.schema import MAX_NAME_LENGTH, Manifest
from hpo_cli.manifest.schema_validation import validate_schema
from hpo_cli.manifest.size_limits import MAX_BYTES
from hpo_cli.manifest.yaml_reader import find_paste_artifacts, read_yaml

_SELECTION_KEY = "selection_strategy"
_SELECTION_ALIAS = "tournament_selection"  # AgileRL's name for the section.


@dataclass(frozen=True)
class LoadedManifest:
    """A valid manifest with its defaults resolved, and where it came from."""

    manifest: Manifest
    unresolved: Manifest
    """The manifest as written, before defaults were applied."""
    base_directory: Path
    """The directory that the manifest's paths are relative to."""
    source_map: SourceMap
    warnings: list[str]
    file_name: str | None = None
    """The manifest's name within `base_directory`, or None if it did not come from a file."""


def load_manifest_file(path: Path, overrides: Sequence[str] = ()) -> LoadedManifest:
    """Load the manifest at `path` with the `key=value` `overrides`. Raise UsageError with all errors."""
    data, source_map, diagnostics = read_yaml_file(path)
    if hint := get_document_hint(data, str(path)):
        raise ManifestError(source_map, [Diagnostic((), hint)])
    data = {"name": path.stem[:MAX_NAME_LENGTH]} | data
    base_directory = Path(os.path.abspath(path)).parent
    with _report_paste_artifacts(_read_bytes(path), source_map):
        loaded = _build_manifest(data, base_directory, source_map, overrides, diagnostics)
    return replace(loaded, file_name=path.name)


def load_manifest_data(
    data: Mapping[str, Any], base_directory: Path, overrides: Sequence[str] = (), source_name: str = "manifest"
) -> LoadedManifest:
    """Load a manifest from `data`, which is not modified. Error messages start with `source_name`."""
    return _build_manifest(to_builtin_types(data), base_directory, SourceMap(source_name), overrides, [])


def read_yaml_file(path: Path) -> tuple[dict[Any, Any], SourceMap, list[Diagnostic]]:
    """Parse the YAML mapping at `path`. Return it with its source map and an error for each duplicate key."""
    source_map = SourceMap(str(path))
    content = _read_bytes(path)
    with _report_paste_artifacts(content, source_map):
        data, diagnostics = read_yaml(content, source_map)
        if not isinstance(data, dict):
            reason = "is empty" if data is None else "must be a mapping of `key: value` lines"
            raise ManifestError(source_map, [Diagnostic((), f"{reason}; `hpo init` writes a starter")])
    return data, source_map, diagnostics


def _read_bytes(path: Path) -> bytes:
    """Read `path` up to one byte past `MAX_BYTES`, which is enough to detect an oversized file."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}; give a manifest file (`hpo init` writes one)") from None


@contextmanager
def _report_paste_artifacts(content: bytes, source_map: SourceMap) -> Iterator[None]:
    """Add the paste artifacts in `content` to any ManifestError that the block raises."""
    try:
        yield
    except ManifestError as error:
        raise ManifestError(source_map, [*find_paste_artifacts(content), *error.diagnostics]) from None


def to_builtin_types(value: Any) -> Any:
    """Deep-copy `value`, converting paths, tuples, ranges and numpy values to the types that YAML yields."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: to_builtin_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [to_builtin_types(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _build_manifest(
    data: dict[Any, Any],
    base_directory: Path,
    source_map: SourceMap,
    overrides: Sequence[str],
    parse_diagnostics: Sequence[Diagnostic],
) -> LoadedManifest:
    """Apply `overrides` to `data` in place, then validate and resolve it."""
    diagnostics = [*parse_diagnostics, *_resolve_selection_alias(data, source_map)]
    for assignment in overrides:
        if assignment.startswith(_SELECTION_ALIAS):
            assignment = assignment.replace(_SELECTION_ALIAS, _SELECTION_KEY, 1)
        source_map.overridden_paths.append(apply_override(data, assignment))

    register_manifest(data)
    unresolved, schema_diagnostics, invalid_paths = validate_schema(data)
    plugin = load_builtin_plugin(unresolved.trial)
    manifest = plugin.apply_defaults(unresolved) if plugin else unresolved
    diagnostics += schema_diagnostics
    diagnostics += check_rules(unresolved, manifest, base_directory, invalid_paths)

    if errors := [diagnostic for diagnostic in diagnostics if not diagnostic.is_warning]:
        raise ManifestError(source_map, errors)
    warnings = [source_map.format_diagnostic(diagnostic) for diagnostic in diagnostics]
    return LoadedManifest(resolve_defaults(manifest), unresolved, base_directory, source_map, warnings)


def _resolve_selection_alias(data: dict[Any, Any], source_map: SourceMap) -> list[Diagnostic]:
    """Rename the alias section in `data` and `source_map`. Return an error if both names are present."""
    if _SELECTION_ALIAS not in data:
        return []
    section = data.pop(_SELECTION_ALIAS)
    if _SELECTION_KEY in data:
        return [Diagnostic((_SELECTION_ALIAS,), f"is another name for {_SELECTION_KEY}; keep one")]
    data[_SELECTION_KEY] = section
    for path, line in list(source_map.lines.items()):
        if path[:1] == (_SELECTION_ALIAS,):
            source_map.lines[_SELECTION_KEY, *path[1:]] = line
    return []
