"""A YAML reader with YAML 1.2 scalars, size limits, and a line number for each key.

PyYAML supplies only the parser events, because its constructor follows YAML 1.1 (`1e-4` is a string, `off` is false,
`010` is 8). ruamel.yaml follows 1.2, but is 17 times slower on 1,000 parameters and stops at the first duplicate key.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

import yaml

from hpo_cli.manifest.diagnostics import Diagnostic, KeyPath, ManifestError, SourceMap
from hpo_cli.manifest.size_limits import MAX_BYTES, MAX_DEPTH, MAX_VALUES
from hpo_cli.manifest.value_types import DECIMAL_PATTERN, format_for_error, parse_decimal

_KEYWORD_VALUES: dict[str, Any] = {
    "": None,
    "~": None,
    "null": None,
    "true": True,
    "false": False,
    ".inf": math.inf,
    "+.inf": math.inf,
    "-.inf": -math.inf,
    ".nan": math.nan,
}
_HEX_OR_OCTAL_PATTERN = re.compile(r"0(?:x[0-9a-fA-F]{1,30}|o[0-7]{1,30})\Z")
# The items of these collections reach the trial's program unparsed, so that `007` does not become `7`.
_VERBATIM_PATHS = [("trial", key) for key in ("command", "first_args", "resume_args", "env")]
_CORE_TAG_PREFIX = "tag:yaml.org,2002:"
_SUPPORTED_TAGS = ("", "str", "int", "float", "bool", "null", "seq", "map")
_CHARACTERS_PER_NODE = 100  # A long aliased string counts as several nodes toward `MAX_VALUES`.
_MAX_REPORTED_ARTIFACTS = 5
_PASTE_ARTIFACT_MESSAGES = {
    "\u00a0": "holds a non-breaking space; type an ordinary one",
    "\u200b": "holds a zero-width space; retype the line",
    "\u201c": "holds curly quotes; type straight ones",
    "\u2018": "holds curly quotes; type straight ones",
    "```": "is a Markdown code fence; delete it",
}
# Keyed by a substring of libyaml's error message.
_SYNTAX_HINTS = {
    "cannot start any token": "indent with spaces, not tabs, and quote text that starts with @, % or `",
    "tab character": "indent with spaces, not tabs",
    "mapping values are not allowed": "check the indentation, and quote text that holds ': '",
    "nesting depth": f"it is nested over {MAX_DEPTH} levels deep; flatten it",
    "unknown escape": "use single quotes around text that holds a backslash",
    "expected ',' or": "close each bracket, and quote text that holds braces, as in '{args}'",
}


def read_yaml(text: bytes | str, source_map: SourceMap) -> tuple[Any, list[Diagnostic]]:
    """Parse `text`, and record each key's line in `source_map`.

    Return the document and an error for each duplicate key. Raise ManifestError if it cannot be parsed.
    """
    if len(text) > MAX_BYTES:
        raise ManifestError(source_map, [Diagnostic((), f"is over {MAX_BYTES:,} bytes; is this the right file?")])
    try:
        builder = _DocumentBuilder(text, source_map)
        return builder.read_document(), builder.diagnostics
    except yaml.MarkedYAMLError as error:
        diagnostic = _translate_syntax_error(error)
    except yaml.reader.ReaderError as error:
        line = text[: error.position].count(b"\n") + 1 if isinstance(text, bytes) else None
        diagnostic = Diagnostic((), f"not readable as text ({error.reason}); save the file as UTF-8", line)
    except UnicodeError:
        diagnostic = Diagnostic((), "not readable as text; write it as UTF-8")
    raise ManifestError(source_map, [diagnostic])


def find_paste_artifacts(content: bytes) -> list[Diagnostic]:
    """Find the near-invisible characters and code fences that copying from a web page leaves in `content`.

    They can be legitimate, so they are reported only for a manifest that has other errors.
    """
    diagnostics = []
    for line_number, line in enumerate(content.split(b"\n"), start=1):
        uncommented = line.partition(b"#")[0]
        for artifact, message in _PASTE_ARTIFACT_MESSAGES.items():
            if artifact.encode() in uncommented:
                diagnostics.append(Diagnostic((), message, line_number))
    return diagnostics[:_MAX_REPORTED_ARTIFACTS]


def _translate_syntax_error(error: yaml.MarkedYAMLError) -> Diagnostic:
    matching_hints = (hint for substring, hint in _SYNTAX_HINTS.items() if substring in str(error.problem))
    hint = next(matching_hints, "check the indentation, quotes and brackets")
    context = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
    line = error.problem_mark.line + 1 if error.problem_mark else None
    return Diagnostic((), f"not valid YAML; {hint} ({error.problem}{context})", line)


def _parse_plain_scalar(text: str) -> Any:
    """Convert the unquoted scalar `text` by YAML 1.2's core schema, also allowing underscores in numbers."""
    if text.lower() in _KEYWORD_VALUES:
        return _KEYWORD_VALUES[text.lower()]
    if DECIMAL_PATTERN.match(text):
        return parse_decimal(text)
    return int(text, 0) if _HEX_OR_OCTAL_PATTERN.match(text) else text


def _build_scalar(event: yaml.ScalarEvent, tag: str, path: KeyPath) -> Any:
    is_verbatim = path[:-1] in _VERBATIM_PATHS or (path == ("name",) and event.value)
    is_quoted = event.style and not tag
    if is_verbatim or is_quoted or tag == "str":
        return event.value
    value = _parse_plain_scalar(event.value)
    return float(value) if tag == "float" and isinstance(value, int) else value


