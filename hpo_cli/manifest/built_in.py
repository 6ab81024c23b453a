"""Registry of the trainers that ship with hpo. Other packages reach them only through it."""

import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from hpo_cli.manifest.diagnostics import Diagnostic
from hpo_cli.manifest.schema import Manifest, TrialConfig

_PLUGIN_MODULES = {"mnist": "hpo_cli.mnist.plugin"}
_DEFAULT_TRAINER = "mnist"


class TrainerPlugin(Protocol):
    """The interface of a built-in trainer's plugin module."""

    TITLE: str
    """The trainer's name in messages."""
    TRAINER: str
    """The trainer class, as `module:Class`."""

    def apply_defaults(self, manifest: Manifest) -> Manifest:
        """Return `manifest` with the trainer's defaults for omitted keys."""

    def check_manifest(self, manifest: Manifest) -> Iterator[Diagnostic]:
        """Yield diagnostics for `manifest` as written, before `apply_defaults`."""

    def resolve_trainer_args(self, args: dict[str, Any], base_directory: Path) -> dict[str, Any]:
        """Return `args` (`trial.args`) with paths resolved against `base_directory`."""

    def prepare_data(self, args: dict[str, Any]) -> None:
        """Prepare the dataset once, so that missing data is one error and not a failure of every trial."""


def load_builtin_plugin(trial: TrialConfig) -> TrainerPlugin | None:
    """Import the plugin of the built-in trainer that `trial` names. Return None for the user's own code."""
    if trial.kind != "trainer":
        return None
    module_name = _PLUGIN_MODULES.get((trial.trainer or _DEFAULT_TRAINER).lower())
    return importlib.import_module(module_name) if module_name else None
