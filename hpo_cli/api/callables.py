"""Decides how workers obtain a `trial.function` or `trial.trainer` that was given as an object."""

import inspect
import operator
import os
import sys
from annotationlib import Format
from collections.abc import Callable, Mapping
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from hpo_cli.core.errors import UsageError
from hpo_cli.manifest.schema import TrialConfig
from hpo_cli.running.pickled_callable import PickledCallable
from hpo_cli.runtime.failures import OPTUNA_HINT
from hpo_cli.runtime.pickled_target import call_with_constants
from hpo_cli.runtime.target_import import PICKLED_REFERENCE


class ResolvedCallable(NamedTuple):
    """A manifest without objects, and what the launch needs beside it."""

    manifest: Mapping[str, Any]
    pickled_callable: PickledCallable | None = None
    target: Any = None
    """The object that `pickled_callable` is a copy of."""


def resolve_callable(
    manifest: Mapping[str, Any], overrides: Mapping[str, Any], saved_trial: TrialConfig | None
) -> ResolvedCallable:
    """Replace the function or trainer object in `manifest`, if there is one, by a reference.

    One that an imported module defines is imported by name. Any other is pickled, since a worker could not
    recreate the state of a script or a notebook. If `saved_trial` is given, the run's own choice is kept.
    """
    trial_section = manifest.get("trial")
    if not isinstance(trial_section, Mapping):
        return ResolvedCallable(manifest)
    key = next((key for key in ("function", "trainer") if callable(trial_section.get(key))), None)
    if key is None:
        return ResolvedCallable(manifest)
    target = trial_section[key]
    if not manifest.get("search_space"):
        reject_optuna_objective(target)
    if key == "function":
        _check_signature(target)
        target, trial_section = _bind_object_arguments(target, trial_section)
    resources = manifest.get("resources")
    backend = overrides.get("resources.backend", isinstance(resources, Mapping) and resources.get("backend"))
    is_inline = backend == "inline"

    reference = _find_import_reference(target, is_inline)
    if saved_trial:
        prefers_import = reference == getattr(saved_trial, key)
    else:
        prefers_import = getattr(target, "__module__", None) != "__main__" or bool(trial_section.get("python"))
    pickled_callable = None
    if not (reference and prefers_import):
        can_import = reference is not None and saved_trial is None
        pickled_callable = _try_pickling(key, target, is_inline, can_import)
    trial_section = {**trial_section, key: PICKLED_REFERENCE if pickled_callable else reference}
    return ResolvedCallable({**manifest, "trial": trial_section}, pickled_callable, target)


def reject_optuna_objective(target: Any) -> None:
    """Raise UsageError if the code of `target` calls Optuna's `suggest_*` methods."""
    code = getattr(target, "__code__", None)
    if isinstance(code, CodeType) and any(name.startswith("suggest_") for name in code.co_names):
        raise UsageError(f"{code.co_name} calls suggest_*: {OPTUNA_HINT}")


def _check_signature(function: Callable[..., Any]) -> None:
    """Raise UsageError unless `function` can be called with one positional argument."""
    try:
        signature = inspect.signature(function, follow_wrapped=False, annotation_format=Format.FORWARDREF)
    except TypeError, ValueError:  # A built-in function may have no signature.
        return
    try:
        signature.bind({})
    except TypeError as error:
        raise UsageError(
            f"trial.function: is called with one argument, a dict of the parameters ({error}); "
            "to pass them as keywords, write `lambda params: train(**params)`"
        ) from None


def _bind_object_arguments(
    function: Callable[..., Any], trial_section: Mapping[str, Any]
) -> tuple[Callable[..., Any], Mapping[str, Any]]:
    """Move the arrays and other objects in `trial.args` into the callable, since a manifest holds only plain data."""
    args = trial_section.get("args")
    if not isinstance(args, Mapping):
        return function, trial_section
    objects = {name: value for name, value in args.items() if not _is_plain_data(value)}
    if not objects:
        return function, trial_section
    plain_args = {name: value for name, value in args.items() if name not in objects}
    return partial(call_with_constants, function, objects), {**trial_section, "args": plain_args}


def _is_plain_data(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain_data, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain_data, value))
    return isinstance(value, str | int | float | range | os.PathLike | np.generic | None)


def _try_pickling(key: str, target: Any, is_inline: bool, can_import: bool) -> PickledCallable | None:
    """Pickle `target`, the value of `trial.<key>`. Return None if that fails and workers `can_import` it instead."""
    from hpo_cli.api.digest import UnpicklableError
    from hpo_cli.api.pickling import create_placeholder, pickle_callable

    try:
        return pickle_callable(target)
    except UnpicklableError as error:
        if can_import:
            return None
        if is_inline:
            return create_placeholder()
        subject = f"it refers to `{'.'.join(error.path)}`, a" if error.path else "it is or holds a"
        raise UsageError(
            f"trial.{key}: {subject} {error.type_name}, which cannot be sent to a worker ({error}); "
            f"create that inside the {key}, or use `resources: {{backend: inline}}`"
        ) from None


def _find_import_reference(target: Any, is_inline: bool) -> str | None:
    """Return the `file.py:name` or `module:name` that leads to `target`, or None if there is none."""
    name = getattr(target, "__qualname__", None)
    module = sys.modules.get(getattr(target, "__module__", None) or "")
    module_path = getattr(module, "__file__", None)
    if not (name and module and module_path and os.path.isfile(module_path)):
        return None
    try:
        if operator.attrgetter(name)(module) is not target:
            return None
    except AttributeError:
        return None
    if module.__name__ == "__main__" or not (is_inline or module.__package__):
        return f"{os.path.relpath(module_path)}:{name}"
    return f"{module.__name__}:{name}"
