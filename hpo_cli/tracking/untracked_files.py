"""Keeps results right where a trial's file operations cannot be seen: under `docker`, `srun`, `ssh` or the audit hook.

A scan of the project shows that a file has changed, but not who changed it or who read it. So nothing is moved or
restored on that evidence. Instead, every file counts as an input, and a trial during which one changed has no result.
"""

import contextlib
import glob
import os
import re
from collections import deque
from collections.abc import Collection, Iterable
from itertools import islice

from hpo_cli.tracking.locations import Locations
from hpo_cli.tracking.workspace import TABLES_NAME

type Signatures = dict[str, tuple[int, int]]
"""The size and modification time of each file, by its real path."""

_MAX_SCANNED_ENTRIES = 20_000
_MAX_ENTRIES_PER_DIRECTORY = 2_000
"""A larger directory holds a data set, which must not use up the scan."""
_MAX_MANIFEST_BYTES = 1 << 16
_RUN_FILE_NAMES = (TABLES_NAME, "hpo-run.json")
_INERT_NAME_PATTERN = re.compile(
    r"(?i)\A[.#]|~\Z|\.(?:md|rst|tex|ipynb|html|pdf|png|jpe?g|svg|lock)\Z|tfevents|\Awandb\Z|\Aslurm-.*\.out\Z"
    r"|\A(?:notes?|readme|todo)[^.]*(?:\.txt)?\Z"
)
"""Hidden files, documents, plots and trackers' logs, on which no result depends."""
_CODE_PATTERN = re.compile(r"(?i)\.(?:py|sh|bash|r|jl|js|lua|m|c|cc|cpp|cu|h|rs|go|java|scala)\Z")
_LOG_PATTERN = re.compile(r"(?:\.(?:log|out|err)|(?:log|out|output|err)\.txt)\Z")


class ProjectScan:
    """The files under the real directories `roots`, from before an untracked process began to work."""

    def __init__(self, roots: Collection[str], locations: Locations) -> None:
        self._roots = roots
        self._locations = locations
        self._signatures, self._directories, self._skipped_directories = self._scan_files(())

    def list_possible_inputs(self) -> Signatures:
        """Return the files that the process may have read."""
        return {
            path: signature
            for path, signature in self._signatures.items()
            if not (_LOG_PATTERN.search(path) or _is_manifest(path))
        }

    def find_changed_paths(self) -> list[str]:
        """Return the files that have been created or changed since, apart from code, manifests and growing logs."""
        changed_paths = []
        for path, signature in self._scan_files(self._skipped_directories)[0].items():
            earlier_signature = self._signatures.get(path)
            if signature == earlier_signature or _CODE_PATTERN.search(path) or _is_manifest(path):
                continue
            # The output of hpo itself, or of another job, is often redirected into the project.
            if not (earlier_signature and _LOG_PATTERN.search(path) and signature[0] > earlier_signature[0]):
                changed_paths.append(path)
        return sorted(changed_paths)

    def suggest_output_patterns(self, paths: Iterable[str], cwd: str) -> list[str]:
        """Return `trial.outputs` that cover `paths`: each one's outermost new directory, with `*` for numbers."""
        patterns = set()
        for path in paths:
            while os.path.dirname(path) not in self._directories and os.path.dirname(path) != path:
                path = os.path.dirname(path)
            directory, name = os.path.split(glob.escape(os.path.relpath(path, cwd)))
            stem, suffix = os.path.splitext(name)
            patterns.add(os.path.join(directory, re.sub(r"\d[\d_.:-]*", "*", stem) + suffix))
        return sorted(patterns)

    def _scan_files(self, excluded_directories: Collection[str]) -> tuple[Signatures, set[str], set[str]]:
        """Return the files, the directories that were scanned, and those that were skipped. The deepest come last."""
        signatures: Signatures = {}
        scanned_directories: set[str] = set()
        skipped_directories: set[str] = set()
        pending_directories = deque(self._roots)
        entry_count = 0
        while pending_directories:
            directory = pending_directories.popleft()
            if directory in scanned_directories or directory in excluded_directories:
                continue
            entries = _list_entries(directory) if entry_count < _MAX_SCANNED_ENTRIES else None
            if entries is None:
                skipped_directories.add(directory)
                continue
            scanned_directories.add(directory)
            entry_count += len(entries)
            for entry in entries:
                if _INERT_NAME_PATTERN.search(entry.name) or self._is_excluded(entry.path):
                    continue
                with contextlib.suppress(OSError):  # It has just been deleted.
                    if entry.is_dir(follow_symlinks=False):
                        pending_directories.append(entry.path)
                    elif entry.is_file(follow_symlinks=False):
                        status = entry.stat()
                        signatures[entry.path] = (status.st_size, status.st_mtime_ns)
        return signatures, scanned_directories, skipped_directories

    def _is_excluded(self, path: str) -> bool:
        return self._locations.is_ignored(path) or self._locations.is_installed_software(path)


def _list_entries(directory: str) -> list[os.DirEntry[str]] | None:
    """Return the entries of `directory`, or None if it is unreadable, very large, or the directory of a run."""
    try:
        with os.scandir(directory) as iterator:
            entries = list(islice(iterator, _MAX_ENTRIES_PER_DIRECTORY + 1))
    except OSError:
        return None
    if len(entries) > _MAX_ENTRIES_PER_DIRECTORY or any(entry.name in _RUN_FILE_NAMES for entry in entries):
        return None
    return sorted(entries, key=lambda entry: entry.name)


def _is_manifest(path: str) -> bool:
    if not path.endswith((".yaml", ".yml")):
        return False
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return b"search_space" in file.read(_MAX_MANIFEST_BYTES)
    return False
