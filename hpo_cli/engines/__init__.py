"""Engines, which decide from the history of a run which trials to run next."""
