"""Imports libraries in the fork server, as a sequence of steps that a trial can later adopt one by one."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from .executed_code import ExecutedCode
from .fork_safety import find_fork_hazard
from .import_dependencies import find_dependencies
from .import_hooks import call_after_import
from .import_inputs import ImportInputs
from .import_paths import PathRecorder
from .libraries import get_namespace, is_library_path
from .library_settings import read_tensor_defaults
from .monkey_patches import ClassSnapshot, ModuleSnapshot, Patch
from .randomness import RandomDraws, UnseededGenerators
from .state_watches import AttributeWatch, ContentsWatch

_NVML_CHECK_VARIABLE = "PYTORCH_NVML_BASED_CUDA_CHECK"
"""With this, `torch.cuda.is_available()` does not initialize CUDA."""

_ORDERED_STATE: dict[str, Callable[[Any], object]] = {
    "logging": lambda logging: (logging.root.level, list(logging.root.handlers)),
    "numpy.random": lambda random: (random.get_state()[1].tobytes(), random.get_state()[2]),
    "torch": lambda torch: (torch.get_default_dtype(), torch.get_rng_state().tolist()),
}
"""State that scripts set too. If an import changes it, the result depends on which of them comes first."""


class ImportRequest(NamedTuple):
    """An import that a trial made, or is about to make. It is sent between processes as a plain tuple."""

    module_name: str
    from_names: Sequence[str]
    variables: dict[str, str | None]
    """The changes to the environment that the trial had made by then. None removes a variable."""
    search_path: list[str]
    directory: str
    is_leading: bool = False
    """Whether the program's source shows that every trial makes it before it has run any code of its own."""


class ImportStep:
    """One completed `request`: the modules that it loaded, what it read, and its effects on the process."""

    def __init__(self, request: ImportRequest, inputs: ImportInputs) -> None:
        self.request = request
        self.inputs = inputs
        self.tensor_defaults = read_tensor_defaults()
        """Native code reads these whenever it creates a tensor, so `dependencies` cannot see that."""
        self.dependencies: list[AttributeWatch | ContentsWatch] = []
        """The state of earlier modules that it can have read. A trial cannot change that before a leading import."""
        self.random_draws = RandomDraws()
        self.modules: dict[str, Any] = {}
        self.variables: dict[str, str | None] = {}
        self.added_paths: list[tuple[bool, str]] = []
        """The new entries of `sys.path`, each with whether it was put first."""
        self.aliases: list[tuple[dict[str, Any], str, Any]] = []
        """The namespace, name and value of each attribute that leads to this step from an earlier module."""
        self.patches: list[Patch] = []
        """What it replaced in earlier modules and classes."""

    def undo_attributes(self) -> None:
        """Remove the `aliases` and `patches` from earlier modules."""
        for namespace, name, _ in self.aliases:
            namespace.pop(name, None)
        for patch in self.patches:
            patch.undo()

    def redo_attributes(self) -> None:
        for namespace, name, value in self.aliases:
            namespace.setdefault(name, value)
        for patch in self.patches:
            patch.redo()

    def extend_search_path(self, search_path: list[str]) -> None:
        """Add to `search_path` what this step added to `sys.path`."""
        for is_first, entry in self.added_paths:
            search_path.insert(0 if is_first else len(search_path), entry)


class UnsafeImportError(Exception):
    """An import has made this process unfit to fork trials from."""


