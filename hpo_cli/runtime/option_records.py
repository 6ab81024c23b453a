"""The records in which the runtime describes a script's options to `hpo init`, whatever library reads them."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import json
import os
import sys

from .patches import write_record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

    Option = dict[str, Any]

_MAX_DEPTH = 8


def build_option(name: str, value: Any, **fields: Any) -> Option:
    """Return the record of the option `name`, whose `value` is the one that the script has received.

    The optional `fields` are `aliases`, `choices`, `on` and `off` (the flags of a boolean option), `many` (whether it
    takes several arguments), `positional`, and `passed` (whether the command sets it, by name or by position).
    """
    return {"name": name, "value": value, **fields}


def record_options(source: str, options: Iterable[Option], **fields: Any) -> None:
    """Record `options`, which the library `source` has read.

    With `leading_count` among `fields`, they must come before that many final arguments of the command line.
    """
    # `options` is lazy, so an error from an incompatible library version is raised here, and the script runs.
    with contextlib.suppress(Exception):
        record_fields("options", source, {"options": list(options), **fields})


def record_fields(kind: str, subject: str, fields: dict[str, Any]) -> None:
    process_fields = {"pid": os.getpid(), "arguments": sys.argv[1:], "cwd": os.getcwd()}
    write_record(kind, subject, json.dumps({**fields, **process_fields}, default=_to_json_value, skipkeys=True))


def iter_nested_options(config: Any, prefix: str = "") -> Iterator[Option]:
    """Yield the leaves of the dict or dataclass instance `config` by dotted key, except keys such as `_target_`."""
    if dataclasses.is_dataclass(config):
        config = {field.name: getattr(config, field.name, None) for field in dataclasses.fields(config)}
    for key, value in config.items():
        if str(key).startswith("_") or prefix.count(".") > _MAX_DEPTH:
            continue
        if isinstance(value, dict) or is_dataclass_instance(value):
            yield from iter_nested_options(value, f"{prefix}{key}.")
        else:
            yield build_option(f"{prefix}{key}", value)


def is_dataclass_instance(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _to_json_value(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return f"<{type(value).__name__}>"
