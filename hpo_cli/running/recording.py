"""The write-ahead rule: an event reaches the journal before it changes the history."""

from collections.abc import Sequence

from hpo_cli.core.events import Event
from hpo_cli.core.history import History
from hpo_cli.store.journal import JournalWriter


def record_events(journal: JournalWriter, history: History, events: Sequence[Event]) -> None:
    """Append `events` to `journal` as one batch, and then apply them to `history`."""
    if events:
        journal.append(events)
    for event in events:
        history.apply(event)
