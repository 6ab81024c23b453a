"""Measure the host memory that is available to this process, and the memory that a process tree uses."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil


class _CgroupFiles(NamedTuple):
    """The names under which one cgroup version publishes its memory accounting."""

    controller: str
    limit: str
    usage: str
    cache_keys: tuple[str, ...]
    """The keys in `memory.stat` of the page cache, which counts as usage but is reclaimed on demand."""


_CGROUP_VERSIONS = (
    _CgroupFiles("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    _CgroupFiles(
        "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
)


def read_available_bytes(
    cgroup_root: Path = Path("/sys/fs/cgroup"), membership_path: Path = Path("/proc/self/cgroup")
) -> int:
    """Return the bytes that can still be allocated without swapping and within every enclosing cgroup's limit.

    `cgroup_root` is the cgroup mount point, and `membership_path` lists the process's cgroups.
    """
    return min([psutil.virtual_memory().available, *_iter_cgroup_available_bytes(cgroup_root, membership_path)])


def measure_tree_bytes(pid: int) -> int:
    """Return the memory of process `pid` and its descendants that cannot be reclaimed, or 0 if it has exited.

    A page that forked processes share is counted once.
    """
    try:
        root = psutil.Process(pid)
        processes = [root, *root.children(recursive=True)]
    except psutil.Error:
        return 0
    return sum(map(_measure_process_bytes, processes))


def read_oom_kill_count() -> int:
    """Return how many processes the kernel has killed for lack of memory, in the system or in a cgroup."""
    with contextlib.suppress(OSError):
        return _read_counters(Path("/proc/vmstat")).get("oom_kill", 0)
    return 0


def list_cgroups(membership_path: Path) -> set[Path]:
    """Return the cgroups in `membership_path` and their ancestors, relative to their mount points."""
    cgroups = {Path()}
    with contextlib.suppress(OSError):
        for line in membership_path.read_text().splitlines():
            cgroup = Path(line.split(":", 2)[2].lstrip("/"))
            cgroups.update([cgroup, *cgroup.parents])
    return cgroups


def _iter_cgroup_available_bytes(cgroup_root: Path, membership_path: Path) -> Iterator[int]:
    for cgroup in list_cgroups(membership_path):
        for files in _CGROUP_VERSIONS:
            directory = cgroup_root / files.controller / cgroup
            try:
                limit = int((directory / files.limit).read_text())
                usage = int((directory / files.usage).read_text())
                statistics = _read_counters(directory / "memory.stat")
            except OSError, ValueError:  # A file is missing, or the limit is "max".
                continue
            cache_bytes = sum(statistics.get(key, 0) for key in files.cache_keys)
            yield max(0, limit - usage + cache_bytes)


def _measure_process_bytes(process: psutil.Process) -> int:
    """Return the proportional share of `process` in anonymous and shared memory, or else its resident size."""
    with contextlib.suppress(OSError, KeyError):
        kibibytes = _read_counters(Path("/proc", str(process.pid), "smaps_rollup"))
        return 1024 * (kibibytes["Pss_Anon:"] + kibibytes["Pss_Shmem:"])
    with contextlib.suppress(psutil.Error):
        return process.memory_info().rss
    return 0


def _read_counters(path: os.PathLike[str]) -> dict[str, int]:
    """Parse the lines of `path` that start with a key and an integer."""
    rows = map(str.split, Path(path).read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}
