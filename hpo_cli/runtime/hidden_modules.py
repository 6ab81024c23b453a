"""In a forked trial, hides the preloaded modules until the trial imports them.

A script may set a variable or extend `sys.path` just before an import. So each preloaded step is checked at the moment
when a new interpreter would have run it. Imports that were not preloaded are reported, for the server to add.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any, NoReturn

from .import_hooks import find_spec_after
from .libraries import get_namespace, is_inside_library_import, is_library_spec
from .library_settings import read_tensor_defaults
from .preloading import ImportRequest, ImportStep, Preloader, apply_variables, diff_variables
from .seeding import get_seeder


class HiddenModules:
    """A meta path finder and loader for the steps of `preloader`, which it undoes until they are imported.

    Args:
        preloader: The server's preloader.
        on_mismatch: Called with the requests before a step that would have run differently, and with the reason.
        on_request: Called with each import of a library that was not preloaded.
    """

    def __init__(
        self,
        preloader: Preloader,
        on_mismatch: Callable[[list[ImportRequest], str], NoReturn],
        on_request: Callable[[ImportRequest], None],
    ) -> None:
        self._steps = preloader.steps
        self._on_mismatch = on_mismatch
        self._on_request = on_request
        self._revealed_count = 0
        self._lock = threading.RLock()
        self._step_indices: dict[str, int] = {}
        for index, step in reversed(list(enumerate(self._steps))):
            self._step_indices.update(dict.fromkeys(step.modules, index))
            for name in step.modules:
                sys.modules.pop(name, None)
            step.undo_attributes()

    def install(self, server_environment: dict[str, str], changes: dict[str, str | None]) -> None:
        """Start to intercept imports, in a trial that starts with `changes` to `server_environment`."""
        self._environment_layers = server_environment, changes
        sys.meta_path.insert(0, self)

    @functools.cached_property
    def _trial_environment(self) -> dict[str, str]:
        server_environment, changes = self._environment_layers
        return {name: value for name, value in {**server_environment, **changes}.items() if value is not None}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        caller = sys._getframe(2) if sys._getframe(1).f_code.co_name == "_find_spec" else None
        is_import = caller is not None and caller.f_code.co_name == "_find_and_load_unlocked"
        if self._step_indices.get(name, -1) >= self._revealed_count:
            return ModuleSpec(name, self) if is_import else None  # type: ignore[arg-type]
        if not is_import or is_inside_library_import(caller):
            return None
        spec = find_spec_after(self, name, path)
        if spec and is_library_spec(spec):
            variables = diff_variables(self._trial_environment, dict(os.environ))
            search_path = [entry for entry in sys.path if isinstance(entry, str)]
            self._on_request(ImportRequest(name, (), variables, search_path, _get_directory()))
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Let the import system create a placeholder. It returns whatever is in `sys.modules` after `exec_module`."""

    def exec_module(self, placeholder: Any) -> None:
        with self._lock:
            name = placeholder.__name__
            while self._revealed_count <= self._step_indices[name]:
                step = self._steps[self._revealed_count]
                difference = self._find_difference(step, is_skipped=name not in step.modules)
                if difference:
                    requests = [step.request for step in self._steps[: self._revealed_count]]
                    self._on_mismatch(requests, f"importing {step.request.module_name} depends on {difference}")
                self._reveal_step(step)
            # Another thread may have revealed the step before the placeholder was inserted.
            sys.modules[name] = self._steps[self._step_indices[name]].modules[name]

    def reveal_all(self) -> None:
        """Make every module visible without checks, for the exit handlers of those that were never imported."""
        for step in self._steps[self._revealed_count :]:
            sys.modules.update(step.modules)
        self._revealed_count = len(self._steps)
        self._on_request = lambda request: None

    def _find_difference(self, step: ImportStep, is_skipped: bool) -> str | None:
        """Return why `step` does not fit this trial. `is_skipped` says that the trial has asked for a later one."""
        if is_skipped and step.patches:
            return "the trial, and patches another library"
        change = next(filter(None, (watch.find_change() for watch in step.dependencies)), None)
        if change:
            return f"{change}, which the trial has changed"
        for name in sys.modules.keys() & step.inputs.searched_names:
            if get_namespace(sys.modules[name]).get("__spec__") is None:  # No import has put it there.
                return f"sys.modules[{name!r}], which the trial has set"
        if step.tensor_defaults != read_tensor_defaults():
            return "the default floating-point type or device"
        return step.inputs.find_deleted_path() or step.inputs.find_difference(self._trial_environment)

    def _reveal_step(self, step: ImportStep) -> None:
        self._revealed_count += 1
        sys.modules.update(step.modules)
        step.redo_attributes()
        apply_variables(step.variables)
        step.extend_search_path(sys.path)
        step.random_draws.replay()
        get_seeder().seed_revealed_modules(step.modules)


def _get_directory() -> str:
    try:
        return os.getcwd()
    except OSError:  # The trial has deleted it.
        return os.sep
