"""The registry of backends. Each is imported on first use."""

import importlib
import pkgutil
from dataclasses import dataclass

from hpo_cli.backends.base import Backend, BackendConfig
from hpo_cli.core import formatting
from hpo_cli.core.errors import UsageError
from hpo_cli.core.space import SearchSpace


@dataclass(frozen=True)
class BackendEntry:
    """What is known of a backend without importing it."""

    class_name: str
    is_remote: bool = False
    """Whether its workers may be on other machines."""
    pool_path: str | None = None
    """The `module:class` of its `SlotPool`, through which trials share GPUs."""


BACKENDS = {
    "local": BackendEntry("LocalBackend", pool_path="hpo_cli.backends.packing.pool:LocalSlotPool"),
    "inline": BackendEntry("InlineBackend"),
    "ray": BackendEntry("RayBackend", is_remote=True, pool_path="hpo_cli.backends.ray:RayBackend"),
}


def load_backend_class(name: str) -> type[Backend]:
    """Import the backend called `name`. Raises UsageError if its optional dependency is missing."""
    try:
        module = importlib.import_module(f"hpo_cli.backends.{name}")
    except ModuleNotFoundError as error:
        hint = formatting.format_install_hint(name)
        raise UsageError(f"resources.backend: {error.name} is not installed; {hint}") from None
    backend_class: type[Backend] = getattr(module, BACKENDS[name].class_name)
    return backend_class


def open_backend(config: BackendConfig, space: SearchSpace) -> Backend:
    """Start the backend for a run over `space`. If its GPUs are monitored, the packing policy places its trials."""
    name = config.resources.backend
    pool_path = BACKENDS[name].pool_path
    if not (pool_path and config.slots.is_monitored):
        return load_backend_class(name)(config)
    from hpo_cli.backends.packing.backend import PackedBackend
    from hpo_cli.backends.packing.policy import PackingPolicy

    policy = PackingPolicy(space, config.slots.is_adaptive)
    return PackedBackend(pkgutil.resolve_name(pool_path)(config), policy, shares_gpus=config.slots.gpus_per_slot < 1)
