"""Persistence of a run: its directory layout, journal, lease and request queue."""

JOURNAL_NAME = "journal.jsonl"
