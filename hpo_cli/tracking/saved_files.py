"""Counts how often a trial saves each of its files, which shows when it saves its model."""

import os
import re
from collections import Counter
from collections.abc import Collection

from hpo_cli.tracking.locations import Locations, is_within
from hpo_cli.tracking.operations import Action, FileOperation

_REPLACING_ACTIONS = (Action.TRUNCATE, Action.CREATE, Action.RENAME, Action.HARD_LINK)
_NON_MODEL_PATTERN = r"\.(?:log|out|err|png|jpe?g|gif|svg|pdf|html|pyc|lock|wandb)\Z|tfevents|/\.hpo-"


class SaveCounter:
    """Paths that differ only in their numbers, such as `model-3.pkl` and `model-7.pkl`, count as one file."""

    def __init__(self, locations: Locations, run_directory: str) -> None:
        self._locations = locations
        self._run_directory = run_directory
        self._counts_by_path = Counter[str]()

    def record_operation(self, operation: FileOperation) -> None:
        if operation.action in _REPLACING_ACTIONS:
            self._counts_by_path[operation.path] += 1
        elif operation.action == Action.UPDATE:
            self._counts_by_path.setdefault(operation.path, 0)

    def list_save_counts(self, excluded_paths: Collection[str]) -> list[int]:
        """Return the number of saves of each remaining file that may hold a model, apart from `excluded_paths`."""
        counts_by_stem = Counter[str]()
        remaining_stems = set()
        for path, count in self._counts_by_path.items():
            if self._may_hold_model(path) and os.path.normpath(path) not in excluded_paths:
                stem = re.sub(r"\d+", "0", path)
                counts_by_stem[stem] += count
                if os.path.isfile(path):
                    remaining_stems.add(stem)
        return [counts_by_stem[stem] for stem in remaining_stems]

    def _may_hold_model(self, path: str) -> bool:
        if re.search(_NON_MODEL_PATTERN, path):
            return False
        is_artifact = is_within(path, self._run_directory) or "/mlruns/" in path or "/mlartifacts/" in path
        return is_artifact or not self._locations.is_ignored(path)
