"""The progress display of a run that was started from Python."""

import html
import math
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from typing import Any

from hpo_cli.cli.progress import ProgressTracker
from hpo_cli.core.formatting import truncate_text
from hpo_cli.core.trial import Trial
from hpo_cli.running.runner import ProgressCallback
from hpo_cli.store.run_dir import Run

_FRAME_INTERVAL_SECONDS = 0.5
_MAX_LINE_CHARS = 300
_MAX_RUNNING_LINES = 8


def open_progress_display(run: Run, is_enabled: bool | None) -> AbstractContextManager[ProgressCallback]:
    """Return a notebook's display of `run`, or else that of the command line.

    If `is_enabled` is None, there is one only in a notebook or on a terminal.
    """
    if is_enabled is not False and _is_in_notebook():
        return _open_notebook_display(run)
    if is_enabled or (is_enabled is None and sys.stderr is not None and sys.stderr.isatty()):
        from hpo_cli.cli.display import create_progress_display

        return create_progress_display(run, force_plain=run.manifest.resources.backend == "inline")
    return nullcontext(lambda trial, elapsed_seconds: None)


def _is_in_notebook() -> bool:
    """Return whether this process is a Jupyter kernel, without importing IPython."""
    ipython: Any = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


@contextmanager
def _open_notebook_display(run: Run) -> Iterator[ProgressCallback]:
    """Yield a callback that updates one output of the current cell. It needs no widgets, and stays when it ends."""
    display = import_module("IPython.display").display
    tracker = ProgressTracker(run)
    last_failed_trial = None
    last_frame_time = -math.inf
    handle = display(_render_frame(tracker, run.history.time, None), raw=True, display_id=True)

    def on_progress(trial: Trial | None, elapsed_seconds: float) -> None:
        nonlocal last_failed_trial, last_frame_time
        if trial is not None:
            tracker.record_trial(trial)
            last_failed_trial = trial if trial.error else last_failed_trial
        elif time.monotonic() - last_frame_time > _FRAME_INTERVAL_SECONDS:
            last_frame_time = time.monotonic()
            handle.update(_render_frame(tracker, elapsed_seconds, last_failed_trial), raw=True)

    try:
        yield on_progress
    finally:
        handle.update(_render_frame(tracker, run.history.time, last_failed_trial), raw=True)


def _render_frame(tracker: ProgressTracker, elapsed_seconds: float, last_failed_trial: Trial | None) -> dict[str, str]:
    """Return the display's contents by MIME type."""
    run = tracker.run
    end_event = run.history.end_event
    heading = f"{run.directory.display_path}: {tracker.format_progress(elapsed_seconds)}"
    lines = [f"{heading}; {end_event.status}" if end_event else heading, f"Best so far: {tracker.describe_incumbent()}"]
    if last_failed_trial:
        lines.append(tracker.describe_failures(last_failed_trial))
    running_trials = [] if end_event else [trial for trial in run.history.unfinished_trials.values() if trial.curve]
    for trial in running_trials[:_MAX_RUNNING_LINES]:
        lines.append(f"Trial {trial.name} is at step {trial.steps:,}: {tracker.format_metrics(trial)}")
    lines = [truncate_text(line, _MAX_LINE_CHARS) for line in lines]
    bar = f'<progress max="1" value="{tracker.compute_fraction(elapsed_seconds):.3f}"></progress>'
    return {"text/plain": "\n".join(lines), "text/html": f"<div>{bar} {'<br>'.join(map(html.escape, lines))}</div>"}
