"""What the functions of the Python interface share: the conversion of their arguments, and their warnings."""

import contextlib
import json
import os
import warnings
from collections.abc import Mapping
from typing import Any

from hpo_cli.core.errors import UsageError
from hpo_cli.manifest.loading import to_builtin_types
from hpo_cli.runtime.failures import PACKAGE_DIRECTORY

type PathArgument = str | os.PathLike[str]
type ManifestArgument = PathArgument | Mapping[str, Any]


def check_manifest_type(manifest: object) -> None:
    """Raise UsageError unless `manifest` is a path or a mapping."""
    if not isinstance(manifest, str | os.PathLike | Mapping):
        hint = "; a function goes in it, as {'trial': {'function': objective}, ...}" if callable(manifest) else ""
        raise UsageError(f"the manifest must be a path or a dict, not a {type(manifest).__name__}{hint}")


def normalize_overrides(overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return `overrides`, which are values by dotted key, as plain data."""
    try:
        return dict(json.loads(json.dumps(to_builtin_types({**(overrides or {})}))))
    except TypeError as error:
        example = "{'training.max_trials': 100}"
        raise UsageError(f"overrides must be a dict of plain values, such as {example}: {error}") from None


def format_assignments(overrides: Mapping[str, Any] | None) -> list[str]:
    """Return `overrides` as the arguments of `--set`."""
    assignments = []
    for key, value in normalize_overrides(overrides).items():
        is_verbatim = key == "trial.command" and isinstance(value, str)
        assignments.append(f"{key}={value if is_verbatim else json.dumps(value, ensure_ascii=False)}")
    return assignments


def emit_warning(message: str) -> None:
    """Issue `message` as a Python warning, at the line that called hpo."""
    warnings.warn(message, skip_file_prefixes=(PACKAGE_DIRECTORY, contextlib.__file__.removesuffix(".py")))
