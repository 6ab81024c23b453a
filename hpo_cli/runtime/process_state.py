"""State that hpo's own modules share with the runtime, when a trial imports them.

The runtime is then loaded twice, as `_hpo_runtime` and as `hpo_cli.runtime`, so the objects are stored on `sys`.
"""

from __future__ import annotations

import sys

active_imports: list[str] = vars(sys).setdefault("_hpo_active_imports", [])
"""The references being imported. A script that launches a run when it is imported would otherwise recurse forever."""
pending_warnings: set[str] = vars(sys).setdefault("_hpo_pending_warnings", set())
"""Messages to the user. They are sent with the trial's outcome, and shown once per run."""
