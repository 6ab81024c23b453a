"""Keep a run's history up to date from a process other than its runner."""

import contextlib
from collections.abc import Iterator

from hpo_cli.core.events import Event
from hpo_cli.store.journal import JournalReader
from hpo_cli.store.run_dir import Run


class HistoryFollower:
    """Tails the journal of `run`, and applies new events to its history."""

    def __init__(self, run: Run) -> None:
        self._history = run.history
        self._reader = JournalReader(run.directory.journal_path)
        self._read_count = 0

    def read_new_events(self) -> Iterator[Event]:
        """Apply and then yield each event that the history does not have yet."""
        with contextlib.suppress(FileNotFoundError):
            for _, event in self._reader.read_new_events():
                self._read_count += 1
                if self._read_count > self._history.event_count:
                    self._history.apply(event)
                    yield event
