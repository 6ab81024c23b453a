"""Chooses between the live and the plain progress display."""

import sys
from contextlib import AbstractContextManager, nullcontext

from hpo_cli.cli.plain import PlainDisplay
from hpo_cli.running.runner import ProgressCallback
from hpo_cli.store.run_dir import Run


def create_progress_display(
    run: Run, force_plain: bool = False, print_initial_status: bool = False
) -> AbstractContextManager[ProgressCallback]:
    """Return the live display of `run` if stderr is a terminal, and otherwise or with `force_plain` the plain one.

    `print_initial_status` makes the plain display start with the run's current state, as the live one always does.
    """
    if force_plain or not sys.stderr.isatty():
        return nullcontext(PlainDisplay(run, print_initial_status))
    from hpo_cli.cli.live import open_live_display  # Imports rich, which is slow to load.

    return open_live_display(run)
