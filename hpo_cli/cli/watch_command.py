"""`hpo watch`: display the progress of another process's run by following its journal."""

import contextlib
import time
from pathlib import Path

from hpo_cli.cli.display import create_progress_display
from hpo_cli.cli.terminal import print_output, print_status
from hpo_cli.core.events import TrialEnded
from hpo_cli.core.formatting import format_resume_hint
from hpo_cli.core.trial import TrialState
from hpo_cli.report.python_commands import use_cli_commands
from hpo_cli.report.result import summarize_run
from hpo_cli.report.terminal_summary import format_run_failure, format_summary
from hpo_cli.store.follower import HistoryFollower
from hpo_cli.store.run_dir import Run, RunDirectory

_POLL_INTERVAL_SECONDS = 0.1


def execute_watch(run_directory: Path) -> None:
    """Display the run in `run_directory` until it ends or the user presses Ctrl-C, then print its summary."""
    run = RunDirectory(run_directory).read_run()
    if run.status == "running":
        print_status(f"Watching {run.directory.display_path}. Ctrl-C leaves it running.")
        with contextlib.suppress(KeyboardInterrupt):
            _follow_run(run)
        print_status("")
    with use_cli_commands(run):
        print_output(format_run_failure(run) if run.status == "failed" else format_summary(run, summarize_run(run)))
        if run.status == "interrupted":
            print_output(f"\n{format_resume_hint(run.directory.display_path)}")


def _follow_run(run: Run) -> None:
    """Feed the new journal events of `run` to a progress display until the runner exits."""
    history = run.history
    follower = HistoryFollower(run)
    # The monotonic time at which the run's clock read zero. The journal lags, so the minimum is the best estimate.
    clock_offset = time.monotonic() - history.time
    is_running = True
    with create_progress_display(run, print_initial_status=True) as on_progress:
        while is_running:
            is_running = run.status == "running"  # Checked before reading, so that the final events are not missed.
            for event in follower.read_new_events():
                if not isinstance(event, TrialEnded):
                    continue
                trial = history.trials_by_id[event.trial_id]
                if not (trial.state is TrialState.COMPLETED and history.objectives.needs_more_repeats(trial)):
                    on_progress(trial, event.time)
            clock_offset = min(clock_offset, time.monotonic() - history.time)
            on_progress(None, time.monotonic() - clock_offset)
            time.sleep(_POLL_INTERVAL_SECONDS)
