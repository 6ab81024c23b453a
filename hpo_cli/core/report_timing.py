"""Measure a trial's seconds per step, and its start-up time, from the times of its reports."""

from dataclasses import dataclass

from hpo_cli.core.aggregation import ReportBatch

# A script that buffers its output delivers many reports in one burst, so their times do not measure their steps.
# The first burst lasts for this fraction of the first report's time, or for the minimum if that is longer.
_BURST_FRACTION = 0.002
_MIN_BURST_SECONDS = 0.01


@dataclass(slots=True)
class ReportTiming:
    """The line through two of an attempt's reports: the last one of its first burst, and its latest one."""

    _burst_end_seconds: float | None = None
    _first_step: int = 0
    _first_seconds: float = 0.0
    _last_step: int = 0
    _last_seconds: float = 0.0

    def add_reports(self, reports: ReportBatch) -> None:
        """Extend the line with `reports`. Rows without seconds, as in format 1, are ignored."""
        first_seconds = reports.rows[0][1]
        if first_seconds is None:
            return
        if self._burst_end_seconds is None or reports.reset_mode == "void":
            self._burst_end_seconds = first_seconds + max(_MIN_BURST_SECONDS, _BURST_FRACTION * first_seconds)
        for row in reports.rows:
            if row[1] > self._burst_end_seconds:
                break
            self._first_step, self._first_seconds = row[:2]
        self._last_step, self._last_seconds = reports.rows[-1][:2]

    @property
    def step_seconds(self) -> float | None:
        """The line's slope, or None if no step was reported after the first burst."""
        if self._last_step <= self._first_step or self._last_seconds <= self._first_seconds:
            return None
        return (self._last_seconds - self._first_seconds) / (self._last_step - self._first_step)

    @property
    def startup_seconds(self) -> float | None:
        """The line's intercept at step 0, which is at least 0, or None if `step_seconds` is."""
        step_seconds = self.step_seconds
        return None if step_seconds is None else max(0.0, self._first_seconds - self._first_step * step_seconds)
