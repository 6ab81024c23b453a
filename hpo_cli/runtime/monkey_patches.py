"""Detects what an import replaces in earlier modules and classes, so that a trial sees it only after that import."""

from __future__ import annotations

import operator
import sys
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from .libraries import get_namespace, is_package_path
from .state_watches import HEAP_TYPE_FLAG, MISSING, SCALAR_TYPES, is_same_value

_IMMUTABLE_TYPE_FLAG = 1 << 8


class Patch(NamedTuple):
    """The entry or attribute `name` of `owner`, a dict or a class, has changed from `original` to `replacement`."""

    owner: Any
    name: Any
    original: Any
    replacement: Any

    def undo(self) -> None:
        self._replace_value(self.replacement, self.original)

    def redo(self) -> None:
        self._replace_value(self.original, self.replacement)

    def _replace_value(self, expected: Any, value: Any) -> None:
        """Assign `value`, unless something else has replaced `expected`."""
        if issubclass(type(self.owner), dict):
            if dict.get(self.owner, self.name, MISSING) is not expected:
                return
            if value is MISSING:
                dict.__delitem__(self.owner, self.name)
            else:
                dict.__setitem__(self.owner, self.name, value)
        elif vars(self.owner).get(self.name, MISSING) is expected:
            if value is MISSING:
                delattr(self.owner, self.name)
            else:
                setattr(self.owner, self.name, value)


class ModuleSnapshot:
    """The attributes of every module that is imported now, and the entries of the public dicts among them."""

    def __init__(self) -> None:
        namespaces = [get_namespace(module) for module in list(sys.modules.values())]
        self._namespaces = {
            id(namespace): (namespace, namespace.copy())
            for namespace in namespaces
            if not str(namespace.get("__name__")).startswith(("__main__", __package__))
        }
        self._dicts = {
            id(value): (value, dict(dict.items(value)))
            for namespace, _ in self._namespaces.values()
            if namespace.get("__name__") not in ("sys", "posix")
            for name, value in namespace.items()
            if issubclass(type(value), dict) and _is_public(name) and id(value) not in self._namespaces
        }

    def find_patches(self) -> list[Patch]:
        """Return the changes that can be undone.

        Those of private data cannot: it may be a flag that says that native code has been initialized.
        """
        patches = [
            change
            for change in _iter_changes(self._namespaces.values())
            if not issubclass(type(change.replacement), ModuleType)
            and (_is_public(change.name) or callable(change.original))
        ]
        return patches + [change for change in _iter_changes(self._dicts.values()) if change.original is not MISSING]

    def find_private_setting(self, new_module_names: Collection[str]) -> str | None:
        """Return a private scalar that has changed in an installed package which has none of `new_module_names`."""
        own_packages = {name.partition(".")[0] for name in new_module_names}
        for namespace, name, original, value in _iter_changes(self._namespaces.values()):
            module_name = str(namespace.get("__name__"))
            is_foreign = module_name.partition(".")[0] not in own_packages
            is_setting = not _is_public(name) and original is not MISSING and type(value) in SCALAR_TYPES
            if is_setting and is_foreign and is_package_path(str(namespace.get("__file__"))):
                return f"{module_name}.{name}"
        return None


class ClassSnapshot:
    """The attributes of every class that exists now. With torch imported, taking one costs tens of milliseconds."""

    def __init__(self) -> None:
        self._attributes: dict[int, tuple[type, dict[str, Any]]] = {}
        pending_classes: list[type] = [object]
        while pending_classes:
            owner = pending_classes.pop()
            if id(owner) not in self._attributes:
                self._attributes[id(owner)] = owner, vars(owner).copy()
                pending_classes += type.__subclasses__(owner)

    def find_patches(self) -> list[Patch]:
        """Return the methods and properties that have been replaced or overridden since."""
        return [
            Patch(owner, name, attributes.get(name, MISSING), value)
            for owner, attributes in self._attributes.values()
            if owner.__flags__ & (HEAP_TYPE_FLAG | _IMMUTABLE_TYPE_FLAG) == HEAP_TYPE_FLAG
            for name, value in vars(owner).items()
            if attributes.get(name, MISSING) is not value
            and hasattr(type(value), "__get__")
            and (name in attributes or any(name in vars(base) for base in owner.__mro__[1:]))
        ]


def _iter_changes(copies: Collection[tuple[dict[Any, Any], dict[Any, Any]]]) -> Iterator[Patch]:
    """Yield the replaced entries, and the added scalars, of each dict in `copies` with respect to its copy."""
    for mapping, copy in copies:
        if len(copy) == dict.__len__(mapping) and all(map(operator.is_, dict.values(mapping), copy.values())):
            continue
        for name, value in list(dict.items(mapping)):
            original = copy.get(name, MISSING)
            if not is_same_value(value, original) and (original is not MISSING or type(value) in SCALAR_TYPES):
                yield Patch(mapping, name, original, value)


def _is_public(name: object) -> bool:
    return not str(name).startswith("_")
