"""Find the run directories under a directory, and measure their age and disk usage."""

import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path

from hpo_cli.core.diagnostic_log import suppress_and_log
from hpo_cli.store import JOURNAL_NAME
from hpo_cli.store.run_dir import HEADER_NAME, Run, RunDirectory

_BLOCK_BYTES = 512  # The unit of `st_blocks`.


def find_run_directories(root: Path) -> Iterator[RunDirectory]:
    """Yield the runs at any depth under `root`, or `root` itself if it is a run.

    A symbolic link to a run is yielded, but no link is searched, and neither is a run's own content.
    """
    for directory, subdirectory_names, file_names in root.walk():
        if (JOURNAL_NAME in file_names or HEADER_NAME in file_names) and RunDirectory(directory).is_run():
            subdirectory_names.clear()
            yield RunDirectory(directory)
            continue
        # `Path.walk` lists links to directories as files.
        paths = (directory / name for name in file_names)
        yield from (RunDirectory(path) for path in paths if path.is_dir() and RunDirectory(path).is_run())


def get_start_timestamp(run: Run) -> float:
    """Return when the first launch of `run` began, in seconds since the epoch."""
    return datetime.fromisoformat(run.history.launches[0].date).timestamp()


def measure_tree(directory: Path) -> int:
    """Return the bytes that are allocated to the content of `directory`, as `du` counts them."""
    size_by_inode = {}
    pending_directories = [os.fspath(directory)]
    while pending_directories:
        # A live run deletes files while they are being counted.
        with suppress_and_log(OSError), os.scandir(pending_directories.pop()) as entries:
            for entry in entries:
                try:
                    status = entry.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
                size_by_inode[status.st_dev, status.st_ino] = status.st_blocks * _BLOCK_BYTES
                if stat.S_ISDIR(status.st_mode):
                    pending_directories.append(entry.path)
    return sum(size_by_inode.values())


def measure_freed_bytes(statuses: Iterable[os.stat_result]) -> int:
    """Return the bytes that deleting the files with `statuses` frees. A file with a remaining hard link frees none."""
    deleted_link_counts = Counter[tuple[int, int]]()
    freed_bytes = 0
    for status in statuses:
        inode = status.st_dev, status.st_ino
        deleted_link_counts[inode] += 1
        if deleted_link_counts[inode] == status.st_nlink:
            freed_bytes += status.st_blocks * _BLOCK_BYTES
    return freed_bytes
