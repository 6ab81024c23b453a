"""Computes a digest of a callable's code and data that is the same in every process.

The bytes of a pickle are not: they hold line numbers, the file names of notebook cells, random class ids, memory
addresses and the hash order of sets. So this follows the same reductions as the pickler, and leaves those out.
"""

import gc
import hashlib
import marshal
import os
import pickle
import sys
from collections.abc import Iterable, Mapping
from itertools import repeat
from operator import length_hint
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

_ATOMIC_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})
_PLAIN_TYPES = _ATOMIC_TYPES | {list, tuple, dict}
_MIN_BULK_LENGTH = 64
# These limit the work on data that is cyclic or heavily shared, since `marshal` writes out each reference.
_MAX_BULK_DEPTH = 5
_MAX_BULK_LENGTH = 50_000_000
_MARSHAL_VERSION = 2  # The last one that does not record which objects are shared or interned.
_CODE_ATTRIBUTES = (
    *("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars", "co_exceptiontable"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_flags"),
)
_IGNORED_KEYS = frozenset({"__doc__", "__firstlineno__", "__slotnames__", "_cloudpickle_submodules"})
"""Entries of a function's or class's state that vary with its position, or with what else the process has done."""
_DIGEST_LENGTH = 16


class UnpicklableError(Exception):
    """`value`, which a callable refers to through the variables and attributes in `path`, cannot be pickled."""

    def __init__(self, value: Any, reason: object) -> None:
        super().__init__(reason)
        self.type_name = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
        self.path: list[str] = []


def compute_digest(target: Any, pickler: Any) -> str:
    """Return the digest of all that the cloudpickle `pickler` would save of `target`, or raise UnpicklableError."""
    try:
        return _ObjectHasher(pickler).hash_object(target).hex()[:_DIGEST_LENGTH]
    except RecursionError:  # The pickler can go deeper. A random digest errs on the side of a change.
        return os.urandom(_DIGEST_LENGTH // 2).hex()


class _ObjectHasher:
    """Hashes an object graph as a Merkle tree, so the result does not depend on which equal objects are shared."""

    def __init__(self, pickler: Any) -> None:
        self._pickler = pickler
        self._digest_by_id: dict[int, bytes] = {}
        self._visited_objects: list[Any] = []
        """Keeps the temporary objects of reductions alive, so that their ids are not reused."""

    def hash_object(self, value: Any) -> bytes:
        if type(value) in _ATOMIC_TYPES:
            return _hash_parts("atom", [marshal.dumps(value, _MARSHAL_VERSION)])
        if id(value) not in self._digest_by_id:
            self._visited_objects.append(value)
            self._digest_by_id[id(value)] = _hash_parts("cycle", [])
            self._digest_by_id[id(value)] = self._hash_compound(value)
        return self._digest_by_id[id(value)]

    def _hash_compound(self, value: Any) -> bytes:
        value_type = type(value)
        if value_type in (list, tuple):
            return self._hash_items(value_type.__name__, value)
        if value_type is dict:
            return self._hash_dict(value)
        if value_type in (set, frozenset):
            return self._hash_set(value)
        if value_type in (pickle.PickleBuffer, bytearray):
            return _hash_parts("buffer", [pickle.PickleBuffer(value).raw()])
        if value_type is TypeVar:
            return self._hash_items("type variable", [value.__name__])
        if value_type is CodeType:
            return self._hash_items("code", [getattr(value, name) for name in _CODE_ATTRIBUTES])
        if (tensor_fields := _get_tensor_fields(value)) is not None:
            return self._hash_items("tensor", tensor_fields)
        return self._hash_reduction(value)

    def _hash_items(self, label: str, items: list[Any] | tuple[Any, ...]) -> bytes:
        if _is_plain_data(items):
            return _hash_parts(label, [marshal.dumps(items, _MARSHAL_VERSION)])
        return _hash_parts(label, map(self.hash_object, items))

    def _hash_set(self, members: set[Any] | frozenset[Any]) -> bytes:
        if _is_plain_data(list(members)):
            encoded_members = map(marshal.dumps, members, repeat(_MARSHAL_VERSION))
            return _hash_parts("plain set", [b"".join(sorted(encoded_members))])
        return _hash_parts("set", sorted(map(self.hash_object, members)))

    def _hash_dict(self, mapping: dict[Any, Any]) -> bytes:
        keys = [key for key in mapping if not (type(key) is str and key in _IGNORED_KEYS)]
        try:
            values_digest = self._hash_items("values", [mapping[key] for key in keys])
        except UnpicklableError as error:
            # Every object before the offending one has its digest by now, and that one has the placeholder.
            unfinished_digest = _hash_parts("cycle", [])
            failed_keys = [key for key in keys if self._digest_by_id.get(id(mapping[key])) == unfinished_digest]
            error.path[:0] = [key for key in failed_keys[-1:] if isinstance(key, str) and not key.startswith("__")]
            raise
        return _hash_parts("dict", [self._hash_items("keys", keys), values_digest])

    def _hash_reduction(self, value: Any) -> bytes:
        reduction = self._reduce_object(value)
        if isinstance(reduction, str):  # It is imported by name. File tracking covers the project's modules.
            return self._hash_items("reference", [getattr(value, "__module__", None), reduction])
        constructor, arguments, state, list_items, dict_items = (*reduction, None, None, None)[:5]
        if isinstance(value, type) and state is not None:
            arguments = reduction[1][:-2]  # cloudpickle's random class id, and a reserved argument.
        fields = [constructor, arguments, state, list(list_items or ()), dict(dict_items or ())]
        if isinstance(value, FunctionType):  # These are also in `state`, but without the names for an error's path.
            fields.insert(0, _get_closure_variables(value))
        return self._hash_items("object", fields)

    def _reduce_object(self, value: Any) -> Any:
        """Return the tuple from which the pickler would rebuild `value`, or the name under which it imports it."""
        try:
            reduction = self._pickler.reducer_override(value)
            if reduction is not NotImplemented:
                return reduction
            if isinstance(value, type | FunctionType):
                return value.__qualname__
            reduce = self._pickler.dispatch_table.get(type(value))
            reduction = reduce(value) if reduce else value.__reduce_ex__(5)
        except RecursionError:
            raise
        except Exception as error:  # An object's own `__reduce__` may raise anything.
            raise UnpicklableError(value, error) from error
        if isinstance(reduction, str) and getattr(value, "__module__", None) == "__main__":
            raise UnpicklableError(value, "it can only be imported by name")
        return reduction


def _is_plain_data(items: list[Any] | tuple[Any, ...]) -> bool:
    """Return whether `items` can be hashed by one call of `marshal`, which is many times as fast as visiting each.

    A long sequence, such as a data set of records, is examined level by level without a loop in Python.
    """
    if len(items) < _MIN_BULK_LENGTH:
        return _ATOMIC_TYPES.issuperset(map(type, items))
    for _ in range(_MAX_BULK_DEPTH):
        types = set(map(type, items))
        if types <= _ATOMIC_TYPES:
            return True
        if not types <= _PLAIN_TYPES or sum(map(length_hint, items)) > _MAX_BULK_LENGTH:
            return False
        items = gc.get_referents(*items)
    return False


def _hash_parts(label: str, parts: Iterable[bytes | memoryview]) -> bytes:
    digest = hashlib.sha256(label.encode())
    for part in parts:
        digest.update(part)
    return digest.digest()


def _get_closure_variables(function: FunctionType) -> Mapping[str, Any]:
    """Return the cells of `function` by variable name."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _get_tensor_fields(value: Any) -> list[Any] | None:
    """Return the contents of `value` if it is a dense torch tensor, whose pickle holds a memory address."""
    torch: ModuleType | None = sys.modules.get("torch")
    if torch is None or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return None
    if value.layout != torch.strided or value.is_quantized or value.is_meta or value.is_nested:
        return None
    elements = value.detach().cpu().resolve_conj().resolve_neg().flatten()
    if elements.stride() != (1,):
        elements = elements.clone(memory_format=torch.contiguous_format)
    data = elements.view(torch.uint8).numpy()
    return [type(value), str(value.dtype), tuple(value.shape), str(value.device), value.requires_grad, data]
