"""The live progress display. It renders on the runner's thread, so it never reads a partly updated history."""

import contextlib
import math
from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from hpo_cli.cli.progress import ProgressTracker
from hpo_cli.core.formatting import format_params, sanitize_text, truncate_text
from hpo_cli.core.gpu_usage import format_gpu_lines
from hpo_cli.core.trial import Trial, TrialState
from hpo_cli.running.runner import ProgressCallback
from hpo_cli.store.run_dir import Run

_FRAME_INTERVAL_SECONDS = 0.25
_RESERVED_LINE_COUNT = 8  # Terminal lines that are not available for table rows.
_MAX_RECENT_ROWS = 12
_MAX_PARETO_ROWS = 8
_SCANNED_GENERATION_COUNT = 8  # How far back to look for each member's latest trial.
_STYLE_BY_STATUS = {"completed": "", "stopped": "dim", "failed": "red", "unfinished": "cyan"}


@contextlib.contextmanager
def open_live_display(run: Run) -> Iterator[ProgressCallback]:
    """Yield a progress callback that redraws the display of `run` on stderr. The display is erased on exit."""
    tracker = ProgressTracker(run)
    console = Console(stderr=True)
    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False)
    last_frame_seconds = -math.inf
    last_failed_trial = None

    def on_progress(trial: Trial | None, elapsed_seconds: float) -> None:
        nonlocal last_frame_seconds, last_failed_trial
        if trial is not None:
            tracker.record_trial(trial)
            if trial.error:
                last_failed_trial = trial
        elif elapsed_seconds - last_frame_seconds > _FRAME_INTERVAL_SECONDS:
            last_frame_seconds = elapsed_seconds
            with contextlib.suppress(OSError):  # The terminal may have been closed.
                max_rows = max(3, console.height - _RESERVED_LINE_COUNT)
                live.update(_render_frame(tracker, elapsed_seconds, last_failed_trial, max_rows), refresh=True)

    live.start()
    try:
        yield on_progress
    finally:
        with contextlib.suppress(OSError):
            live.stop()


def _render_frame(
    tracker: ProgressTracker, elapsed_seconds: float, last_failed_trial: Trial | None, max_rows: int
) -> RenderableType:
    """Render the progress bar, the status lines, and tables of about `max_rows` rows in total."""
    history = tracker.run.history
    header = Table.grid(padding=(0, 2))
    header.add_row(
        ProgressBar(total=1, completed=tracker.compute_fraction(elapsed_seconds), width=28),
        Text(tracker.format_progress(elapsed_seconds)),
    )
    parts: list[RenderableType] = [header, _render_text(f"Best so far: {tracker.describe_incumbent()}", "bold")]
    gpu_lines = format_gpu_lines([usage.format_current() for usage in history.gpu_usage])
    parts += [_render_text(line, "dim") for line in gpu_lines]
    max_rows = max(3, max_rows - len(gpu_lines))
    if last_failed_trial:
        parts.append(_render_text(tracker.describe_failures(last_failed_trial), "red"))
    parts += [Text(sanitize_text(warning), "yellow") for warning in history.warnings[-2:]]

    has_pareto_front = history.objectives.is_multi_objective and history.incumbent is not None
    if tracker.run.manifest.is_pbt:
        table = _render_population(tracker, max_rows)
    else:
        recent_rows = min(max_rows, _MAX_RECENT_ROWS)
        table = _render_recent_trials(tracker, max(2, recent_rows // 2) if has_pareto_front else recent_rows)
    parts.append(table)
    if has_pareto_front:
        parts += ["", _render_pareto_front(tracker, max_rows - table.row_count - 2)]
    return Group(*parts)


def _render_population(tracker: ProgressTracker, max_rows: int) -> Table:
    """Render the latest trial of each of the first `max_rows` PBT members."""
    trials = tracker.run.history.trials
    pop_size = tracker.run.manifest.training.pop_size or 1
    trial_by_member = {trial.member or 0: trial for trial in trials[-_SCANNED_GENERATION_COUNT * pop_size :]}
    table = _create_table(
        "member", "trial", "generation", "status", *tracker.metric_names, "started from", "parameters"
    )
    for member, trial in sorted(trial_by_member.items())[:max_rows]:
        parent = tracker.run.history.get_parent(trial)
        origin = f"{trial.origin} of {parent.member}" if parent and trial.origin != "continued" else ""
        # Until a trial has reported, its checkpoint's metrics are those of its parent.
        has_metrics = trial.is_finished or trial.curve
        cells = [
            str(member),
            trial.name,
            str(trial.generation),
            _get_status_label(trial),
            *tracker.format_metric_cells(parent if parent and not has_metrics else trial),
            origin,
            format_params(trial.params),
        ]
        table.add_row(*map(_render_text, cells), style=_get_row_style(trial))
    if pop_size > max_rows:
        table.caption = f"and {pop_size - max_rows} more"
    return table


def _render_recent_trials(tracker: ProgressTracker, max_rows: int) -> Table:
    """Render the running trials and then the latest finished ones, each group newest first."""
    history = tracker.run.history
    running_trials = [trial for trial in history.unfinished_trials.values() if trial.start_time is not None][:max_rows]
    finished_trials = [trial for trial in reversed(history.trials[-2 * max_rows :]) if trial.is_finished]
    table = _create_table("trial", "status", "step", *tracker.metric_names, "parameters")
    for trial in [*reversed(running_trials), *finished_trials][:max_rows]:
        cells = [
            trial.name,
            _get_status_label(trial),
            str(trial.steps),
            *tracker.format_metric_cells(trial),
            format_params(trial.params, 200),
        ]
        table.add_row(*map(_render_text, cells), style=_get_row_style(trial))
    return table


def _render_pareto_front(tracker: ProgressTracker, max_rows: int) -> Table:
    """Render evenly spaced trials of the Pareto front, including both extremes."""
    pareto_front = tracker.run.history.get_pareto_front()
    row_count = min(max(2, max_rows), _MAX_PARETO_ROWS)
    indices = {round(row * (len(pareto_front) - 1) / (row_count - 1)) for row in range(row_count)}
    table = _create_table("Pareto front", *tracker.metric_names, "parameters")
    for index in sorted(indices):
        trial = pareto_front[index]
        cells = [trial.name, *tracker.format_metric_cells(trial), format_params(trial.params, 200)]
        table.add_row(*map(_render_text, cells))
    return table


def _create_table(*headers: str) -> Table:
    """Create a borderless table whose last column takes the remaining width."""
    table = Table(box=None, header_style="dim", pad_edge=False, expand=True)
    for header in headers:
        table.add_column(_render_text(header), no_wrap=True, ratio=1 if header == headers[-1] else None)
    return table


def _get_status_label(trial: Trial) -> str:
    if trial.state is TrialState.COMPLETED and not trial.is_feasible:
        return "infeasible"
    if trial.is_finished:
        return trial.status
    return "waiting" if trial.start_time is None else "running"


def _get_row_style(trial: Trial) -> str:
    return "dim" if _get_status_label(trial) in ("waiting", "infeasible") else _STYLE_BY_STATUS[trial.status]


def _render_text(text: str, style: str = "") -> Text:
    """Render `text` on one line, without interpreting rich's markup."""
    return Text(truncate_text(text, 300), style, no_wrap=True, overflow="ellipsis")
