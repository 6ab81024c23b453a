"""Finds the state of earlier modules that an import can have read, so that a trial can tell if it has changed any.

Reads of attributes and items cannot be intercepted. So that state is over-approximated: it is whatever can be reached
from the code that the import ran, through the names in that code. A false positive only preloads less.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from .executed_code import CodeRun, ExecutedCode
from .libraries import get_namespace
from .state_watches import HEAP_TYPE_FLAG, MISSING, SCALAR_TYPES, AttributeWatch, ContentsWatch

_COLLECTION_TYPES = (list, set, collections.deque, bytearray)
_GETTER_NAME = re.compile(r"(?:get|is)(.+)")
_CACHE_NAME = re.compile(r"(?:cache|memo)s?[\d_]*$", re.IGNORECASE)
_MAX_BUFFER_BYTES = 1 << 16
_MAX_FOLLOWED_VALUES = 64
"""A larger container is a registry. Its entries are compared, but only those with a named key are followed."""
_VARARGS_FLAG = 1 << 2

_MESSAGE_MODULES = ("logging", "warnings", "_warnings", "_py_warnings")
"""Most imports use these, and most scripts configure them, but they decide only which messages are printed."""
_BOOKKEEPING_MODULES = (
    "threading",
    "weakref",
    "_weakrefset",
    "multiprocessing.util",
    "multiprocessing.resource_tracker",
    "importlib._bootstrap",
    "_frozen_importlib",
)
"""These record which threads, objects and locks exist."""
_IGNORED_MODULES = frozenset((*_MESSAGE_MODULES, *_BOOKKEEPING_MODULES))
_IGNORED_ATTRIBUTES = {
    "os": ("environ", "environb"),
    "posix": ("environ",),
    "typing": ("_overload_registry",),
    "sys": ("argv", "orig_argv", "path", "modules", "meta_path", "stdout", "stderr", "__stdout__", "__stderr__"),
}
"""`ImportInputs` compares those of `os` and `sys` more precisely. Only type checkers read the overloads."""


def find_dependencies(
    executed_code: ExecutedCode, new_modules: Mapping[str, Any]
) -> list[AttributeWatch | ContentsWatch]:
    """Return watches on what the import that ran `executed_code` and loaded `new_modules` can have read."""
    return _StateWalker(executed_code, new_modules).find_watches()


class _Scope(NamedTuple):
    """A module or class, `owner`, that the executed code can have reached by name."""

    owner: Any
    nested_owners: dict[str, Any]
    """The modules and classes among its attributes."""
    bases: list[type]
    names: set[str] | None
    """The names that can have been looked up in it. None if the import created it."""


class _StateWalker:
    """Follows the names of each code object through modules and classes, and from there through other objects.

    Those objects are passed between functions, so their attributes are followed if any executed code names them.
    """

    def __init__(self, executed_code: ExecutedCode, new_modules: Mapping[str, Any]) -> None:
        self._executed_code = executed_code
        self._new_module_names = set(new_modules)
        self._all_names = set(new_modules)
        self._scopes: dict[int, _Scope] = {}
        self._watches: list[AttributeWatch | ContentsWatch] = []
        self._pending: collections.deque[tuple[str, Any]] = collections.deque()
        self._visited_ids: set[int] = set()

    def find_watches(self) -> list[AttributeWatch | ContentsWatch]:
        for run in self._executed_code.runs.values():
            if run.namespace.get("__name__") not in _IGNORED_MODULES:
                self._follow_names(run)
        for owner, _, _, names in self._scopes.values():
            if names is None:
                continue
            if issubclass(type(owner), ModuleType):
                self._watch_module(owner, names)
            else:
                self._watch_class(owner, self._all_names if self._is_class_used(owner) else names)
        while self._pending:
            self._visit_object(*self._pending.popleft())
        for function in self._executed_code.native_functions:
            self._watch_getter(function, get_namespace(function.__self__))
        return self._watches

    def _follow_names(self, run: CodeRun) -> None:
        """Add the names in `run` to each module and class that it can have reached."""
        names = run.list_names()
        self._all_names |= names
        owners = run.list_root_modules(names)
        visited_ids = set()
        while owners:
            owner = owners.pop()
            if id(owner) in visited_ids:
                continue
            visited_ids.add(id(owner))
            scope = self._scopes.get(id(owner)) or self._add_scope(owner)
            if scope.names is not None:
                scope.names.update(names)
            owners += scope.bases
            owners += map(scope.nested_owners.get, scope.nested_owners.keys() & names)

    def _add_scope(self, owner: Any) -> _Scope:
        is_module = issubclass(type(owner), ModuleType)
        namespace: Mapping[str, Any] = get_namespace(owner) if is_module else vars(owner)
        module_name = namespace.get("__name__" if is_module else "__module__")
        is_earlier = type(module_name) is str and module_name not in self._new_module_names
        scope = self._scopes[id(owner)] = _Scope(
            owner,
            {name: value for name, value in namespace.items() if issubclass(type(value), (ModuleType, type))},
            [] if is_module else [base for base in owner.__bases__ if base is not object],
            set() if is_earlier else None,
        )
        return scope

    def _is_class_used(self, owner: type) -> bool:
        """Return whether a method of `owner` or of a new subclass has run, so that an instance may exist."""
        methods = (value.__func__ if type(value) is classmethod else value for value in vars(owner).values())
        if any(type(method) is FunctionType and self._has_run(method) for method in methods):
            return True
        subclasses: list[type] = type.__subclasses__(owner)
        return any(
            str(vars(subclass).get("__module__")) in self._new_module_names and self._is_class_used(subclass)
            for subclass in subclasses
        )

    def _has_run(self, function: FunctionType) -> bool:
        return id(function.__code__) in self._executed_code.runs

    def _visit_object(self, label: str, value: Any) -> None:
        """Watch the state that `value` holds itself, and queue the objects that it leads to."""
        kind = type(value)
        if issubclass(kind, type):
            self._watch_class(value, self._all_names)
            self._queue_objects(label, value.__bases__)
        elif kind is FunctionType:
            self._visit_function(label, value)
        elif kind is MethodType:
            self._queue_objects(label, [value.__self__, value.__func__])
        elif kind is classmethod or kind is staticmethod:
            self._queue_objects(label, [value.__func__])
        elif not _is_ignored_class(kind):
            self._visit_container(label, value)
            self._visit_instance(label, value)

    def _visit_function(self, label: str, function: FunctionType) -> None:
        if vars(function):
            self._watch_attributes(label, vars(function), self._all_names)
        if not self._has_run(function):
            return
        code = function.__code__
        self._queue_objects(label, [function.__defaults__, function.__kwdefaults__])
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if not _CACHE_NAME.search(name):
                read_cell = functools.partial(_read_descriptor, vars(CellType)["cell_contents"], cell)
                self._watch_contents(f"{label}.{name}", read_cell)
        if not (code.co_argcount or code.co_kwonlyargcount or code.co_flags & _VARARGS_FLAG):
            self._watch_getter(function, function.__globals__)

    def _visit_container(self, label: str, container: Any) -> None:
        """Read `container` through its built-in type's methods, since its own could run arbitrary code."""
        kind = type(container)
        if issubclass(kind, dict):
            self._watch_contents(label, functools.partial(_read_entries, container))
            for key, value in dict.items(container):
                if type(key) is str and key in self._all_names:
                    self._queue_objects(f"{label}[{key!r}]", [value])
        elif issubclass(kind, _COLLECTION_TYPES):
            base = next(base for base in _COLLECTION_TYPES if issubclass(kind, base))
            self._watch_contents(label, functools.partial(_read_items, base, container))
        elif issubclass(kind, tuple):
            self._queue_objects(label, tuple.__iter__(container))
        elif kind is contextvars.ContextVar:
            self._watch_contents(label, lambda: [container.get(MISSING)])
        elif kind.__name__ in ("ndarray", "array"):
            self._watch_contents(label, functools.partial(_read_buffer, container))

    def _visit_instance(self, label: str, instance: Any) -> None:
        kind = type(instance)
        if issubclass(kind, threading.local):
            self._watch_attributes(label, threading.local.__getattribute__(instance, "__dict__"), self._all_names)
        elif kind.__dictoffset__:
            self._watch_attributes(label, get_namespace(instance), self._all_names)
        if not kind.__flags__ & HEAP_TYPE_FLAG:
            return
        self._queue_objects(label, [kind])
        for base in kind.__mro__:
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if type(slot) is MemberDescriptorType and name in self._all_names:
                    self._watch_contents(f"{label}.{name}", functools.partial(_read_descriptor, slot, instance))

    def _watch_module(self, module: ModuleType, names: set[str]) -> None:
        namespace = get_namespace(module)
        module_name = namespace["__name__"]
        if module_name not in _IGNORED_MODULES and not module_name.startswith(("__main__", __package__)):
            names = names.difference(_IGNORED_ATTRIBUTES.get(module_name, ()))
            is_lazy = "__getattr__" in namespace or hasattr(type(module), "__getattr__")
            self._watch_attributes(module_name, namespace, names, is_lazy)

    def _watch_class(self, owner: type, names: set[str]) -> None:
        if names is self._all_names:
            self._visited_ids.add(id(owner))
        if owner.__flags__ & HEAP_TYPE_FLAG and not _is_ignored_class(owner):
            self._watch_attributes(f"{owner.__module__}.{owner.__name__}", vars(owner), names)

    def _watch_attributes(
        self, label: str, namespace: Mapping[str, Any], names: set[str], is_lazy: bool = False
    ) -> None:
        """Watch the attributes `names` of `namespace`, and queue the values that `_follow_names` does not follow."""
        self._watches.append(AttributeWatch(label, namespace, names, is_lazy))
        for name in names.intersection(namespace):
            value = namespace[name]
            if type(value) in SCALAR_TYPES or id(value) in self._visited_ids or id(value) in self._scopes:
                continue
            is_metadata = name.startswith("__") and not callable(value)
            if not (is_metadata or _CACHE_NAME.search(name)):
                self._queue_objects(f"{label}.{name}", [value])

    def _watch_contents(self, label: str, read_values: Callable[[], list[Any]]) -> None:
        self._watches.append(ContentsWatch(label, read_values))
        values = read_values()
        if len(values) <= _MAX_FOLLOWED_VALUES:
            self._queue_objects(f"{label}[...]", values)

    def _watch_getter(self, function: Any, namespace: Mapping[str, Any]) -> None:
        """Watch the result of `function`, which the import called, if its module's `namespace` has a setter for it.

        This covers state that native code holds, such as that of `sys.getrecursionlimit` or `numpy.geterr`.
        """
        match = _GETTER_NAME.fullmatch(function.__name__.replace("_", ""))
        if match and any(str(name).replace("_", "") == f"set{match[1]}" for name in namespace):
            label = f"{namespace.get('__name__')}.{function.__name__}()"
            self._watches.append(ContentsWatch(label, functools.partial(_read_getter, function)))

    def _queue_objects(self, label: str, values: Iterable[Any]) -> None:
        for value in values:
            kind = type(value)
            if not (kind in SCALAR_TYPES or id(value) in self._visited_ids or issubclass(kind, ModuleType)):
                self._visited_ids.add(id(value))
                self._pending.append((label, value))


def _is_ignored_class(kind: type) -> bool:
    return any(type(name := vars(base).get("__module__")) is str and name in _IGNORED_MODULES for base in kind.__mro__)


def _read_entries(mapping: dict[Any, Any]) -> list[Any]:
    return [*dict.keys(mapping), *dict.values(mapping)]


def _read_items(base: Any, collection: object) -> list[Any]:
    return list(base.__iter__(collection))


def _read_descriptor(descriptor: Any, instance: object) -> list[Any]:
    with contextlib.suppress(AttributeError, ValueError):  # The slot or cell is empty.
        return [descriptor.__get__(instance)]
    return []


def _read_buffer(array: Any) -> list[Any]:
    with contextlib.suppress(TypeError, ValueError, BufferError), memoryview(array) as view:
        if view.nbytes <= _MAX_BUFFER_BYTES:
            return [view.tobytes()]
    return []


def _read_getter(function: Callable[[], object]) -> list[Any]:
    with contextlib.suppress(Exception):  # It may need arguments.
        return [repr(function())]
    return []
