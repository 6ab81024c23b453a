"""Seeds `random`, numpy and torch for a Python trial, without importing a library that the trial does not use."""

from __future__ import annotations

import functools
import random
import sys
from collections.abc import Mapping
from typing import Any

from .import_hooks import call_after_import

_SEED_FUNCTION_NAMES = {"numpy.random": "seed", "torch": "manual_seed"}


class GlobalSeeder:
    """Applies its latest seed to the global generators, also to those of a library that is imported afterwards."""

    def __init__(self) -> None:
        self._seed: int | None = None
        for module_name in _SEED_FUNCTION_NAMES:
            call_after_import(module_name, functools.partial(self._seed_library, module_name))

    def set_seed(self, seed: int | None) -> None:
        """Seed every generator with `seed`. None leaves them as they are, and stops seeding later imports."""
        self._seed = seed
        if seed is None:
            return
        random.seed(seed)
        for module_name in _SEED_FUNCTION_NAMES:
            if module_name in sys.modules:
                self._seed_library(module_name, sys.modules[module_name])

    def seed_revealed_modules(self, modules: Mapping[str, Any]) -> None:
        """Seed the libraries among the preloaded `modules`, which the trial has just imported."""
        for module_name in _SEED_FUNCTION_NAMES.keys() & modules.keys():
            self._seed_library(module_name, modules[module_name])

    def _seed_library(self, module_name: str, module: Any) -> None:
        if self._seed is not None:
            getattr(module, _SEED_FUNCTION_NAMES[module_name])(self._seed)


@functools.lru_cache(maxsize=None)
def get_seeder() -> GlobalSeeder:
    """Return the seeder of this process."""
    return GlobalSeeder()
