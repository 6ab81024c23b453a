"""Observes whether a trial reads any of some files, even in the run directory, which is otherwise not tracked."""

import os
from collections.abc import Iterable

from hpo_cli.tracking.operations import Action, FileOperation


class ReadWatch:
    """Watches the current content of `paths`. A read after the trial has replaced a file does not count."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.has_read = False
        self._real_paths = set(map(os.path.realpath, paths))

    def observe_operations(self, operations: Iterable[FileOperation]) -> None:
        for operation in () if self.has_read else operations:
            if operation.action in (Action.RENAME, Action.HARD_LINK) and self._contains_watched(operation.source):
                self.has_read = True  # It may be read under its new name.
            elif "/site-packages/" in operation.path:
                continue
            elif operation.action == Action.READ:
                self.has_read |= os.path.realpath(operation.path) in self._real_paths
            elif operation.action in (Action.TRUNCATE, Action.RENAME, Action.DELETE):
                self._real_paths.discard(os.path.realpath(operation.path))

    def _contains_watched(self, path: str) -> bool:
        real_path = os.path.realpath(path)
        return any(watched == real_path or watched.startswith(real_path + os.sep) for watched in self._real_paths)
