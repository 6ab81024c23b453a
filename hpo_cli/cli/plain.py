"""The plain progress display: appended log lines, for when stderr is not a terminal."""

import math

from hpo_cli.cli.progress import ProgressTracker
from hpo_cli.cli.terminal import print_status, print_warning
from hpo_cli.core.formatting import format_params, truncate_text
from hpo_cli.core.trial import Trial, TrialState
from hpo_cli.store.run_dir import Run

_UNTHROTTLED_LINE_COUNT = 100
_THROTTLE_INTERVAL_SECONDS = 1.0
_MIN_HEARTBEAT_INTERVAL_SECONDS = 2.0
_MAX_HEARTBEAT_INTERVAL_SECONDS = 60.0
_MAX_LISTED_RUNNING_TRIALS = 8


class PlainDisplay:
    """A progress callback that prints a line for each finished trial, or for each PBT generation.

    The lines are throttled after the first `_UNTHROTTLED_LINE_COUNT`. While nothing finishes, a heartbeat line
    lists the running trials' latest values. With `print_initial_status`, the first heartbeat is immediate and
    includes the incumbent.
    """

    def __init__(self, run: Run, print_initial_status: bool = False) -> None:
        self._tracker = ProgressTracker(run)
        self._history = run.history
        self._pop_size = run.manifest.training.pop_size
        self._initial_seconds = run.history.time
        self._last_line_seconds = -math.inf if print_initial_status else run.history.time
        self._last_heartbeat = ""
        self._trial_line_count = 0
        self._printed_warning_count = 0

    def __call__(self, trial: Trial | None, elapsed_seconds: float) -> None:
        """Handle the finished `trial`, or a periodic tick if it is None."""
        for warning in self._history.warnings[self._printed_warning_count :]:
            print_warning(f"warning: {warning}")
            self._printed_warning_count += 1
        if trial is None:
            line = self._build_heartbeat_line(elapsed_seconds)
        else:
            self._tracker.record_trial(trial)
            line = self._build_trial_line(trial, elapsed_seconds)
        if line:
            print_status(f"[{self._tracker.format_progress(elapsed_seconds)}] {line}")
            self._last_line_seconds = elapsed_seconds
            if trial is not None:
                self._trial_line_count += 1

    def _build_trial_line(self, trial: Trial, elapsed_seconds: float) -> str | None:
        """Return the line for the finished `trial`, or None if it is throttled or has none."""
        tracker = self._tracker
        if trial.state is TrialState.CANCELLED:
            return f"trial {trial.name}: {tracker.format_metrics(trial)} (stopped by hpo stop at step {trial.steps})"
        is_too_soon = elapsed_seconds - self._last_line_seconds < _THROTTLE_INTERVAL_SECONDS
        if is_too_soon and self._trial_line_count >= _UNTHROTTLED_LINE_COUNT:
            return None
        if trial.error:
            return f"trial {trial.name} failed: {truncate_text(trial.error, 200)}"
        if trial.role in ("test", "restore", "probe"):
            return None
        if self._pop_size:
            if tracker.count_by_status.total() % self._pop_size != 0:  # The generation is incomplete.
                return None
            prefix = "best " if self._history.incumbent else ""
            return f"generation {trial.generation}: {prefix}{tracker.describe_incumbent()}"
        label = f"stopped at step {trial.steps}" if trial.state is TrialState.PRUNED else tracker.describe_rank(trial)
        suffix = f" ({label})" if label else ""
        return f"trial {trial.name}: {tracker.format_metrics(trial)}{suffix}  {format_params(trial.params)}"

    def _build_heartbeat_line(self, elapsed_seconds: float) -> str | None:
        """Return a heartbeat if one is due and differs from the last. Its interval is 10% of this display's age."""
        interval_seconds = (elapsed_seconds - self._initial_seconds) / 10
        interval_seconds = min(max(_MIN_HEARTBEAT_INTERVAL_SECONDS, interval_seconds), _MAX_HEARTBEAT_INTERVAL_SECONDS)
        if elapsed_seconds - self._last_line_seconds < interval_seconds:
            return None
        heartbeat = self._describe_running_trials()
        has_changed = heartbeat != self._last_heartbeat
        self._last_heartbeat = heartbeat
        if self._last_line_seconds == -math.inf:
            return "; ".join(filter(None, [f"best so far: {self._tracker.describe_incumbent()}", heartbeat]))
        return heartbeat if has_changed else None

    def _describe_running_trials(self) -> str:
        trials = [trial for trial in self._history.unfinished_trials.values() if trial.curve]
        parts = [
            f"trial {trial.name}: {self._tracker.format_metrics(trial)} at step {trial.steps:,}"
            for trial in trials[:_MAX_LISTED_RUNNING_TRIALS]
        ]
        if len(trials) > _MAX_LISTED_RUNNING_TRIALS:
            parts.append(f"and {len(trials) - _MAX_LISTED_RUNNING_TRIALS} more")
        return f"running {'; '.join(parts)}" if parts else ""