class Preloader:
    """Runs import requests. Between them, the environment, directory and `sys.path` are those that a trial starts with.

    Args:
        list_own_descriptors: Returns the file descriptors that no import has opened.
    """

    def __init__(self, list_own_descriptors: Callable[[], set[int]]) -> None:
        self.steps: list[ImportStep] = []
        self.unseeded_generators = UnseededGenerators()
        self._path_recorder = PathRecorder()
        self._list_own_descriptors = list_own_descriptors
        self._ordered_state: dict[str, object] = {}
        self._attribute_counts: dict[str, int] = {}
        """The size of each module's namespace before the steps that followed it."""
        for module_name in _ORDERED_STATE:
            call_after_import(module_name, functools.partial(self._record_initial_state, module_name))

    def run_request(self, request: ImportRequest) -> None:
        """Import `request` and append its step. Raises UnsafeImportError if that step cannot be preloaded."""
        if request.is_leading:  # No code of a trial runs before it, to change its inputs or to see its effects.
            step = self._run_import(request, contextlib.nullcontext())
        else:
            step = self._run_observed_import(request)
        hazard = self._find_side_effect(step) or find_fork_hazard(self._list_own_descriptors())
        if hazard:
            raise UnsafeImportError(f"importing {request.module_name} {hazard}")
        if step.modules or step.patches:
            self.steps.append(step)

    def _run_observed_import(self, request: ImportRequest) -> ImportStep:
        """Import `request`, and find what it replaces in earlier modules and what it can have read from them."""
        class_snapshot = ClassSnapshot() if request.module_name.partition(".")[0] not in sys.modules else None
        module_snapshot = ModuleSnapshot()
        executed_code = ExecutedCode()
        step = self._run_import(request, executed_code.record_calls())
        try:
            step.patches = module_snapshot.find_patches() + (class_snapshot.find_patches() if class_snapshot else [])
            step.dependencies = find_dependencies(executed_code, step.modules)
            setting = module_snapshot.find_private_setting(step.modules)
        except Exception as error:  # A library's object may misbehave when it is inspected.
            raise UnsafeImportError(f"importing {request.module_name} cannot be inspected: {error!r}") from None
        if setting:
            raise UnsafeImportError(f"importing {request.module_name} changes {setting}")
        return step

    def _run_import(self, request: ImportRequest, recording: contextlib.AbstractContextManager[None]) -> ImportStep:
        self._count_attributes()
        self._ordered_state = _read_ordered_state()
        initial_names = set(sys.modules)
        base_environment = dict(os.environ)
        with _enter_request_context(request):
            step = ImportStep(request, ImportInputs(base_environment))
            with self.observe_import(step.inputs), step.random_draws.record_draws(), recording:
                _try_import(request)
            step.variables = diff_variables(step.inputs.environment, dict(os.environ))
            new_paths = [entry for entry in sys.path if entry not in request.search_path]
            step.added_paths = [(sys.path.index(entry) < len(new_paths), entry) for entry in new_paths]
        step.modules = {name: module for name, module in sys.modules.items() if name not in initial_names}
        gc.freeze()
        return step

    def add_earlier_effects(self, request: ImportRequest) -> ImportRequest:
        """Return the predicted `request` with the variables and search path that the steps so far would leave."""
        variables: dict[str, str | None] = {}
        search_path = list(request.search_path)
        for step in self.steps:
            variables.update(step.variables)
            step.extend_search_path(search_path)
        return request._replace(variables=variables, search_path=search_path)

    @contextlib.contextmanager
    def observe_import(self, inputs: ImportInputs) -> Iterator[None]:
        """Record the block's reads, new paths and unseeded generators, and keep torch from initializing CUDA."""
        is_check_forced = _NVML_CHECK_VARIABLE not in os.environ
        if is_check_forced:
            os.environ[_NVML_CHECK_VARIABLE] = "1"
        encoded_variables = vars(os.environ)["_data"]
        encoded_name = os.fsencode(_NVML_CHECK_VARIABLE)
        # A new object, so that an identical assignment by a library such as Lightning can be recognized.
        marker = encoded_variables[encoded_name] = _EncodedValue(encoded_variables[encoded_name])
        try:
            path_recording = self._path_recorder.record_paths(inputs)
            with self.unseeded_generators.record_creations(), path_recording, inputs.record_reads():
                yield
        finally:
            if is_check_forced and encoded_variables.get(encoded_name) is marker:
                del os.environ[_NVML_CHECK_VARIABLE]

    def take_snapshots(self) -> None:
        """Record the state in which a trial that has changed nothing reaches each step."""
        self._find_aliases()
        for step in reversed(self.steps):
            step.undo_attributes()
        for step in self.steps:
            for watch in step.dependencies:
                watch.take_snapshot()
            step.redo_attributes()

    def _find_aliases(self) -> None:
        """Assign to each step the attributes that later imports added to earlier modules, and that lead into it.

        These are submodules, and the cached attributes of lazy modules. A trial that used one before it had imported
        the step would run code whose modules are not in `sys.modules`.
        """
        step_indices = {name: index for index, step in enumerate(self.steps) for name in step.modules}
        for step in self.steps:
            step.aliases.clear()
        for module_name, initial_count in self._attribute_counts.items():
            namespace = get_namespace(sys.modules.get(module_name))
            for name in list(namespace)[initial_count:] if len(namespace) > initial_count else ():
                index = step_indices.get(_get_defining_module_name(namespace[name]), -1)
                if index > step_indices.get(module_name, -1):
                    self.steps[index].aliases.append((namespace, name, namespace[name]))

    def _count_attributes(self) -> None:
        for name in sys.modules.keys() - self._attribute_counts.keys():
            self._attribute_counts[name] = len(get_namespace(sys.modules[name]))

    def _record_initial_state(self, module_name: str, module: Any) -> None:
        self._ordered_state[module_name] = _ORDERED_STATE[module_name](module)

    def _find_side_effect(self, step: ImportStep) -> str | None:
        for module in step.modules.values():
            spec = get_namespace(module).get("__spec__")
            if getattr(spec, "has_location", False) is True and not is_library_path(spec.origin):  # type: ignore[union-attr]
                return f"imports {spec.origin}"  # type: ignore[union-attr]
        if not step.random_draws.is_replayable:
            return "seeds the `random` module"
        for module_name, state in _read_ordered_state().items():
            if self._ordered_state.get(module_name, state) != state:
                return f"changes the global state of {module_name}"
        return None


class _EncodedValue(bytes):
    pass


def _read_ordered_state() -> dict[str, object]:
    """Return the result of each getter in `_ORDERED_STATE` whose module is imported, by module name."""
    state = {}
    for module_name, get_state in _ORDERED_STATE.items():
        if module_name in sys.modules:
            with contextlib.suppress(AttributeError):  # It is another version, or is still being imported.
                state[module_name] = get_state(sys.modules[module_name])
    return state


def diff_variables(old: dict[str, str], new: dict[str, str]) -> dict[str, str | None]:
    """Return the changes that turn the environment `old` into `new`."""
    return {name: new.get(name) for name, _ in old.items() ^ new.items()}


def apply_variables(changes: dict[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def _enter_request_context(request: ImportRequest) -> Iterator[None]:
    environment = dict(os.environ)
    search_path = list(sys.path)
    directory = os.getcwd()
    apply_variables(request.variables)
    sys.path[:] = request.search_path
    with contextlib.suppress(OSError):  # The step records the directory that it really ran in.
        os.chdir(request.directory)
    try:
        yield
    finally:
        apply_variables(diff_variables(dict(os.environ), environment))
        sys.path[:] = search_path
        os.chdir(directory)


def _try_import(request: ImportRequest) -> None:
    """Modules that loaded before an error stay loaded in a new interpreter too. The trial retries the rest."""
    with contextlib.suppress(BaseException):
        __import__(request.module_name, fromlist=request.from_names)


def _get_defining_module_name(value: object) -> str:
    if issubclass(type(value), ModuleType):
        return str(get_namespace(value).get("__name__"))
    return str(value.__module__) if issubclass(type(value), (type, FunctionType)) else ""
