"""Reads and edits config files that consist of sections: TOML and INI."""

import configparser
import io
import json
import tomllib
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

from hpo_cli.core.formatting import format_value

SECTIONED_SUFFIXES = (".toml", ".ini", ".cfg")


def read_sectioned_config(path: Path) -> dict[str, Any]:
    """Return the content of the file at `path` as JSON values. Raises OSError or ValueError."""
    if path.suffix.lower() == ".toml":
        content: dict[str, Any] = json.loads(json.dumps(tomllib.loads(path.read_text(encoding="utf-8")), default=str))
        return content
    parser = _read_ini(path)
    return {name: dict(parser[name]) for name in parser.sections()}


def merge_sectioned_config(path: Path, params: Mapping[str, Any]) -> str:
    """Return the text of the file at `path`, with each dotted key in `params` set. Raises OSError or ValueError."""
    return _merge_toml(path, params) if path.suffix.lower() == ".toml" else _merge_ini(path, params)


def _merge_toml(path: Path, params: Mapping[str, Any]) -> str:
    import tomlkit

    document = tomlkit.parse(path.read_text(encoding="utf-8"))
    for dotted_key, value in params.items():
        node: Any = document
        key = dotted_key
        while "." in key and not (isinstance(node, Mapping) and key in node):  # A quoted key may contain dots.
            name, _, key = key.partition(".")
            node = node[int(name)] if isinstance(node, list) else _require_table(node, dotted_key).setdefault(name, {})
        if isinstance(node, list):
            node[int(key)] = value
        elif value is None:  # TOML has no null, so a script tests whether the key is there.
            _require_table(node, dotted_key).pop(key, None)
        else:
            _require_table(node, dotted_key)[key] = value
    return tomlkit.dumps(document)


def _require_table(node: Any, dotted_key: str) -> MutableMapping[str, Any]:
    if not isinstance(node, MutableMapping):
        raise ValueError(f"cannot set {dotted_key}: one of its parents is a scalar, not a table")
    return node


def _merge_ini(path: Path, params: Mapping[str, Any]) -> str:
    parser = _read_ini(path)
    for dotted_key, value in params.items():
        section, _, key = dotted_key.rpartition(".")
        if not parser.has_section(section):
            raise ValueError(f"cannot set {dotted_key}: there is no section [{section}]")
        # Some files hold JSON values, as spaCy's do.
        is_json = parser[section].get(key, "").startswith(('"', "true", "false", "null"))
        parser[section][key] = json.dumps(value) if is_json else format_value(value)
    text = io.StringIO()
    parser.write(text)
    return text.getvalue()


def _read_ini(path: Path) -> configparser.RawConfigParser:
    """Parse `path` with no interpolation, keys in their own case, and [DEFAULT] as an ordinary section."""
    parser = configparser.RawConfigParser(default_section="\0")
    vars(parser)["optionxform"] = str
    try:
        parser.read_string(path.read_text(encoding="utf-8"))
    except configparser.Error as error:
        raise ValueError(str(error)) from None
    return parser
