"""Export a run to experiment trackers. `records.py` decides what is exported, and each writer encodes that."""
