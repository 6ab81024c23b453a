"""Merges parameters into a copy of a script's config file.

For YAML and JSON, the merge edits the node graph, so every other value keeps its spelling, quotes and tag.
"""

import copy
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import SafeConstructor
from yaml.representer import SafeRepresenter

from hpo_cli.worker.errors import TrialError
from hpo_cli.worker.sectioned_configs import SECTIONED_SUFFIXES, merge_sectioned_config, read_sectioned_config

CONFIG_SUFFIXES = (".yaml", ".yml", ".json", *SECTIONED_SUFFIXES)
_MAX_VALUE_COUNT = 2000


class _QuotingRepresenter(SafeRepresenter):
    """Quotes every string, so that `on` and `1e-5` stay strings under both YAML 1.1 and 1.2."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, '"' if tag.endswith(":str") else style)


def merge_config(path: Path, params: Mapping[str, Any], optional_names: Collection[str] = ()) -> str:
    """Return the text of the config file at `path`, with each dotted key in `params` set to its value.

    One of `optional_names` is set only if the file has it.
    """
    try:
        if optional_names := params.keys() & set(optional_names):
            absent_names = optional_names - set(list_config_keys(path))
            params = {name: value for name, value in params.items() if name not in absent_names}
        if _is_sectioned(path):
            return merge_sectioned_config(path, params)
        root = _read_node_graph(path)
        for dotted_key, value in params.items():
            _ConfigEditor(root).set_value(dotted_key, _to_node(value))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise TrialError(f"cannot merge the parameters into {path}: {error}") from None
    if _is_json(path):
        return json.dumps(SafeConstructor().construct_document(root), indent=2)
    _copy_scalars(root, set())
    return str(yaml.serialize(root, allow_unicode=True, width=1_000_000))


def list_config_keys(path: Path, limit: int = 100_000) -> list[str]:
    """Return the dotted keys of the config file at `path` in breadth-first order, stopping at about `limit`.

    Raises OSError, ValueError or YAMLError if the file is unreadable.
    """
    keys: list[str] = []
    queue = [("", _read_node_graph(path))]
    for prefix, node in queue:
        if len(keys) >= limit:
            break
        for name, child in _get_children(node).items():
            keys.append(prefix + name)
            queue.append((f"{prefix}{name}.", child))
    return keys


def read_config_values(path: str) -> dict[str, Any]:
    """Return the first scalars of the config file at `path` by dotted key. Raises as `list_config_keys` does.

    Each is null or its text. Lists of scalars are left out, and so are aliases, which follow their anchor.
    """
    values: dict[str, Any] = {}
    visited_ids: set[int] = set()
    queue = [("", _read_node_graph(Path(path)))]
    for prefix, node in queue:
        for name, child in _get_children(node).items():
            is_scalar = isinstance(child, yaml.ScalarNode)
            if id(child) in visited_ids or len(visited_ids) > _MAX_VALUE_COUNT:
                continue
            visited_ids.add(id(child))
            if not is_scalar:
                queue.append((f"{prefix}{name}.", child))
            elif isinstance(node, yaml.MappingNode):
                values[prefix + name] = None if child.tag.endswith(":null") else child.value
    return values


def _copy_scalars(node: yaml.Node, visited_ids: set[int]) -> yaml.Node:
    """Replace each scalar under `node` by a copy. A shared one would be serialized as an alias, even as a key."""
    if isinstance(node, yaml.ScalarNode):
        return copy.copy(node)
    if id(node) not in visited_ids:
        visited_ids.add(id(node))
        if isinstance(node, yaml.MappingNode):
            node.value = [
                (_copy_scalars(key, visited_ids), _copy_scalars(child, visited_ids)) for key, child in node.value
            ]
        else:
            node.value = [_copy_scalars(child, visited_ids) for child in node.value]
    return node


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _is_sectioned(path: Path) -> bool:
    return path.suffix.lower() in SECTIONED_SUFFIXES


def _read_node_graph(path: Path) -> yaml.Node:
    if _is_sectioned(path):
        return _to_node(read_sectioned_config(path))
    if _is_json(path):
        return _to_node(json.loads(path.read_bytes()))
    return yaml.compose(path.read_bytes()) or _to_node({})


def _to_node(value: Any) -> yaml.Node:
    return _QuotingRepresenter(sort_keys=False).represent_data(value)


def _get_children(node: yaml.Node) -> dict[str, yaml.Node]:
    """Return the children of `node` by key or index, including those inherited through a `<<` merge key."""
    if isinstance(node, yaml.SequenceNode):
        return {str(index): child for index, child in enumerate(node.value)}
    if not isinstance(node, yaml.MappingNode):
        return {}
    inherited: dict[str, yaml.Node] = {}
    explicit: dict[str, yaml.Node] = {}
    for key, child in node.value:
        if key.tag.endswith(":merge"):
            mappings = child.value if isinstance(child, yaml.SequenceNode) else [child]
            for mapping in reversed(mappings):  # Earlier mappings take precedence.
                inherited |= _get_children(mapping)
        else:
            explicit[str(key.value)] = child
    return inherited | explicit


class _ConfigEditor:
    """Sets values as a text edit would: a change at an anchor reaches its aliases, and one at an alias stays local."""

    def __init__(self, root: yaml.Node) -> None:
        self._root = root
        self._definition_sites: dict[int, tuple[yaml.Node, str]] = {}
        """The parent and the key under which each node first occurs, by the node's `id`."""
        self._index_definition_sites(root)

    def set_value(self, dotted_key: str, value: yaml.Node) -> None:
        """Set `dotted_key` to `value`, creating missing mappings. Raise ValueError if a parent cannot hold it."""
        node = self._root
        parts = dotted_key.split(".")
        while parts:
            children = _get_children(node)
            # A key may itself contain dots, so take the longest prefix that exists.
            part_count = next((count for count in range(len(parts), 0, -1) if ".".join(parts[:count]) in children), 1)
            name = ".".join(parts[:part_count])
            parts = parts[part_count:]
            child = children.get(name)
            if child is None or self._definition_sites.get(id(child)) != (node, name):
                child = _to_node({}) if child is None else copy.copy(child)
                child.value = copy.copy(child.value)
                _set_child(node, name, child, dotted_key)
            if not parts or child.tag.endswith(":null"):
                replacement = _to_node({}) if parts else value
                # Replace the node in place, so that its aliases see the new value.
                child.__class__ = replacement.__class__
                child.__dict__ = replacement.__dict__
            node = child

    def _index_definition_sites(self, node: yaml.Node) -> None:
        if isinstance(node, yaml.MappingNode):
            entries = [(str(key.value), child) for key, child in node.value]
        else:
            entries = list(_get_children(node).items())
        for name, child in entries:
            if id(child) not in self._definition_sites:
                self._definition_sites[id(child)] = node, name
                self._index_definition_sites(child)


def _set_child(node: yaml.Node, name: str, child: yaml.Node, dotted_key: str) -> None:
    """Store `child` under the key or index `name` of `node`. `dotted_key` is for the error message."""
    if isinstance(node, yaml.MappingNode):
        for index, (key, _) in enumerate(node.value):
            if str(key.value) == name:
                node.value[index] = (copy.copy(key), child)
                return
        node.value.append((_to_node(name), child))
    elif not isinstance(node, yaml.SequenceNode):
        raise ValueError(f"cannot set {dotted_key}: the parent of `{name}` is a scalar, not a mapping")
    elif name.isdecimal() and int(name) < len(node.value):
        node.value[int(name)] = child
    else:
        raise ValueError(f"cannot set {dotted_key}: the parent of `{name}` is a list with no such index")
