"""A cache of the output of `hpo best`, so that the command need not parse a long journal.

The cache records the journal offset at which it is valid. It is ignored once an event that can
change the result follows that offset.
"""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from hpo_cli.core.diagnostic_log import suppress_and_log
from hpo_cli.store import JOURNAL_NAME
from hpo_cli.store.atomic_write import write_atomically

_CACHE_FILE_NAME = "best.json"
_CHECKSUM_BYTES = 12
_INVALIDATING_EVENT_PATTERN = re.compile(rb'^\{"event":"(?!start|report|retry|tick|notice|request)', re.MULTILINE)


@dataclass(frozen=True)
class BestTrialCache:
    """The text that `hpo best` prints in each output format, and its accompanying notes."""

    text_by_format: dict[str, str]
    notes: list[str]


def save(run_directory: Path, cache: BestTrialCache) -> None:
    """Write `cache` atomically, ignoring I/O errors. Only the journal's writer may call this."""
    with suppress_and_log(OSError):
        journal_size = (run_directory / JOURNAL_NAME).stat().st_size
        record = {
            "folder": str(run_directory),
            "size": journal_size,
            "checksum": _read_journal_tail(run_directory, journal_size)[:_CHECKSUM_BYTES].hex(),
            "answer": {"texts": cache.text_by_format, "notes": cache.notes},
        }
        write_atomically(run_directory / _CACHE_FILE_NAME, json.dumps(record).encode())


def load(run_directory: Path, needs_paths: bool) -> BestTrialCache | None:
    """Return the cache in `run_directory`, or None if it is missing, unreadable or stale.

    With `needs_paths`, it is also stale if the directory has moved, as its text holds absolute paths.
    """
    with suppress_and_log(OSError, ValueError, LookupError, TypeError):
        record = json.loads((run_directory / _CACHE_FILE_NAME).read_bytes())
        journal_tail = _read_journal_tail(run_directory, record["size"])
        if journal_tail[:_CHECKSUM_BYTES].hex() != record["checksum"]:
            return None
        if _INVALIDATING_EVENT_PATTERN.search(journal_tail):
            return None
        if needs_paths and record["folder"] != os.path.abspath(run_directory):
            return None
        return BestTrialCache(record["answer"]["texts"], record["answer"]["notes"])
    return None


def _read_journal_tail(run_directory: Path, offset: int) -> bytes:
    """Return the checksum of the line that ends at `offset`, followed by the rest of the journal."""
    with (run_directory / JOURNAL_NAME).open("rb") as file:
        file.seek(offset - _CHECKSUM_BYTES)
        return file.read()
