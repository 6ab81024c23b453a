"""Collects the files that a trial reads, and summarizes large data sets as groups."""

import contextlib
import os
import re
import stat
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from hpo_cli.tracking.fingerprints import (
    MAX_HASHED_BYTES,
    MAX_HASHED_GROUP_SIZE,
    compute_content_fingerprint,
    format_group,
    get_suffix,
)
from hpo_cli.tracking.locations import Locations
from hpo_cli.tracking.records import InputRead, InputReport

_UNKNOWN_FINGERPRINT = "unknown"
_BYTECODE = re.compile(r"/__pycache__/([^/]+?)\.[a-z]+-?\d+t?(?:[.-][^/]*)?\.pyc\Z")
_MAX_SIBLING_GROUPS = 100


class InputRecorder:
    def __init__(self, locations: Locations) -> None:
        self._locations = locations
        self.signatures: dict[str, tuple[int, int]] = {}
        """The size and modification time of each file when it was first read."""
        self._resident_paths: set[str] = set()
        self._python_sources: dict[str, bytes] = {}
        self._listed_directories: set[str] = set()
        self._start_time_ns = 0
        self._group_by_path: dict[str, str] = {}
        """The large group of each data file that an earlier trial has read."""
        self._reread_groups: set[str] = set()

    def begin_trial(self) -> None:
        if len(self.signatures) > len(self._resident_paths):
            for path in self.signatures.keys() - self._resident_paths:
                del self.signatures[path]
                self._python_sources.pop(path, None)
        if not self._resident_paths:
            self._listed_directories = set()
        self._reread_groups = set()
        self._start_time_ns = time.time_ns()

    def retain_inputs(self) -> None:
        """Count the files read so far as inputs of later trials too, since a long-lived process has loaded them."""
        if len(self.signatures) > len(self._resident_paths):
            self._resident_paths = set(self.signatures)

    def release_inputs(self) -> None:
        self._resident_paths = set()

    def has_resident_input_changed(self, is_claimed: Callable[[str], bool]) -> bool:
        """Of a large data set only a sample is checked, since this runs before each trial."""
        paths = [path for path in self._resident_paths if path in self._python_sources]
        data_paths = list(self._resident_paths.difference(paths))
        paths += data_paths[:: 1 + len(data_paths) // 1000]
        return any(self._has_changed(path, is_claimed) for path in paths)

    def to_input_path(self, path: str) -> str | None:
        """Return the normalized path of the file that a read of `path` stands for, or None if it is no user's file."""
        if path.endswith(".pyc"):  # An import opens only the bytecode, after checking it against its source.
            path = _BYTECODE.sub(r"/\1.py", path)
        if self._locations.is_ignored(path):
            return None
        if "/." in path or "//" in path:
            directory, name = os.path.split(path)
            path = os.path.normpath(os.path.join(os.path.realpath(directory), name) if "/.." in path else path)
        return None if self._locations.is_installed_software(path) else path

    def record_read(self, path: str) -> None:
        if path in self.signatures:
            return
        try:
            status = os.stat(path)
        except OSError:
            return
        if stat.S_ISREG(status.st_mode):
            self.signatures[path] = (status.st_size, status.st_mtime_ns)
            if path.endswith(".py") and status.st_size <= MAX_HASHED_BYTES:
                with contextlib.suppress(OSError), open(path, "rb") as file:
                    self._python_sources[path] = file.read()
        elif stat.S_ISDIR(status.st_mode):
            self._listed_directories.add(path)

    def is_in_known_group(self, path: str) -> bool:
        return path in self._group_by_path

    def record_group_read(self, path: str) -> None:
        """Record a read of the known group of `path`. The runner checks a group as a whole, so this needs no `stat`."""
        self._reread_groups.add(self._group_by_path[path])

    def assume_reads(self, signatures: Mapping[str, tuple[int, int]], may_see_imports: bool) -> None:
        """Count the files in `signatures` as read. With `may_see_imports`, omit Python source if any read was seen."""
        has_seen_imports = may_see_imports and bool(self._python_sources)
        for path, signature in signatures.items():
            if not (has_seen_imports and path.endswith(".py")):
                self.signatures.setdefault(path, signature)

    def record_listing(self, directory: str) -> None:
        if normalized_directory := self.to_input_path(directory):
            self._listed_directories.add(normalized_directory.rstrip("/"))

    def build_report(self, is_claimed: Callable[[str], bool]) -> InputReport:
        """Return the trial's inputs. `is_claimed` tells the paths that another trial has replaced for the moment."""
        report: InputReport = {}
        data_paths = defaultdict[tuple[str, str], list[str]](list)
        end_time_ns = time.time_ns()
        for path, signature in self.signatures.items():
            if path in self._python_sources:
                report[path] = InputRead(signature)
                if self._has_changed(path, is_claimed):
                    report[path] = InputRead(signature, compute_content_fingerprint(path, self._python_sources[path]))
            elif self._start_time_ns < signature[1] < end_time_ns:
                report[path] = InputRead(signature, was_written_during_trial=True)
            else:
                directory, _, name = path.rpartition("/")
                data_paths[directory, get_suffix(name)].append(path)
        for input_path, paths in self._group_data_paths(data_paths):
            if any(self._has_changed(path, is_claimed) for path in paths):
                report[input_path] = InputRead(replaced_fingerprint=_UNKNOWN_FINGERPRINT)
            report.setdefault(input_path, InputRead(self.signatures.get(input_path)))
            if len(paths) > MAX_HASHED_GROUP_SIZE or "/**/" in input_path:
                self._group_by_path |= dict.fromkeys(paths, input_path)
        return dict.fromkeys(self._reread_groups, InputRead()) | report

    def _has_changed(self, path: str, is_claimed: Callable[[str], bool]) -> bool:
        try:
            status = os.stat(path)
        except OSError:
            return False
        return (status.st_size, status.st_mtime_ns) != self.signatures[path] and not is_claimed(os.path.realpath(path))

    def _group_data_paths(self, data_paths: dict[tuple[str, str], list[str]]) -> Iterator[tuple[str, Collection[str]]]:
        """Yield each input with the files that it covers, given the files by directory and suffix."""
        code_directories = set(map(os.path.dirname, self._python_sources))  # Every import lists these.
        directories_by_suffix = defaultdict[str, list[str]](list)
        for directory, suffix in data_paths:
            directories_by_suffix[suffix].append(directory)
        for suffix, directories in directories_by_suffix.items():
            for directory, root in _find_roots(directories).items():
                paths = data_paths[directory, suffix]
                was_listed = directory in self._listed_directories and directory not in code_directories
                if root != directory:
                    yield format_group(root, suffix, is_recursive=True), paths
                elif len(paths) > MAX_HASHED_GROUP_SIZE or (
                    was_listed and len(paths) == _count_files(directory, suffix)
                ):
                    yield format_group(directory, suffix), paths  # So a file that is added later is a change too.
                else:
                    yield from ((path, [path]) for path in paths)


def _count_files(directory: str, suffix: str) -> int:
    with contextlib.suppress(OSError), os.scandir(directory) as entries:
        return sum(get_suffix(entry.name) == suffix and entry.is_file() for entry in entries)
    return 0


def _find_roots(directories: list[str]) -> dict[str, str]:
    """Map each of `directories` to itself, or to the nearest ancestor that has very many of them under it."""
    roots = {directory: directory for directory in directories}
    while len(distinct_roots := set(roots.values())) > _MAX_SIBLING_GROUPS:
        descendant_counts = Counter(ancestor for root in distinct_roots for ancestor in _iter_ancestors(root))
        crowded = {ancestor for ancestor, count in descendant_counts.items() if count > _MAX_SIBLING_GROUPS}
        nearest = crowded.difference(ancestor for directory in crowded for ancestor in _iter_ancestors(directory))
        if not nearest:
            break
        new_roots = {root: next((a for a in _iter_ancestors(root) if a in nearest), root) for root in distinct_roots}
        roots = {directory: new_roots[root] for directory, root in roots.items()}
    return roots


def _iter_ancestors(directory: str) -> Iterable[str]:
    """Nearest first, without the file system's root."""
    while directory := directory.rpartition("/")[0]:
        yield directory
