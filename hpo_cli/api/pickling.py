"""Pickles any callable, with the data that it refers to, for the workers and for later launches."""

import functools
import io
import linecache
import marshal
import operator
import os
import pickle
import random
import sys
from contextlib import ExitStack
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from hpo_cli.api.digest import UnpicklableError, compute_digest
from hpo_cli.running.pickled_callable import PickledCallable
from hpo_cli.runtime.libraries import get_namespace, is_library_path
from hpo_cli.runtime.library_settings import read_changed_settings
from hpo_cli.runtime.pickled_target import PickleHeader, get_python_version, wrap_in_cache

_MIN_OUT_OF_BAND_BYTES = 1 << 16
_GLOBAL_GENERATOR_NAMES = {random.__name__: "_inst", "numpy.random.mtrand": "_rand"}
"""The generators that each trial seeds. After `from random import gauss`, a function refers to one of them."""


class _CallablePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Extends cloudpickle, and collects what the worker needs beside the pickle. `cleanup` undoes its registrations."""

    def __init__(self, file: io.BytesIO, cleanup: ExitStack) -> None:
        super().__init__(file, protocol=5, buffer_callback=self._add_buffer)
        self._cleanup = cleanup
        self._checked_package_names = {"__main__"}
        self.buffers: list[memoryview] = []
        self.code_file_names: set[str] = set()
        self.main_definitions: dict[str, Any] = {}
        """The pickled classes and functions that the script or notebook defines at its top level."""
        self._generator_references = {
            id(getattr(sys.modules[module_name], name)): (getattr, (sys.modules[module_name], name))
            for module_name, name in _GLOBAL_GENERATOR_NAMES.items()
            if module_name in sys.modules
        }

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._generator_references:
            return self._generator_references[id(value)]
        if isinstance(value, CodeType):  # cloudpickle would discard the file name, which tracebacks need.
            self.code_file_names.add(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, functools._lru_cache_wrapper) and _is_local_definition(value):
            return wrap_in_cache, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, type | FunctionType):
            name = value.__name__
            if vars(sys.modules["__main__"]).get(name) is value:
                self.main_definitions[name] = value
        if isinstance(value, type | FunctionType | ModuleType):
            self._check_module(value.__name__ if isinstance(value, ModuleType) else value.__module__)
        return super().reducer_override(value)

    def _check_module(self, module_name: str | None) -> None:
        """Pickle the contents of `module_name` by value if it was loaded from a path, so that no import finds it."""
        package_name = str(module_name).partition(".")[0]
        if package_name in self._checked_package_names:
            return
        self._checked_package_names.add(package_name)
        package = sys.modules.get(package_name)
        path = get_namespace(package).get("__file__")
        if not path or is_library_path(path) or package_name in cloudpickle.list_registry_pickle_by_value():
            return
        if not any(finder.find_spec(package_name, None) for finder in sys.meta_path):
            cloudpickle.register_pickle_by_value(package)
            self._cleanup.callback(cloudpickle.unregister_pickle_by_value, package)

    def _add_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        """Keep `buffer` out of band if it is large. Return whether it must be pickled in band instead."""
        view = buffer.raw()
        if view.nbytes < _MIN_OUT_OF_BAND_BYTES:
            return True
        self.buffers.append(view)
        return False


def _is_local_definition(value: Any) -> bool:
    """Return whether a worker could not import `value` by its name."""
    if value.__module__ == "__main__":
        return True
    try:
        return operator.attrgetter(value.__qualname__)(sys.modules[value.__module__]) is not value
    except AttributeError, KeyError:
        return True


def pickle_callable(target: Any) -> PickledCallable:
    """Return `target` as the contents of a file. Raises UnpicklableError, which names the offending object."""
    file = io.BytesIO()
    with ExitStack() as cleanup:
        pickler = _CallablePickler(file, cleanup)
        digest = compute_digest(target, pickler)  # This visits every object, and so completes `main_definitions`.
        try:
            pickler.dump((target, dict(pickler.main_definitions)))
        except Exception as error:  # An object's own `__reduce__` may raise anything.
            raise UnpicklableError(target, error) from error
    source_lines = {name: linecache.getlines(name) for name in pickler.code_file_names if not is_library_path(name)}
    header = _build_header(digest)._replace(
        source_lines=source_lines,
        pickle_size=file.tell(),
        buffer_sizes=[buffer.nbytes for buffer in pickler.buffers],
    )
    return PickledCallable(header, file.getvalue(), pickler.buffers)


def create_placeholder() -> PickledCallable:
    """Return the file contents for a callable that cannot be pickled. It counts as changed at every launch."""
    return PickledCallable(_build_header(digest=os.urandom(8).hex()))


def _build_header(digest: str) -> PickleHeader:
    search_path = [os.path.abspath(directory) for directory in sys.path]
    settings = read_changed_settings()
    return PickleHeader(
        "".join([digest, *(f",{name}={value}" for name, value in settings.items())]),
        get_python_version(),
        search_path=[directory for directory in search_path if not is_library_path(directory + os.sep)],
        main_path=getattr(sys.modules["__main__"], "__file__", None),
        source_lines={},
        pickle_size=0,
        buffer_sizes=[],
        library_settings=settings,
    )
