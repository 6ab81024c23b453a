"""The process-wide settings that change a library's results, which a worker copies from the caller of `run`."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple


class _Setting(NamedTuple):
    """`read` and `write` receive the imported `module_name`."""

    module_name: str
    default: object
    read: Callable[[Any], object]
    write: Callable[[Any, Any], object]


_SETTINGS = {
    "torch.dtype": _Setting(
        "torch",
        "float32",
        lambda torch: str(torch.get_default_dtype()).rpartition(".")[2],
        lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
    ),
    "torch.device": _Setting(
        "torch",
        "cpu",
        lambda torch: torch.empty(0).device.type,  # `get_default_device` would import a module.
        lambda torch, name: torch.set_default_device(name),
    ),
    "torch.matmul_precision": _Setting(
        "torch",
        "highest",
        lambda torch: torch.get_float32_matmul_precision(),
        lambda torch, precision: torch.set_float32_matmul_precision(precision),
    ),
    "jax.x64": _Setting(
        "jax",
        False,
        lambda jax: bool(jax.config.jax_enable_x64),
        lambda jax, is_enabled: jax.config.update("jax_enable_x64", is_enabled),
    ),
    "keras.floatx": _Setting(
        "keras",
        "float32",
        lambda keras: keras.backend.floatx(),
        lambda keras, name: keras.backend.set_floatx(name),
    ),
    "keras.policy": _Setting(
        "keras",
        "float32",
        lambda keras: keras.mixed_precision.global_policy().name,
        lambda keras, name: keras.mixed_precision.set_global_policy(name),
    ),
}


def read_tensor_defaults() -> dict[str, object]:
    """Return the changed settings that decide the floating-point type or the device of a new tensor."""
    return read_changed_settings(("torch.dtype", "torch.device", "jax.x64", "keras.floatx"))


def read_changed_settings(names: Iterable[str] = tuple(_SETTINGS)) -> dict[str, object]:
    """Return those of the settings `names` whose library is imported, and that differ from their defaults."""
    values = {}
    for name in names:
        setting = _SETTINGS[name]
        # The library may lack the setting, and torch refuses to read one that was set through two of its interfaces.
        with contextlib.suppress(AttributeError, RuntimeError):
            if setting.module_name in sys.modules:
                values[name] = setting.read(sys.modules[setting.module_name])
    return {name: value for name, value in values.items() if value != _SETTINGS[name].default}


def apply_settings(values: dict[str, object]) -> None:
    """Apply the result of `read_changed_settings` to this process."""
    for name, value in values.items():
        setting = _SETTINGS[name]
        setting.write(importlib.import_module(setting.module_name), value)
