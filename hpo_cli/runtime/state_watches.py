"""Snapshots of single namespaces and containers, which a fork server takes and its children compare."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Collection, Mapping
from types import FunctionType, ModuleType
from typing import Any

MISSING = object()
"""The value of an attribute that a namespace does not have."""
SCALAR_TYPES = frozenset((bool, int, float, str, bytes))
HEAP_TYPE_FLAG = 1 << 9
"""It is in the `__flags__` of a class that was created at run time."""


class ContentsWatch:
    """Watches the values that `read_values` returns. `label` is an expression that leads to them."""

    def __init__(self, label: str, read_values: Callable[[], list[Any]]) -> None:
        self._label = label
        self._read_values = read_values
        self._expected: list[Any] = []

    def take_snapshot(self) -> None:
        self._expected = self._read_values()

    def find_change(self) -> str | None:
        """Return the label if the values differ from the snapshot."""
        values = self._read_values()
        expected = self._expected
        if len(values) != len(expected):
            return self._label
        is_unchanged = all(map(operator.is_, values, expected)) or all(map(is_same_value, values, expected))
        return None if is_unchanged else self._label


class AttributeWatch:
    """Watches the attributes in `namespace` that are in `names`, or that hold a public scalar.

    Code can read the latter without naming them, as `vars(settings)` does. `is_lazy` says that the namespace is that of
    a module with `__getattr__`, which may store each attribute when it is first used.
    """

    def __init__(self, label: str, namespace: Mapping[str, Any], names: Collection[str], is_lazy: bool) -> None:
        self._label = label
        self._namespace = namespace
        self._names = names
        self._is_lazy = is_lazy
        self._expected: dict[str, Any] = {}
        self._size = 0

    def take_snapshot(self) -> None:
        self._size = len(self._namespace)
        self._expected = {
            name: value
            for name, value in self._namespace.items()
            if name in self._names or (type(value) in SCALAR_TYPES and str(name)[:1] != "_")
        }

    def find_change(self) -> str | None:
        """Return an expression for an attribute that differs from the snapshot, if any."""
        namespace = self._namespace
        expected = self._expected
        if len(namespace) == self._size and all(map(operator.is_, map(namespace.get, expected), expected.values())):
            return None
        new_names = [name for name in list(namespace) if name not in expected and name in self._names]
        for name in (*expected, *new_names):
            value = namespace.get(name, MISSING)
            if is_same_value(value, expected.get(name, MISSING)):
                continue
            if self._is_lazy and name not in expected and not _is_script_value(value):
                continue
            if expected.get(name) is not None or not _is_created_on_use(name, value):
                return f"{self._label}.{name}"
        return None


def _is_script_value(value: object) -> bool:
    """Return whether `value` is a scalar, or a class or function that no library defines, as in `np.int = int`."""
    is_definition = issubclass(type(value), (type, FunctionType))
    return type(value) in SCALAR_TYPES or (is_definition and value.__module__ in ("builtins", "__main__"))


def _is_created_on_use(name: str, value: object) -> bool:
    """Return whether a new attribute is no setting: a module, a thread, a lock, or one like `__warningregistry__`."""
    if issubclass(type(value), (ModuleType, threading.Thread)):
        return True
    return name.rpartition("_")[2] == "lock" or (name.startswith("__") and not callable(value))


def is_same_value(value: object, expected: object) -> bool:
    """Return whether the two are one object or equal scalars. Any other `__eq__` could run arbitrary code."""
    return value is expected or (type(value) is type(expected) and type(value) in SCALAR_TYPES and value == expected)