def _has_string_keys(path: KeyPath) -> bool:
    """Return whether the keys of the mapping at `path` stay strings, even `1`, `true` and `null`."""
    return path[:1] == ("search_space",) and (len(path) == 1 or path[2:] in (("when",), ("flag",)))


def _get_line(event: Any) -> int:
    return int(event.start_mark.line) + 1


class _DocumentBuilder:
    """Builds Python values from PyYAML's event stream, by recursive descent."""

    def __init__(self, text: bytes | str, source_map: SourceMap) -> None:
        self._events: Iterator[Any] = yaml.parse(text, Loader=yaml.CSafeLoader)
        self._source_map = source_map
        self._value_by_anchor: dict[str, Any] = {}
        self._node_count = 0
        self.diagnostics: list[Diagnostic] = []

    def read_document(self) -> Any:
        """Return the stream's only non-empty document, or None if it has none."""
        document = None
        for event in self._events:
            if not isinstance(event, yaml.NodeEvent):
                continue
            value = self._read_node(event, ())
            if value is None:
                continue
            if document is not None:
                raise self._create_error(event, (), "holds a second document; remove the `---` or use two files")
            document = value
        self._source_map.lines.setdefault((), 1)
        return document

    def _read_node(self, event: Any, path: KeyPath) -> Any:
        """Read the node at `path` that starts with `event`, consuming the events of its children."""
        self._count_node(event, path)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._value_by_anchor:
                message = f"*{event.anchor} names no finished anchor; quote text that has a *"
                raise self._create_error(event, path, message)
            return self._expand_alias(self._value_by_anchor[event.anchor], event, path)
        tag = (event.tag or "").removeprefix(_CORE_TAG_PREFIX)
        if tag not in _SUPPORTED_TAGS:
            message = f"the tag {format_for_error(event.tag)} is not supported; write a plain value"
            raise self._create_error(event, path, message)
        if isinstance(event, yaml.ScalarEvent):
            value = _build_scalar(event, tag, path)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._read_sequence(path)
        else:
            value = self._read_mapping(path)
        if event.anchor:
            self._value_by_anchor[event.anchor] = value
        return value

    def _read_sequence(self, path: KeyPath) -> list[Any]:
        items: list[Any] = []
        for event in self._events:
            if isinstance(event, yaml.SequenceEndEvent):
                break
            item_path = (*path, len(items))
            self._source_map.lines[item_path] = _get_line(event)
            items.append(self._read_node(event, item_path))
        return items

    def _read_mapping(self, path: KeyPath) -> dict[Any, Any]:
        """Read the mapping at `path`. Its explicit keys take precedence over those merged with `<<`."""
        merged_items: dict[Any, Any] = {}
        explicit_items: dict[Any, Any] = {}
        for event in self._events:
            if isinstance(event, yaml.MappingEndEvent):
                break
            key = self._read_key(event, path)
            key_path = (*path, str(key))
            line = _get_line(event)
            if key in explicit_items:
                previous_line = self._source_map.lines.get(key_path)
                self.diagnostics.append(
                    Diagnostic(key_path, f"is repeated (also on line {previous_line}); keep one", line)
                )
            self._source_map.lines[key_path] = line
            value = self._read_node(next(self._events), key_path)
            if key != "<<":
                explicit_items[key] = value
                continue
            for mapping in reversed(value if isinstance(value, list) else [value]):
                if not isinstance(mapping, dict):
                    raise self._create_error(event, path, "`<<` merges mappings only")
                merged_items |= mapping
        return merged_items | explicit_items

    def _read_key(self, event: Any, path: KeyPath) -> Any:
        key = self._read_node(event, (*path, "?"))
        if isinstance(key, list | dict):
            raise self._create_error(event, path, "a key must be plain text; quote text that holds braces or brackets")
        return getattr(event, "value", key) if _has_string_keys(path) else key

    def _expand_alias(self, value: Any, event: yaml.AliasEvent, path: KeyPath) -> Any:
        """Deep-copy an anchor's `value`, so that it counts toward the limits and `--set` changes only one copy."""
        weight = 1 + len(value) // _CHARACTERS_PER_NODE if isinstance(value, str) else 1
        self._count_node(event, path, weight)
        if isinstance(value, dict):
            return {
                self._expand_alias(key, event, path): self._expand_alias(item, event, (*path, key))
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._expand_alias(item, event, (*path, index)) for index, item in enumerate(value)]
        return value

    def _count_node(self, event: Any, path: KeyPath, weight: int = 1) -> None:
        """Add `weight` to the node count, and raise ManifestError past `MAX_DEPTH` or `MAX_VALUES`."""
        self._node_count += weight
        if len(path) > MAX_DEPTH:
            raise self._create_error(event, path[:2], f"is nested over {MAX_DEPTH} levels deep; flatten it")
        if self._node_count > MAX_VALUES:
            message = f"the manifest holds over {MAX_VALUES:,} values with its aliases expanded; use ranges"
            raise self._create_error(event, path[:2], message)

    def _create_error(self, event: Any, path: KeyPath, message: str) -> ManifestError:
        return ManifestError(self._source_map, [Diagnostic(path, message, _get_line(event))])
